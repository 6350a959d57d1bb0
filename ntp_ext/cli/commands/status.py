"""`ntp-ext status`."""

import json
import signal

import typer
from rich.console import Console
from rich.table import Table

from ntp_ext.cli.commands import JobArgument
from ntp_ext.cli.errors import one_line_errors
from ntp_ext.cli.render.answers import JsonOption
from ntp_ext.plan.place import describe_chunks


def status(
    job: JobArgument,
    as_json: JsonOption = False,
) -> None:
    """Show a running job's layout and workers, and those that it has lost."""
    from ntp_ext.cli.remote import Remote

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot end a call to the store
    with one_line_errors():
        remote = Remote(job)
        state, steps, deaths = remote.status(), remote.steps(), remote.log.deaths()
    if as_json:
        workers = [worker._asdict() for worker in state.workers]
        layouts = {"tp": state.tp, "launched": state.launched, "dropped": state.dropped}
        typer.echo(json.dumps({"step": steps, **layouts, "workers": workers, "deaths": deaths}))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"step {steps:,}; layout {state.tp}, launched at {state.launched}")
    places = ["replica", *["stage", "group", "layers"] * ("/" in state.launched), "shard"]
    table = Table("worker", *places, "host", "local rank", "pid", box=None)
    for each in state.workers:
        cells = each._asdict() | {"layers": describe_chunks(each.layers or ())}
        cells["shard"] = "spare" if each.shard is None else each.shard
        place = ("" if cells[name] is None else cells[name] for name in places)
        table.add_row(*map(str, (each.worker, *place, each.host, each.local_rank, each.pid)))
    console.print(table)
    for line in (*state.dropped, *deaths):
        console.print(line, soft_wrap=True)
