"""What each stage of a replica holds at its peak, and which layouts fit on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from ntp_ext.plan.activations import FLOAT, Run, Saved, saved_bytes
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.profile import Profile
from ntp_ext.plan.schedule import plan_turns
from ntp_ext.plan.stages import Floats

MARGIN = 0.1  # of a GPU, assumed: for CUDA, NCCL, the sync's scratch and backward's temporaries
MAX_SUGGESTED_STAGES = 64


class Footprint(NamedTuple):
    """Holds the most bytes that any rank of a stage has of each kind.

    Attributes:
        recomputed_bytes: The activations of the one block that backward runs again.
    """

    degree: int
    layers: Chunks
    state_bytes: int
    activation_bytes: int
    recomputed_bytes: int


class Suggestion(NamedTuple):
    degrees: tuple[int, ...]
    run: Run
    stages: list[Footprint]


@dataclass(frozen=True)
class Gpu:
    """Describes a GPU's memory, of which the state never gets the last `reserve` bytes."""

    memory: float
    reserve: float = 0

    def room(self, stage: Footprint) -> float:
        """Give the bytes that are left for the state."""
        activations = stage.activation_bytes + stage.recomputed_bytes
        return self.memory - max(activations + MARGIN * self.memory, self.reserve)

    def need(self, stage: Footprint) -> int:
        return ceil(stage.state_bytes + self.memory - self.room(stage))

    def fits(self, stages: Sequence[Footprint]) -> bool:
        return all(stage.state_bytes <= self.room(stage) for stage in stages)


class Memory:
    """Estimates the memory of a run whose state has `width` bytes for a parameter."""

    def __init__(self, model: Profile, run: Run, width: float) -> None:
        self._model, self.run, self._width = model, run, width
        self._chain = model.chain(run.interleave)
        self._saved = cache(self._by_layer)

    def stages(self, degrees: Sequence[int], share: int, size: int) -> list[Footprint]:
        """Give each stage's peak, for `share` samples in micro-batches of `size`."""
        found = []
        for stage, chunks in enumerate(self._chain.cut(degrees) or ()):
            degree = degrees[stage]
            kept, redone = self._saved(min(size, share), degree)
            # The output layer and the loss come after the last layer.
            sizes = [kept[start : stop + (stop == len(redone))].sum(0) for start, stop in chunks]
            peak = _peak(sizes, stage, len(degrees), ceil(share / size))
            block = max(redone[start:stop].max() for start, stop in chunks) * bool(share)
            state = ceil(max(self._model.held(degree, chunks)) * self._width)
            found.append(Footprint(degree, chunks, state, int(peak.max()), int(block)))
        return found

    def _by_layer(self, samples: int, degree: int) -> tuple[Floats, Floats]:
        """Give what each layer keeps until backward, and what it has only while it is redone."""
        model, run = self._model, self.run
        kept = np.array([saved_bytes(each, run, samples, degree) for each in model.saved])
        redone = kept[:-1] * run.recompute
        if run.recompute:
            kept[:-1] = saved_bytes([Saved(model.hidden, FLOAT, "residual")], run, samples, degree)
        return kept, redone


def suggest(
    model: Profile, run: Run, width: float, gpu: Gpu, domain_size: int, share: int
) -> Iterator[Suggestion]:
    """Yield the smallest replica that fits, and any smaller one that trades time for memory."""
    most = min(model.layers // run.interleave, MAX_SUGGESTED_STAGES)
    rows: list[tuple[int, ...]] = [(d,) for d in range(1, domain_size) if domain_size % d == 0]
    rows += [(domain_size,) * stages for stages in range(1, max(most, 1) + 1)]
    rows = [row for row in rows if sum(row) * gpu.memory >= model.parameters * width]
    plain = replace(run, micro_batch=1)
    for each in plain, replace(plain, sequence_parallel=True, recompute=True):
        memory = Memory(model, each, width)
        for index, row in enumerate(rows):
            if gpu.fits(stages := memory.stages(row, share, 1)):
                yield Suggestion(row, each, stages)
                rows = rows[:index]
                break


def _peak(sizes: Sequence[Floats], stage: int, stages: int, micro_batches: int) -> Floats:
    """Give the most that a stage holds at once, if a pass through its chunks saves `sizes`."""
    if len(sizes) == 1:
        return sizes[0] * min(micro_batches, stages - stage)
    # Further waves of micro-batches repeat the first few.
    count = min(micro_batches, 2 * stages + micro_batches % stages)
    turns = plan_turns(stage, stages, count, len(sizes))
    steps = [sizes[p.chunk // stages] * (1 - 2 * p.is_backward) for t in turns for p in t.runs]
    return np.cumsum([0 * sizes[0], *steps], 0).max(0)
