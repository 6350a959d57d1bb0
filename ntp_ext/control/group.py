"""Collectives through the store, which work before the ranks have any communicator."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from ntp_ext.control.epoch import EpochStore, Overdue
from ntp_ext.control.store import decide_once
from ntp_ext.errors import Refusal

# A meeting's keys. They are short, as every rank sends them several times.
COUNT, DIGEST, RESULT, VALUES = "c", "d", "r", "v"


class Absence(Overdue):
    """The `absent` ranks did not come to a gather in time."""

    def __init__(self, purpose: str, absent: list[int], cause: Overdue) -> None:
        super().__init__(f"ranks {absent} did not reach {purpose}: {cause}")
        self.absent = absent


class StoreGroup:
    """Lets some ranks of an epoch meet. Each makes the same calls in order, from one thread.

    A meeting succeeds for all of them or for none. `purpose` names the caller as the user knows
    it, for when some ranks are somewhere else.

    Attributes:
        attended: How many meetings this rank has come to, at which it waits for the others.
        purpose: That of the last one.
    """

    def __init__(self, store: EpochStore, name: str, rank: int, size: int) -> None:
        self.store = store
        self.name = name
        self.rank = rank
        self.size = size
        self.attended, self.purpose = 0, ""
        self._meetings = (f"{name}/{number}" for number in count())
        self._spent: list[str] = []  # keys that a slower rank may have yet to read

    def barrier(self, purpose: str) -> None:
        self._meet(next(self._meetings), purpose)

    def gather(self, purpose: str, value: object, timeout: float | None = None) -> list[Any]:
        """Return every rank's value, through JSON."""
        values: list[Any] = self.reduce(purpose, value, list, timeout)[0]
        return values

    def reduce(
        self,
        purpose: str,
        value: object,
        summarize: Callable[[list[Any]], object],
        timeout: float | None = None,
    ) -> tuple[Any, Callable[[], list[Any]]]:
        """Return what the last rank to come makes of all values, and a way to fetch those."""
        meeting, backend = next(self._meetings), self.store.backend

        def present() -> dict[int, Any]:
            return dict(map(json.loads, backend.get(f"{meeting}/{VALUES}").splitlines()))

        def fetch() -> list[Any]:
            return _unpack(backend.get(f"{meeting}/packed"))

        self._attend(purpose)
        backend.append(f"{meeting}/{VALUES}", _to_json([self.rank, value]) + b"\n")
        if self._is_last(meeting, VALUES, "packed"):
            values = [value for _, value in sorted(present().items())]
            backend.set(f"{meeting}/packed", _pack(values))  # a fraction of their size
            self.store.pin(f"{meeting}/{RESULT}", _pack(summarize(values)))
        try:
            return _unpack(self.store.read(f"{meeting}/{RESULT}", timeout)), fetch
        except Overdue as error:
            raise Absence(
                purpose, sorted(set(range(self.size)) - present().keys()), error
            ) from None

    def broadcast(self, value: object, root: int = 0) -> Any:
        """Return the value of `root`, through JSON."""
        return self.offer(value, root)()

    def offer(self, value: object, root: int) -> Callable[[], Any]:
        """Give a way to fetch the value of `root`, for those ranks that need it."""
        self._spent.append(key := f"{next(self._meetings)}/{RESULT}")
        if self.rank == root:
            self.store.pin(key, _pack(value))
        return lambda: _unpack(self.store.read(key))

    def agree(self, purpose: str, settings: Mapping[str, Any]) -> None:
        """Refuse on all ranks unless all pass the same settings."""
        self._meet(next(self._meetings), purpose, settings)

    @contextmanager
    def all_or_none(self, purpose: str) -> Iterator[None]:
        """Refuse on all ranks if the block, which must not communicate, meets bad input on any."""
        meeting, problem = next(self._meetings), ""
        try:
            yield
        except (ValueError, OSError) as error:
            problem = str(error) or repr(error)
        self._meet(meeting, purpose, problem=problem)

    def part(self, ranks: Sequence[int]) -> StoreGroup:
        """Split into smaller groups. Every rank calls this, with the ranks of its own."""
        name = f"{next(self._meetings)}/{ranks[0]}"
        return StoreGroup(self.store, name, ranks.index(self.rank), len(ranks))

    def _attend(self, purpose: str) -> None:
        self.purpose = purpose
        self.attended += 1

    def _is_last(self, meeting: str, *keys: str) -> bool:
        """Arrive at a meeting. The last to do so deletes the earlier ones, which all have left."""
        spent, self._spent = self._spent, [f"{meeting}/{k}" for k in (COUNT, RESULT, *keys)]
        if self.store.backend.add(f"{meeting}/{COUNT}", 1) < self.size:
            return False
        for key in spent:
            self.store.backend.delete_key(key)
        return True

    def _meet(
        self, meeting: str, purpose: str, settings: Mapping[str, Any] = {}, problem: str = ""
    ) -> None:
        self._attend(purpose)
        backend, key = self.store.backend, f"{meeting}/problem"
        mine = {"what all ranks must call next": purpose}
        try:
            difference = self._compare(meeting, mine | {k: repr(v) for k, v in settings.items()})
            if problem := problem or difference:
                decide_once(backend, key, problem.encode(errors="backslashreplace"))
            if self._is_last(meeting, "settings", DIGEST):
                verdict = backend.get(key) if backend.check([key]) else b""
                self.store.pin(f"{meeting}/{RESULT}", verdict)
            verdict = self.store.read(f"{meeting}/{RESULT}")
        except Overdue as error:
            raise Overdue(f"not all {self.size} ranks reached {purpose}: {error}") from None
        if verdict:
            self._spent.append(key)
            raise Refusal(verdict.decode())

    def _compare(self, meeting: str, mine: dict[str, str]) -> str:
        """Name the first difference from rank 0. Where there is none, only a digest is fetched."""
        digest = hashlib.sha256(json.dumps(mine, sort_keys=True).encode()).digest()[:16]
        if self.rank == 0:
            self.store.backend.set(f"{meeting}/settings", json.dumps(mine))
            self.store.pin(f"{meeting}/{DIGEST}", digest)
        if self.store.read(f"{meeting}/{DIGEST}") == digest:
            return ""
        first = json.loads(self.store.backend.get(f"{meeting}/settings"))
        name = next(name for name in first | mine if first.get(name) != mine.get(name))
        return (
            f"ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, "
            f"rank {self.rank} has {mine.get(name, 'none')}"
        )


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _pack(value: object) -> bytes:
    return zlib.compress(_to_json(value))  # as many ranks fetch it


def _unpack(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))
