"""The picture of `ntp-ext plan`."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ntp_ext.cli.render.answers import GIB, SCHEMES, heading, layout_of
from ntp_ext.cli.render.pictures.canvas import BLUE, ORANGE, RED, SKY, dress, new_figure


def plan_picture(answer: dict[str, Any]) -> Figure:
    """Draw a layout's shards, memory, throughput and sync traffic."""
    degrees = answer["degrees"]
    names = list(degrees[0]["shards"][0]["holds"])
    top = 0.9 + 0.22 * min(len(degrees) * len(names), 60)
    figure = new_figure(11, top + 2.8, f"{answer['model']['name']} at {layout_of(answer)}")
    panels = figure.subplot_mosaic(
        [["shards"] * 3, ["state", "batch", "sync"]], height_ratios=(top, 2)
    )
    _shards(panels["shards"], degrees, names, answer["layer"])

    needs: dict[str, float] = {}
    for replica in answer["replicas"]:
        for stage in replica["stages"]:
            label = f"degree {stage['degree']}"
            needs[label] = max(needs.get(label, 0), stage["need_bytes"] / GIB)
    _bars(panels["state"], "Most memory on a rank, GiB", needs, "{:,.4g}")
    if (room := answer["gpu_bytes"] / GIB) < panels["state"].get_xlim()[1]:
        panels["state"].axvline(room, color=RED, linestyle="--")
    panels["state"].set_xlabel(
        f"a GPU has {room:,.4g}" + ": it does not fit" * (not answer["fits"])
    )
    rates = {name: split["throughput"] for name, split in answer["batch"].items()}
    _bars(panels["batch"], "Throughput by batch policy", rates, "{:.1%}")
    panels["batch"].xaxis.set_major_formatter(PercentFormatter(1))
    sent = {label: answer["sync_bytes"][key] / GIB for key, label in SCHEMES.items()}
    _bars(panels["sync"], "Through the busiest NIC, GiB", sent, "{:,.4g}")
    return figure


def _shards(axes: Axes, degrees: list[dict[str, Any]], names: list[str], layer: int) -> None:
    """Draw shards end to end, so that a copied KV head counts for each of its holders."""
    labels: list[str] = []
    for name in names:
        for each in degrees:
            spans = [shard["holds"][name] for shard in each["shards"]]
            counts = np.array([stop - start for start, stop in spans])
            widths, most = counts / counts.sum(), counts.max()
            colors = [ORANGE if count == most > counts.min() else SKY for count in counts]
            lefts = widths.cumsum() - widths
            bars = axes.barh(len(labels), widths, 0.8, lefts, color=colors, edgecolor="w")
            texts = [f"{n:,}" * int(n / counts.sum() > 0.009 * len(f"{n:,}")) for n in counts]
            axes.bar_label(bars, texts, label_type="center", fontsize=8)
            labels.append(f"{heading(name)}, degree {each['degree']}")
    axes.set(yticks=range(len(labels)), yticklabels=labels, xticks=[], xlim=(0, 1))
    axes.set_ylim(len(labels) - 0.4, -0.6)
    dress(axes, f"What each shard holds of layer {layer}; the others wait for the orange ones", "")
    axes.spines[:].set_visible(False)


def _bars(axes: Axes, title: str, values: dict[str, float], form: str) -> None:
    bars = axes.barh(list(values), list(values.values()), color=BLUE)
    axes.bar_label(bars, fmt=form, padding=3)
    axes.set_xlim(0, 1.3 * max(values.values()) or 1)
    axes.invert_yaxis()
    dress(axes, title, "x")
