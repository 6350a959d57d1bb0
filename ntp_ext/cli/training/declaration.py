"""How a setting is declared: as a field of its group's dataclass, with all that is known of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, get_args, get_origin, get_type_hints

LARGEST = 1e18  # within float32 and int64


@dataclass(frozen=True)
class Setting:
    """Describes one setting, for its flag, its key in a config file and its entry in `run.json`.

    Attributes:
        group: Its table in a config file, and its panel in the help.
        kind: The type of its value, or of each if it `is_repeated`.
        help: None keeps it out of the help and of config files.
        shown: The default in words, where it is no plain value.
        fixed: A resume cannot change it. The checkpoint would override it, or the run's place in
            the data would mean something else.
        per_host: Ranks need not agree on it.
        recorded: It goes into `run.json`, and so holds for a resume and for a worker that joins.
    """

    name: str
    group: str
    kind: type
    is_repeated: bool
    default: Any
    help: str | None
    shown: str | None = None
    metavar: str | None = None
    choices: Sequence[str] = ()
    least: float | None = None
    most: float = LARGEST
    positive: bool = False
    fixed: bool = False
    per_host: bool = False
    recorded: bool = True

    def check(self, value: Any) -> None:
        """Refuse a value that is out of bounds, or none of the choices."""
        if self.choices and value not in self.choices:
            wanted = " or ".join(self.choices)
        elif self.positive and not 0 < value <= self.most:
            wanted = "positive"
        elif self.least is not None and not self.least <= value <= self.most:
            is_open = self.most == math.inf
            wanted = f"at least {self.least}" if is_open else f"from {self.least} to {self.most:g}"
        else:
            return
        raise ValueError(f"{flag(self.name)} must be {wanted}, not {value!r}")

    def convert(self, value: Any) -> Any:
        """Give a value the declared type. A repeated setting takes a list, one value or none."""
        return tuple(map(self.kind, listed(value))) if self.is_repeated else self.kind(value)


def setting(default: Any, help: str | None, **traits: Any) -> Any:
    """Declare a field of a group. `traits` are attributes of `Setting`."""
    return field(default=default, metadata={"help": help, **traits})


def declared_in(group: type) -> Iterator[Setting]:
    """List the settings of a group. Those of `PaceSettings` are in the group `pace`."""
    name, hints = group.__name__.removesuffix("Settings").lower(), get_type_hints(group)
    for each in fields(group):
        hint = hints[each.name]
        kind, is_repeated = (*get_args(hint), hint)[0], get_origin(hint) is tuple
        yield Setting(each.name, name, kind, is_repeated, each.default, **each.metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
