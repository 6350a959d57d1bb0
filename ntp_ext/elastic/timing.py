"""How long a replica computes for, apart from how long it waits for the others."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch


class Laps(NamedTuple):
    """Holds the seconds of a step's passes. The last backward begins with its first gradient."""

    earlier: float = 0.0
    last_forward: float = 0.0
    last_backward: float = 0.0


class Stopwatch:
    """Times a step's laps. On a GPU it goes by the stream, as the host runs ahead."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0  # on the host, from the start until `stop`
        self._device = device
        self._began = time.perf_counter()
        self._marks: list[tuple[str | None, Any]] = []  # each lap's name, and its start

    def switch(self, name: str | None) -> None:
        """Count the time from here on to that field of `Laps`, or to none."""
        self._marks.append((name, self._mark()))

    @contextmanager
    def lap(self, name: str | None) -> Iterator[None]:
        before = self._marks[-1][0] if self._marks else None
        self.switch(name)
        yield
        self.switch(before)

    def laps(self) -> Laps:
        """Wait for the end of the last lap, but not for the sync, and give the times."""
        seconds, on_gpu = dict.fromkeys(Laps._fields, 0.0), self._device.type == "cuda"
        if on_gpu:
            self._marks[-1][-1].synchronize()
        for (name, start), (_, stop) in pairwise(self._marks):
            if name:
                seconds[name] += start.elapsed_time(stop) / 1000 if on_gpu else stop - start
        return Laps(**seconds)

    def stop(self) -> None:
        self.seconds = time.perf_counter() - self._began

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def pipeline_time(stages: Sequence[float], passes: float) -> float:
    """Give a replica's time from its stages': the slowest's, and one pass through the others."""
    return max(stages) + (sum(stages) - max(stages)) / max(passes, 1)


def compute_times(groups: Sequence[Laps], in_one_order: bool) -> list[float]:
    """Give each group's time in its passes.

    Args:
        in_one_order: Whether all collectives start in one order, as on a GPU. A fast replica's
            last backward pass then stalls behind the sync, which waits for the slowest. So it
            counts only up to the multiple of its forward pass that the slowest replica's takes.
    """
    slowest = max(groups, key=lambda laps: laps.earlier + 3 * laps.last_forward)
    if not in_one_order or not slowest.last_forward:
        return [sum(laps) for laps in groups]
    ratio = slowest.last_backward / slowest.last_forward
    return [
        earlier + forward + min(backward, ratio * forward) for earlier, forward, backward in groups
    ]
