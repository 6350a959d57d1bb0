"""The picture of `ntp-ext report`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ntp_ext.cli.render.pictures.canvas import BLUE, DPI, GREY, ORANGE, RED, dress, new_figure
from ntp_ext.metrics.history import History, Step

COLUMNS = 1200  # of a heat map: about one for each pixel
UNITS = ("hours", 3600), ("minutes", 60), ("seconds", 1)
CURVES = {
    "loss": "Loss",
    "tokens_per_second": "Tokens a second",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "balancing_loss": "Balancing loss",
    "expert_imbalance": "Tokens for the busiest rank's experts, over an even share",
}
MAPS = {"samples": "Samples of each replica", "power_limit": "Power limit of each replica, W"}


def run_picture(history: History) -> Figure:
    """Draw a run's curves and heat maps on one time axis, leaving out those with no data."""
    steps, end = history.steps, history.seconds or 1
    unit, seconds = next((unit for unit in UNITS if end > 5 * unit[1]), UNITS[-1])
    curves = {key: _column(steps, key) for key in CURVES}
    curves = {
        key: values
        for key, values in curves.items()
        if key == "loss" or len(np.unique(values[~np.isnan(values)])) > (key == "lr")
    }
    maps = _maps(history, end)
    names = [*list(curves)[:2], *maps, *list(curves)[2:]]
    # Each replica keeps a pixel of its own, or a degraded one could vanish.
    heights = [2.4] + [min(max(1.3, 1.5 * len(maps.get(n, ())) / DPI), 30) for n in names[1:]]
    figure = new_figure(10, sum(heights) + 0.25 * len(heights) + 0.5)
    panels = list(figure.subplots(len(heights), sharex=True, height_ratios=heights))
    at = _column(steps, "at") / seconds

    for axes, name in zip(panels, names, strict=True):
        if name in curves:
            _curve(axes, at, curves[name], _column(steps, "undone") > 0)
            dress(axes, CURVES[name])
            if name != "loss":
                axes.set_ylim(0, 1.1 * np.nanmax(curves[name]) or 1)
        else:
            _heat_map(figure, axes, maps[name], end / seconds)
            dress(axes, name, "")
        marks = [change.at / seconds for change in history.changes[1:]]
        axes.vlines(marks, 0, 1, transform=axes.get_xaxis_transform(), color=RED, linewidth=0.7)
    times = {step.step: step.at / seconds for step in history.kept}
    if held_out := [(times[s], loss) for s, loss in history.evaluations.items() if s in times]:
        panels[0].plot(*np.array(held_out, float).T, "o", color=ORANGE, label="held out")
    if marks:
        panels[0].plot([], color=RED, linewidth=0.7, label="change or resume")
    panels[0].legend(frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.97))
    panels[-1].set(xlabel=unit, xlim=(0, end / seconds))
    return figure


def _column(steps: Sequence[Step], key: str) -> NDArray[np.float64]:
    return np.array([getattr(step, key) for step in steps], float)


def _curve(
    axes: Axes, at: NDArray[np.float64], values: NDArray[np.float64], undone: NDArray[np.bool_]
) -> None:
    style = ".-" if len(at) < 200 else "-"
    for shown, color, label in (~undone, BLUE, "trained"), (undone, GREY, "undone"):
        if shown.any() or color == BLUE:
            points = np.where(shown, values, np.nan)
            axes.plot(at, points, style, color=color, label=label, linewidth=1, markersize=3)


def _maps(history: History, end: float) -> dict[str, NDArray[np.float64]]:
    """Build the heat maps: a row for each replica, with its value at each column's time."""
    changes, steps = history.changes, history.steps
    moments = (np.arange(COLUMNS) + 0.5) * end / COLUMNS
    shape = 1 + max(max(change.replicas) for change in changes), COLUMNS
    has_stages = any(change.layout.has_stages for change in changes)
    size = "Ranks of each replica" if has_stages else "Degree of each replica"
    ranks = [list(map(sum, change.layout.replicas)) for change in changes]
    maps = {title: np.full(shape, np.nan) for title in (size, *MAPS.values())}
    began = np.searchsorted([change.at for change in changes], moments, side="right") - 1
    running = np.searchsorted(_column(steps, "at"), moments)
    for column, (index, step) in enumerate(zip(began, running, strict=True)):
        maps[size][changes[index].replicas, column] = ranks[index]
        # A step is logged at its end, and one that a change cut short is not.
        if step < len(steps) and steps[step].replicas is changes[index].replicas:
            for key, title in MAPS.items():
                if values := getattr(steps[step], key):
                    maps[title][steps[step].replicas, column] = np.array(values, float)
    return {title: table for title, table in maps.items() if not np.isnan(table).all()}


def _heat_map(figure: Figure, axes: Axes, table: NDArray[np.float64], end: float) -> None:
    low, high = np.floor(np.nanmin(table)), np.ceil(np.nanmax(table))
    colors = colormaps["viridis"].resampled(int(min(high - low + 1, 256)))
    image = axes.imshow(
        table,
        cmap=colors,
        vmin=low - 0.5,
        vmax=high + 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(0, end, len(table) - 0.5, -0.5),
    )
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    ticks = MaxNLocator(4, integer=True, min_n_ticks=1)
    figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.015, 1)), ticks=ticks)
