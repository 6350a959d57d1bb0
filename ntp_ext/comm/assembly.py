"""Ranks agreeing through a store, which works before they have any communicator."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

from torch.distributed import DistStoreError, PrefixStore, Store

from ntp_ext.comm.errors import Refusal


class Assembly:
    """All the ranks of a job. Each makes the same calls in the same order, from one thread.

    `purpose` names the caller as the user knows it, for when some ranks are somewhere else.
    """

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

    def barrier(self, purpose: str) -> None:
        self._meet(self.fresh_store(), purpose)

    def collect(self, purpose: str, topic: str, value: int | None) -> list[int]:
        """The values, sorted, that ranks gave under the same topic as this one."""
        store: Any = self.fresh_store()  # torch's type stubs lack `append`
        store.append(f"topic/{topic}", " " if value is None else f" {value}")
        self._meet(store, purpose)
        return sorted(map(int, store.get(f"topic/{topic}").split()))

    def agree(self, purpose: str, settings: Mapping[str, Any]) -> None:
        """Refuse on all ranks unless all pass the same settings."""
        self._meet(self.fresh_store(), purpose, settings)

    @contextmanager
    def all_or_none(self, purpose: str) -> Iterator[None]:
        """Refuse on all ranks if the block, which must not communicate, meets bad input on any."""
        store = self.fresh_store()
        problem = ""
        try:
            yield
        except (ValueError, OSError) as error:
            problem = str(error) or repr(error)
        self._meet(store, purpose, problem=problem)

    def _meet(
        self, store: Store, purpose: str, settings: Mapping[str, Any] = {}, problem: str = ""
    ) -> None:
        mine = {"what all ranks must call next": purpose}
        difference = self._compare(store, mine | {k: repr(v) for k, v in settings.items()})
        if problem := problem or difference:
            store.compare_set("problem", "", problem.encode(errors="backslashreplace").decode())
        if store.add("arrived", 1) == self.size:
            store.set("verdict", store.get("problem").decode() if store.check(["problem"]) else "")
        self._wait(store, "verdict", f"not all {self.size} ranks reached {purpose}")
        if verdict := store.get("verdict").decode():
            raise Refusal(verdict)

    def _compare(self, store: Store, mine: dict[str, str]) -> str:
        """The first difference from rank 0. Where there is none, only a digest is fetched."""
        digest = hashlib.sha256(json.dumps(mine, sort_keys=True).encode()).hexdigest()
        if self.rank == 0:
            store.set("settings", json.dumps(mine))
            store.set("digest", digest)
        self._wait(store, "digest", "rank 0 did not arrive")
        if store.get("digest").decode() == digest:
            return ""
        first = json.loads(store.get("settings"))
        name = next(name for name in first | mine if first.get(name) != mine.get(name))
        return (
            f"ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, "
            f"rank {self.rank} has {mine.get(name, 'none')}"
        )

    def _wait(self, store: Store, key: str, failure: str) -> None:
        try:
            store.wait([key], timedelta(seconds=self.timeout))
        except DistStoreError as error:
            raise TimeoutError(f"{failure} within {self.timeout:g} s") from error
