"""`ntp-ext run`."""

from typing import Annotated

import typer

from ntp_ext.cli.errors import one_line_errors


def run(
    program: Annotated[list[str], typer.Argument(help="SCRIPT or -m MODULE, and its arguments.")],
    store: Annotated[str | None, typer.Option(help="An etcd: etcd://HOST:PORT,...")] = None,
) -> None:
    """Supervise a program from its first line: torchrun ... -m ntp_ext run SCRIPT."""
    from ntp_ext.control.etcd import parse_url
    from ntp_ext.launch.torchrun import has_launcher, supervise_rank

    with one_line_errors():
        if not has_launcher():
            raise ValueError("start this with torchrun: torchrun ... -m ntp_ext run SCRIPT")
        if store is not None:
            parse_url(store)
        code = supervise_rank(program, store)
    raise typer.Exit(code)
