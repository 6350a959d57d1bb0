"""What a run of `ntp-ext train` began with, and whether a resume may go on with it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ntp_ext.cli.training.settings import FILES, Settings, flag
from ntp_ext.control import Address, JobStore

# The checkpoint would override these, or its place in the data would mean something else.
FIXED = (
    *("global_batch", "seq_len", "shuffle", "seed"),
    *("optimizer", "lr", "weight_decay", "decay_norms_and_biases"),
)
IMPLIED = {"token_rules": 1, "decay_norms_and_biases": True}  # by a record that lacks them


@dataclass(frozen=True)
class Record:
    """The content of `run.json`. Each checkpoint has a copy, without the job's address.

    Attributes:
        layout: At the latest launch.
        token: Tells that launch's job from a later one at the same address.
    """

    flags: dict[str, Any]
    data_checksum: list[int]
    layout: str
    address: dict[str, Any] = field(default_factory=dict)
    token: str = ""

    @classmethod
    def of(cls, content: dict[str, Any]) -> Record:
        """Raise LookupError or TypeError if `content` is not that of a record."""
        record = cls(**content | {"flags": IMPLIED | content["flags"]})
        if missing := {*FIXED, "data"} - record.flags.keys():
            raise KeyError(missing)
        if record.token:
            Address(**record.address)
        return record

    def note(self) -> str:
        """Give the text for a checkpoint."""
        return json.dumps({name: vars(self)[name] for name in ("flags", "data_checksum", "layout")})

    def find_job(self) -> JobStore | None:
        store = Address(**self.address).probe() if self.token else None
        return store if store and store.has_mark(self.token) else None

    def check_flags(self, settings: Settings, place: Path) -> None:
        for name in FIXED:
            if (before := self.flags[name]) != (now := getattr(settings, name)):
                raise changed_flag(place, name, before, now)

    def check_data(self, checksum: Sequence[int]) -> None:
        if list(checksum) != self.data_checksum:
            source = ", ".join(_listed(self.flags["data"])) or "the demo's text"
            raise ValueError(f"the data or the tokenizer is not what the run began with ({source})")

    def complete(self, settings: Settings, omitted: Callable[[str], bool]) -> Settings:
        """A resume has the run's own flags, but for those that it is given, and the layout."""
        names = {field.name for field in fields(settings)} - {"tp"}
        own = {name: value for name, value in self.flags.items() if name in names and omitted(name)}
        own |= {name: tuple(map(Path, _listed(own[name]))) for name in FILES if name in own}
        own["revision"] = self._revision(settings, omitted)
        return replace(settings, **own)

    def arguments(self) -> list[str]:
        return [
            flag(name if value else f"no_{name}")
            if type(value) is bool
            else f"{flag(name)}={value}"
            for name, values in self.flags.items()
            for value in _listed(values)
        ]

    def _revision(self, settings: Settings, omitted: Callable[[str], bool]) -> str | None:
        """The commit that the run began with, wherever its branch has moved since."""
        commit, given = self.flags.get("revision"), settings.revision
        if not commit or not (omitted("model") or settings.model == self.flags["model"]):
            return given
        if given and re.fullmatch("[0-9a-f]{7,40}", given) and not commit.startswith(given):
            raise ValueError(f"the run has --revision {commit}, and cannot go on with {given}")
        return str(commit)


def changed_flag(place: Path, name: str, before: object, now: object) -> ValueError:
    return ValueError(
        f"the run in {place} has {flag(name)} {before}, and cannot go on with {now}: "
        "resume it with the flags that it began with"
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
