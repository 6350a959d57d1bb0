"""What workers tell their leader when an epoch begins, and what it decides from that.

The leader alone reads all reports. The others fetch a decision that has only what has changed since
the last, so the store's traffic is linear in the workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ntp_ext.control.decision import Decision, Entry, Roster, Summary
from ntp_ext.control.group import StoreGroup
from ntp_ext.plan import Place
from ntp_ext.plan.migration import Holding
from ntp_ext.plan.placement import Candidate, Placement

# ready: in a step that has not committed here. between: anywhere else in the program.
Situation = Literal["ready", "between", "closing"]
Chooser = Callable[[Sequence[Candidate]], Placement]


class Report(NamedTuple):
    """Says where a worker stands, and what it holds.

    Attributes:
        room: The bytes that its state may take, if that is limited.
        leaving: None, or the exit status of the signal that it leaves on; 0 if merely asked.
        lost_peer: Whether a worker of the last layout that it was in has died.
        is_proven: As in `Member`.
        retries: How often the job has been interrupted at this step.
        knows: The epoch of the last decision that it has.
    """

    entry: Entry
    holding: Holding
    worker: int
    room: int | None
    situation: Situation
    steps: int
    leaving: int | None = None
    lost_peer: bool = False
    is_proven: bool = True
    retries: int = 0
    knows: int | None = None

    def to_json(self) -> list[Any]:
        return [self.entry, self.holding.runs, *self[2:]]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Report:
        return cls(Entry.from_json(fields[0]), Holding.from_json(fields[1]), *fields[2:])

    @property
    def candidate(self) -> Candidate:
        entry = self.entry
        return Candidate(self.worker, entry.host, entry.place, self.room, entry.gpu, entry.domain)

    @property
    def is_active(self) -> bool:
        return self.entry.place.slot is not None


class Quorum:
    """Takes one worker through the two meetings that begin each epoch: `report`, then `decide`."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._roster: Roster = {}
        self._knows: int | None = None
        self._reports: list[Report] = []  # on the leader
        self._leader = 0  # its rank

    def report(self, group: StoreGroup, report: Report, timeout: float | None = None) -> None:
        """Hand in this worker's report, and wait for those of all `group`."""

        def elect(values: list[Any]) -> int:
            reports = list(map(Report.from_json, values))
            return [each.worker for each in reports].index(_summarize(reports).leader)

        own = report._replace(knows=self._knows).to_json()
        self._leader, read_all = group.reduce("the quorum", own, elect, timeout)
        self._reports = [*map(Report.from_json, read_all())] if group.rank == self._leader else []

    def decide(self, group: StoreGroup, choose: Chooser, stopping: bool = False) -> Decision:
        """Have the leader place the workers of `group`, who have all reported."""
        (reports, self._reports), whole, changes = (self._reports, []), None, None
        if reports:
            decision = _decide(reports, choose, stopping)
            changes = [self._knows, decision.changes_since(self._roster)]
            if any(report.knows != self._knows for report in reports):
                whole = decision.changes_since({})
        read_whole = group.offer(whole, self._leader)  # first, so that nobody waits for it
        since, changes = group.broadcast(changes, self._leader)
        if since == self._knows:
            decision = Decision.from_changes(changes, self._roster)
        else:  # as for a worker that has just joined
            decision = Decision.from_changes(read_whole(), {})
        self._roster, self._knows = decision.roster, group.store.epoch
        return decision


def _summarize(reports: Sequence[Report]) -> Summary:
    holders = [report for report in reports if report.holding]
    steps = max((report.steps for report in holders), default=0)
    ahead = [report for report in holders if report.steps == steps]
    # Whoever has begun the next step has passed all that the others still have before them.
    ready = [report for report in ahead or reports if report.situation == "ready"]
    return Summary(
        steps=steps,
        leader=(ready or ahead or reports)[0].worker,
        at_boundary=bool(ready) if ahead else len(ready) == len(reports),
        closing=next((report.worker for report in ahead if report.situation == "closing"), None),
        retries=max(report.retries for report in reports),
        has_state=bool(holders),
        are_all_ahead=len(ahead) == len(reports),
        are_all_ready=len(ready) == len(reports),
        has_spares=not all(report.is_active for report in reports),
        lost_peer=any(report.lost_peer for report in reports),
    )


def _decide(reports: Sequence[Report], choose: Chooser, stopping: bool) -> Decision:
    summary = _summarize(reports)
    placement, leavers, notes, stop = _place(reports, choose, stopping, summary.at_boundary)
    places, roster, holdings = placement.places, {}, {}
    for report in reports:
        # A spare keeps its group.
        place = places.get(report.worker) or Place(report.entry.place.group_id)
        roster[report.worker] = report.entry._replace(place=place)
        if report.holding != Holding.of(place.slot):
            holdings[report.worker] = report.holding
    has_newcomers = any(report.worker in places and not report.is_proven for report in reports)
    rest = placement.notes, leavers, notes, stop, has_newcomers
    return Decision(summary, roster, holdings, *rest)


def _place(
    reports: Sequence[Report], choose: Chooser, stopping: bool, at_boundary: bool
) -> tuple[Placement, list[int], list[str], int]:
    """Give the placement, leavers, notes and stop. Only at a boundary can a worker come or go."""

    def place(reports: Sequence[Report]) -> Placement:
        return choose([each.candidate for each in reports])

    if stopping or not at_boundary:
        placement = place([report for report in reports if report.is_active])
        return placement if placement.replicas or not stopping else place(reports), [], [], 0
    leavers = [report for report in reports if report.leaving is not None]
    placement = place([report for report in reports if report.leaving is None])
    if placement.replicas or not leavers:
        gone, spares = (
            [each.worker for each in leavers],
            {r.worker for r in reports if not r.is_active},
        )
        notes = [f"worker {worker} left" for worker in gone]
        notes += [
            f"worker {worker} took a seat in replica {place.replica_id}"
            for worker, place in placement.places.items()
            if worker in spares
        ]
        return placement, gone, notes, 0
    causes = "; ".join(f"replica {each}: {cause}" for each, cause in placement.dropped.items())
    names = f"worker{'s' * (len(leavers) > 1)} {', '.join(str(r.worker) for r in leavers)}"
    notes = [f"{names} cannot leave: no replica would be left ({causes})"]
    return place(reports), [], notes, max(report.leaving or 0 for report in leavers)
