"""Noticing that a host has gone: another worker's, or the store's.

Silence is counted in beats that the observer itself made, so no clocks are compared, and a job
that is suspended as a whole loses no worker. An embedded store's host watches all the others.
With an etcd each supervisor watches the next worker, and all of them once that one falters.
"""

from __future__ import annotations

import math
import threading
import time
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager

from ntp_ext.control.membership import MembershipLog
from ntp_ext.control.store import FOREVER, POLL_SECONDS, JobStore

HEARTBEAT_TIMEOUT = 10.0
LEAST_TIMEOUT = 1
LEAST_ETCD_TIMEOUT = 3  # a beat takes 2 s to give up on a member that has frozen
BEATS_PER_TIMEOUT = 10
SUSPICIOUS_BEATS = 3
RENEWAL_SECONDS = 600  # of the lease of the job's keys
STORE_PATIENCE = 3  # timeouts; by then the job has long gone on without this host


def check_heartbeat_timeout(seconds: float) -> None:
    if not LEAST_TIMEOUT <= seconds < math.inf:
        raise ValueError(f"the heartbeat timeout must be at least {LEAST_TIMEOUT} s, not {seconds}")


def set_heartbeat_timeout(store: JobStore, seconds: float) -> None:
    """Tell the supervisors the timeout, which only the workers get as an argument."""
    least = LEAST_ETCD_TIMEOUT if store.is_etcd else LEAST_TIMEOUT
    store.publish("heartbeat timeout", min(max(seconds, least), FOREVER))


def patience_for(heartbeat_timeout: float) -> float:
    """Give the seconds for which an etcd may be away. It needs some to elect a leader."""
    return max(STORE_PATIENCE * heartbeat_timeout, 10)


def is_beating(store: JobStore) -> bool:
    """Tell whether a job is alive. The keys of one that was killed whole stay for a while."""
    log, observer = MembershipLog(store), Heartbeats(store)
    log.refresh()
    timeout = store.read("heartbeat timeout") or HEARTBEAT_TIMEOUT
    deadline, first = time.monotonic() + timeout, observer.counts(log.live)
    while first and not log.outcome and time.monotonic() < deadline:
        if observer.counts(log.live) != first:
            return True
        time.sleep(10 * POLL_SECONDS)
    return False


def has_signed_off(store: JobStore, worker: int) -> bool:
    return bool(store.backend.check([f"signed off/{worker}"]))


class Heartbeats:
    """Sends one supervisor's beats, and counts the others'."""

    def __init__(self, store: JobStore) -> None:
        self.timeout = HEARTBEAT_TIMEOUT
        self._store, self._backend = store, store.backend
        self._told = False
        self._seen: dict[int, tuple[bytes, int]] = {}  # the last count, and for how many beats
        self._started: set[int] = set()
        self._is_suspicious = False
        self._beats = self._stalled = 0
        self._renewed = time.monotonic()

    def send(self, workers: Iterable[int]) -> None:
        if not self._told and (timeout := self._store.read("heartbeat timeout")):
            self.timeout, self._told = timeout, True
            self._store.set_patience(patience_for(timeout))
        if time.monotonic() > self._renewed + RENEWAL_SECONDS:
            self._store.keep_alive()
            self._renewed = time.monotonic()
        self._beats += 1
        for worker in workers:
            self._backend.set(f"beat/{worker}", str(self._beats))

    def watched(self, own: Iterable[int], others: Set[int]) -> Set[int]:
        """Choose whom to watch where no host watches all: the next after each of one's `own`."""
        if self._is_suspicious or not others:  # a whole host or rack may have gone with it
            return others
        ring = sorted(others)
        return {ring[bisect(ring, worker) % len(ring)] for worker in own}

    def counts(self, workers: Set[int]) -> dict[int, bytes]:
        """Read the count of beats of each of `workers` that has begun."""
        if new := workers - self._started:
            have_all = self._backend.check([f"beat/{worker}" for worker in new])
            self._started |= {w for w in new if have_all or self._backend.check([f"beat/{w}"])}
        started = sorted(workers & self._started)
        counts = self._backend.multi_get([f"beat/{w}" for w in started]) if started else []
        return dict(zip(started, counts, strict=True))

    def silent(self, workers: Set[int]) -> list[int]:
        """List the workers that have begun to beat and have stopped. Call this once a beat."""
        counts = self.counts(workers)
        before, self._seen = self._seen, {}
        for worker, count in counts.items():
            last, beats = before.get(worker, (b"", 0))
            self._seen[worker] = count, beats + 1 if count == last else 0
        longest = max((beats for _, beats in self._seen.values()), default=0)
        self._is_suspicious = longest >= SUSPICIOUS_BEATS or len(counts) < len(workers)
        return [worker for worker, (_, beats) in self._seen.items() if beats >= BEATS_PER_TIMEOUT]

    def sign_off(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._backend.set(f"signed off/{worker}", "")

    def await_sign_off(self, workers: Iterable[int], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for worker in workers:
            while not has_signed_off(self._store, worker):
                self._store.require()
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
