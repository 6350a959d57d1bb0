"""`ntp-ext run`, `status`, `drain` and `join`."""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ntp_ext.cli.errors import one_line_errors
from ntp_ext.console import relayed_console

Target = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="The --out of `ntp-ext train`, or torchrun's MASTER_ADDR:MASTER_PORT."
    ),
]


def run(
    program: Annotated[list[str], typer.Argument(help="SCRIPT or -m MODULE, and its arguments.")],
) -> None:
    """Supervise a program from its first line: torchrun ... -m ntp_ext run SCRIPT."""
    from ntp_ext.launch.torchrun import has_launcher, supervise_rank

    with one_line_errors():
        if not has_launcher():
            raise ValueError("start this with torchrun: torchrun ... -m ntp_ext run SCRIPT")
        code = supervise_rank(program)
    raise typer.Exit(code)


def status(
    job: Target,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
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
    table = Table("worker", "replica", "shard", "host", "local rank", "pid", box=None)
    for each in state.workers:
        place = (
            "" if each.replica is None else each.replica,
            "spare" if each.shard is None else each.shard,
        )
        table.add_row(*map(str, (each.worker, *place, each.host, each.local_rank, each.pid)))
    console.print(table)
    for line in (*state.dropped, *deaths):
        console.print(line, soft_wrap=True)


def drain(
    job: Target,
    workers: Annotated[list[int] | None, typer.Argument(help="As `status` numbers them.")] = None,
    host: Annotated[str | None, typer.Option(help="Drain every worker on this host.")] = None,
) -> None:
    """Ask workers to hand over their state and leave after the current step, and wait for that."""
    from ntp_ext.cli.remote import Remote

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with one_line_errors():
        typer.echo(Remote(job).drain(workers or [], host))


def join(
    job: Target,
    program: Annotated[
        list[str] | None,
        typer.Argument(help="After --, the job's script and its arguments. Not for `train`."),
    ] = None,
    replica: Annotated[
        int | None, typer.Option(help="By index at launch.", show_default="one on this host")
    ] = None,
    gpu: Annotated[
        int | None, typer.Option(help="Its local rank.", show_default="the first one free")
    ] = None,
) -> None:
    """Add a worker on this host to a running job. If no replica has room, it waits as a spare."""
    from ntp_ext.cli.remote import Remote

    with relayed_console(), one_line_errors():
        remote = Remote(job)
        if not program:
            if not remote.record:
                raise ValueError("say what the worker is to run: ntp-ext join JOB -- SCRIPT ...")
            out = f"--out={Path(job).absolute()}"
            program = ["-P", "-m", "ntp_ext", "train", *remote.record.arguments(), out]
        code = remote.join(program, replica, gpu)
    raise typer.Exit(code)
