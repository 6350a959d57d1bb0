"""What workers tell each other when an epoch begins, and what their leader decides from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ntp_ext.control.status import Worker
from ntp_ext.plan import Place, Slot
from ntp_ext.plan.migration import Holding, Party
from ntp_ext.plan.place import chunks_from_json
from ntp_ext.plan.placement import Candidate, Placement, Stage

# ready: in a step that has not committed here. between: anywhere else in the program.
Situation = Literal["ready", "between", "closing"]


class Report(NamedTuple):
    """Says where a worker stands, and what it holds.

    Attributes:
        leaving: None, or the exit status of the signal that it leaves on; 0 if merely asked.
        lost_peer: Whether a worker of the last layout that it was in has died.
        is_proven: As in `Member`.
        retries: How often the job has been interrupted at this step.
    """

    candidate: Candidate
    holding: Holding
    pid: int
    local_rank: int
    situation: Situation
    steps: int
    leaving: int | None
    lost_peer: bool
    is_proven: bool
    retries: int

    def to_json(self) -> list[Any]:
        return [self.candidate, self.holding.runs, *self[2:]]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Report:
        (worker, host, (group_id, slot, replica_id), *more), runs, *rest = fields
        place = Place(group_id, Slot.from_json(slot), replica_id)
        candidate = Candidate(worker, host, place, *more)
        holding = Holding(tuple((first, Slot.from_json(slot)) for first, slot in runs))
        return cls(candidate, holding, *rest)

    @property
    def worker(self) -> int:
        return self.candidate.worker

    @property
    def is_active(self) -> bool:
        return self.candidate.place.slot is not None


class Decision(NamedTuple):
    """Says who goes where in the new epoch.

    Attributes:
        leavers: Workers whose request to leave is granted.
        notes: What the user should know of it.
        stop: If not 0, the job cannot do without its leavers, and is to exit with this status.
    """

    placement: Placement
    leavers: Sequence[int] = ()
    notes: Sequence[str] = ()
    stop: int = 0

    def to_json(self) -> list[Any]:
        return [[list(part.items()) for part in self.placement], *self[1:]]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Decision:
        rows, dropped, idle = fields[0]
        replicas = {
            replica_id: [
                Stage(id, workers, chunks_from_json(chunks)) for id, workers, chunks in row
            ]
            for replica_id, row in rows
        }
        return cls(Placement(replicas, dict(dropped), dict(idle)), *fields[1:])


class Quorum:
    """Sums up the reports of all live workers.

    Attributes:
        steps: The furthest that any holder of state has got. The others are one step behind.
        ahead: The holders that are there.
        leader: The worker that decides, and whose state is the furthest of all.
        at_boundary: Whether all will next begin a step, which is when a worker can come or go.
        closing: Those of the workers ahead that are closing the job.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        self.reports = {report.worker: report for report in reports}
        self.candidates = {report.worker: report.candidate for report in reports}
        self.holders = [report for report in reports if report.holding]
        self.steps = max((report.steps for report in self.holders), default=0)
        self.ahead = [report for report in self.holders if report.steps == self.steps]
        self.retries = max(report.retries for report in reports)
        # Whoever has begun the next step has passed all that the others still have before them.
        self.ready = [report for report in self.ahead or reports if report.situation == "ready"]
        self.leader = (self.ready or self.ahead or reports)[0].worker
        self.at_boundary = bool(self.ready) if self.ahead else len(self.ready) == len(reports)
        self.closing = [report.worker for report in self.ahead if report.situation == "closing"]

    def decide(
        self, choose: Callable[[Sequence[Candidate]], Placement], stopping: bool
    ) -> Decision:
        """Place the workers. Only at a boundary can a spare come in or a worker leave."""

        def place(reports: Sequence[Report]) -> Placement:
            return choose([each.candidate for each in reports])

        everyone = list(self.reports.values())
        if stopping or not self.at_boundary:
            placement = place([report for report in everyone if report.is_active])
            return Decision(placement if placement.replicas or not stopping else place(everyone))
        leavers = [report for report in everyone if report.leaving is not None]
        placement = place([report for report in everyone if report.leaving is None])
        if placement.replicas or not leavers:
            gone = [report.worker for report in leavers]
            notes = [f"worker {worker} left" for worker in gone]
            notes += [
                f"worker {worker} took a seat in replica {place.replica_id}"
                for worker, place in placement.places.items()
                if not self.reports[worker].is_active
            ]
            return Decision(placement, gone, notes)
        causes = "; ".join(f"replica {each}: {cause}" for each, cause in placement.dropped.items())
        names = f"worker{'s' * (len(leavers) > 1)} {', '.join(str(r.worker) for r in leavers)}"
        notes = [f"{names} cannot leave: no replica would be left ({causes})"]
        return Decision(place(everyone), [], notes, max(report.leaving or 0 for report in leavers))

    def places(self, placement: Placement) -> dict[int, Place]:
        """Give every worker's place in the new epoch. A spare keeps its group."""
        spares = {w: Place(each.place.group_id) for w, each in self.candidates.items()}
        return spares | placement.places

    def parties(self, placement: Placement) -> dict[int, Party]:
        return {
            worker: Party(place.group_id, self.reports[worker].holding, place.slot)
            for worker, place in self.places(placement).items()
        }

    def workers(self, decision: Decision, has_stages: bool) -> list[Worker]:
        """List the workers that stay, for the job's status."""
        rows, workers = decision.placement.replicas.values(), []
        stages = {stage.group_id: index for row in rows for index, stage in enumerate(row)}
        for worker, (group, slot, replica) in self.places(decision.placement).items():
            report = self.reports[worker]
            process = worker, report.candidate.host, report.pid, report.local_rank
            if slot and group is not None:
                workers.append(
                    Worker(*process, replica, slot.shard, group, stages[group], slot.chunks)
                )
            elif worker not in decision.leavers:
                workers.append(Worker(*process, None if has_stages else group, None, group))
        return workers
