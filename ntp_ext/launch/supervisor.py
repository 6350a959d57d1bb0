"""The parent of some workers, which tells the job of their deaths and outlives them.

torchrun ends every process when one dies, so what it starts has to be a supervisor.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Protocol

from ntp_ext.comm import JobFailure, Refusal
from ntp_ext.comm.member import RESPAWN
from ntp_ext.control import JobStore, Status, StoreError
from ntp_ext.control.etcd import LeaseGone
from ntp_ext.control.heartbeats import BEATS_PER_TIMEOUT, Heartbeats
from ntp_ext.control.membership import FAILED, REFUSED, Event, MembershipLog
from ntp_ext.launch.power import restore_power
from ntp_ext.launch.progress import ProgressWatch
from ntp_ext.launch.worker import STOP_SIGNALS, WorkerSpec
from ntp_ext.native.pulse import EPOCH

TICK_SECONDS = 0.05
LONGEST_TICK = 0.5  # any more is this process's own pause, and counts against no worker
MAX_RESPAWNS = 3
DEFERENCE_SECONDS = 3  # for the first host to say that it will be the last to go


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> object: ...


@dataclass
class _Child:
    spec: WorkerSpec
    process: Process
    pulse: socket.socket
    respawns: int
    silence: float | None = None  # None until its first pulse, as imports may take any time
    hung_up: bool = False
    told: int = 0  # that the epochs before this one are over


class Supervisor:
    """Starts some workers, watches their pulses and posts their deaths.

    Args:
        spawn: Starts a worker, with the socket that it is to send its pulse on.
        has_store: The store lives and dies with this process or its host, or this process is the
            job's only launcher. So it watches all others, and a signal to it stops the job, where
            elsewhere it drains.
        grace: Seconds that workers get to exit by themselves once the job has failed.
        on_progress: Called at each beat that finds the job further on.

    Attributes:
        is_last: Whether it has seen the other supervisors off, and so is to `clean_up`.
    """

    def __init__(
        self,
        store: JobStore,
        spawn: Callable[[WorkerSpec, socket.socket], Process],
        has_store: bool,
        grace: float,
        on_progress: Callable[[], object] | None = None,
    ) -> None:
        self.log = MembershipLog(store)
        self.heartbeats = Heartbeats(store)
        self.is_last = False
        self._spawn = spawn
        self._has_store = has_store
        self._grace = grace
        self._progress = ProgressWatch(self.log, on_progress) if on_progress else None
        self._children: list[_Child] = []
        self._workers: set[int] = set()
        self._killed: list[Process] = []
        self._statuses: list[int] = []
        self._signals: list[int] = []
        self._answered = False
        self._all_have_lowered = False  # their power limits, on every host
        self._stays = False  # until the job ends, as torchrun takes an early exit for its end

    def run(self, specs: Sequence[WorkerSpec]) -> int:
        """Return the status to exit with, or raise why the job failed. No worker outlives this."""
        self._stays = specs[0].worker < self.log.launched
        if self._stays:  # an earlier job may have been killed with a GPU at its minimum
            restore_power(lower_only=True)
        try:
            with self._catching_signals():
                for each in specs:
                    self._start(each, respawns=0)
                # A call to an etcd gives up by itself.
                is_etcd = self.log.store.is_etcd
                with nullcontext() if is_etcd else self.heartbeats.guard(self._abandon):
                    self._watch()
                    try:
                        return self._verdict()
                    finally:
                        self._sign_off()
        except StoreError as error:
            raise JobFailure(_store_lost(error)) from None
        finally:
            self._end_workers()
            restore_power(lower_only=not self._all_have_lowered)

    def clean_up(self) -> None:
        with suppress(StoreError):
            if self.is_last:
                self.log.store.delete()

    @property
    def is_drained(self) -> bool:
        return self._answered and not self._has_store

    def _end_workers(self) -> None:
        for child in list(self._children):
            self._kill(child)
        for process in self._killed:
            process.wait()

    def _start(self, spec: WorkerSpec, respawns: int) -> None:
        self._workers.add(spec.worker)
        ours, theirs = socket.socketpair()
        with theirs:
            self._children.append(_Child(spec, self._spawn(spec, theirs), ours, respawns))

    def _watch(self) -> None:
        last, since_beat, since_failure = time.monotonic(), float("inf"), 0.0
        while not self._is_over() and len(self._signals) < 2 and since_failure <= self._grace:
            pulses = select.poll()
            for child in self._children:
                if not child.hung_up:
                    pulses.register(child.pulse, select.POLLIN)
            dying = any(child.hung_up for child in self._children)
            ready = {fd for fd, _ in pulses.poll(1000 * TICK_SECONDS / (10 if dying else 1))}
            now = time.monotonic()
            elapsed, last = min(now - last, LONGEST_TICK), now
            for child in list(self._children):
                self._inspect(child, elapsed, child.pulse.fileno() in ready)
            if self._signals and not self._answered:
                self._answer_signal()
            since_beat += elapsed
            if since_beat >= self.heartbeats.timeout / BEATS_PER_TIMEOUT:
                try:
                    self._beat()
                except StoreError as error:
                    # While an etcd is away, workers can still save, or else find that they are out.
                    is_away = self.log.store.is_etcd and not isinstance(error, LeaseGone)
                    if not (is_away and self._children):
                        raise
                since_beat = 0.0
            if self.log.outcome and self.log.outcome.kind == "failed":
                since_failure += elapsed
            self.heartbeats.progress()

    def _inspect(self, child: _Child, elapsed: float, readable: bool) -> None:
        if child.silence is not None:
            child.silence += elapsed
        if readable:
            child.silence, child.hung_up = 0.0, True
            with suppress(ConnectionResetError):  # it died with our news unread
                child.hung_up = not child.pulse.recv(1 << 16)
        if child.told < self.log.interrupted_before:
            # Its own watcher needs the GIL, which a launch behind a stuck collective may hold.
            child.told = self.log.interrupted_before
            with suppress(OSError):
                child.pulse.send(EPOCH.pack(child.told), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        worker, timeout = child.spec.worker, self.heartbeats.timeout
        if (status := child.process.poll()) is not None:
            self._children.remove(child)
            child.pulse.close()
            self._handle_exit(child, status)
        elif (child.silence or 0) > timeout:
            self._kill(child)
            self._handle_exit(
                child, -signal.SIGKILL, f"froze: it gave no sign of life for {timeout:g} s"
            )
        elif (death := self.log.excluded.get(worker)) and not death.status:
            self._kill(child)
            self._statuses += [] if self._stays else [FAILED]

    def _handle_exit(self, child: _Child, status: int, cause: str = "") -> None:
        log, worker = self.log, child.spec.worker
        cause = cause or _cause_of_exit(status)
        # As from a parser of arguments, before the worker could tell the job itself.
        if status == REFUSED and self._stays and not (log.outcome or self._has_begun_training()):
            log.post(Event("failed", None, f"worker {worker} {cause}", REFUSED))
        if not log.outcome:
            log.post(Event("died", worker, f"(pid {child.process.pid}) {cause}"))
        if worker in log.exited and status:
            log.post(Event("failed", None, f"worker {worker} {cause}", FAILED))
        if status == RESPAWN and worker in log.excluded and child.respawns < MAX_RESPAWNS:
            if not log.outcome and not self._signals:
                group_id = self._group_of(worker)
                spec = replace(child.spec, worker=log.store.new_worker(), group_id=group_id)
                self._start(spec, child.respawns + 1)
        elif not self._stays or (worker in log.live | log.exited):
            self._statuses.append(status)

    def _kill(self, child: _Child) -> None:
        child.process.kill()
        child.pulse.close()
        self._children.remove(child)
        self._killed.append(child.process)

    def _beat(self) -> None:
        log = self.log
        if not log.outcome:  # past that, the store may be gone
            own = {child.spec.worker for child in self._children}
            self.heartbeats.send(own)
            log.refresh()
            watched: Set[int] = log.live - own
            if not self._has_store:
                is_etcd = log.store.is_etcd
                watched = self.heartbeats.watched(self._workers, watched) if is_etcd else set()
            for worker in self.heartbeats.silent(watched):
                cause = f"went silent with its host or supervisor for {self.heartbeats.timeout:g} s"
                log.post(Event("died", worker, cause))
        if log.outcome or not log.live:
            self._kill_unjoined()
        if self._progress:
            self._progress.look()

    def _kill_unjoined(self) -> None:
        for child in list(self._children):
            if child.spec.worker not in self.log.known:
                self._kill(child)

    def _answer_signal(self) -> None:
        number, self._answered = self._signals[0], True
        text, status = f"got {signal.Signals(number).name}", 128 + number
        if not (self._children or self.log.outcome):
            self.log.refresh()  # a launcher signals when the last worker dies, and that is no stop
        if self.log.outcome:
            self._signals.append(number)  # there is nothing left to save
        elif self._has_store and self.log.live:
            self.log.post(Event("stop", None, f"the job {text}", status))
        else:
            for child in self._children:
                self.log.post(Event("drain", child.spec.worker, text, status))
        self._kill_unjoined()

    def _is_over(self) -> bool:
        if self._children:
            return False
        dismissed = not self._stays or self.is_drained
        return dismissed or bool(self.log.outcome) or not self.log.live

    def _verdict(self) -> int:
        log = self.log
        outcome = log.outcome
        if (
            outcome
            and outcome.kind == "failed"
            and not (log.stop and not self._has_begun_training())
        ):
            raise (Refusal if outcome.status == REFUSED else JobFailure)(outcome.text)
        if len(self._signals) > 1:
            if not outcome:
                print("interrupted again: exiting without a save", file=sys.stderr, flush=True)
            return 128 + self._signals[0]
        if log.stop:
            return log.stop.status
        if self._stays and not outcome and not log.live:
            deaths = log.deaths(status.epoch if (status := Status.read(log.store)) else 0)
            if deaths or not log.exited:
                raise JobFailure("; ".join([*deaths, "the job did not recover from that"]))
        return next((128 - s if s < 0 else s for s in self._statuses if s), 0)

    def _sign_off(self) -> None:
        """Mark this host as done, and wait for the others where that matters.

        The store must stay until the other supervisors know how the job ended. And a power limit
        must stay low until all hosts have lowered theirs.
        """
        self._end_workers()
        log, must_raise = self.log, restore_power(lower_only=True, is_final=False)
        is_over = self._has_store or log.outcome or not log.live
        with suppress(StoreError):
            self.heartbeats.sign_off(self._workers)
            self.is_last = self._has_store or bool(is_over and self._claims_to_be_last())
            if self.is_last or (must_raise and is_over):
                # The store goes after an outcome only once all have signed off.
                self._all_have_lowered = bool(log.outcome)
                patience = 0 if len(self._signals) > 1 else self.heartbeats.timeout
                awaited = log.store.numbered() - log.excluded.keys()
                self._all_have_lowered = self.heartbeats.await_sign_off(awaited, patience)

    def _claims_to_be_last(self) -> bool:
        """Pick one supervisor of a job in an etcd: best the first host's, for torchrun."""
        store = self.log.store
        if not store.is_etcd:
            return False
        turn = 0 if 0 in self._workers else 1 if self._stays else 2
        deadline = time.monotonic() + turn * DEFERENCE_SECONDS
        while time.monotonic() < deadline and not store.is_decided("last"):
            store.require()
            time.sleep(10 * TICK_SECONDS)
        return store.is_first("last")

    def _group_of(self, worker: int) -> int | None:
        workers = status.workers if (status := Status.read(self.log.store)) else ()
        return next((each.group for each in workers if each.worker == worker), None)

    def _has_begun_training(self) -> bool:
        """Tell whether workers save on a stop. Earlier they just exit, which can fail a peer."""
        return Status.read(self.log.store) is not None

    def _abandon(self) -> None:
        """Exit from another thread, as the main one is stuck in a call to the store."""
        print(f"error: {_store_lost('it does not answer')}", file=sys.stderr, flush=True)
        for child in list(self._children):
            child.process.kill()
        restore_power(lower_only=True)
        time.sleep(LONGEST_TICK)  # for the console's relay to pass that on
        os._exit(FAILED)

    def _note_signal(self, number: int, _: object) -> None:
        """Count a first signal, and any Ctrl-C. SIGTERM often comes twice, once from torchrun."""
        if not self._signals or number == signal.SIGINT:
            self._signals.append(number)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if on_main_thread else []
        before = [signal.signal(n, self._note_signal) for n in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)


def stop_signals() -> list[signal.Signals]:
    """List the signals that stop a job. Under nohup, a closed terminal does not."""
    is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (is_nohup and number == signal.SIGHUP)]


def _cause_of_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _store_lost(cause: object) -> str:
    return (
        f"lost the job's store ({str(cause).splitlines()[0]}). If the job is not running on "
        "other hosts, start it again to resume from its last checkpoint"
    )
