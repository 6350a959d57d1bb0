"""What a forward pass saves for backward, on each rank of a group."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ntp_ext.plan.axis import Axis, Heads
from ntp_ext.plan.stages import Floats


class Bytes(NamedTuple):
    """Gives an element's size under each compute dtype."""

    bf16: float
    fp32: float

    def times(self, count: float) -> Bytes:
        return Bytes(self.bf16 * count, self.fp32 * count)


VALUE, FLOAT = Bytes(2, 4), Bytes(4, 4)
CAST = Bytes(2, 0)  # a copy that only autocast makes
CAPACITY = 1.25  # assumed: the most that a router sends a rank, over an even share


@dataclass(frozen=True)
class Run:
    """Holds the settings of training that decide its activations."""

    seq_len: int
    dtype: str = "bf16"
    sequence_parallel: bool = False
    recompute: bool = False
    interleave: int = 1
    micro_batch: int | None = None


class Saved(NamedTuple):
    """Describes a saved tensor.

    Attributes:
        features: In a row. A rank has its span of an `Axis`, and the KV heads of `Heads`.
        rows: A rank has one for each of the "tokens", for its "own" part of them, for each of the
            "pairs" of tokens, or just "one". "residual" is "own" under sequence parallelism,
            and "routed" is "tokens" with room for a router's skew.
        window: It is saved only for sequences of at least this length.
    """

    features: int | Axis | Heads
    size: Bytes = VALUE
    rows: Literal["tokens", "own", "residual", "routed", "pairs", "one"] = "tokens"
    window: int = 0


def linear_saves(inputs: int | Axis, outputs: int | Axis) -> Saved:
    """Describe a weight's bf16 copy. Each pass casts its own, so a pipeline holds several."""
    axis, width = (inputs, outputs) if isinstance(outputs, int) else (outputs, inputs)
    assert isinstance(width, int)
    return Saved(axis, CAST.times(width), "one")


def attention_saves(hidden: int, heads: Heads) -> list[Saved]:
    """List what fused attention saves: its input, queries, keys, values, result and weights."""
    query, kv = heads.query_axis, heads.kv_axis
    weights = [linear_saves(hidden, axis) for axis in (query, kv, kv, query)]
    return [Saved(hidden), Saved(query, VALUE.times(2)), Saved(heads, VALUE.times(2)), *weights]


def mlp_saves(hidden: int, ffn: Axis, inner: Bytes, matrices: int) -> list[Saved]:
    """List what an MLP saves, if it keeps `inner` for each column of a token."""
    return [Saved(hidden), Saved(ffn, inner), *[linear_saves(hidden, ffn)] * matrices]


def saved_bytes(tensors: Iterable[Saved], run: Run, samples: int, degree: int) -> Floats:
    """Count what each shard saves in one forward pass."""
    tokens, total = samples * run.seq_len, np.zeros(degree)
    own = samples * np.array([len(range(shard, run.seq_len, degree)) for shard in range(degree)])
    rows = {"tokens": tokens, "own": own, "pairs": tokens * run.seq_len, "one": 1}
    rows["residual"] = own if run.sequence_parallel else tokens
    rows["routed"] = tokens * min(CAPACITY, degree)
    for each in tensors:
        if run.seq_len >= each.window:
            size = getattr(each.size, run.dtype)
            total += _features(each.features, degree) * size * rows[each.rows]
    return total


def _features(features: int | Axis | Heads, degree: int) -> Floats:
    if isinstance(features, int):
        return np.full(degree, features, float)
    if isinstance(features, Axis):
        return np.array(list(map(len, features.spans(degree))), float)
    # Where a rank's queries pair unevenly with its KV heads, those are repeated for each query.
    pairings = (features.pairing(degree, shard) for shard in range(degree))
    counts = (len(p) if len(set(map(p.count, set(p)))) > 1 else len(set(p)) for p in pairings)
    return np.fromiter(counts, float) * features.dim
