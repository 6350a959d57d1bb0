"""Ranks agreeing through a store, which works before they have any communicator."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

from torch.distributed import DistStoreError, PrefixStore, Store


class Refusal(ValueError):
    """Bad input that all ranks raise together, with the same message."""


class Assembly:
    """All the ranks of a job. Each makes the same calls in the same order, from one thread."""

    def __init__(self, store: Store, rank: int, size: int, local_rank: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.timeout = timeout
        self._store = store
        self._meetings = count()
        store.set_timeout(timedelta(seconds=timeout))

    def fresh_store(self) -> Store:
        """A part of the store that no earlier call has used."""
        return PrefixStore(str(next(self._meetings)), self._store)

    def barrier(self) -> None:
        self._meet(self.fresh_store())

    def collect(self, topic: str, value: int | None) -> list[int]:
        """The values, sorted, that ranks gave under the same topic as this one."""
        store: Any = self.fresh_store()  # torch's type stubs lack `append`
        store.append(f"topic/{topic}", " " if value is None else f" {value}")
        self._meet(store)
        return sorted(map(int, store.get(f"topic/{topic}").split()))

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Refuse on all ranks unless all pass the same settings."""
        store = self.fresh_store()
        mine = {name: repr(value) for name, value in settings.items()}
        if self.rank == 0:
            store.set("settings", json.dumps(mine))
        self._wait(store, "settings", "rank 0 did not arrive")
        first = json.loads(store.get("settings"))
        differences = (
            f"ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, "
            f"rank {self.rank} has {mine.get(name, 'none')}"
            for name in first | mine
            if first.get(name) != mine.get(name)
        )
        self._meet(store, next(differences, ""))

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Refuse on all ranks if the block, which must not communicate, meets bad input on any."""
        store = self.fresh_store()
        problem = ""
        try:
            yield
        except (ValueError, OSError) as error:
            problem = str(error) or repr(error)
        self._meet(store, problem)

    def _meet(self, store: Store, problem: str = "") -> None:
        if problem:
            store.compare_set("problem", "", problem.encode(errors="backslashreplace").decode())
        if store.add("arrived", 1) == self.size:
            store.set("verdict", store.get("problem").decode() if store.check(["problem"]) else "")
        self._wait(store, "verdict", f"not all {self.size} ranks arrived")
        if verdict := store.get("verdict").decode():
            raise Refusal(verdict)

    def _wait(self, store: Store, key: str, failure: str) -> None:
        try:
            store.wait([key], timedelta(seconds=self.timeout))
        except DistStoreError as error:
            raise TimeoutError(f"{failure} within {self.timeout:g} s") from error
