"""A model as the planners see it, and what it costs a rank at any degree."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ntp_ext.plan.activations import FLOAT, VALUE, Saved, attention_saves, mlp_saves
from ntp_ext.plan.axis import Axis, Heads
from ntp_ext.plan.batch import busiest_work
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.ranges import require
from ntp_ext.plan.stages import Chain
from ntp_ext.plan.tensor import TensorSpec

# Speed goes as power to this exponent. The paper's curve has 0.63 to 0.70, and older cards are
# flatter. In training it sets the first guess and the feedback's gain, but not where that ends.
EXPONENT = 0.6
MAX_DEGREE = 576  # a limit on sizes: eight NVL72 racks
# In fp32, for a parameter. Muon has one moment, but a direction too, and AdamW beside it.
MOMENT_BYTES = {"adamw": 8, "sgd": 0, "muon": 8}


def state_width(optimizer: str, replicas: int, copies: int = 0, dtype: str = "fp32") -> float:
    """Give the bytes that a parameter takes in a replica, with its gradient and its moments.

    Args:
        copies: Of a sharded optimizer's state, or 0 if every replica has one.
        dtype: Of the weights. Those of bf16 have an fp32 master beside their moments.
    """
    require("optimizer_copies", copies, 0)
    if dtype not in ("fp32", "bf16"):
        raise ValueError(f"`weight_dtype` must be fp32 or bf16, not {dtype!r}")
    if dtype == "bf16" and not copies:
        raise ValueError("`weight_dtype` bf16 needs `optimizer_copies`")
    share, moments = min(copies or replicas, replicas) / replicas, MOMENT_BYTES[optimizer]
    return 6 + (4 + moments) * share if dtype == "bf16" else 8 + moments * share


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
        tensors: Every parameter, a tied one once. These and `matrices` name their layers.
        matrices: As for `busiest_work`.
        attention: The heads of each layer.
        cuts: What each layer shares out, with the vocabulary.
        saved: What each layer saves for backward, and after those the output layer and the loss.
        hidden: The features of a token between layers.
        whole: A sentence for each kind of module that is not split.
    """

    name: str
    tensors: Sequence[TensorSpec]
    matrices: Sequence[tuple[TensorSpec, float]]
    attention: Sequence[Heads]
    cuts: Sequence[Sequence[Cut]]
    saved: Sequence[Sequence[Saved]] = ()
    hidden: int = 0
    whole: Sequence[str] = ()

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def parameters(self) -> int:
        return sum(spec.numel for spec in self.tensors)

    def work(self, degree: int, seq_len: int = 0) -> float:
        """Count the busiest rank's multiplications for a token, by weights only if no `seq_len`."""
        weights, scores = (busiest_work(each.items(), degree) for each in self._products)
        return weights + seq_len * scores

    def chain(self, interleave: int = 1, seq_len: int = 0) -> Chain:
        """Give the chain that training cuts, or with `seq_len` one whose work has the scores."""
        if not any(spec.layers for spec, _ in self.matrices):
            raise ValueError(f"{self.name} cannot be cut into stages: its matrices name no layers")
        scores = [(spec, seq_len) for spec in self._scores if seq_len]
        return Chain(self.layers, [*self.matrices, *scores], self.tensors, interleave)

    def held(self, degree: int, chunks: Chunks | None = None) -> list[int]:
        """Count the parameters of each shard of a group that has these layers."""
        whole, widths = 0, Counter[Axis]()
        for spec in filter(lambda spec: spec.is_in(chunks), self.tensors):
            whole += 0 if spec.axes else spec.numel
            for axis in spec.axes:
                widths[axis] += spec.row_numel
        held = [whole] * degree
        for axis, width in widths.items():
            held = [n + width * len(span) for n, span in zip(held, axis.spans(degree), strict=True)]
        return held

    def lowest_degree(self, room: float) -> int | None:
        """Return the lowest degree at which no rank holds more than `room` parameters."""
        degrees = range(1, MAX_DEGREE + 1)
        index = bisect_left(degrees, True, key=lambda degree: max(self.held(degree)) <= room)
        return degrees[index] if index < len(degrees) else None

    @cached_property
    def _products(self) -> tuple[dict[TensorSpec, float], dict[TensorSpec, float]]:
        return _merged(self.matrices), _merged((spec, 1) for spec in self._scores)

    @cached_property
    def _scores(self) -> list[TensorSpec]:
        """List matrices that stand for attention's work, for each token of the sequence."""
        # A causal query meets half the sequence, once for the scores and once for the values.
        axes = enumerate(heads.query_axis for heads in self.attention)
        return [TensorSpec((axis.size, 1), (axis,), layers=(layer,)) for layer, axis in axes]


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
    tensors, cuts, saved = [], [], []
    norms = Saved(hidden, FLOAT.times(2), "residual")
    for layer, (each, ffn) in enumerate(zip(attention, ffns, strict=True)):
        axes = each.query_axis, each.kv_axis, each.kv_axis, each.query_axis, ffn, ffn
        tensors += [TensorSpec((axis.size, hidden), (axis,), layers=(layer,)) for axis in axes]
        cuts.append([*cuts_of(each), Cut("ffn_columns", ffn)])
        mlp = mlp_saves(hidden, ffn, VALUE.times(2), matrices=2)
        saved.append([norms, *attention_saves(hidden, each), *mlp])
    matrices = [(spec, 1) for spec in tensors]
    return Profile("the paper's model", tensors, matrices, attention, cuts, [*saved, []], hidden)
