"""Reading `--config FILE`: TOML, with a table for each group of settings."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ntp_ext.cli.training.declaration import Setting, listed
from ntp_ext.cli.training.settings import SETTINGS
from ntp_ext.plan import Layout
from ntp_ext.textfile import read_text

KEYS = {name: each for name, each in SETTINGS.items() if each.help}
TABLES = {each.group for each in KEYS.values()}
WRITTEN_AS: dict[type, tuple[str, set[type]]] = {
    bool: ("true or false", {bool}),
    int: ("a whole number", {int}),
    float: ("a number", {int, float}),
    str: ("a string", {str}),
    Path: ("a string", {str}),
}


def read_config(path: Path) -> dict[str, Any]:
    """Give the settings that a file has, by name, as their flags would give them."""
    text, given = read_text(path), {}
    try:
        for table, key, value in _entries(tomllib.loads(text)):
            setting = _find(table, key)
            if setting.name in given:
                raise ValueError(f"[{table}] has {setting.name} twice")
            given[setting.name] = _typed(setting, key, value)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return given


def _entries(content: dict[str, Any]) -> Iterator[tuple[str | None, str, Any]]:
    """List each table, key and value. A key above the first table has None for its table."""
    for name, value in content.items():
        if isinstance(value, dict):
            if name not in TABLES:
                raise ValueError(f"unknown table {name!r}: the nearest is [{_near(name, TABLES)}]")
            yield from ((name, *entry) for entry in value.items())
        else:
            yield None, name, value


def _find(table: str | None, key: str) -> Setting:
    if not (setting := KEYS.get(key.replace("-", "_"))):
        near = KEYS[_near(key, KEYS)]
        raise ValueError(f"unknown key {key!r}: the nearest is {near.name}, in [{near.group}]")
    if setting.group != table:
        raise ValueError(f"{key} belongs in the table [{setting.group}]")
    return setting


def _near(name: str, names: Iterable[str]) -> str:
    return get_close_matches(name.lower().replace("-", "_"), names, 1, cutoff=0)[0]


def _typed(setting: Setting, key: str, value: Any) -> Any:
    """Refuse a value of another type than the setting's, and expand ~ as a shell would."""
    if setting.name == "tp" and type(value) in (list, int):
        return str(Layout.of(value))
    words, types = WRITTEN_AS[setting.kind]
    values = listed(value) if setting.is_repeated else [value]
    if not set(map(type, values)) <= types:
        words += " or a list of strings" * setting.is_repeated
        raise ValueError(f"{key} must be {words}, not {json.dumps(value, default=str)[:40]}")
    values = [os.path.expanduser(v) if type(v) is str else v for v in values]  # noqa: PTH111
    return setting.convert(values if setting.is_repeated else values[0])
