"""What a rank's program is doing, as it notes for the hang detector. Noting never waits."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

RECENT_STEPS = 20

Mark = Callable[[], bool]  # tells whether the device has got to some point of the program


def mark(device: torch.device) -> Mark:
    """Mark this point of the program, which a GPU gets to later than the host."""
    if device.type != "cuda":
        return lambda: True
    return torch.cuda.current_stream(device).record_event().query


@dataclass
class Span:
    """Tells whether the device is in a part of the program."""

    has_begun: Mark = lambda: True
    has_ended: Mark = lambda: False

    def is_running(self) -> bool:
        return self.has_begun() and not self.has_ended()


@dataclass
class Step:
    """Holds what is known from one step's opening until the next.

    Attributes:
        number: Its turn in the epoch.
        usual: The longest of the steps before it, in seconds, and the same on all ranks.
        work: From the opening to the end of the update. None if the loop may read its data there.
        excuses: The blocks in it that may take any time.
    """

    number: int = 0
    usual: float = math.inf
    work: Span | None = None
    excuses: list[Span] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)


class Activity:
    """Keeps a rank's notes for one epoch.

    Attributes:
        moves: Grows with every sign of progress on the host.
        waits: The communications that the host is in.
        took: The seconds of the last step on this rank.
    """

    def __init__(self) -> None:
        self.moves = 0
        self.waits: list[str] = []
        self.step = Step()
        self.took = 0.0
        self._times: deque[float] = deque(maxlen=RECENT_STEPS)
        self._steps = 0

    def restart(self) -> None:
        """Learn the step's time anew, as for another model."""
        self.step, self._steps = Step(self.step.number), 0

    def open(self, took: float, has_batch: bool) -> None:
        """Begin a step. The last one `took` so long on its slowest rank."""
        if self._steps <= 2:  # the first step warms up, so its time counts only for the second
            self._times.clear()
        self._times.append(took if self._steps else math.inf)
        self._steps += 1
        self.step = Step(self.step.number + 1, max(self._times), Span() if has_batch else None)

    def close(self, device: torch.device) -> None:
        """End the step, as its update is queued."""
        self.moves += 1
        self.took = time.monotonic() - self.step.began
        if self.step.work:
            self.step.work.has_ended = mark(device)

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        self.waits.append(name)
        self.moves += 1
        try:
            yield
        finally:
            self.moves += 1
            self.waits.remove(name)

    @contextmanager
    def excused(self, device: torch.device) -> Iterator[None]:
        self.step.excuses.append(span := Span(mark(device)))
        try:
            yield
        finally:
            self.moves += 1
            span.has_ended = mark(device)
