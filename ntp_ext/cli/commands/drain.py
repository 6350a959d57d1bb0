"""`ntp-ext drain`."""

import signal
from typing import Annotated

import typer

from ntp_ext.cli.commands import JobArgument, StoreOption
from ntp_ext.cli.errors import one_line_errors


def drain(
    job: JobArgument,
    workers: Annotated[list[int] | None, typer.Argument(help="As `status` numbers them.")] = None,
    host: Annotated[str | None, typer.Option(help="Drain every worker on this host.")] = None,
    store: StoreOption = None,
) -> None:
    """Ask workers to hand over their state and leave after the current step, and wait for that."""
    from ntp_ext.cli.remote import Remote

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with one_line_errors():
        typer.echo(Remote(job, store).drain(workers or [], host))
