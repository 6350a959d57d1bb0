"""Which of the workers at hand make up which group of which replica."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, NamedTuple

from ntp_ext.plan.arrangement import Group, arrange
from ntp_ext.plan.keepers import Keeper, choose_keepers, fewest_copies
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Chunks, Parts, Place, Slot
from ntp_ext.plan.stages import Chain

ACTIONS = "shrink", "drop", "restart"


@dataclass(frozen=True)
class Policy:
    """Says what a job does about a replica that has lost ranks.

    With stages, `min_tp` and `memory_limit` apply to each group. Unless the policy is to drop, a
    replica that loses a group cuts its layers anew over the others, if they fit.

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
        place: Where it is now. With no group, it goes wherever its domain has room.
        room: The bytes that its state may take, if that is limited.
        gpu, domain: Its GPU's UUID, and its NVLink domain if that can span hosts.
    """

    worker: int
    host: str
    place: Place
    room: int | None
    gpu: str | None = None
    domain: str | None = None


class Stage(NamedTuple):
    """Describes a group that trains: its workers in shard order, its layers and its parts."""

    group_id: int
    workers: list[int]
    chunks: Chunks | None = None
    parts: Parts | None = None


class Placement(NamedTuple):
    """Lists each replica's stages, or why it is dropped, by the replica's id.

    Attributes:
        idle: By its id, why a group that has workers is in no replica of a job with stages.
    """

    replicas: dict[int, list[Stage]]
    dropped: dict[int, str]
    idle: dict[int, str]

    @classmethod
    def of(cls, places: Mapping[int, Place]) -> Placement:
        """Gather the places of workers that train, which come in the order of their ranks."""
        placement = cls({}, {}, {})
        for worker, (group_id, slot, replica_id) in places.items():
            assert slot and group_id is not None and replica_id is not None
            stages = placement.replicas.setdefault(replica_id, [])
            if slot.shard == 0:
                stages.append(Stage(group_id, [], slot.chunks, slot.parts))
            stages[-1].workers.append(worker)
        return placement

    @property
    def stages(self) -> list[Stage]:
        return [stage for stages in self.replicas.values() for stage in stages]

    @property
    def groups(self) -> dict[int, list[int]]:
        return {stage.group_id: stage.workers for stage in self.stages}

    @property
    def layout(self) -> Layout:
        return Layout.of([[len(stage.workers) for stage in row] for row in self.replicas.values()])

    @property
    def cuts(self) -> list[Chunks | None]:
        return [stage.chunks for stage in self.stages]

    @property
    def parts(self) -> list[Parts | None]:
        return [stage.parts for stage in self.stages]

    @property
    def copies(self) -> int:
        """Count the groups that hold the rarest piece of the training state."""
        return fewest_copies(self.cuts, self.parts)

    @property
    def workers(self) -> list[int]:
        return [worker for stage in self.stages for worker in stage.workers]

    @property
    def places(self) -> dict[int, Place]:
        return {
            worker: Place(group_id, Slot(len(workers), shard, chunks, parts), replica_id)
            for replica_id, stages in self.replicas.items()
            for group_id, workers, chunks, parts in stages
            for shard, worker in enumerate(workers)
        }

    @property
    def notes(self) -> list[str]:
        """Say what does not train, and why."""
        dropped = (f"replica {id} is dropped, as {why}" for id, why in self.dropped.items())
        return [*dropped, *(f"group {id} idles, as {why}" for id, why in self.idle.items())]


def choose_placement(
    candidates: Sequence[Candidate],
    launched: Layout,
    policy: Policy,
    need: Callable[[int], int],
    chain: Chain | None = None,
) -> Placement:
    """Form groups, of which none is larger than the largest at launch. The rest are spares.

    Args:
        need: The most bytes that a rank holds at a given degree, in a job without stages.
        chain: The model, in a job with stages.
    """
    groups, sound, causes = _form_groups(candidates, launched), {}, {}
    for id, (group, first) in enumerate(zip(groups, launched.degrees, strict=True)):
        if cause := _why_dropped(group, first, policy) or (
            not chain and _why_too_small(group, first, need)
        ):
            causes[id] = cause
        else:
            sound[id] = group
    if not chain:
        replicas = {id: [Stage(id, _in_shard_order(group))] for id, group in sound.items()}
        return Placement(replicas, causes, {})

    may_recut = policy.on_failure != "drop"
    rows = arrange([_describe(*each) for each in sound.items()], launched, chain, may_recut)
    replicas = {
        replica_id: [Stage(each.id, _in_shard_order(sound[each.id]), each.chunks) for each in row]
        for replica_id, row in rows.items()
    }
    lack = "its layers fit on no groups that are left" if may_recut else "it lacks a whole stage"
    dropped = {id: lack for id in range(len(launched.stages)) if id not in rows}
    used = {group.id for row in rows.values() for group in row}
    idle = {
        id: causes.get(id, "no replica has a use for it")
        for id, group in enumerate(groups)
        if group and id not in used
    }
    return Placement(replicas, dropped, idle)


def with_keepers(
    placement: Placement,
    candidates: Sequence[Candidate],
    launched: Layout,
    copies: int | None,
    need: Callable[[int, Chunks | None, int], int],
) -> Placement:
    """Give every group its parts of an optimizer with so many copies, or None for all of it.

    Args:
        need: The most bytes that a rank holds at a degree, with some layers and so many parts.
    """
    known, parts = {each.worker: each for each in candidates}, len(launched.stages)

    need = cache(need)

    def has_room(stage: Stage, count: int) -> bool:
        rooms = [room for worker in stage.workers if (room := known[worker].room) is not None]
        return not rooms or need(len(stage.workers), stage.chunks, count) <= min(rooms)

    def describe(stage: Stage) -> Keeper:
        group = [known[worker] for worker in stage.workers]
        held = next((each.place.slot.parts for each in group if each.place.slot), None) or ()
        (home, _), domain = launched.position(stage.group_id), group[0].domain or group[0].host
        return Keeper(home, domain, len(group), stage.chunks, held, partial(has_room, stage))

    kept = iter(choose_keepers([*map(describe, placement.stages)], parts, copies) if copies else ())
    replicas = {
        id: [stage._replace(parts=next(kept, None)) for stage in row]
        for id, row in placement.replicas.items()
    }
    return placement._replace(replicas=replicas)


def _form_groups(candidates: Sequence[Candidate], launched: Layout) -> list[list[Candidate]]:
    full = max(launched.degrees)
    groups: list[list[Candidate]] = [[] for _ in launched.degrees]
    for each in sorted(candidates, key=_priority):
        if each.place.group_id is None:
            near = [group for group in groups if all(_is_near(c, each) for c in group)]
        else:
            near = [groups[each.place.group_id]]
        if openings := [group for group in near if len(group) < full]:
            min(openings, key=lambda group: (not group, len(group))).append(each)
    return groups


def _describe(id: int, group: Sequence[Candidate]) -> Group:
    room = min((each.room for each in group if each.room is not None), default=None)
    _, slot, replica_id = group[0].place  # those that train come first
    if not slot:
        return Group(id, len(group), room=room)
    return Group(id, len(group), replica_id, slot.chunks or (), slot.degree, room)


def _priority(candidate: Candidate) -> tuple[bool, bool, int]:
    return candidate.place.group_id is None, candidate.place.slot is None, candidate.worker


def _is_near(one: Candidate, other: Candidate) -> bool:
    return (one.domain or one.host) == (other.domain or other.host)


def _why_dropped(group: Sequence[Candidate], launched: int, policy: Policy) -> str | None:
    degree = len(group)
    if not group:
        return "it has no worker left"
    if degree < policy.min_tp:
        return f"its degree of {degree} is below min_tp of {policy.min_tp}"
    if degree < policy.least_degree(launched):
        return f"it has {degree} of its workers, and the policy is to drop"
    return None


def _why_too_small(
    group: Sequence[Candidate], launched: int, need: Callable[[int], int]
) -> str | None:
    degree, rooms = len(group), [each.room for each in group if each.room is not None]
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
