"""How commands fail."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from ntp_ext.errors import JobFailure


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Give bad input and a failed job their message and an exit status, and no traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        _exit(str(error), refused=isinstance(error, ValueError))
    except typer.Exit:
        raise
    except RuntimeError as error:
        # Not before, as some commands need no torch.
        from ntp_ext.control import StoreError

        if isinstance(error, StoreError):
            _exit(f"lost the job's store ({str(error).splitlines()[0]})")
        if isinstance(error, JobFailure):
            _exit(str(error))
        raise


@contextmanager
def naming_flags(context: typer.Context, **renamed: str) -> Iterator[None]:
    """Turn the arguments that pure code names, as `min_tp`, into the command's flags."""
    try:
        yield
    except ValueError as error:
        text = str(error)
        for name, own in ({name: name for name in context.params} | renamed).items():
            text = text.replace(f"`{name}`", "--" + own.replace("_", "-"))
        raise ValueError(text) from None


def _exit(text: str, refused: bool = False) -> NoReturn:
    typer.echo(f"error: {text}", err=True)
    raise typer.Exit(2 if refused else 1) from None
