"""The pictures of `ntp-ext simulate`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ntp_ext.cli.render.pictures.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    SKY,
    dress,
    new_figure,
)
from ntp_ext.sim import Result

POLICIES = {
    "ntp-boost": ("NTP, power boost", GREEN),
    "ntp": ("NTP, elastic batch", BLUE),
    "ntp-fixed": ("NTP, fixed batch (default)", SKY),
    "drop": ("drop the replica", RED),
    "spares": ("hot spares", ORANGE),
    "restart": ("checkpoint restart", PINK),
}
LOSSES = {
    "capacity": ("idle or slow GPUs", BLUE),
    "stalls": ("stalls", ORANGE),
    "redone": ("redone work", RED),
    "checkpoints": ("checkpoints", GREY),
}


def goodput_picture(title: str, points: Sequence[dict[str, Any]], first: Result) -> Figure:
    """Draw each policy's goodput: a curve over several `points`, or the losses at one."""
    figure = new_figure(10, 4.2, title)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2) if len(points) > 1 else (1, 1))
    if len(points) > 1:
        _sweep(left, right, points)
        figure.legend(frameon=False, ncols=5, loc="outside lower center")
        return figure
    _losses(left, points[0]["policies"])
    if first.rates:
        _timeline(right, first)
    else:
        needs = [points[0]["policies"][name]["spare_domains"] for name in POLICIES]
        right.bar_label(right.barh(range(len(needs)), needs, color=GREY), padding=3)
        right.set(yticks=[], ylim=left.get_ylim(), xlim=(0, 1.15 * max(*needs, 1)))
        right.xaxis.set_major_locator(MaxNLocator(integer=True))
        dress(right, "Spare domains to hold the batch at full speed", "x")
    return figure


def _sweep(left: Axes, right: Axes, points: Sequence[dict[str, Any]]) -> None:
    fractions = [point["failed_fraction"] for point in points]
    # Between failures a restart is as good as a drop, so it has no line of its own.
    for name, (label, color) in POLICIES.items():
        policies = [point["policies"][name] for point in points]
        if name != "restart":
            left.plot(fractions, [p["goodput"] for p in policies], ".-", color=color, label=label)
            low, high = zip(*(p["interval"] or (p["goodput"],) * 2 for p in policies), strict=True)
            left.fill_between(fractions, low, high, color=color, alpha=0.2, linewidth=0)
        if name in ("drop", "ntp", "ntp-boost"):
            right.plot(fractions, [p["spare_domains"] for p in policies], ".-", color=color)
    for axes in left, right:
        axes.set_xlabel("GPUs failed")
        axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:.3g}%")
    left.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.4g}%")
    right.yaxis.set_major_locator(MaxNLocator(integer=True))
    dress(left, "Goodput between failures (simulated)")
    dress(right, "Spare domains to hold the batch")


def _losses(axes: Axes, policies: dict[str, Any]) -> None:
    labels, total = [label for label, _ in POLICIES.values()], np.zeros(len(POLICIES))
    for key, (label, color) in LOSSES.items():
        parts = [policies[name]["losses"][key] for name in POLICIES]
        if any(parts) or key == "capacity":
            axes.barh(labels, parts, left=total, color=color, label=label)
        total = total + parts
    for row, lost in enumerate(total):
        axes.annotate(f"{lost:.1%}", (lost, row), (3, 0), textcoords="offset points", va="center")
    axes.invert_yaxis()
    axes.set_xlim(0, 1.2 * total.max() or 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.08))
    dress(axes, "Goodput lost (simulated)", "x")


def _timeline(axes: Axes, result: Result) -> None:
    assert result.rates and result.days is not None
    for name, (label, color) in POLICIES.items():
        if name not in ("restart", "spares"):
            rate = np.append(result.rates[name], result.rates[name][-1])
            axes.step(result.days, rate, where="post", color=color, label=label, linewidth=0.9)
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.4g}%")
    axes.legend(frameon=False, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.08))
    dress(axes, "Pace between stalls by day, in the first run")
