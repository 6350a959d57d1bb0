"""One rank's plan for summing gradients over all replicas.

A bucket is cut into chunks, each with a slice of every lane, so that every NIC has work in every
chunk. A chunk takes these phases:

    copies in a replica -> primary -> cohort member -> owner (or a hub's all-reduce)

and back along the same path. Each element is thus summed in one place and then copied, which
makes all its copies bit-identical. With a sharded optimizer, `relays.py` has the hops in between.

With stages, each bucket is summed over the groups that hold its layers. The other groups have the
same chunks, but empty, so that all ranks count their rounds alike. No round has chunks of
different holders: a stage can then finish its part without waiting for another's backward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ntp_ext.plan.cohorts import WHOLE, Grouping, Hop, Share, choose_grouping
from ntp_ext.plan.intervals import Move
from ntp_ext.plan.lanes import Lane, LaneFinder
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Chunks, Slot
from ntp_ext.plan.relays import Relays
from ntp_ext.plan.tensor import TensorSpec

CUT_ALIGNMENT = 8  # elements: keeps messages on 16-byte boundaries in fp32 and bf16
TENSOR_ALIGNMENT = 64  # elements: optimizer kernels take their fast path on aligned gradients
CHUNKS_PER_BUCKET = 4  # at the most
LAG = 2  # rounds from one phase of a chunk to its next
ROUNDS = 96  # about what a large model's sync takes
SMALL = 1 / 64  # of a chunk: a shorter lane is not sliced, and shorter pieces are packed together

N = TypeVar("N", int, Any)  # or an array
Transfer = tuple[int, int, int]  # peer rank, offset, elements
Groups = tuple[int, ...]
Routing = Grouping | Relays
Address = tuple[int, int, int, int]  # a share's first rank, the index of its degree, start, stop


@dataclass(frozen=True, eq=False)  # by identity: chunks that are alike share their phases
class SyncPhase:
    """Lists a rank's transfers for one chunk in one round. Those with one peer match in order."""

    sends: Sequence[Transfer] = ()
    receives: Sequence[Transfer] = ()
    adds: bool = False  # what arrives is added to the chunk; otherwise it overwrites
    finishes: bool = False  # those additions complete all the sums that this rank owns
    all_reduce: int = 0  # leading elements of the chunk to all-reduce over the hub


class Route(NamedTuple):
    """Lists the phases of a chunk, of whose `numel` elements the first `primary` are this rank's.

    It counts the ranges `owned`, as (offset, elements), towards the gradient's norm.
    """

    numel: int
    primary: int
    phases: tuple[SyncPhase, ...]
    owned: tuple[tuple[int, int], ...] = ()


class Chunk(NamedTuple):
    """Pairs a route with the `moves` that say where in the bucket each run of the chunk is."""

    moves: list[Move]
    route: Route


class BucketPlan(NamedTuple):
    """Places each tensor, by its index, at `offsets` in a buffer of `numel` elements."""

    offsets: dict[int, int]
    numel: int
    chunks: list[Chunk]


@dataclass(frozen=True)
class SyncPlan:
    """Plans one rank's sync. All ranks have as many buckets, chunks and phases, some empty.

    Attributes:
        grouping: With stages, that of one run of layers.
        domain, hub: The ranks of its group, and those that it all-reduces with.
        small_numel: Pieces up to this size are not worth a message of their own.
        folding: The buckets whose first phase, the sum of partial copies, any rank may have.
    """

    grouping: Routing
    rank: int
    buckets: list[BucketPlan]
    small_numel: int = 0
    folding: frozenset[int] = frozenset()
    domain: range = range(0)
    hub: Sequence[int] = ()

    @property
    def routes(self) -> list[Route]:
        return [chunk.route for bucket in self.buckets for chunk in bucket.chunks]

    @property
    def network_numel(self) -> float:
        """Count the elements that this rank sends out of its domain in one sync."""
        hub = len(self.hub) or 1
        return sum(
            sum(count for peer, _, count in phase.sends if peer not in self.domain)
            + phase.all_reduce * 2 * (hub - 1) / hub
            for route in self.routes
            for phase in route.phases
        )


