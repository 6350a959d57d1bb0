"""The order of a pipeline's passes, and of the exchanges between its stages.

Every pass has a tick on one timetable for the whole replica, and its input travels just before it.
A stage does all of a tick's sends and receives as one exchange. All stages thus meet in the order
of the ticks, so they cannot deadlock even if every exchange blocks, as it may in NCCL.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple


class Pass(NamedTuple):
    """Names a micro-batch's pass through a chunk. Chunk `c` is on stage `c % stages`."""

    micro_batch: int
    chunk: int
    is_backward: bool = False

    @property
    def source(self) -> Pass:
        """Name the pass whose result this one takes, if there is such a chunk."""
        return self._replace(chunk=self.chunk + (1 if self.is_backward else -1))


class Turn(NamedTuple):
    """Says what a stage does at a tick: an exchange, and then any pass.

    Attributes:
        sends, receives: The passes whose inputs leave this stage, and arrive at it.
    """

    sends: list[Pass]
    receives: list[Pass]
    runs: list[Pass]


@lru_cache(maxsize=64)
def plan_turns(
    stage: int, stages: int, micro_batches: int, interleave: int = 1, backward: bool = True
) -> list[Turn]:
    """List one stage's turns under 1F1B, or with several chunks a stage, its interleaved form."""
    chunks, turns = stages * interleave, defaultdict[int, Turn](lambda: Turn([], [], []))
    is_plain = interleave == 1 and backward
    tick = _one_f_one_b(stages) if is_plain else _lockstep(stages, micro_batches, interleave)
    for is_backward, micro_batch, chunk in product(
        (False, True)[: 1 + backward], range(micro_batches), range(chunks)
    ):
        each = Pass(micro_batch, chunk, is_backward)
        has_source = 0 <= each.source.chunk < chunks
        if chunk % stages == stage:
            turns[tick(each)].runs.append(each)
            turns[tick(each)].receives.extend([each] * has_source)
        elif has_source and each.source.chunk % stages == stage:
            turns[tick(each)].sends.append(each)
    return [turns[now] for now in sorted(turns)]


def most_in_flight(stage: int, stages: int, micro_batches: int, interleave: int = 1) -> int:
    """Count the forward passes, each of one chunk, whose activations a stage holds at once."""
    held = most = 0
    for turn in plan_turns(stage, stages, micro_batches, interleave):
        for each in turn.runs:
            held += -1 if each.is_backward else 1
            most = max(most, held)
    return most


def _one_f_one_b(stages: int) -> Callable[[Pass], int]:
    """Time each backward pass as early as it can be, so a stage holds at most `stages` forwards."""

    def tick(each: Pass) -> int:
        depth = 2 * stages - 1 - each.chunk if each.is_backward else each.chunk
        return 2 * each.micro_batch + depth

    return tick


def _lockstep(stages: int, micro_batches: int, interleave: int) -> Callable[[Pass], int]:
    """Time a forward and a backward pass for each tick, on all stages alike.

    Micro-batches go round the stages in waves. A wave has at least as many as there are stages,
    where it can, so that its first is back by the time that its last has left.
    """
    waves = max(micro_batches // stages, 1)
    edges = [micro_batches * wave // waves for wave in range(waves + 1)]
    wave_of = [(start, stop - start) for start, stop in pairwise(edges) for _ in range(start, stop)]
    longest = max([stages, *(size for _, size in wave_of)])
    warm_up = (interleave - 1) * longest + stages - 1

    def tick(each: Pass) -> int:
        start, size = wave_of[each.micro_batch]
        depth = stages * interleave - 1 - each.chunk if each.is_backward else each.chunk
        lap, step = divmod(depth, stages)
        began = start * interleave + each.micro_batch - start + each.is_backward * warm_up
        return began + lap * max(size, stages) + step

    return tick
