"""Ending a job in which only some ranks made a call that all must make.

Ranks that work together make one sequence of meetings and collectives, and each counts its own by
kind. However slow a rank is, it then has at most another's count of every kind, or at least. Two
that are each ahead in some kind have parted ways, and would wait for each other until the timeout.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ntp_ext.comm.communicator import Communicator
from ntp_ext.comm.member import Member
from ntp_ext.control import JobStore, StoreError, StoreGroup
from ntp_ext.control.membership import REFUSED, Event, MembershipLog

LOOK_SECONDS = 0.5
RANKS_PER_LOOK = 256  # larger jobs look less often, which bounds the load on the store


class Tally(NamedTuple):
    """Counts the calls of one kind that a rank has begun, and has the user's name for the last."""

    calls: int
    name: str


class DesyncDetector:
    """Compares this rank's counts with the others' on a thread, and only while it stands still.

    Args:
        levels: The job, this rank's replica and any stage of that: each one's ranks, their
            communicator, and its name.
    """

    def __init__(
        self, member: Member, levels: Sequence[tuple[StoreGroup, Communicator, str]]
    ) -> None:
        self._member, self._epoch = member, member.epoch
        self._levels, self._world = levels, levels[0][1]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="ntp-desync", daemon=True)

    def start(self) -> None:
        self._member.on_leaving("desync", self._stop)
        self._thread.start()

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _poll(self) -> None:
        epoch, tallies = self._epoch, None
        seconds = LOOK_SECONDS * max(self._world.size / RANKS_PER_LOOK, 1)
        with suppress(StoreError):  # without the store, the supervisor ends this process
            # A connection of its own, as a wait holds that of the main thread.
            log = MembershipLog(self._member.store.clone())
            while not self._stopped.wait(seconds) and not epoch.aborted:
                before, tallies = tallies, self._tallies()
                if tallies != before:
                    continue
                problems = (
                    self._compare(log.store, control, tallies[: 2 * depth])
                    for depth, (control, _, _) in enumerate(self._levels, 1)
                )
                if problem := next(filter(None, problems), None):
                    log.refresh()
                    # After an abort, garbage from a GPU can send ranks different ways.
                    if log.interrupted_before <= epoch.number:
                        log.post(Event("failed", None, problem, REFUSED))
                    return

    def _tallies(self) -> list[Tally]:
        """Count this rank's meetings and collectives at each level."""
        step, tallies = self._member.step_in_flight and f"step {self._member.step_in_flight}", []
        for control, group, name in self._levels:
            usual = "a gradient sync" if group is self._world else "a forward pass"
            tallies.append(Tally(control.attended, control.purpose))
            tallies.append(Tally(group.begun, step or f"{usual} or another collective of {name}"))
        return tallies

    def _compare(self, store: JobStore, group: StoreGroup, tallies: list[Tally]) -> str | None:
        """Compare with the furthest that any rank of `group` is known to have got."""
        rank, own = self._world.rank, json.dumps([self._world.rank, tallies])
        furthest = group.store.swap_progress(group.name, "", own, store)
        other, theirs = json.loads(furthest)
        pairs = list(zip(tallies, (Tally(*each) for each in theirs), strict=True))
        here = [mine.name for mine, its in pairs if mine.calls > its.calls]
        there = [its.name for mine, its in pairs if mine.calls < its.calls]
        if here and there:
            places = sorted([(rank, here[0]), (other, there[0])])
            return (
                " and ".join(f"rank {who} is in {call}" for who, call in places)
                + ", so each would wait for the other. All ranks must make such a call, "
                "at the same point of the program"
            )
        if here:
            group.store.swap_progress(group.name, furthest, own, store)
        return None
