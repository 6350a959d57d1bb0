"""A model as the planners see it, and what it costs a rank at any degree."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ntp_ext.plan.axis import Axis, Heads
from ntp_ext.plan.batch import busiest_work
from ntp_ext.plan.tensor import TensorSpec

# Speed goes as power to this exponent. The paper's curve has 0.63 to 0.70, and older cards are
# flatter. In training it sets the first guess and the feedback's gain, but not where that ends.
EXPONENT = 0.6
MAX_DEGREE = 576  # a limit on sizes: eight NVL72 racks
STATE_BYTES = {"adamw": 16, "sgd": 8}  # for a parameter: it, its gradient and any moments, in fp32


class Cut(NamedTuple):
    """Names an axis as users know it, in items of `unit` features, such as heads."""

    name: str
    axis: Axis
    unit: int = 1

    def held(self, degree: int) -> list[range]:
        return [range(s.start // self.unit, s.stop // self.unit) for s in self.axis.spans(degree)]


def cuts_of(heads: Heads) -> list[Cut]:
    dim = heads.dim
    return [Cut("query_heads", heads.query_axis, dim), Cut("kv_heads", heads.kv_axis, dim)]


@dataclass(frozen=True)
class Profile:
    """Describes a model by its shapes alone.

    Args:
        tensors: Every parameter, a tied one once.
        matrices: As for `busiest_work`.
        attention: The heads of each layer.
        cuts: What each layer shares out, with the vocabulary.
    """

    name: str
    tensors: Sequence[TensorSpec]
    matrices: Sequence[tuple[TensorSpec, float]]
    attention: Sequence[Heads]
    cuts: Sequence[Sequence[Cut]]

    @property
    def parameters(self) -> int:
        return sum(spec.numel for spec in self.tensors)

    def work(self, degree: int, seq_len: int = 0) -> float:
        """Count the busiest rank's multiplications for a token, by weights only if no `seq_len`."""
        weights, scores = (busiest_work(each.items(), degree) for each in self._products)
        return weights + seq_len * scores

    def held(self, degree: int) -> list[int]:
        """Count the parameters of each shard."""
        held = [sum(spec.numel for spec in self.tensors if not spec.axes)] * degree
        for axis, width in self._widths.items():
            held = [n + width * len(span) for n, span in zip(held, axis.spans(degree), strict=True)]
        return held

    def lowest_degree(self, room: float) -> int | None:
        """Return the lowest degree at which no rank holds more than `room` parameters."""
        degrees = range(1, MAX_DEGREE + 1)
        index = bisect_left(degrees, True, key=lambda degree: max(self.held(degree)) <= room)
        return degrees[index] if index < len(degrees) else None

    @cached_property
    def _products(self) -> tuple[dict[TensorSpec, float], dict[TensorSpec, float]]:
        """Return the matrices of the weights, and those that stand for attention."""
        # A causal query meets half the sequence, once for the scores and once for the values.
        axes = (heads.query_axis for heads in self.attention)
        return _merged(self.matrices), _merged((TensorSpec((a.size, 1), (a,)), 1) for a in axes)

    @cached_property
    def _widths(self) -> Counter[Axis]:
        widths: Counter[Axis] = Counter()
        for spec in self.tensors:
            for axis in spec.axes:
                widths[axis] += spec.row_numel
        return widths


def _merged(matrices: Iterable[tuple[TensorSpec, float]]) -> dict[TensorSpec, float]:
    """Merge equal matrices, ignoring rotations that move the largest shard but keep its size."""
    merged: dict[TensorSpec, float] = defaultdict(float)
    for spec, usage in matrices:
        axes = (
            a if a.readers > 1 or a.size % a.block else Axis(a.size, a.block) for a in spec.axes
        )
        merged[TensorSpec(spec.shape, tuple(axes))] += usage
    return merged


def paper_model() -> Profile:
    """Return the profile of the paper's model."""
    # The paper names no vocabulary or KV heads, and its size implies an FFN of two matrices.
    hidden, heads, layers = 20480, 128, 100
    attention = [Heads(heads, heads, hidden // heads, layer) for layer in range(layers)]
    ffns = [Axis(4 * hidden, block=64, rotation=layer) for layer in range(layers)]
    tensors, cuts = [], []
    for each, ffn in zip(attention, ffns, strict=True):
        axes = each.query_axis, each.kv_axis, each.kv_axis, each.query_axis, ffn, ffn
        tensors += [TensorSpec((axis.size, hidden), (axis,)) for axis in axes]
        cuts.append([*cuts_of(each), Cut("ffn_columns", ffn)])
    return Profile("the paper's model", tensors, [(spec, 1) for spec in tensors], attention, cuts)
