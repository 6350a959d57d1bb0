"""Which of the workers at hand make up which replica."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Place, Slot

ACTIONS = "shrink", "drop", "restart"


@dataclass(frozen=True)
class Policy:
    """Says what a job does about a replica that has lost ranks.

    Args:
        on_failure: "shrink" carries on with the ranks that it has left. "drop" idles them until
            the replica is whole again. "restart" shrinks, but goes back to the last checkpoint.
        min_tp: A replica with fewer ranks than this is dropped.
        memory_limit: A replica is dropped if a rank's weights, gradients and optimizer state
            would take more bytes than this. By default, what a GPU has beside the activations.
    """

    on_failure: Literal["shrink", "drop", "restart"] = "shrink"
    min_tp: int = 1
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        if self.on_failure not in ACTIONS:
            raise ValueError(f"on_failure must be one of {ACTIONS}, not {self.on_failure!r}")
        if self.min_tp < 1:
            raise ValueError(f"min_tp must be at least 1, not {self.min_tp}")
        if self.memory_limit is not None and not self.memory_limit > 0:
            raise ValueError(f"memory_limit must be positive or None, not {self.memory_limit}")

    def least_degree(self, launched: int) -> int:
        return max(self.min_tp, launched if self.on_failure == "drop" else 1)


class Candidate(NamedTuple):
    """Describes a worker that could be placed.

    Attributes:
        place: Where it is now. With no replica, it goes wherever its domain has room.
        room: The bytes that its state may take, if that is limited.
        gpu, domain: Its GPU's UUID, and its NVLink domain if that can span hosts.
    """

    worker: int
    host: str
    place: Place
    room: int | None
    gpu: str | None = None
    domain: str | None = None


class Placement(NamedTuple):
    """Lists each replica's workers in shard order, or why it is dropped, by the replica's id."""

    replicas: dict[int, list[int]]
    dropped: dict[int, str]

    @property
    def layout(self) -> Layout:
        return Layout(tuple(map(len, self.replicas.values())))

    @property
    def workers(self) -> list[int]:
        return [worker for workers in self.replicas.values() for worker in workers]

    @property
    def places(self) -> dict[int, Place]:
        return {
            worker: Place(replica_id, Slot(len(workers), shard))
            for replica_id, workers in self.replicas.items()
            for shard, worker in enumerate(workers)
        }

    @property
    def seats(self) -> dict[int, Place]:
        """Return `places`, under the name that it was released with."""
        return self.places


def choose_placement(
    candidates: Sequence[Candidate], launched: Layout, policy: Policy, need: Callable[[int], int]
) -> Placement:
    """Form replicas, of which none is larger than the largest at launch. The rest are spares.

    Args:
        need: The most bytes that a rank holds at a given degree.
    """
    full = max(launched.degrees)
    groups: list[list[Candidate]] = [[] for _ in launched.degrees]
    for each in sorted(candidates, key=_priority):
        if each.place.replica_id is None:
            near = [group for group in groups if all(_is_near(c, each) for c in group)]
        else:
            near = [groups[each.place.replica_id]]
        if openings := [group for group in near if len(group) < full]:
            min(openings, key=lambda group: (not group, len(group))).append(each)

    placement = Placement({}, {})
    for replica_id, (group, first) in enumerate(zip(groups, launched.degrees, strict=True)):
        if cause := _why_dropped(group, first, policy, need):
            placement.dropped[replica_id] = cause
        else:
            placement.replicas[replica_id] = _in_shard_order(group)
    return placement


def _priority(candidate: Candidate) -> tuple[bool, bool, int]:
    return candidate.place.replica_id is None, candidate.place.slot is None, candidate.worker


def _is_near(one: Candidate, other: Candidate) -> bool:
    return (one.domain or one.host) == (other.domain or other.host)


def _why_dropped(
    group: Sequence[Candidate], launched: int, policy: Policy, need: Callable[[int], int]
) -> str | None:
    degree, rooms = len(group), [each.room for each in group if each.room is not None]
    if not group:
        return "it has no worker left"
    if degree < policy.min_tp:
        return f"its degree of {degree} is below min_tp of {policy.min_tp}"
    if degree < policy.least_degree(launched):
        return f"it has {degree} of its workers, and the policy is to drop"
    # A degree that is known to work is not put in doubt by an estimate.
    known = min([launched, *(each.place.slot.degree for each in group if each.place.slot)])
    if rooms and degree < known and need(degree) > min(rooms):
        return (
            f"at degree {degree} a rank needs {need(degree):,} bytes of memory "
            f"and has {min(rooms):,}"
        )
    return None


def _in_shard_order(group: Sequence[Candidate]) -> list[int]:
    """Keep the workers' order. A spare takes the very slot of the dead, so nobody else moves."""
    active = sorted((each.place.slot.shard, each.worker) for each in group if each.place.slot)
    order = [worker for _, worker in active]
    free = sorted(set(range(len(group))) - {shard for shard, _ in active})
    for shard, each in zip(free, (each for each in group if not each.place.slot), strict=False):
        order.insert(shard, each.worker)
    return order
