"""What `plan`, `simulate` and `report` have in common: their model, their tables and their JSON."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.table import Table

from ntp_ext.plan import Layout
from ntp_ext.plan.profile import Profile, paper_model

FORMAT = 1
GIB = 1 << 30
PICTURES = ".png", ".svg", ".pdf"
SCHEMES = {"ours": "ntp_ext", "paper": "the paper", "floor": "floor", "healthy": "healthy"}
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

ModelOption = Annotated[
    str | None,
    typer.Option(
        help="A transformers folder or hub id, of which only the config is read.",
        show_default="the paper's 480B",
    ),
]
PlotOption = Annotated[Path | None, typer.Option(help="Also draw it into a .png, .svg or .pdf.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]


class Rows(NamedTuple):
    """Holds a table whose first column, and any in `words`, are not numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: Sequence[int] = ()


def load_profile(name: str | None) -> Profile:
    if name is None:
        return paper_model()
    from ntp_ext.cli.profiles import read_profile  # it takes torch

    return read_profile(name)


def check_plot(path: Path | None) -> None:
    """Refuse a `--plot` path that cannot be written, before the work is done."""
    if path and path.suffix.lower() not in PICTURES:
        raise ValueError(f"--plot must end in {', '.join(PICTURES)}, and {path} does not")
    if path and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: {path.parent} is not a folder")


def print_json(answer: dict[str, Any]) -> None:
    typer.echo(json.dumps({"format": FORMAT} | answer, allow_nan=False))


def print_parts(parts: Iterable[str | Rows]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    for part in parts:
        if isinstance(part, str):
            typer.echo(printable(part))
            continue
        table = Table(box=None, pad_edge=False)
        for index, heading in enumerate(part.headings):
            is_number = index and index not in part.words
            table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
        for row in part.rows:
            table.add_row(*map(printable, row))
        with console.capture() as capture:
            console.print(table)
        typer.echo("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))


def printable(text: str) -> str:
    """Replace a terminal's escapes and bytes that are no text, which a name may hold."""
    return UNPRINTABLE.sub("\ufffd", text)


def heading(key: str) -> str:
    return key.replace("_", " ").replace("kv", "KV").replace("ffn", "FFN")


def size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / (1 << 20):,.2f} MiB"


def layout_of(answer: dict[str, Any]) -> str:
    """Format a plan's layout. With stages, replicas that are alike go together, as `8/8x4`."""
    layout = Layout(answer["tp"], answer["stages"])
    if not layout.has_stages:
        return listed(layout.degrees)
    kinds = Counter("/".join(map(str, row)) for row in layout.replicas)
    return ",".join(row + f"x{count}" * (count > 1) for row, count in kinds.items())


def listed(numbers: Sequence[int]) -> str:
    """Format numbers as `8,8,7`, or if that is long, as `112 of 32, 12 of 31`."""
    if len(numbers) <= 12:
        return ",".join(map(str, numbers))
    runs = groupby(sorted(numbers, reverse=True))
    return ", ".join(f"{len(list(run)):,} of {number}" for number, run in runs)
