"""`ntp-ext join`."""

from pathlib import Path
from typing import Annotated

import typer

from ntp_ext.cli.commands import JobArgument, StoreOption
from ntp_ext.cli.errors import one_line_errors
from ntp_ext.console import relayed_console


def join(
    job: JobArgument,
    program: Annotated[
        list[str] | None,
        typer.Argument(help="After --, the job's script and its arguments. Not for `train`."),
    ] = None,
    replica: Annotated[
        int | None, typer.Option(help="By index at launch.", show_default="one on this host")
    ] = None,
    group: Annotated[
        int | None, typer.Option(help="With stages, in place of --replica: as `status` numbers it.")
    ] = None,
    gpu: Annotated[
        int | None, typer.Option(help="Its local rank.", show_default="the first one free")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Add a worker on this host to a running job. If no group has room, it waits as a spare."""
    from ntp_ext.cli.remote import Remote

    with relayed_console(), one_line_errors():
        remote = Remote(job, store)
        if not program:
            if not remote.record:
                raise ValueError("say what the worker is to run: ntp-ext join JOB -- SCRIPT ...")
            out = f"--out={Path(job).absolute()}"
            program = ["-P", "-m", "ntp_ext", "train", *remote.record.arguments(), out]
        code = remote.join(program, replica, group, gpu)
    raise typer.Exit(code)
