"""Who is in a job: an append-only log in the store, and what it adds up to."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from datetime import timedelta
from typing import Literal

from torch.distributed import DistStoreError

from ntp_ext.control.store import FOREVER, JobStore, decide_once

Kind = Literal["join", "drain", "stop", "regroup", "died", "left", "close", "exit", "end", "failed"]

REQUESTS = "join", "drain", "stop"  # wait for the end of a step
INTERRUPTIONS = "regroup", "died", "end", "failed"  # end the epoch at once
FAILED, REFUSED = 1, 2  # exit statuses


@dataclass(frozen=True)
class Event:
    """Records one change of membership, or a request for one.

    | kind | meaning |
    |---|---|
    | join | a new `worker` is ready for a place |
    | drain | `worker` is asked to leave; with a `status`, it will not take no for an answer |
    | stop | the job is to save and exit with `status` |
    | regroup | `worker` has given up on `epoch` |
    | died | `worker` is excluded; with a `status`, it said so itself and is exiting |
    | left | `worker` has handed over its state and gone |
    | close | `worker` is the first to close the job, after `step` |
    | exit | the interpreter of `worker` is exiting |
    | end | the job is complete |
    | failed | the job is over, with `status` |
    """

    kind: Kind
    worker: int | None = None
    text: str = ""
    status: int = 0
    epoch: int = 0
    step: int = 0
    time: float = 0.0  # when it was posted, by that host's clock

    def __str__(self) -> str:
        return self.text if self.worker is None else f"worker {self.worker} {self.text}"


class MembershipLog:
    """Keeps one reader's copy of the log.

    Workers are numbered for good: by rank at launch, then as they join.
    """

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.launched = store.launched()
        self._backend = store.backend
        self.events: list[Event] = []
        self.live = set(range(self.launched))
        self.known = set(self.live)
        self.exited: set[int] = set()
        self.excluded: dict[int, Event] = {}
        self.stop: Event | None = None
        self.close: Event | None = None
        self.outcome: Event | None = None
        self.interrupted_before = 0  # every epoch with a lower number is over
        self.changed_before = 0  # likewise, has a request or a death to answer

    def refresh(self) -> None:
        while self._backend.check([self._next_key]):
            self._apply(self._backend.get(self._next_key))

    def wait(self) -> None:
        """Block until the log has grown. The store wakes its readers, so waiting is free."""
        while True:
            with suppress(DistStoreError):
                self._backend.wait([self._next_key], timedelta(seconds=FOREVER))
                break
        self._apply(self._backend.get(self._next_key))

    def post(self, event: Event) -> bool:
        """Append `event` if it still means something. An excluded worker can append nothing."""
        self.refresh()
        entry = json.dumps(astuple(replace(event, time=round(time.time(), 3)))).encode()
        while self._admits(event):
            winner = decide_once(self._backend, self._next_key, entry)
            self._apply(winner)
            if winner == entry:
                return True
        return False

    def deaths(self, since: int = 0) -> list[str]:
        return [str(event) for event in self.events[since:] if event.kind == "died"]

    @property
    def _next_key(self) -> str:
        return f"log/{len(self.events)}"

    def _admits(self, event: Event) -> bool:
        if self.outcome:
            return False
        if event.kind == "join":
            return True
        if event.kind in ("stop", "drain") and self.stop:
            return False
        if event.kind == "close" and self.close:
            return False
        if event.kind == "regroup" and self.interrupted_before > event.epoch:
            return False
        return event.worker is None or event.worker in self.live

    def _apply(self, entry: bytes) -> None:
        event = Event(*json.loads(entry))
        self.events.append(event)
        if event.worker is not None:
            if event.kind == "join":
                self.live.add(event.worker)
                self.known.add(event.worker)
            if event.kind in ("died", "left", "exit"):
                self.live.discard(event.worker)
            if event.kind == "exit":
                self.exited.add(event.worker)
            if event.kind == "died":
                self.excluded[event.worker] = event
        if event.kind == "stop":
            self.stop = event
        if event.kind == "close":
            self.close = event
        if event.kind in ("end", "failed"):
            self.outcome = event
        if event.kind in INTERRUPTIONS:
            self.interrupted_before = len(self.events)
        if event.kind in (*REQUESTS, "died"):
            self.changed_before = len(self.events)
