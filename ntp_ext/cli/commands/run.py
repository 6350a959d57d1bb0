"""`ntp-ext run`."""

from typing import Annotated

import typer

from ntp_ext.cli.errors import one_line_errors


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
