"""The `ntp-ext` command. Commands import torch only when they run, so that `--help` is quick."""

from typing import Annotated

import typer

from ntp_ext import __version__
from ntp_ext.cli.commands import power
from ntp_ext.cli.commands.doctor import doctor
from ntp_ext.cli.commands.drain import drain
from ntp_ext.cli.commands.export import export
from ntp_ext.cli.commands.join import join
from ntp_ext.cli.commands.plan import plan
from ntp_ext.cli.commands.report import report
from ntp_ext.cli.commands.run import run
from ntp_ext.cli.commands.simulate import simulate
from ntp_ext.cli.commands.status import status
from ntp_ext.cli.commands.train import train
from ntp_ext.cli.training.flags import NarrowHelp


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"ntp-ext {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app = typer.Typer(
        help="Nonuniform tensor parallelism for PyTorch.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    app.command(cls=NarrowHelp)(train)
    app.command(
        context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
    )(run)
    for command in status, drain, join, export, plan, simulate, report, doctor:
        app.command()(command)
    app.add_typer(power.app, name="power")
    app(prog_name="ntp-ext")
