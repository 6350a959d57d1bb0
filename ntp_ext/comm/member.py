"""One worker's membership of a job, from its start to however it ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NoReturn

from ntp_ext.comm.epoch import Epoch
from ntp_ext.comm.faults import device_fault
from ntp_ext.control import EpochStore, JobStore, StoreError, StoreGroup
from ntp_ext.control.membership import FAILED, REFUSED, Event, Kind, MembershipLog
from ntp_ext.control.store import POLL_SECONDS
from ntp_ext.errors import CommunicationError, JobFailure, Refusal
from ntp_ext.native.pulse import Tripwire
from ntp_ext.plan import Place
from ntp_ext.power.site import Site

RESPAWN = 75  # the exit status that asks the supervisor for a new process (EX_TEMPFAIL)
ECHO_SECONDS = 3  # a broken connection often shows before its cause is in the log


class Role(Enum):
    SPARE = auto()  # not in the layout, so its errors are its own affair
    ON_TRIAL = auto()  # newly placed, and sent away if its first step goes wrong
    PROVEN = auto()  # started with the job, or has done a step since it was placed


class Member:
    """Follows the job's log on a thread, and interrupts the current epoch when the log says so.

    Args:
        group_id: The group that a joining worker is meant for, if any.
        tripwire: That of the pulse, if a supervisor started this worker.

    Attributes:
        worker: This process's number in the log.
        control: All workers at launch. A joiner is alone in it.
        answers_requests: Whether something will answer the log's requests between steps.
        is_stranded: Whether the job's etcd has stayed away for too long.
        step_in_flight: The step that it is in, or else 0.
        site: What NVML knows of its GPU.
    """

    def __init__(
        self,
        store: JobStore,
        worker: int,
        local_rank: int,
        timeout: float,
        group_id: int | None = None,
        tripwire: Tripwire | None = None,
    ) -> None:
        store.set_timeout(timeout)
        self.store = store
        self.worker = worker
        self.local_rank = local_rank
        self.timeout = timeout
        self.log = MembershipLog(store)
        self.place = Place(group_id)
        self.role = Role.SPARE if self.joiner else Role.PROVEN
        self.is_supervised = tripwire is not None
        self.answers_requests = self.is_stranded = False
        self.step_in_flight = 0
        self.site = Site()
        self._tripwire = tripwire or Tripwire()
        self.epoch = self._new_epoch(0)
        self.awaits_quorum = False
        self._cleanups: dict[str, Callable[[], None]] = {}
        self._news = MembershipLog(store.clone())  # the watcher's own
        self._watcher = threading.Thread(target=self._watch, name="ntp-member", daemon=True)
        self._lock = threading.Lock()
        if self.joiner:
            self.control = StoreGroup(EpochStore(JobStore.in_memory(), 0, timeout), "alone", 0, 1)
        else:
            self.control = self.group_of(range(self.log.launched), "launch")

    @property
    def is_active(self) -> bool:
        return self.role is not Role.SPARE

    @property
    def is_proven(self) -> bool:
        return self.role is Role.PROVEN

    @property
    def joiner(self) -> bool:
        return self.worker >= self.log.launched

    @property
    def changed_before(self) -> int:
        """Return the log's `changed_before` without a trip to the store."""
        return self._news.changed_before

    @property
    def is_deserted(self) -> bool:
        """Tell whether another worker has closed the job, and so will never come to this step."""
        return self._news.close is not None and self.step_in_flight > self._news.close.step

    def await_news(self) -> None:
        """Sleep until the log has grown past this epoch. Signal handlers can run meanwhile."""
        while len(self._news.events) <= self.epoch.number and self._watcher.is_alive():
            time.sleep(POLL_SECONDS)

    def enlist(self) -> None:
        """Start to follow the log, and for a joiner, ask for a place."""
        if self.joiner and not self.post("join", "joined"):
            raise JobFailure("the job has ended")
        self._watcher.start()
        atexit.register(self._at_exit)

    def post(self, kind: Kind, text: str = "", status: int = 0) -> bool:
        return self.log.post(Event(kind, self.worker, text, status, self.epoch.number))

    def next_epoch(self) -> list[int]:
        """Begin the epoch of the log as it stands, and return its workers.

        Until `quorum_reached`, any event ends it: all workers must meet on the same log.
        """
        self.epoch.abort()
        self.log.refresh()
        with self._lock:
            self.epoch = self._new_epoch(len(self.log.events))
            self.awaits_quorum = True
            outdated = len(self._news.events) > self.epoch.number
        if outdated:
            self.epoch.interrupt("the job has changed", self.store)
        return sorted(self.log.live)

    def quorum_reached(self) -> None:
        """Let only an interruption end the epoch from here on.

        It starts afresh, as a mere request may have come just too late to stop the quorum.
        """
        with self._lock:
            self.epoch = self._new_epoch(self.epoch.number)
            self.awaits_quorum = False
            outdated = self._news.interrupted_before > self.epoch.number
        if outdated:
            self.epoch.interrupt("the job has changed", self.store)

    def group_of(self, workers: Sequence[int], name: str) -> StoreGroup:
        return StoreGroup(self.epoch.store, name, workers.index(self.worker), len(workers))

    def move_to(self, place: Place) -> None:
        self.place = place
        if not place.slot:
            self.role = Role.SPARE
        elif self.role is Role.SPARE:
            self.role = Role.ON_TRIAL

    def prove(self) -> None:
        self.role = Role.PROVEN

    def set_patience(self, seconds: float) -> None:
        for store in self.store, self._news.store:
            store.set_patience(seconds)

    def strand(self) -> None:
        """Stop waiting for an etcd. Without an embedded store, the supervisor ends this process."""
        self.is_stranded = self.store.is_etcd
        self.set_patience(0)

    def on_leaving(self, name: str, cleanup: Callable[[], None]) -> None:
        """Run `cleanup` at the end. An earlier one of the same name runs now."""
        if name in self._cleanups:
            self._cleanups.pop(name)()
        self._cleanups[name] = cleanup

    def leave(self, kind: Kind, text: str = "", status: int = 0) -> None:
        """Post a last event, abort the epoch and join the watcher, which that event wakes."""
        # The watcher must not outlive the interpreter.
        atexit.unregister(self._at_exit)
        with suppress(StoreError):
            self.post(kind, text, status)
        self.epoch.abort()
        while self._cleanups:
            self._cleanups.popitem()[1]()
        if self._watcher.is_alive():
            self._watcher.join()

    def exit(self) -> None:
        """Leave in good order, as the program ends."""
        self.leave("exit" if self.is_active else "left", "exited")

    def fail(self, error: BaseException) -> None:
        """End the job, unless this worker has yet to train in it or the fault is its GPU's."""
        self.give_up(error)
        enlisted = self.worker in self.log.live  # so the others may be waiting for it
        if enlisted and not self.is_proven and not isinstance(error, JobFailure | SystemExit):
            traceback.print_exception(error)
            self._vanish(FAILED, f"failed before its first step ({error!r})")
        status = REFUSED if isinstance(error, Refusal) else FAILED
        if isinstance(error, Refusal | JobFailure):
            text = str(error)
        elif isinstance(error, CommunicationError) and (deaths := self._await_cause()):
            text = (
                f"{deaths[0]}, and only Elastic, a Trainer's steps and job.retry can survive that"
            )
        else:
            text = f"worker {self.worker} failed:\n{''.join(traceback.format_exception(error))}"
        self.leave("failed" if self.is_active else "left", text.rstrip(), status)

    def give_up(self, error: BaseException, notice: str | None = None) -> None:
        """Abort the epoch, or exit if the GPU is lost to this process: a new one on it may work.

        A `notice` goes into the log first, so that the log has the cause and not a peer's echo.
        """
        self._exit_if_lost(device_fault(error))  # before the abort, which would not end
        if notice is not None:
            self.post("regroup", notice)
        self.epoch.abort()
        self._exit_if_lost(device_fault(error) or self.epoch.stuck)

    def _exit_if_lost(self, fault: str | None) -> None:
        if fault:
            self._vanish(RESPAWN if self.site.is_usable() else FAILED, f"lost its GPU ({fault})")

    def _new_epoch(self, number: int) -> Epoch:
        return Epoch(self.store, number, self.timeout, self._tripwire)

    def _await_cause(self) -> list[str]:
        deadline = time.monotonic() + ECHO_SECONDS
        while time.monotonic() < deadline and self._watcher.is_alive():
            if deaths := self._news.deaths(self.epoch.number):
                return deaths
            time.sleep(POLL_SECONDS)
        return []

    def _vanish(self, status: int, cause: str = "") -> NoReturn:
        if cause:
            with suppress(StoreError):
                self.post("died", cause, status)
        os._exit(status)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set by an exception that nothing caught
        self.fail(error) if error else self.exit()

    def _watch(self) -> None:
        try:
            self._follow(self._news)
        except StoreError:
            self.strand()

    def _follow(self, news: MembershipLog) -> None:
        while True:
            news.wait()
            event = news.events[-1]
            with self._lock:
                epoch = self.epoch
                limit = len(news.events) if self.awaits_quorum else news.interrupted_before
            if limit > epoch.number or (event.kind == "close" and self.is_deserted):
                epoch.interrupt(str(event), news.store)
            if event.kind == "died" and event.worker == self.worker:
                self._vanish(event.status or FAILED)
            if event.kind == "stop" and not self.answers_requests:
                self._vanish(event.status)
            if news.outcome or (event.worker == self.worker and self.worker not in news.live):
                return
