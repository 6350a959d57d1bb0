"""Telling a watchdog outside the job that the job is getting somewhere.

Any worker's progress is the job's. So the supervisor of one that is dead, drained or spare sees as
much as the others, and none sees any once the whole job stands still.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from ntp_ext.comm import Member
from ntp_ext.control import JobStore, MembershipLog, StoreError

REPORT_SECONDS = 1


class ProgressWatch:
    """Asks the workers for their progress, and calls `on_progress` when a look finds some."""

    def __init__(self, log: MembershipLog, on_progress: Callable[[], object]) -> None:
        self._log, self._on_progress = log, on_progress
        self._seen: object = []
        self._has_stepped = False
        log.store.publish("progress", self._seen)

    def look(self) -> None:
        store = self._log.store
        if self._log.outcome:  # what the program does after its job may take any time
            self._on_progress()
        # Watchdogs allow longer for the first sign, which is for loading and compiling.
        elif self._has_stepped or store.read("last step"):
            before, self._seen, self._has_stepped = self._seen, store.wait_for("progress"), True
            if self._seen != before:
                self._on_progress()


def report_progress(member: Member) -> None:
    """Say from a thread when this worker has stepped or communicated, if a supervisor asks."""
    if member.store.read("progress") is None:
        return
    stopped = threading.Event()

    def report(store: JobStore) -> None:
        said = None
        while not stopped.wait(REPORT_SECONDS):
            epoch = member.epoch
            mark = member.worker, epoch.number, epoch.activity.moves
            with suppress(StoreError):  # an etcd may come back
                if mark != said:
                    store.publish("progress", mark)
                    said = mark

    def stop() -> None:
        stopped.set()
        thread.join()

    store = member.store.clone()
    thread = threading.Thread(target=report, args=[store], name="ntp-progress", daemon=True)
    thread.start()
    member.on_leaving("progress", stop)