def fill_buckets(
    specs: Sequence[TensorSpec], order: Iterable[int], degree: int, bucket_numel: int
) -> list[list[int]]:
    """Group tensors, taken in `order`, until a rank at `degree` holds `bucket_numel` of them.

    A tensor that is so large by itself, such as an embedding, keeps no other waiting.
    """
    buckets: list[list[int]] = []
    room = 0
    for index in order:
        numel = specs[index].typical_numel(degree)
        if room <= 0 or numel >= bucket_numel:
            buckets.append([])
            room = bucket_numel
        buckets[-1].append(index)
        room -= numel
    return buckets


def chunk_size(specs: Sequence[TensorSpec], degree: int, bucket_numel: int) -> int:
    """Choose the elements that a rank at `degree` moves in one round.

    Small rounds start sooner and leave less for after backward. But each costs a launch, and only
    one or two can follow each tensor-parallel collective, so they grow with the model.
    """
    total = sum(spec.typical_numel(degree) for spec in specs)
    return min(max(total // ROUNDS, -(-bucket_numel // CHUNKS_PER_BUCKET)), bucket_numel)


def plan_sync(
    specs: Sequence[TensorSpec],
    buckets: Sequence[Sequence[int]],
    grouping: Grouping,
    rank: int,
    chunk_numel: int,
) -> SyncPlan:
    """Plan the sync of `buckets`, which index `specs`, in chunks of about `chunk_numel` a rank."""
    groups = tuple(range(len(grouping.layout.degrees)))
    holders = [groups] * len(buckets)
    return _plan(specs, buckets, holders, {groups: grouping}, grouping.layout, rank, chunk_numel)


def plan_staged_sync(
    specs: Sequence[TensorSpec],
    buckets: Sequence[Sequence[int]],
    layout: Layout,
    cuts: Sequence[Chunks | None],
    rank: int,
    chunk_numel: int,
) -> SyncPlan:
    """Plan as `plan_sync` does, where each group has the layers in `cuts`.

    All of a bucket's tensors must have the same `holders_of`.
    """
    holders = holders_of([specs[bucket[0]] for bucket in buckets], cuts)
    # Only groups with the same layers share a cohort, so that a rank is in one hub at the most.
    groupings = {
        groups: choose_grouping(
            Layout(tuple(layout.degrees[group] for group in groups)),
            [(layout.degrees[group], cuts[group]) for group in groups],
        )
        for groups in dict.fromkeys(holders)
    }
    return _plan(specs, buckets, holders, groupings, layout, rank, chunk_numel)


def plan_sharded_sync(
    specs: Sequence[TensorSpec],
    buckets: Sequence[Sequence[int]],
    layout: Layout,
    groups: Sequence[Slot],
    rank: int,
    chunk_numel: int,
    gathers: bool = False,
) -> SyncPlan:
    """Plan as `plan_staged_sync` does, but for a sum that only its part's keepers get.

    Args:
        gathers: Plan the other half, in which all other groups get the keepers' values.
    """
    holders = holders_of([specs[bucket[0]] for bucket in buckets], [g.chunks for g in groups])
    relays = {
        own: Relays(
            Layout(tuple(groups[group].degree for group in own)),
            [groups[group].parts or () for group in own],
            gathers,
        )
        for own in dict.fromkeys(holders)
    }
    return _plan(specs, buckets, holders, relays, layout, rank, chunk_numel)


def holders_of(specs: Sequence[TensorSpec], cuts: Sequence[Chunks | None]) -> list[Groups]:
    """List the groups that hold each tensor."""
    found: dict[tuple[int, ...], Groups] = {}
    for spec in specs:
        if spec.layers not in found:
            holding = {chunks for chunks in set(cuts) if spec.is_in(chunks)}
            found[spec.layers] = tuple(g for g, chunks in enumerate(cuts) if chunks in holding)
    return [found[spec.layers] for spec in specs]


def _plan(
    specs: Sequence[TensorSpec],
    buckets: Sequence[Sequence[int]],
    holders: Sequence[Groups],
    groupings: Mapping[Groups, Routing],
    layout: Layout,
    rank: int,
    chunk_numel: int,
) -> SyncPlan:
    group, _ = layout.locate(rank)
    planners = {
        groups: _Planner(grouping, list(map(layout.ranks, groups)), rank, chunk_numel)
        for groups, grouping in groupings.items()
        if group in groups
    }
    lengths = {groups: _count_phases(grouping) for groups, grouping in groupings.items()}
    plans = []
    for bucket, groups, following in zip(buckets, holders, [*holders[1:], None], strict=True):
        grouping, phases = groupings[groups], lengths[groups]
        empty = Chunk([], Route(0, 0, (SyncPhase(),) * phases))
        if groups in planners:
            plans.append(planners[groups].bucket(specs, bucket))
        else:
            chunks = [empty] * _count_chunks(specs, bucket, grouping, chunk_numel)
            plans.append(BucketPlan(dict.fromkeys(bucket, 0), 0, chunks))
        if following not in (groups, None):
            plans[-1].chunks.extend([empty] * LAG * (phases - 1))
    copied = {i for i, s in enumerate(specs) if s.partial or any(a.readers > 1 for a in s.axes)}
    folding = frozenset(i for i, bucket in enumerate(buckets) if not copied.isdisjoint(bucket))
    hub = max((planner.hub for planner in planners.values()), default=[])
    grouping = groupings[next(iter(planners or groupings))]
    small = int(chunk_numel * SMALL)
    return SyncPlan(grouping, rank, plans, small, folding, layout.ranks(group), hub)


def _count_phases(grouping: Routing) -> int:
    path = grouping.path(0, None)
    return 2 + len(path.adds) + len(path.returns) + bool(grouping.hub_replicas)


def _count_chunks(
    specs: Sequence[TensorSpec], members: Sequence[int], grouping: Routing, chunk_numel: int
) -> int:
    degree = min(grouping.layout.degrees)
    return max(1, -(-sum(specs[index].typical_numel(degree) for index in members) // chunk_numel))


class _Planner:
    """Plans buckets that the same groups hold. `domains` has the ranks of each of those."""

    def __init__(
        self, grouping: Routing, domains: Sequence[range], rank: int, chunk_numel: int
    ) -> None:
        replica = next(index for index, ranks in enumerate(domains) if rank in ranks)
        self._grouping, self._domains = grouping, domains
        self._chunk_numel = chunk_numel
        self._domain = domains[replica]
        self._shard = rank - self._domain.start
        self._degrees = sorted(set(grouping.layout.degrees))
        self._own = self._degrees.index(len(self._domain))
        self._finder = LaneFinder(self._degrees, len(self._domain), self._shard)
        self._has_hub = bool(grouping.hub_replicas)
        hub = grouping.hub_replicas if replica in grouping.hub_replicas else ()
        self.hub = [domains[each][self._shard] for each in hub]
        self._path = cache(lambda part: grouping.path(replica, part))
        self._addresses = cache(self._address_path)
        self._routes: dict[tuple[tuple[Lane, int], ...], Route] = {}

    def bucket(self, specs: Sequence[TensorSpec], members: Sequence[int]) -> BucketPlan:
        offsets, numel = {}, 0
        lanes: dict[Lane, list[range]] = defaultdict(list)
        # Sharded tensors lie side by side, so that a hub can all-reduce them as one.
        for index in sorted(members, key=lambda index: not specs[index].axes):
            offsets[index] = numel = round_up(numel, TENSOR_ALIGNMENT)
            for lane, length in self._finder.runs(specs[index], index):
                lanes[lane].append(range(numel, numel + length))
                numel += length
        slices: list[list[tuple[Lane, list[range]]]]
        slices = [
            [] for _ in range(_count_chunks(specs, members, self._grouping, self._chunk_numel))
        ]
        parts = max(stripes.parts if (stripes := specs[i].stripes) else 1 for i in members)
        # The sort is stable, so two ranks list the lanes that they exchange in the same order.
        for lane in sorted(lanes, key=lambda lane: not self._speaks_for(lane)):
            step = sum(map(len, lanes[lane]))
            if step * parts > self._chunk_numel * SMALL:
                step = round_up(-(-step // len(slices)), CUT_ALIGNMENT)
            for position, runs in enumerate(_slice(lanes[lane], step)):
                slices[position].append((lane, runs))
        return BucketPlan(offsets, numel, [self._chunk(lanes) for lanes in slices])

    def _speaks_for(self, lane: Lane) -> bool:
        return lane.primaries[self._own] == self._shard

    def _address_path(self, part: int | None) -> list[tuple[list[Address], list[Address]]]:
        """List what a part's hops send and receive, and last what is owned."""
        adds, returns, owned, *_ = self._path(part)
        hops = [*adds, *(Hop(hop.down, hop.up) for hop in returns), Hop(owned, [])]
        return [(self._address(sends), self._address(receives)) for sends, receives in hops]

    def _address(self, shares: list[Share]) -> list[Address]:
        domains = [self._domains[share.replica] for share in shares]
        return [
            (domain.start, self._degrees.index(len(domain)), share.start, share.stop)
            for domain, share in zip(domains, shares, strict=True)
        ]

    def _chunk(self, lanes: list[tuple[Lane, list[range]]]) -> Chunk:
        moves, contents, offset = [], [], 0
        for lane, runs in lanes:
            start = offset
            for run in runs:
                moves.append((offset, run.start, len(run)))
                offset += len(run)
            contents.append((lane, offset - start))
            offset = round_up(offset, CUT_ALIGNMENT)
        key = tuple(contents)
        if key not in self._routes:  # most chunks of a bucket are alike
            self._routes[key] = self._route(key)
        return Chunk(moves, self._routes[key])

    def _route(self, contents: Sequence[tuple[Lane, int]]) -> Route:
        fold: tuple[list[Transfer], list[Transfer]] = [], []  # its sends and its receives
        copy: tuple[list[Transfer], list[Transfer]] = [], []
        hops: list[tuple[list[Transfer], list[Transfer]]]
        hops = [([], []) for _ in self._addresses(None)]
        offset = primary = 0
        for lane, length in contents:
            end, path = round_up(offset + length, CUT_ALIGNMENT), self._path(lane.part)
            if is_primary := self._speaks_for(lane):
                primary = end
                others = [shard for shard in lane.holders[self._own] if shard != self._shard]
                for (sends, receives), (to, of) in zip(
                    hops, self._addresses(lane.part), strict=True
                ):
                    sends += _transfers(to, lane, offset, length)
                    receives += _transfers(of, lane, offset, length)
            else:
                others = [lane.primaries[self._own]]
            copies = [(self._domain[shard], offset, length) for shard in others]
            fold[is_primary].extend(copies if lane.partial and path.folds else [])
            copy[not is_primary].extend(copies if path.copies else [])
            offset = end
        (owned, _), adding = hops.pop(), len(self._path(None).adds)
        phases = [SyncPhase(*each, adds=True) for each in [fold, *hops[:adding]]]
        if adding and not self._has_hub:
            phases[-1] = replace(phases[-1], finishes=True)
        if self._has_hub:
            phases.append(SyncPhase(all_reduce=primary if self.hub else 0))
        phases += [SyncPhase(*each) for each in [*hops[adding:], copy]]
        return Route(offset, primary, tuple(phases), tuple(each[1:] for each in owned))


def _transfers(shares: list[Address], lane: Lane, offset: int, length: int) -> Iterator[Transfer]:
    grains = -(-length // CUT_ALIGNMENT)
    for first_rank, degree_index, start, stop in shares:
        begin = grains * start // WHOLE * CUT_ALIGNMENT
        end = min(grains * stop // WHOLE * CUT_ALIGNMENT, length)
        if begin < end:
            yield first_rank + lane.primaries[degree_index], offset + begin, end - begin


def _slice(runs: list[range], step: int) -> Iterator[list[range]]:
    """Cut a list of runs into lists of `step` elements each; the last may be short."""
    taken, room = [], step
    for run in runs:
        while run:
            taken.append(run[:room])
            run, room = run[room:], room - len(taken[-1])
            if not room:
                yield taken
                taken, room = [], step
    if taken:
        yield taken


def round_up(value: N, multiple: int) -> N:
    return -(-value // multiple) * multiple
