"""Who holds the interval that someone needs: the question behind migration and loading."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

S = TypeVar("S")
Move = tuple[int, int, int]  # to, from, elements


class Offer(NamedTuple, Generic[S]):
    """Says that `source` has `interval` of a flattened tensor, at `offset` in its own buffer."""

    source: S
    interval: range
    offset: int


class Fetch(NamedTuple, Generic[S]):
    """Says to take `numel` elements at `offset` of `source`, and put them at `to`."""

    source: S
    to: int
    offset: int
    numel: int


def offers_of(source: S, intervals: Iterable[range]) -> Iterator[Offer[S]]:
    """Yield the offers of a buffer that stores `intervals` one after another."""
    offset = 0
    for interval in intervals:
        yield Offer(source, interval, offset)
        offset += len(interval)


def cover(
    wanted: Sequence[range], offers: Iterable[Offer[S]]
) -> tuple[list[Fetch[S]], list[range]]:
    """Fill a buffer of `wanted` intervals, each element from the first offer that has it.

    Returns the fetches, and the intervals that nobody has.
    """
    gaps = [(gap, to) for _, gap, to in offers_of(None, wanted) if gap]
    fetches: list[Fetch[S]] = []
    for source, held, offset in offers:
        if not gaps:
            break
        remaining = []
        for gap, to in gaps:
            start, stop = max(gap.start, held.start), min(gap.stop, held.stop)
            if start >= stop:
                remaining.append((gap, to))
                continue
            fetch = Fetch(source, to + start - gap.start, offset + start - held.start, stop - start)
            fetches.append(fetch)
            before, after = range(gap.start, start), range(stop, gap.stop)
            sides = (before, to), (after, to + stop - gap.start)
            remaining += [side for side in sides if side[0]]
        gaps = remaining
    return fetches, [gap for gap, _ in gaps]
