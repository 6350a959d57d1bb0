"""Writing to the store in the background, so that a step never waits for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from ntp_ext.control.store import JobStore, StoreError

PAUSE_SECONDS = 0.1  # between writes, as etcd keeps each until it is compacted


class Publisher:
    """Runs tasks on a thread with its own connection. Of each name, only the latest counts."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._tasks: dict[str, Callable[[JobStore], object]] = {}
        self._wanted, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ntp-publisher", daemon=True)

    def post(self, name: str, task: Callable[[JobStore], object]) -> None:
        self._tasks[name] = task
        self._wanted.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        with suppress(StoreError):  # the job has other ways to learn of that
            store = self._store.clone()
            while not self._closed.is_set():
                self._wanted.wait()
                self._wanted.clear()
                for name in list(self._tasks):
                    self._tasks.pop(name)(store)
                self._closed.wait(PAUSE_SECONDS)
