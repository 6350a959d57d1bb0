"""Cutting a model's layers into stages, by what each costs at its stage's degree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ntp_ext.plan.batch import busiest_work
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.tensor import TensorSpec

Floats = NDArray[np.float64]
Weighted = Sequence[tuple[TensorSpec, float]]

ROUNDING = 1 + 1e-9


class Chain:
    """Describes a model as a row of layers. The first has the embedding, and the last the output.

    Each spec names its `layers`. One that names none is on every stage.

    Args:
        matrices: As for `busiest_work`.
        tensors: Every parameter, a tied one once.
        interleave: The chunks of layers in each stage of a replica that has several stages.
        state: Each tensor that a rank keeps, with its bytes for an element. It decides what fits.
    """

    def __init__(
        self,
        layers: int,
        matrices: Weighted,
        tensors: Sequence[TensorSpec],
        interleave: int = 1,
        state: Weighted = (),
    ) -> None:
        self.layers, self.interleave = layers, interleave
        self._matrices, self._tensors, self._state = matrices, tensors, state
        self._work = cache(lambda degree: self._by_layer(matrices, busiest_work, degree))
        self._numel = cache(lambda d: self._by_layer([(spec, 1) for spec in tensors], _size, d))
        self._bytes = cache(lambda degree: self._by_layer(state, _size, degree))
        self._cut = cache(self._best_cut)
        self.need = cache(self._need)

    def with_state(self, state: Weighted) -> Chain:
        return Chain(self.layers, self._matrices, self._tensors, self.interleave, state)

    def work(self, degree: int, chunks: Chunks) -> float:
        """Count the multiplications for a token on the busiest rank of a group."""
        return float(sum(self._work(degree)[start:stop].sum() for start, stop in chunks))

    def cut(self, degrees: Sequence[int], room: float | None = None) -> list[Chunks] | None:
        """Give each stage's layers, or None if they do not fit in `room` bytes a rank.

        The slowest chunk is as fast as it can be. Among such cuts, the weights are spread evenly.
        """
        check_stages(self.layers, len(degrees), self.interleave)
        return self._cut(tuple(degrees), room)

    def is_covered_by(self, stages: Sequence[Chunks]) -> bool:
        """Tell whether these stages, in this order, run every layer once."""
        edges = [edge for turn in zip(*stages, strict=False) for chunk in turn for edge in chunk]
        is_even = len(set(map(len, stages))) == 1
        return is_even and [0, *edges[1::2]] == [*edges[::2], self.layers]

    def _need(self, degree: int, chunks: Chunks) -> int:
        """Bound the bytes of state on a rank of a group, as if it had all the larger shards."""
        return int(_size((each for each in self._state if each[0].is_in(chunks)), degree))

    def _best_cut(self, degrees: tuple[int, ...], room: float | None) -> list[Chunks] | None:
        if room is not None:
            # First, as the search below gives each of a stage's chunks only an even share of it.
            fastest = self._cut(degrees, None)
            if fastest and max(map(self.need, degrees, fastest)) <= room:
                return fastest
        if len(degrees) == 1:
            return [((0, self.layers),)] if room is None else None
        times = {degree: self._allowed(degree, room) for degree in set(degrees)}
        turns = degrees * self.interleave
        slowest, _ = _cheapest([times[degree] for degree in turns], np.maximum)
        if slowest == np.inf:
            return None
        sizes = {
            degree: np.where(time <= slowest * ROUNDING, _spans(self._numel(degree)) ** 2, np.inf)
            for degree, time in times.items()
        }
        _, edges = _cheapest([sizes[degree] * degree for degree in turns], np.add)
        chunks = list(pairwise(edges))
        return [tuple(chunks[stage :: len(degrees)]) for stage in range(len(degrees))]

    def _allowed(self, degree: int, room: float | None) -> Floats:
        """Give the work from each layer to each other, or infinity where that is no chunk."""
        times = _spans(self._work(degree))
        times[np.tril_indices(self.layers + 1)] = np.inf
        if room is not None:
            each = (room - self.need(degree, ())) / self.interleave
            times[_spans(self._bytes(degree)) > each] = np.inf
        return times

    def _by_layer(
        self, tensors: Weighted, measure: Callable[[Weighted, int], float], degree: int
    ) -> Floats:
        members = defaultdict(list)
        for spec, weight in tensors:
            for layer in spec.layers:
                members[layer].append((replace(spec, layers=()), weight))
        return np.array([measure(members[layer], degree) for layer in range(self.layers)], float)


def check_stages(layers: int, stages: int, interleave: int) -> None:
    """Refuse a pipeline in which some chunk would have no layer."""
    if stages > 1 and stages * interleave > layers:
        parts = f"{stages:,} stages" + f" of {interleave:,} chunks each" * (interleave > 1)
        raise ValueError(f"the model has {layers:,} layers, which is too few for {parts}")


def _size(tensors: Iterable[tuple[TensorSpec, float]], degree: int) -> float:
    return sum(
        width * (spec.row_numel * spec.most_rows(degree) if spec.axes else spec.numel)
        for spec, width in tensors
    )


def _spans(costs: Floats) -> Floats:
    """Sum the costs from layer `i` up to layer `j`, at `[i, j]`."""
    before = np.append(0, np.cumsum(costs))
    return before[None, :] - before[:, None]


def _cheapest(chunks: Sequence[Floats], combine: np.ufunc) -> tuple[float, list[int]]:
    """Find the least combined cost of chunks that follow each other, and their edges."""
    best, choices = np.append(0, np.full(len(chunks[0]) - 1, np.inf)), []
    for costs in chunks:
        table = combine(best[:, None], costs)
        best = table.min(0)
        choices.append(table.argmin(0))
    edges = [len(best) - 1]
    for starts in reversed(choices):
        edges.append(int(starts[edges[-1]]))
    return float(best[-1]), edges[::-1]
