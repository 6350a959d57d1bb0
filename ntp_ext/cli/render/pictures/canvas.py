"""One look for all pictures. They use no pyplot, and so no display and no global state."""

from __future__ import annotations

import base64
import io
import warnings
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntp_ext.cli.render.answers import printable

# Okabe and Ito's, which the colour-blind can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK = "#0072b2 #56b4e9 #009e73 #e69f00 #d55e00 #cc79a7".split()  # noqa: SIM905
GREY = "#999999"
DPI = 130


def new_figure(width: float, height: float, title: str = "") -> Figure:
    figure = Figure((width, height), layout="constrained")
    if title:
        figure.suptitle(printable(title), parse_math=False, usetex=False, fontsize=12)
    return figure


def dress(axes: Axes, title: str, grid: str = "y") -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    for name in grid:
        getattr(axes, f"{name}axis").grid(color="#e8e8e8")


def save(figure: Figure, path: Path) -> None:
    """Write a figure in the format that the suffix of `path` names."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # of a name in a script that the font lacks
        figure.savefig(path, dpi=DPI)


def data_url(figure: Figure) -> str:
    """Encode a figure as a PNG data URL, whose size does not grow with the run."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=DPI)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
