"""How a worker comes into a job and goes out of it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Mapping
from typing import NoReturn

from ntp_ext.checkpoint.manager import first_difference
from ntp_ext.comm import Job
from ntp_ext.control import Event, MembershipLog
from ntp_ext.control.membership import REFUSED


class Admission:
    """Lets in only a worker whose `identity`, such as its model and settings, is the job's."""

    def __init__(self, job: Job, identity: Mapping[str, object]) -> None:
        self._job = job
        self._member = job.member
        self._identity = {name: repr(value) for name, value in identity.items()}
        self._complaint = ""

    def publish(self) -> None:
        if self._job.rank == 0:
            self._member.store.publish("identity", self._identity)

    def apply(self) -> None:
        """Ask the job for a place."""
        self._check_identity()
        self.answer_requests()
        self._member.enlist()

    def withdraw(self, complaint: str) -> None:
        self._complaint = f"this worker does not fit the job that it joined: {complaint}"
        self._member.post("drain", "does not fit the job", REFUSED)

    def leave(self) -> NoReturn:
        self._member.leave("left", "left")
        raise SystemExit(self._complaint or 0)

    def exit_if_unwanted(self) -> None:
        member, log = self._member, self._member.log
        if log.outcome:
            raise SystemExit(log.outcome.status)  # the supervisor says why
        # A neighbour may have died of a fault of the host, and then this worker is no donor either.
        if member.worker not in log.live or not member.site.is_usable():
            raise SystemExit(1)
        if not member.is_active:
            if log.exited:
                self.leave()
            self._check_identity()
        elif log.exited:
            raise RuntimeError(f"worker {min(log.exited)} exited while others were training")

    def answer_requests(self) -> None:
        """Take on the log's requests. SIGTERM then drains this worker, unless it is handled."""
        member = self._member
        member.answers_requests = True

        def drain(number: int, _: object) -> None:
            if self._job.closed:
                raise SystemExit(128 + number)
            # A log of its own, as the signal may have come in the middle of a call.
            event = Event("drain", member.worker, "got a signal", 128 + number)
            MembershipLog(member.store).post(event)

        on_main_thread = threading.current_thread() is threading.main_thread()
        is_unclaimed = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if member.is_supervised and on_main_thread and is_unclaimed:
            signal.signal(signal.SIGTERM, drain)

    def _check_identity(self) -> None:
        if difference := first_difference(self._member.store.wait_for("identity"), self._identity):
            raise ValueError(f"this worker does not fit the job that it would join: {difference}")
