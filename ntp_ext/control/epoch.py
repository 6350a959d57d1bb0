"""One epoch's part of the store, where a key is decided once and every wait can be ended."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ntp_ext.control.store import POLL_SECONDS, JobStore, decide_once
from ntp_ext.errors import CommunicationError

VALUE, INTERRUPTED, LATE = b"v", b"i", b"l"


class Overdue(CommunicationError, TimeoutError):
    """Some rank did not come in time."""


class EpochStore:
    """Lets either all ranks read a key's value or none, whatever dies in between.

    Whoever gives up on a key pins that in the value's place, and the first to pin wins.
    """

    def __init__(self, store: JobStore, epoch: int, timeout: float) -> None:
        self.epoch = epoch
        self.timeout = timeout
        self.backend = self._part_of(store)
        self._is_etcd = store.is_etcd
        self._awaited: list[str] = []
        self._cause: str | None = None
        self._lock = threading.Lock()

    def pin(self, key: str, value: bytes) -> None:
        decide_once(self.backend, key, VALUE + value)

    def read(self, key: str, timeout: float | None = None) -> bytes:
        """Wait for `key` to be pinned."""
        seconds = timeout or self.timeout
        with self._lock:
            self._awaited.append(key)
        try:
            if self._cause is not None:
                decide_once(self.backend, key, INTERRUPTED)
            # torch's `get` sends a wait of its own, which will do if it lasts as long.
            if self._is_etcd or self.backend.timeout != timedelta(seconds=seconds):
                self.backend.wait([key], timedelta(seconds=seconds))
            entry: bytes = self.backend.get(key)
        except dist.DistStoreError:
            entry = decide_once(self.backend, key, LATE)
        finally:
            with self._lock:
                self._awaited.remove(key)
        if entry == LATE:
            raise Overdue(f"timed out after {seconds:g} s")
        if entry == INTERRUPTED:
            raise CommunicationError(self._cause or "another rank was interrupted")
        return entry[len(VALUE) :]

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def interrupt(self, cause: str, store: JobStore) -> None:
        """End all waits, now and later. `store` is another connection, as a wait holds its own."""
        with self._lock:
            self._cause = self._cause or cause
            awaited = list(self._awaited)
        for key in awaited:
            decide_once(self._part_of(store), key, INTERRUPTED)

    @contextmanager
    def downloading(self, takes_part: bool) -> Iterator[None]:
        """Leave the block only once no worker that takes part is in it, however long that is."""
        self.backend.add("downloads begun", int(takes_part))
        try:
            yield
        finally:
            self.backend.add("downloads ended", int(takes_part))
            while self.backend.add("downloads ended", 0) < self.backend.add("downloads begun", 0):
                if self._cause is not None:
                    raise CommunicationError("the job changed during a download")
                time.sleep(10 * POLL_SECONDS)

    def swap_progress(self, group: str, before: str, after: str, store: JobStore) -> str:
        """Replace a group's furthest known progress if it is `before`, and return what it is."""
        return str(self._part_of(store).compare_set(f"{group}/furthest", before, after).decode())

    def _part_of(self, store: JobStore) -> Any:
        return store.within(f"epoch {self.epoch}")


class GlooStore(dist.Store):
    """Lets gloo's ranks find each other. An interruption of the epoch ends their waits."""

    def __init__(self, store: EpochStore, name: str) -> None:
        super().__init__()
        self._store = store
        self._name = name

    def set(self, key: str, value: Any) -> None:
        self._store.pin(f"{self._name}/{key}", value)

    def get(self, key: str) -> bytes:
        return self._store.read(f"{self._name}/{key}")

    def wait(self, *_: Any, **__: Any) -> None:
        """Do nothing, as `get` follows and waits."""
