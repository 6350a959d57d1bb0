"""The flags of `ntp-ext train`, made from its settings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Any

import typer
from typer.core import TyperCommand

from ntp_ext.cli.training.declaration import Setting
from ntp_ext.cli.training.settings import SETTINGS


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a flag for each setting, in place of the command's `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    signature = inspect.Signature([*own, *map(_parameter, SETTINGS.values())])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


def given_flags(context: typer.Context, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the flags that are on the command line, even if with their default value."""
    return {
        name: SETTINGS[name].convert(value)
        for name, value in flags.items()
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }


class NarrowHelp(TyperCommand):
    """Lists --no-x below --x. Side by side, long names are cut short at 80 columns."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for each in self.params:  # nothing is parsed after the help
            each.opts, each.secondary_opts = ["\n".join(each.opts + each.secondary_opts)], []
        super().format_help(ctx, formatter)


def _parameter(setting: Setting) -> inspect.Parameter:
    kind, default, text, shown = setting.kind, setting.default, setting.help, setting.shown
    if setting.choices:
        text = f"{text} One of {', '.join(setting.choices)}."
    if setting.is_repeated:
        default, text = None, f"{text} May be repeated."
    if kind is bool:
        shown = shown or ("on" if default else "off")
    option = typer.Option(
        default,
        help=text,
        hidden=setting.help is None,
        show_default=shown or default is not None,
        metavar=setting.metavar,
        rich_help_panel=setting.group.capitalize(),
        readable=False,  # whatever reads the file says in one line why it cannot
    )
    hint = GenericAlias(list, kind) if setting.is_repeated else kind
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=hint | None
    )
