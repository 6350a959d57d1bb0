"""A parameter in its canonical order, where every shard is one interval per axis."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ntp_ext.plan.axis import Axis
from ntp_ext.plan.place import Chunks, Parts
from ntp_ext.plan.stripes import Stripes


@dataclass(frozen=True)
class TensorSpec:
    """Describes how one parameter is spread over a group of any degree.

    Args:
        shape: The unsharded shape, with the dimension that is cut first.
        axes: The parts of that dimension, several for a fused weight. With none, all ranks
            hold the whole tensor.
        partial: Ranks that hold the same element each have a part of its gradient, to be summed.
            Otherwise each has all of it.
        transposed: The plain torch module stores the transpose of `shape`.
        layers: In a model with stages, those that use it: two for a tied embedding. A group that
            has none of them holds an empty shard. With no layers, every group holds it.
        stripes: For a sharded optimizer's state. A shard is then flat, and has only its group's
            parts. Intervals are of the striped order.
    """

    shape: tuple[int, ...]
    axes: tuple[Axis, ...] = ()
    partial: bool = False
    transposed: bool = False
    layers: tuple[int, ...] = ()
    stripes: Stripes | None = None

    def __post_init__(self) -> None:
        if self.axes and sum(axis.size for axis in self.axes) != self.shape[0]:
            raise ValueError(f"{self.axes} do not add up to the first dimension of {self.shape}")

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def row_numel(self) -> int:
        return prod(self.shape[1:])

    def is_in(self, chunks: Chunks | None) -> bool:
        """Tell whether a group with these layers holds it."""
        if chunks is None or not self.layers:
            return True
        return any(start <= layer < stop for layer in self.layers for start, stop in chunks)

    def most_rows(self, degree: int) -> int:
        return sum(max(map(len, axis.spans(degree))) for axis in self.axes)

    def rows(self, degree: int, shard: int) -> list[range]:
        """Return the rows of the unsharded tensor that a shard holds, one range per axis."""
        rows, start = [], 0
        for axis in self.axes:
            span = axis.spans(degree)[shard]
            rows.append(range(start + span.start, start + span.stop))
            start += axis.size
        return rows

    def intervals(
        self, degree: int, shard: int, chunks: Chunks | None = None, parts: Parts | None = None
    ) -> list[range]:
        """Return a shard's intervals of the flattened tensor, which it stores end to end."""
        plain = self.plain_intervals(degree, shard, chunks)
        return self.stripes.intervals(plain, parts) if self.stripes else plain

    def plain_intervals(self, degree: int, shard: int, chunks: Chunks | None) -> list[range]:
        """Return a shard's intervals as if there were no stripes."""
        if not self.is_in(chunks):
            return []
        if not self.axes:
            return [range(self.numel)]
        width = self.row_numel
        return [range(rows.start * width, rows.stop * width) for rows in self.rows(degree, shard)]

    def describe(self, interval: range) -> str:
        """Name an interval as the user of the plain model would."""
        if len(interval) == self.numel:
            return "all"
        if self.stripes:
            return f"some of part {self.stripes.part_at(interval.start)}"
        width, lines = self.row_numel, "columns" if self.transposed else "rows"
        return f"{lines} {interval.start // width} to {(interval.stop - 1) // width}"

    def local_shape(
        self, degree: int, shard: int, chunks: Chunks | None = None, parts: Parts | None = None
    ) -> tuple[int, ...]:
        if self.stripes:
            return (sum(map(len, self.intervals(degree, shard, chunks, parts))),)
        if not self.is_in(chunks):
            return (0, *self.shape[1:])
        if not self.axes:
            return self.shape
        return (sum(map(len, self.rows(degree, shard))), *self.shape[1:])

    def typical_numel(self, degree: int) -> int:
        """Estimate what a rank holds, as one number on which all ranks agree."""
        if not self.axes:
            return self.numel
        rows = sum(max(-(-a.size // degree), min(a.block, a.size)) for a in self.axes)
        return rows * self.row_numel
