"""What a run of `ntp-ext train` began with, and whether a resume may go on with it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ntp_ext.cli.training.declaration import flag, listed
from ntp_ext.cli.training.settings import SETTINGS, Settings
from ntp_ext.control import Address, JobStore

FIXED = [name for name, each in SETTINGS.items() if each.fixed]
# By a record that lacks them.
IMPLIED = {"token_rules": 1, "decay_norms_and_biases": True, "global_tokens": None}
IMPLIED |= dict.fromkeys(("lora", "lora_alpha", "lora_targets"))


@dataclass(frozen=True)
class Record:
    """Holds the content of `run.json`. Each checkpoint has a copy, without the job's address.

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
        """Make a record from its JSON, or raise LookupError or TypeError."""
        record = cls(**content | {"flags": IMPLIED | content["flags"]})
        if missing := {*FIXED, "data"} - record.flags.keys():
            raise KeyError(missing)
        if record.token:
            Address(**record.address)
        return record

    def note(self) -> str:
        """Give the text for a checkpoint."""
        return json.dumps({name: vars(self)[name] for name in ("flags", "data_checksum", "layout")})

    def find_job(self, etcd: str | None = None) -> JobStore | None:
        """Connect to the run's job if it is going, in `etcd` if it has one and that has moved."""
        if not self.token:
            return None
        address = Address(**self.address)
        store = replace(address, etcd=address.etcd and (etcd or address.etcd)).probe()
        return store if store and store.has_mark(self.token) else None

    def check_flags(self, settings: Settings, place: Path) -> None:
        for name in FIXED:
            if (before := self.flags[name]) != (now := getattr(settings, name)):
                raise changed_flag(place, name, before, now)

    def check_data(self, checksum: Sequence[int]) -> None:
        if list(checksum) != self.data_checksum:
            source = ", ".join(listed(self.flags["data"])) or "the demo's text"
            raise ValueError(f"the data or the tokenizer is not what the run began with ({source})")

    def complete(self, given: Mapping[str, Any]) -> Settings:
        """Give a resume the run's own flags, but for those that it is given, and the layout."""
        own = {
            name: SETTINGS[name].convert(value) if SETTINGS[name].is_repeated else value
            for name, value in self.flags.items()
            if name in SETTINGS and name != "tp" and not (name == "pp" and "tp" in given)
        }
        return replace(Settings.of(given, **own), revision=self._revision(given))

    def arguments(self) -> list[str]:
        """Spell the flags as a command line, for a worker that joins."""
        return [
            flag(name if value else f"no_{name}")
            if type(value) is bool
            else f"{flag(name)}={value}"
            for name, values in self.flags.items()
            for value in listed(values)
        ]

    def _revision(self, given: Mapping[str, Any]) -> str | None:
        """Give the commit that the run began with, wherever its branch has moved since."""
        commit, asked = self.flags.get("revision"), given.get("revision")
        if not commit or ("model" in given and given["model"] != self.flags["model"]):
            return asked
        if asked and re.fullmatch("[0-9a-f]{7,40}", asked) and not commit.startswith(asked):
            raise ValueError(f"the run has --revision {commit}, and cannot go on with {asked}")
        return str(commit)


def changed_flag(place: Path, name: str, before: object, now: object) -> ValueError:
    return ValueError(
        f"the run in {place} has {flag(name)} {before}, and cannot go on with {now}: "
        "resume it with the flags that it began with"
    )
