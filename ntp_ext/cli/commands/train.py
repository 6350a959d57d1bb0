"""`ntp-ext train`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from ntp_ext.cli.errors import one_line_errors
from ntp_ext.cli.training.config import read_config
from ntp_ext.cli.training.flags import given_flags, with_flags
from ntp_ext.console import relayed_console


@with_flags
def train(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(
            help="TOML, with a table for each panel below. Flags override it.",
            metavar="FILE",
            show_default=False,
            readable=False,
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the inputs, show some samples, and exit.")
    ] = False,
    **flags: Any,
) -> None:
    """Train a language model on replicas of different degrees. With no flags, run a demo."""
    with nullcontext() if dry_run else relayed_console(), one_line_errors():
        given = (read_config(config) if config else {}) | given_flags(context, flags)
        if given.get("resume") and "out" not in given:
            raise ValueError("--resume needs the run's folder as --out")
        from ntp_ext.cli.training.start import complete, rehearse, start_training

        settings = complete(given)
        status = rehearse(settings) if dry_run else start_training(settings, "out" in given)
    raise typer.Exit(status)
