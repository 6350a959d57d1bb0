"""Which groups keep which parts of a sharded optimizer's state, and which speaks for an element.

There are as many parts as replicas at launch. A group has its parts of every tensor that it holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ntp_ext.plan.intervals import cover, offers_of
from ntp_ext.plan.place import Chunks, Parts, Slot
from ntp_ext.plan.tensor import TensorSpec


class Keeper(NamedTuple):
    """Describes a group that trains.

    Attributes:
        home: The replica that it was in at launch.
        held: The parts that it has now.
        has_room: Tells whether so many parts fit in its memory.
    """

    home: int
    domain: str
    degree: int
    chunks: Chunks | None = None
    held: Parts = ()
    has_room: Callable[[int], bool] = lambda _: True


class Piece(NamedTuple):
    """Says that a shard has `numel` elements from `start` on, at `offset` in its buffer."""

    start: int
    offset: int
    numel: int


def home_parts(home: int, parts: int, copies: int) -> Parts:
    """Give a replica's own parts. Its partners are far off in the layout, and so on other hosts.

    If `copies` divides `parts`, replicas form closed teams, and deaths in two teams lose nothing.
    """
    return tuple(sorted((home + copy * (parts // copies)) % parts for copy in range(copies)))


def choose_keepers(groups: Sequence[Keeper], parts: int, copies: int) -> list[Parts]:
    """Give each group its parts, so that `copies` domains have every layer's, where they can.

    A group always has its home's. One that stands in for another stays while it is needed.
    """
    kept = [set(home_parts(group.home, parts, copies)) for group in groups]
    for holders in _holders_by_layer([group.chunks for group in groups]):
        least_domains = min(copies, len({groups[each].domain for each in holders}))
        keepers = _by_part(holders, [tuple(each) for each in kept])
        for part in range(parts):
            while True:
                domains = {groups[each].domain for each in keepers[part]}
                taken = domains if len(domains) < least_domains else set()
                if len(keepers[part]) >= copies and not taken:
                    break
                free = [h for h in holders if part not in kept[h] and groups[h].domain not in taken]
                able = [h for h in free if part in groups[h].held or _has_room(groups[h], kept[h])]
                if not able and keepers[part]:
                    break
                chosen = min(
                    able or free,
                    key=lambda h: (part not in groups[h].held, len(kept[h]) / groups[h].degree),
                )
                kept[chosen].add(part)
                keepers[part].append(chosen)
    return [tuple(sorted(each)) for each in kept]


def fewest_copies(cuts: Sequence[Chunks | None], parts: Sequence[Parts | None]) -> int:
    """Count the groups that have the rarest part of any layer."""
    kept, layers = [each or (0,) for each in parts], _holders_by_layer(cuts)
    return min(len(each) for holders in layers for each in _by_part(holders, kept).values())


def speakers(spec: TensorSpec, groups: Sequence[Slot], first: int) -> dict[int, Parts | None]:
    """Choose one group for each part of a tensor, from those that hold it, going round.

    Args:
        first: Where to begin among the holders. It is all that a tensor without stripes needs.
    """
    holders = [index for index, group in enumerate(groups) if spec.is_in(group.chunks)]
    holders = holders[first % len(holders) :] + holders[: first % len(holders)]
    if not spec.stripes:
        return {holders[0]: None}
    chosen: dict[int, Parts | None] = {}
    left = set(range(spec.stripes.parts))
    for holder in holders:
        if parts := left.intersection(groups[holder].parts or ()):
            chosen[holder] = tuple(sorted(parts))
            left -= parts
    return chosen


def spoken_by(spec: TensorSpec, slot: Slot, parts: Parts | None) -> Iterator[Piece]:
    """List what a shard has of some of its parts, and no earlier shard of its group."""
    earlier = (spec.intervals(slot.degree, shard, None, parts) for shard in range(slot.shard))
    offers = (offer for intervals in earlier for offer in offers_of(None, intervals))
    _, own = cover(spec.intervals(*slot._replace(parts=parts)), offers)
    for interval in own:
        for _, to, offset, numel in cover([interval], offers_of(None, spec.intervals(*slot)))[0]:
            yield Piece(interval.start + to, offset, numel)


def _has_room(group: Keeper, kept: set[int]) -> bool:
    return group.has_room(len(kept) + 1)


def _by_part(holders: Sequence[int], kept: Sequence[Parts]) -> dict[int, list[int]]:
    keepers = defaultdict(list)
    for holder in holders:
        for part in kept[holder]:
            keepers[part].append(holder)
    return keepers


def _holders_by_layer(cuts: Sequence[Chunks | None]) -> Iterator[list[int]]:
    """List the groups that hold a layer, once for each run of layers in which they are the same."""
    for layer in sorted({start for chunks in cuts for start, _ in chunks or [(0, 0)]}):
        spec = TensorSpec((1,), layers=(layer,))
        yield [group for group, chunks in enumerate(cuts) if spec.is_in(chunks)]
