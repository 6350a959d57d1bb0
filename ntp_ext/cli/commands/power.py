"""`ntp-ext power` and `ntp-ext power restore`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from ntp_ext import power
from ntp_ext.power.journal import Journal
from ntp_ext.power.limits import POSTPONED, changes_elsewhere, watts
from ntp_ext.power.nvml import Host, NvmlError
from ntp_ext.power.survey import Reading, survey

app = typer.Typer(invoke_without_command=True)

HEADINGS = {
    "limit": "limit",
    "enforced": "enforced",
    "headroom": "headroom",
    "draw": "draw",
    "thermal_margin": "margin",
    "would_set": "would set",
}


@app.callback()
def show(
    context: typer.Context,
    dead: Annotated[
        list[int] | None,
        typer.Option(
            help="A GPU to take for dead in the dry run. May be repeated.",
            show_default="the unhealthy, or else each domain's last",
        ),
    ] = None,
    power_budget: Annotated[
        float | None, typer.Option(help="Watts for a domain.", show_default="its limits as found")
    ] = None,
    boost_cap: Annotated[float, typer.Option(help="The most that a limit is multiplied by.")] = 1.3,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show this host's power limits and GPU health, and what a boost would set. Changes nothing."""
    if context.invoked_subcommand:
        return
    with _one_line_errors():
        readings = survey(Host.find(), power.PowerBoost(power_budget, boost_cap), dead or [])
    elsewhere = changes_elsewhere(Journal())
    if as_json:
        typer.echo(
            json.dumps({"gpus": [each._asdict() for each in readings], "warnings": elsewhere})
        )
        return
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    table = Table("GPU", "name", *HEADINGS.values(), box=None, pad_edge=False)
    for column in table.columns[2:]:
        column.justify = "right"
    for each in readings:
        table.add_row(str(each.index), each.name or "-", *(_cell(each, key) for key in HEADINGS))
    console.print(table)
    for line in *elsewhere, *_remarks(readings, power_budget):
        console.print(line)


@app.command()
def restore(
    lower_only: Annotated[
        bool,
        typer.Option("--lower-only", help="For a domain of several hosts: run this on all first."),
    ] = False,
) -> None:
    """Put back the limits that a killed job left changed on this host."""
    with _one_line_errors():
        done, left = power.restore(lower_only)
    left = [line for line in left if not (lower_only and POSTPONED in line)]
    nothing = "nothing was restored" if left else "nothing to restore"
    typer.echo("\n".join(done) or f"{nothing} from {Journal().folder}")
    for line in left:
        typer.echo(f"error: {line}", err=True)
    raise typer.Exit(bool(left))


def _cell(reading: Reading, key: str) -> str:
    value: Any = getattr(reading, key)
    if value is None:
        return "-"
    return f"{value} °C" if key == "thermal_margin" else watts(1000 * value)


def _remarks(readings: list[Reading], budget: float | None) -> Iterator[str]:
    for each in readings:
        if each.health:
            yield each.health
        yield from each.warnings
        if each.throttled:
            yield f"GPU {each.index} is slowed by heat, a power brake or too high a draw"
        if each.module_draw and each.module_limit:
            draw, limit = watts(1000 * each.module_draw), watts(1000 * each.module_limit)
            yield f"the module of GPU {each.index} draws {draw} of {limit}, with its CPU"
        if each.found != each.limit and each.found:
            yield f"GPU {each.index} was found at {watts(1000 * each.found)}: see `power restore`"
    dead = ", ".join(str(each.index) for each in readings if each.dead)
    yield f"would set: the most that a boost could give with GPU {dead} dead; nothing was changed"
    if budget and budget < (total := sum(each.found or 0 for each in readings)):
        yield f"the limits add up to {watts(1000 * total)} already, which is over the budget"
    if not any(each.headroom for each in readings):
        yield "no card has headroom: a boost needs caps below the maximum, set with nvidia-smi"
    if any(each.domain for each in readings):
        yield "the domain may have other hosts, which this dry run leaves out of the budget"


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Report an error in one line. Unlike the other commands' way, this imports no torch."""
    try:
        yield
    except (ValueError, OSError, NvmlError) as error:
        text = f"cannot reach NVML ({error})" if isinstance(error, NvmlError) else error
        typer.echo(f"error: {text}", err=True)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None
