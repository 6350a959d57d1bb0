"""How commands fail."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Bad input and a failed job get their message and an exit status, and no traceback."""
    from torch.distributed import DistError

    from ntp_ext.comm import JobFailure
    from ntp_ext.comm.roster import FAILED, REFUSED

    try:
        yield
    except (ValueError, OSError, JobFailure, DistError) as error:
        text = str(error)
        if isinstance(error, DistError):
            text = f"lost the job's store ({text.splitlines()[0]})"
        typer.echo(f"error: {text}", err=True)
        raise typer.Exit(REFUSED if isinstance(error, ValueError) else FAILED) from None
