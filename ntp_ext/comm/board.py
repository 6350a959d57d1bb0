"""One epoch's part of the store, where a key is decided once and every wait can be ended."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, PrefixStore, Store

from ntp_ext.comm.errors import CommunicationError

VALUE, INTERRUPTED, LATE = b"v", b"i", b"l"


class Overdue(CommunicationError, TimeoutError):
    """Some rank did not come in time."""


class Board:
    """Whoever gives up on a key pins that in its place, and the first to pin wins. So either all
    ranks read a key's value or none does, whatever dies in between."""

    def __init__(self, store: Store, epoch: int, timeout: float) -> None:
        self.epoch = epoch
        self.timeout = timeout
        self.store: Any = self._part_of(store)  # torch's type stubs lack `append`
        self._awaited: list[str] = []
        self._cause: str | None = None
        self._lock = threading.Lock()

    @property
    def interrupted(self) -> bool:
        return self._cause is not None

    def pin(self, key: str, value: bytes) -> None:
        decide_once(self.store, key, VALUE + value)

    def read(self, key: str, timeout: float | None = None) -> bytes:
        """Wait for `key` to be pinned."""
        seconds = timeout or self.timeout
        with self._lock:
            self._awaited.append(key)
        try:
            if self.interrupted:
                decide_once(self.store, key, INTERRUPTED)
            self.store.wait([key], timedelta(seconds=seconds))
        except DistStoreError:
            decide_once(self.store, key, LATE)
        finally:
            with self._lock:
                self._awaited.remove(key)
        entry: bytes = self.store.get(key)
        if entry == LATE:
            raise Overdue(f"timed out after {seconds:g} s")
        if entry == INTERRUPTED:
            raise CommunicationError(self._cause or "another rank was interrupted")
        return entry[len(VALUE) :]

    def interrupt(self, cause: str, store: Store) -> None:
        """End all waits, now and later. `store` is another connection, as a wait holds its own."""
        with self._lock:
            self._cause = self._cause or cause
            awaited = list(self._awaited)
        for key in awaited:
            decide_once(self._part_of(store), key, INTERRUPTED)

    def _part_of(self, store: Store) -> Store:
        return PrefixStore(f"epoch {self.epoch}", store)


def decide_once(store: Any, key: str, value: bytes) -> bytes:
    """Set `key` unless it is set, and return what it then holds."""
    winner: bytes = store.compare_set(key, b"", value)
    if winner == value:
        store.set(key, value)  # without libuv, only this wakes the ranks that wait for it
    return winner
