"""Who goes where in an epoch, as the leader tells the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ntp_ext.control.status import Worker
from ntp_ext.plan import Place, Slot
from ntp_ext.plan.migration import Holding, Party
from ntp_ext.plan.placement import Placement


class Entry(NamedTuple):
    """Says where a worker runs. `gpu` and `domain` are as in a `Candidate`."""

    place: Place
    host: str
    pid: int
    local_rank: int
    gpu: str | None = None
    domain: str | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Entry:
        group_id, slot, replica_id = fields[0]
        return cls(Place(group_id, Slot.from_json(slot), replica_id), *fields[1:])


Roster = dict[int, Entry]  # by worker


class Summary(NamedTuple):
    """Sums up the reports of all live workers.

    Attributes:
        steps: The furthest that any holder of state has got. The others are one step behind.
        leader: The worker that decides, and whose state is the furthest of all.
        at_boundary: Whether all will next begin a step, which is when a worker can come or go.
        closing: A worker that is ahead and is closing the job, if any is.
        are_all_ahead, are_all_ready: Whether all hold the state of `steps`, and are past it.
    """

    steps: int
    leader: int
    at_boundary: bool
    closing: int | None
    retries: int
    has_state: bool
    are_all_ahead: bool
    are_all_ready: bool
    has_spares: bool
    lost_peer: bool


@dataclass(frozen=True)
class Decision:
    """Gives every live worker its place in the new epoch.

    Attributes:
        holdings: Those that are not yet what their workers' places need.
        dropped: What does not train, and why.
        leavers: Workers whose request to leave is granted.
        notes: What else the user should know.
        stop: If not 0, the job cannot do without its leavers, and is to exit with this status.
        has_newcomers: Whether any worker with a slot has yet to prove itself in a step.
    """

    summary: Summary
    roster: Roster
    holdings: dict[int, Holding]
    dropped: Sequence[str]
    leavers: Sequence[int]
    notes: Sequence[str]
    stop: int
    has_newcomers: bool

    def changes_since(self, roster: Roster) -> list[Any]:
        """Give this as JSON, for a worker that has `roster` already."""
        changed = [item for item in self.roster.items() if roster.get(item[0]) != item[1]]
        holdings = [(worker, holding.runs) for worker, holding in self.holdings.items()]
        rest = self.dropped, self.leavers, self.notes, self.stop, self.has_newcomers
        return [self.summary, changed, [*roster.keys() - self.roster.keys()], holdings, *rest]

    @classmethod
    def from_changes(cls, fields: Sequence[Any], roster: Roster) -> Decision:
        summary, changed, gone, runs, *rest = fields
        roster = roster | {worker: Entry.from_json(entry) for worker, entry in changed}
        for worker in gone:
            del roster[worker]
        holdings = {worker: Holding.from_json(each) for worker, each in runs}
        return cls(Summary(*summary), roster, holdings, *rest)

    @cached_property
    def placement(self) -> Placement:
        ranked = sorted(
            (place.replica_id, place.slot.chunks or (), place.slot.shard, worker)
            for worker, (place, *_) in self.roster.items()
            if place.slot
        )
        return Placement.of({worker: self.roster[worker].place for *_, worker in ranked})

    def holding(self, worker: int) -> Holding:
        return self.holdings.get(worker, Holding.of(self.roster[worker].place.slot))

    @property
    def parties(self) -> dict[int, Party]:
        return {
            worker: Party(entry.place.group_id, self.holding(worker), entry.place.slot)
            for worker, entry in self.roster.items()
        }

    def workers(self, has_stages: bool) -> list[Worker]:
        """List the workers that stay, for the job's status."""
        rows, workers = self.placement.replicas.values(), []
        stages = {stage.group_id: index for row in rows for index, stage in enumerate(row)}
        for worker, entry in sorted(self.roster.items()):
            group, slot, replica = entry.place
            process = worker, entry.host, entry.pid, entry.local_rank
            if slot and group is not None:
                stage = stages[group]
                workers.append(Worker(*process, replica, slot.shard, group, stage, slot.chunks))
            elif worker not in self.leavers:
                workers.append(Worker(*process, None if has_stages else group, None, group))
        return workers
