"""Sorting a rank's gradient elements by who else holds them.

In every replica one holder, the primary, speaks for an element. Elements that have the same
holders and the same primary at every degree form a lane. All ranks that hold a lane see the
same elements in the same order, so they can name its axes by position alone.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from ntp_ext.plan.axis import Axis
from ntp_ext.plan.stripes import Stripes
from ntp_ext.plan.tensor import TensorSpec

REPLICATED_BLOCK = 1 << 14  # elements of a replicated tensor that share a primary


@dataclass(frozen=True, eq=False)  # by identity, which is quick: a finder makes each lane once
class Lane:
    """Names the primary and the holders of some elements, at each distinct degree of the layout.

    With a sharded optimizer, they are all of one `part`.
    """

    primaries: tuple[int, ...]
    holders: tuple[Sequence[int], ...]
    partial: bool
    part: int | None = None


class LaneFinder:
    """Finds the lanes of the shard `shard` at degree `degree`."""

    def __init__(self, degrees: Sequence[int], degree: int, shard: int) -> None:
        self._degrees = degrees
        self._degree = degree
        self._shard = shard
        self._lane = cache(Lane)
        self._found: dict[tuple[Axis, int, bool, bool], list[tuple[Lane, int]]] = {}

    def runs(self, spec: TensorSpec, index: int) -> list[tuple[Lane, int]]:
        """List the local shard of the model's `index`th tensor, in order, as (lane, length)."""
        if spec.numel == 0:
            return []
        if spec.axes:
            axes = [(axis, spec.row_numel, False, True) for axis in spec.axes]
        else:
            axes = [(Axis(spec.numel, REPLICATED_BLOCK, rotation=index), 1, True, spec.partial)]
        for each in axes:
            if each not in self._found:
                self._found[each] = list(self._walk(*each))
        runs: list[tuple[Lane, int]] = []
        intervals = spec.plain_intervals(self._degree, self._shard, None)
        for each, interval in zip(axes, intervals, strict=True):
            runs += self._striped(self._found[each], interval.start, spec.stripes)
        return runs

    def _striped(
        self, runs: list[tuple[Lane, int]], start: int, stripes: Stripes | None
    ) -> Iterator[tuple[Lane, int]]:
        """Cut runs, which begin at the element `start`, where their stripes end."""
        if not stripes:
            yield from runs
            return
        for lane, length in runs:
            for part, numel in stripes.runs(range(start, start := start + length)):
                yield self._lane(lane.primaries, lane.holders, lane.partial, part), numel

    def _walk(
        self, axis: Axis, width: int, replicated: bool, partial: bool
    ) -> Iterator[tuple[Lane, int]]:
        held = range(axis.size) if replicated else axis.spans(self._degree)[self._shard]
        block, size = axis.block * width, axis.size * width
        marks = [axis.marks(degree) for degree in self._degrees]
        # The holders of a copied block speak for it in proportion to their readers.
        cuts = [[min(mark * block // axis.readers, size) for mark in row] for row in marks]
        position, end = held.start * width, held.stop * width
        while position < end:
            primaries = tuple(bisect_right(row, position) - 1 for row in cuts)
            stop = min(end, *(row[shard + 1] for row, shard in zip(cuts, primaries, strict=True)))
            holders: tuple[Sequence[int], ...]
            if replicated:
                holders = tuple(range(degree) for degree in self._degrees)
            elif axis.readers > 1:
                copy = position // block
                stop = min(stop, (copy + 1) * block)
                readers = range(copy * axis.readers, (copy + 1) * axis.readers)
                holders = tuple(_shards_with(readers, row) for row in marks)
            else:
                holders = tuple((shard,) for shard in primaries)
            yield self._lane(primaries, holders, partial), stop - position
            position = stop


def _shards_with(units: range, marks: list[int]) -> tuple[int, ...]:
    first, last = (bisect_right(marks, unit) - 1 for unit in (units[0], units[-1]))
    return tuple(shard for shard in range(first, last + 1) if marks[shard] < marks[shard + 1])
