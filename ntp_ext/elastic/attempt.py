"""What a loop's own code gets for one try at a step."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor

from ntp_ext.comm import Job
from ntp_ext.data.batch import Batch, Window
from ntp_ext.elastic.timing import Stopwatch
from ntp_ext.layers.dropout import seeded_pass
from ntp_ext.reshard import ReshardScheduler


class Work(NamedTuple):
    """Holds what all ranks have agreed on for a step.

    Attributes:
        shares: How many of the window's samples each replica takes.
        terms: The terms of the loss in all of those.
        seed: For dropout, if the model has any.
    """

    window: Window | None
    shares: tuple[int, ...]
    terms: int
    seed: int | None

    @property
    def is_empty(self) -> bool:
        """Tell whether the batch has nothing to learn, so that the step is skipped."""
        return self.window is not None and not self.terms


class Attempt:
    """Gives this replica its part of a step, and takes its metrics. `Elastic.step` makes one.

    Attributes:
        expert_load: The rows that this rank's experts have taken, for a loop that counts them.
    """

    def __init__(
        self,
        work: Work,
        job: Job,
        scheduler: ReshardScheduler,
        split: Callable[[int | None], dict[int, Batch]],
    ) -> None:
        self.work = work
        self.metrics: dict[str, Tensor | float] = {}
        self.expert_load = 0
        self.stopwatch = Stopwatch(job.device)
        self._job = job
        self._scheduler = scheduler
        self._split = split
        self._pieces: dict[int | None, dict[int, Batch]] = {}
        self._cleanups = ExitStack()

    @property
    def share(self) -> slice:
        """Give this replica's samples of the global batch. There may be none."""
        self._need_batch("share")
        first = sum(self.work.shares[: self._job.replica])
        return slice(first, first + self.work.shares[self._job.replica])

    @property
    def count(self) -> int:
        """Give the number of terms in the global batch, to divide a summed loss by."""
        self._need_batch("count")
        return self.work.terms

    def micro_batches(self, size: int | None = None, *, sync: bool = True) -> Iterator[Batch]:
        """Yield this replica's samples on its device, with all but the last piece under `no_sync`.

        Dropout in these passes does not depend on the layout.

        Args:
            size: The most samples in a piece. By default, the replica's share at launch.
            sync: False if more backward passes follow in this step.
        """
        self._need_batch("micro_batches")
        if size not in self._pieces:
            with self.untimed():
                self._pieces[size] = self._split(size)
        return self._cleanups.enter_context(closing(self._passes(self._pieces[size], sync)))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Make backward passes only accumulate. Wrap all but the step's last."""
        with self._scheduler.no_sync(), self.stopwatch.lap("earlier"):
            yield

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave a block out of this replica's compute time, as when it waits for the others."""
        with self.stopwatch.lap(None):
            yield

    def record(self, /, **terms: Tensor | float) -> None:
        """Add this replica's terms to the step's `loss` and to other metrics of any name.

        They are summed over all calls and replicas, and do not make the host wait for a GPU.
        """
        for name, term in terms.items():
            if isinstance(term, Tensor) and term.numel() == 1:
                term = term.detach().double().reshape(())
            elif isinstance(term, Tensor) or not hasattr(term, "__float__"):
                raise ValueError(f"attempt.record takes single numbers, and {name} is not one")
            self.metrics[name] = self.metrics.get(name, 0.0) + term

    def run(self, backward: Callable[[Attempt], object]) -> None:
        """Call the loop's code, and end whatever that has left open."""
        if self.work.is_empty:
            return
        self._scheduler.on_sync = lambda: self.stopwatch.switch("last_backward")
        self.stopwatch.switch("last_forward")
        with self._cleanups:
            returned = backward(self)
        self.stopwatch.switch(None)
        self._pieces.clear()
        if returned is not None and "loss" not in self.metrics:
            raise TypeError(
                "elastic.step takes the loss from attempt.record(loss=...), not a result"
            )

    def _passes(self, pieces: dict[int, Batch], sync: bool) -> Generator[Batch, None, None]:
        for first, piece in pieces.items():
            with (
                seeded_pass(self._job, self.work.seed, first) if self.work.seed else nullcontext(),
                nullcontext() if sync and first == max(pieces) else self.no_sync(),
            ):
                yield piece

    def _need_batch(self, name: str) -> None:
        if not self.work.window:
            raise ValueError(f"attempt.{name} needs the global batch: pass it to elastic.step")
