"""Excluding a worker that is alive but stuck.

When a step is late, each rank says whether it is busy, waits for others, or stands still. Once the
whole job has not moved for the limit, those that stand still are what the others wait for.
"""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from ntp_ext.comm.activity import Step
from ntp_ext.comm.epoch import Epoch
from ntp_ext.comm.job import Job
from ntp_ext.control import Event, MembershipLog, StoreError
from ntp_ext.control.stalls import Report, Stall
from ntp_ext.plan import Layout

STEPS_IN_LIMIT = 4
LOOKS_IN_TIMEOUT = 30
REPORT_AT = 2 / 3  # of the limit; the judge then sees the reports stay the same for the rest
BUSY = Report("busy")


class HangDetector:
    """Watches one epoch's steps on a thread, which touches the store only when one is late.

    Args:
        workers: The worker of each rank.
        timeout: The least seconds for which a hung worker has not moved. None watches nothing.
    """

    def __init__(self, job: Job, workers: Sequence[int], timeout: float | None) -> None:
        self._member, self._epoch, self._rank = job.member, job.epoch, job.rank
        self._layout, self._workers = job.layout, workers
        self._timeout = timeout if len(workers) > 1 else None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="ntp-hangs", daemon=True)

    def start(self) -> None:
        self._member.on_leaving("hangs", self._stop)
        self._epoch.activity.restart()
        self._thread.start()

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _poll(self) -> None:
        if not (timeout := self._timeout):
            return
        log, seconds = None, min(timeout / LOOKS_IN_TIMEOUT, 1)
        while not self._stopped.is_set() and not self._epoch.aborted:
            try:
                # A connection of its own, as a wait holds that of the main thread.
                log = log or MembershipLog(self._member.store.clone())
                step = self._epoch.activity.step
                self._watch(step, max(timeout, STEPS_IN_LIMIT * step.usual), seconds, log)
            except StoreError:  # it may come back, and a rank that stays silent is a suspect
                self._stopped.wait(seconds)

    def _watch(self, step: Step, limit: float, seconds: float, log: MembershipLog) -> None:
        """Follow a step until the next one opens."""
        epoch, has_warned = self._epoch, False
        stall = Stall(log.store, epoch.number, step.number, self._rank)
        observer, news = Observer(epoch, step, REPORT_AT * limit), Timer(step.began)
        while epoch.activity.step is step and not epoch.aborted:
            try:
                if own := observer.look():
                    stall.report(own)
                reports = stall.read() if stall.is_judge and own != BUSY else []
                if news.since_change(len(reports)) >= (1 - REPORT_AT) * limit:
                    has_warned |= self._judge(dict(reports), limit, log, has_warned)
            except StoreError:
                news.since_change(0)  # the others need time to report once the store is back
            if self._stopped.wait(seconds):
                break
        stall.clear()

    def _judge(
        self, reports: Mapping[int, Report], limit: float, log: MembershipLog, has_warned: bool
    ) -> bool:
        """Exclude the culprits, or else warn. Returns whether the job is hung."""
        waits = " and ".join(sorted({each.wait for each in reports.values()} - {""}))
        if not waits or BUSY in reports.values():
            return False
        log.refresh()
        if log.interrupted_before > self._epoch.number:
            return False
        hung = [self._workers[rank] for rank in culprits(reports, self._layout)]
        # This worker last, as it exits on hearing of its own death.
        for worker in sorted(hung, key=lambda each: each == self._member.worker):
            text = f"hung: it made no progress for {limit:.0f} s, while others waited in {waits}"
            log.post(Event("died", worker, text))
        if not hung and not has_warned:
            states = [reports[r].state if r in reports else "" for r in range(len(self._workers))]
            still, silent = (
                [w for w, state in zip(self._workers, states, strict=True) if state == wanted]
                for wanted in ("still", "")
            )
            logging.getLogger("ntp_ext").warning(
                f"the job has made no progress for {limit:.0f} s, and no worker is clearly the "
                f"cause: workers {still} stand still, {silent} do not answer, and the others wait "
                f"in {waits}, up to the timeout of {self._member.timeout:g} s"
            )
        return True


def culprits(reports: Mapping[int, Report], layout: Layout) -> list[int]:
    """Give the ranks that hold up a job in which none is busy, or none if that is ambiguous."""
    still = {rank for rank, report in reports.items() if report.state == "still"}
    if not still:
        # A rank is silent while it holds the GIL. On a GPU, one that only waits may do so too.
        silent = [rank for rank in range(layout.world_size) if rank not in reports]
        return silent if len(silent) == 1 and all(r.in_step for r in reports.values()) else []
    groups = map(layout.ranks, range(len(layout.degrees)))
    # Many that stand still together are likelier to be doing the same slow thing.
    has_whole_group = any(len(group) > 1 and still.issuperset(group) for group in groups)
    return [] if has_whole_group or len(still) > layout.world_size / 2 else sorted(still)


class Observer:
    """Works out this rank's report on one step.

    Args:
        patience: The seconds after which the step is late, and a rank is no longer moving.
    """

    def __init__(self, epoch: Epoch, step: Step, patience: float) -> None:
        self._epoch, self._step, self._patience = epoch, step, patience
        self._host, self._device = Timer(time.monotonic()), Timer(step.began)
        self._has_compiled = False

    def look(self) -> Report | None:
        """Give the report, if one is due."""
        epoch, step, patience = self._epoch, self._step, self._patience
        # Kernels are tuned after their compile, so it excuses the rest of the step.
        self._has_compiled |= _is_compiling()
        in_meeting = epoch.store.is_waiting
        if self._host.since_change((epoch.activity.moves, in_meeting)) < patience:
            is_late = time.monotonic() - step.began >= patience
            # A compile is told of at once, as it may go on to hold the GIL.
            return BUSY if is_late or (self._has_compiled and patience < math.inf) else None
        # Only now, since asking a GPU can block.
        queued, in_step = epoch.queued(), bool(step.work and step.work.is_running())
        is_excused = self._has_compiled or any(each.is_running() for each in step.excuses)
        begun = [each.name for each in queued if each.has_begun()]
        if self._device.since_change((len(queued), begun, in_step, is_excused)) < patience:
            return BUSY
        # With work queued, the host may be in a call only because it has run ahead of its GPU.
        on_host = [] if queued else epoch.activity.waits
        if waits := [*begun, *on_host, *["a meeting in the store"] * in_meeting]:
            return Report("waiting", waits[0], in_step)
        return Report("still") if in_step and not is_excused else BUSY


class Timer:
    """Tells for how long a value has been the same. The first is taken to date from `began`."""

    def __init__(self, began: float) -> None:
        self._value: object = None
        self._changed = began

    def since_change(self, value: object) -> float:
        if self._value not in (None, value):
            self._changed = time.monotonic()
        self._value = value
        return time.monotonic() - self._changed


def _is_compiling() -> bool:
    """Tell whether any thread is in torch.compile's work, a lazy backward compile included."""
    # Its count of open compiles, since `torch.compiler.reset` drops any callbacks.
    callbacks = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    return bool(callbacks and callbacks._CompilationCallbackHandler__pending_callbacks_counter)
