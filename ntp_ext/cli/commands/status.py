"""`ntp-ext status`."""

import json
import math
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.table import Table

from ntp_ext.cli.commands import OptionalJobArgument, StoreOption
from ntp_ext.cli.errors import one_line_errors
from ntp_ext.cli.render.answers import JsonOption, printable
from ntp_ext.console import time_of_day
from ntp_ext.plan.place import describe_chunks

if TYPE_CHECKING:
    from ntp_ext.cli.remote import Remote


def status(
    job: OptionalJobArgument = "", as_json: JsonOption = False, store: StoreOption = None
) -> None:
    """Show a running job's progress, its layout and workers, and those that it has lost."""
    from ntp_ext.cli.remote import Remote

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot end a call to the store
    with one_line_errors():
        answer = _gather(Remote(job, store))
    if as_json:
        typer.echo(json.dumps(answer))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for part in _describe(answer):
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=True)


def _gather(remote: "Remote") -> dict[str, Any]:
    state, steps = remote.status(), remote.steps()
    stepped, loss = remote.store.read("last step") or (None, math.nan)
    checkpoint, saved = remote.store.read("checkpoint") or (None, None)
    return {
        "step": steps,
        "step_age": stepped and max(time.time() - stepped, 0),
        "loss": loss if math.isfinite(loss) else None,
        "checkpoint": checkpoint,
        "checkpoint_time": saved,
        "tp": state.tp,
        "launched": state.launched,
        "dropped": state.dropped,
        "workers": [worker._asdict() for worker in state.workers],
        "deaths": remote.log.deaths(),
        "death_times": [event.time for event in remote.log.events if event.kind == "died"],
        "at_risk": state.copies == 1,
    }


def _describe(answer: dict[str, Any]) -> Iterator[str | Table]:
    yield "step {step:,}; layout {tp}, launched at {launched}".format_map(answer)
    if (age := answer["step_age"]) is not None:
        loss = "" if answer["loss"] is None else f", with loss {answer['loss']:.4f}"
        yield f"the last step ended {age:,.0f} s ago{loss}"
    if checkpoint := answer["checkpoint"]:
        yield f"the last checkpoint is {checkpoint}, of {time_of_day(answer['checkpoint_time'])}"
    else:
        yield "there is no checkpoint yet"
    if answer["at_risk"]:
        outcome = "goes back to that checkpoint" if checkpoint else "ends the job"
        yield f"warning: there is only one copy of some state, so one more death {outcome}"
    places = ["replica", *["stage", "group", "layers"] * ("/" in answer["launched"]), "shard"]
    table = Table("worker", *places, "host", "local rank", "pid", box=None)
    for each in answer["workers"]:
        shard = "spare" if each["shard"] is None else each["shard"]
        cells = each | {"layers": describe_chunks(each["layers"] or ()), "shard": shard}
        columns = "worker", *places, "host", "local_rank", "pid"
        table.add_row(*("" if cells[name] is None else str(cells[name]) for name in columns))
    yield table
    yield from answer["dropped"]
    for when, death in zip(answer["death_times"], answer["deaths"], strict=True):
        yield f"{time_of_day(when)} {death}"
