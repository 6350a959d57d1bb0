"""What a loop's own code gets for one try at a step."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ntp_ext.comm import Job
from ntp_ext.data.batch import Batch, Window
from ntp_ext.elastic.experts import ExpertTally
from ntp_ext.elastic.sharing import Shares
from ntp_ext.elastic.timing import Stopwatch
from ntp_ext.layers.dropout import Places, seeded_pass
from ntp_ext.pipeline.passes import Passes
from ntp_ext.reshard import ReshardScheduler


class Work(NamedTuple):
    """Holds what all ranks have agreed on for a step.

    Attributes:
        terms: The terms of the loss in all of the replicas' `shares`.
        seed: For dropout, if the model has any.
    """

    window: Window | None
    shares: Shares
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
        chunk_passes: How many forward passes `forward_backward` has trained on, on this stage.
    """

    def __init__(
        self,
        work: Work,
        job: Job,
        scheduler: ReshardScheduler,
        split: Callable[[int | None], dict[Places, Batch]],
        experts: ExpertTally,
    ) -> None:
        self.work = work
        self.metrics: dict[str, Tensor | float] = {}
        self.expert_load = self.chunk_passes = 0
        self.stopwatch = Stopwatch(job.device)
        self._job = job
        self._scheduler = scheduler
        self._split = split
        self._experts = experts
        self._is_looking_ahead = False
        self._pieces: dict[int | None, dict[Places, Batch]] = {}
        self._cleanups = ExitStack()

    @property
    def share(self) -> slice | list[int]:
        """Give this replica's samples of the global batch, as a list if it is packed."""
        self._need_batch("share")
        own = self.work.shares.own
        return slice(own.start, own.stop) if isinstance(own, range) else list(own)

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
        pieces = self._pieces_of(size, "micro_batches")
        return self._cleanups.enter_context(closing(self._passes(pieces, sync)))

    def forward_backward(
        self, loss_fn: Callable[[Batch], Tensor], size: int | None = None, *, sync: bool = True
    ) -> None:
        """Run the forward and backward passes of this replica's micro-batches, through any stages.

        It also adds the routers' balancing loss over the global batch, if the model has one.

        Args:
            loss_fn: Calls the model once, and gives a micro-batch's term of the step's loss. That
                is recorded, unless it records a loss itself. It returns only on the last stage.
            size, sync: As for `micro_batches`.
        """
        experts, pieces = self._experts, list(self._pieces_of(size, "forward_backward").items())

        def forward(index: int) -> Tensor:
            experts.clear()
            before, loss = self.metrics.get("loss"), loss_fn(pieces[index][1])
            if self.metrics.get("loss") is before and isinstance(loss, Tensor):
                self.record(loss=loss)
            return loss

        def balancing(index: int) -> Tensor | None:
            self.chunk_passes += 1
            self.expert_load += experts.load
            if (probability := experts.take(pieces[index][1])) is None:
                return None
            with self.untimed():
                experts.sum_picks()
            term, coefficient = experts.term(probability)
            self._add("balancing_loss", term)  # each stage has its own layers' part
            return coefficient * term

        def around(index: int) -> AbstractContextManager[None]:
            return self._pass(pieces[index][0], syncs=sync and index == len(pieces) - 1)

        with experts.deferred():
            if experts.is_balanced:
                self._look_ahead(pieces, loss_fn)
            job, scheduler = self._job, self._scheduler
            Passes(job, len(pieces), forward, around, scheduler, balancing, self._waiting).run()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Make backward passes only accumulate. Wrap all but the step's last."""
        with self._scheduler.no_sync(), self.stopwatch.lap("earlier"):
            yield

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave a block out of this replica's compute time, as when it waits for the others.

        However long the block takes, it is not taken for a hang.
        """
        with self.stopwatch.lap(None), self._job.epoch.activity.excused(self._job.device):
            yield

    def record(self, /, **terms: Tensor | float) -> None:
        """Add this replica's terms to the step's `loss` and to other metrics of any name.

        They are summed over all calls and replicas, and do not make the host wait for a GPU.
        """
        visit = self._job.current_pass.visit
        # All stages run the loop's code, up to the model's call. One of them speaks for it.
        if (visit.is_last if visit else self._job.is_last_stage) and not self._is_looking_ahead:
            for name, term in terms.items():
                self._add(name, term)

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
        if returned is not None and "loss" not in self.metrics and self._job.is_last_stage:
            raise TypeError(
                "elastic.step takes the loss from attempt.record(loss=...), not a result"
            )

    def _waiting(self) -> AbstractContextManager[None]:
        return self.stopwatch.lap(None)

    def _add(self, name: str, term: Tensor | float) -> None:
        if isinstance(term, Tensor) and term.numel() == 1:
            term = term.detach().double().reshape(())
        elif isinstance(term, Tensor) or not hasattr(term, "__float__"):
            raise ValueError(f"attempt.record takes single numbers, and {name} is not one")
        self.metrics[name] = self.metrics.get(name, 0.0) + term

    def _look_ahead(
        self, pieces: list[tuple[Places, Batch]], loss_fn: Callable[[Batch], Tensor]
    ) -> None:
        """Count the routers' choices without gradients, as the first backward pass needs them all.

        Without stages the first micro-batch counts its own, in the pass that it is trained in.
        """
        experts, ahead = self._experts, pieces[self._job.stages == 1 :]

        def forward(index: int) -> None:
            experts.clear()
            loss_fn(ahead[index][1])

        def around(index: int) -> AbstractContextManager[None]:
            return self._pass(ahead[index][0], syncs=False)

        def count(index: int) -> Tensor | None:
            return experts.take(ahead[index][1])

        experts.begin()
        self._is_looking_ahead = True
        with torch.no_grad():
            Passes(self._job, len(ahead), forward, around, None, count, self._waiting).run()
        self._is_looking_ahead = False
        if len(ahead) == len(pieces):
            with self.untimed():
                experts.sum_picks()

    def _pieces_of(self, size: int | None, caller: str) -> dict[Places, Batch]:
        self._need_batch(caller)
        if size not in self._pieces:
            with self.untimed():
                self._pieces[size] = self._split(size)
        return self._pieces[size]

    def _passes(self, pieces: dict[Places, Batch], sync: bool) -> Generator[Batch, None, None]:
        for number, (places, piece) in enumerate(pieces.items(), 1):
            with self._pass(places, syncs=sync and number == len(pieces)):
                yield piece

    @contextmanager
    def _pass(self, places: Places, syncs: bool) -> Iterator[None]:
        """Wrap a pass over the samples at these places."""
        self._job.epoch.activity.moves += 1  # a replica of one rank has no collective to show it
        with (
            seeded_pass(self._job, self.work.seed, *places) if self.work.seed else nullcontext(),
            nullcontext() if syncs else self.no_sync(),
        ):
            yield

    def _need_batch(self, name: str) -> None:
        if not self.work.window:
            raise ValueError(f"attempt.{name} needs the global batch: pass it to elastic.step")
