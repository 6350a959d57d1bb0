"""`ntp-ext run`."""

from typing import Annotated

import typer

import ntp_ext
from ntp_ext.cli.errors import one_line_errors
from ntp_ext.integrations.nvrx import supervise as supervise_for_nvrx


def run(
    program: Annotated[list[str], typer.Argument(help="SCRIPT or -m MODULE, and its arguments.")],
    store: Annotated[str | None, typer.Option(help="An etcd: etcd://HOST:PORT,...")] = None,
    nvrx: Annotated[
        bool, typer.Option("--nvrx", help="Send heartbeats to NVRx's ft_launcher.")
    ] = False,
) -> None:
    """Supervise a program from its first line: torchrun ... -m ntp_ext run SCRIPT."""
    with one_line_errors():
        code = (supervise_for_nvrx if nvrx else ntp_ext.supervise)(program, store)
    raise typer.Exit(code)
