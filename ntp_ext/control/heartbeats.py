"""Noticing that a host has gone: the others' from the store's side, and the store's from theirs.

Silence is counted in beats that the observer itself made, so no clocks are compared, and a job
that is suspended as a whole loses no worker.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ntp_ext.control.store import FOREVER, POLL_SECONDS, JobStore

HEARTBEAT_TIMEOUT = 10.0
LEAST_TIMEOUT = 1
BEATS_PER_TIMEOUT = 10
STORE_PATIENCE = 3  # timeouts; by then the job has long gone on without this host


def check_heartbeat_timeout(seconds: float) -> None:
    if not LEAST_TIMEOUT <= seconds < math.inf:
        raise ValueError(f"the heartbeat timeout must be at least {LEAST_TIMEOUT} s, not {seconds}")


def set_heartbeat_timeout(store: JobStore, seconds: float) -> None:
    """Tell the supervisors the timeout, which only the workers get as an argument."""
    store.publish("heartbeat timeout", min(seconds, FOREVER))


def has_signed_off(store: JobStore, worker: int) -> bool:
    return bool(store.backend.check([f"signed off/{worker}"]))


class Heartbeats:
    """Sends one supervisor's beats, and counts the others'."""

    def __init__(self, store: JobStore) -> None:
        self.timeout = HEARTBEAT_TIMEOUT
        self._store, self._backend = store, store.backend
        self._told = False
        self._seen: dict[int, tuple[bytes, int]] = {}  # the last count, and for how many beats
        self._stalled = 0

    def send(self, workers: Iterable[int]) -> None:
        if not self._told and (timeout := self._store.read("heartbeat timeout")):
            self.timeout, self._told = timeout, True
        for worker in workers:
            self._backend.add(f"beat/{worker}", 1)

    def silent(self, workers: Iterable[int]) -> list[int]:
        """List the workers that have begun to beat and have stopped. Call this once a beat."""
        started = [w for w in workers if w in self._seen or self._backend.check([f"beat/{w}"])]
        counts = (
            self._backend.multi_get([f"beat/{worker}" for worker in started]) if started else []
        )
        before, self._seen = self._seen, {}
        for worker, count in zip(started, counts, strict=True):
            last, beats = before.get(worker, (b"", 0))
            self._seen[worker] = count, beats + 1 if count == last else 0
        return [worker for worker, (_, beats) in self._seen.items() if beats >= BEATS_PER_TIMEOUT]

    def sign_off(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._backend.set(f"signed off/{worker}", "")

    def await_sign_off(self, workers: Iterable[int], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for worker in workers:
            while not has_signed_off(self._store, worker):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(POLL_SECONDS)
        return True

    def progress(self) -> None:
        self._stalled = 0

    @contextmanager
    def guard(self, give_up: Callable[[], None]) -> Iterator[None]:
        """Call `give_up` from a thread if `progress` is not called for several timeouts."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(self.timeout / BEATS_PER_TIMEOUT):
                self._stalled += 1
                if self._stalled > STORE_PATIENCE * BEATS_PER_TIMEOUT:
                    give_up()

        thread = threading.Thread(target=watch, name="ntp-store-guard", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
