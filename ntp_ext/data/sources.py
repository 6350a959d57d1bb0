"""Where batches come from, and how each kind of source gets back to a place in them."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ntp_ext.data.batch import Batch, Position, digest
from ntp_ext.data.samples import Samples
from ntp_ext.errors import Refusal, RolledBack
from ntp_ext.state.codec import decode, encode

Marked = Iterator[tuple[Batch, str | None]]


class Source(ABC):
    """Gives batches, each with a mark from which it could be read again.

    The job keeps the mark of its last batch with its state, so that a checkpoint, a rollback and
    a joining worker have it.

    Attributes:
        reads_ahead: Whether a thread may read it, which a program's own code need not expect.
    """

    reads_ahead = False

    @abstractmethod
    def open(self, position: Position) -> tuple[int, Marked]:
        """Give an index no later than `position`, and lazily the batches from that one on."""


@dataclass
class Indexed(Source):
    """Reads a function that gives all batches from an index on."""

    function: Callable[[int], Iterable[Batch]]

    def open(self, position: Position) -> tuple[int, Marked]:
        return position.batches, ((batch, None) for batch in self.function(position.batches))


@dataclass
class SampleStream(Source):
    """Cuts the passes over some samples into `steps` batches, of so many samples or tokens.

    With `tokens`, a sample is in the batch in which its last token falls. So a batch is off by
    less than one sample, the errors do not add up, and the steps in a pass are known.
    """

    samples: Samples
    seed: int | None
    steps: int
    size: int
    tokens: int | None = None
    masked: bool = False
    packed: bool = False
    reads_ahead = True

    def open(self, position: Position) -> tuple[int, Marked]:
        if not self.tokens:
            return position.batches, self._by_samples(position.batches)
        first = position.last_batch if position.mark else 0
        return first, self._by_tokens(self.tokens, first, *json.loads(position.mark or "[0, 0]"))

    def _by_samples(self, first: int) -> Marked:
        for index in range(first, self.steps):
            indices = self.samples.order(self.seed, index * self.size, self.size)
            yield self.samples.batch(indices, self.masked, self.packed), None

    def _by_tokens(self, tokens: int, first: int, place: int, before: int) -> Marked:
        samples = self.samples
        for index in range(first, self.steps):
            room = (index + 1) * tokens - before
            guess = room * len(samples) // samples.token_count + 1
            ends = np.zeros(1, np.int64)
            while ends[-1] <= room:
                indices = samples.order(self.seed, place, guess := guess + guess // 2 + 1)
                ends = samples.measure(indices)[0].cumsum()
            taken = int(np.searchsorted(ends, room, "right"))
            batch = samples.batch(indices[:taken], self.masked, self.packed)
            yield batch, json.dumps([place, before])
            place, before = place + taken, before + int(ends[taken - 1])


class _Mark(NamedTuple):
    """Says how a loader came to give a batch.

    Attributes:
        epoch, start: The number of its pass, and the index of that pass's first batch.
        random, states: torch's generators and any state of the loader's own, each before the pass
            and before the batch.
        digest: Of the batch, if there are states, to see whether those bring it back.
    """

    epoch: int
    start: int
    random: tuple[list[torch.Tensor], list[torch.Tensor]]
    states: tuple[Any, Any] | None
    digest: int | None


class Passes(Source):
    """Reads passes over a list or a loader.

    A loader with a state dict is put back by that. Any other is read again from the start of its
    pass, with the random numbers that it had then, so that `shuffle=True` repeats its order.

    Args:
        epoch, start: The number of the first pass and the index of its first batch.
        epochs: None is one pass, for which the caller sets the loader's epoch.
    """

    def __init__(self, loader: Any, epoch: int, start: int, epochs: int | None) -> None:
        self._epoch, self._start, self._stop = epoch, start, epoch + (epochs or 1)
        self._loader, self._epochs = loader, epochs
        self._is_stateful = all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))
        if epochs is not None and epochs < 1:
            raise ValueError(f"epochs must be positive or None, not {epochs}")
        if (epochs or 1) > 1 and isinstance(loader, Iterator) and not self._is_stateful:
            raise ValueError("an iterator can be read only once: epochs needs a list or a loader")
        owners = loader, getattr(loader, "sampler", None)
        own = (getattr(owner, "generator", None) for owner in owners)
        generators = [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
        self._generators = [] if isinstance(loader, Sequence) else list(dict.fromkeys(generators))
        self._first: _Mark | None = None  # of the first batch, once that has been read
        self._is_spent = False

    def open(self, position: Position) -> tuple[int, Marked]:
        last = _Mark(*decode(json.loads(position.mark))) if position.mark else None
        if last and last.states and last.epoch >= self._stop:
            return self._start, iter(())  # the job is past these passes, and needs no replay
        is_inside = last is not None and self._epoch <= last.epoch < self._stop
        if last and isinstance(self._loader, Sequence) and not self._epochs:  # it may be cut anew
            is_inside &= position.last_batch - last.start < len(self._loader)
        mark, index = (last, position.last_batch) if is_inside else (self._first, self._start)
        can_return = not isinstance(self._loader, Iterator) or (mark and mark.states)
        if position.batches < self._start or (self._is_spent and not can_return):
            raise RolledBack(position.batches)
        self._is_spent = True
        return index, self._read(mark, index, is_inside)

    def _read(self, again: _Mark | None, index: int, is_trained: bool) -> Marked:
        """Yield the batches from `index` on.

        Args:
            again: That batch's mark, if it was read before.
            is_trained: The job's random state is from after that, and must stay as it is.
        """
        for epoch in range(again.epoch if again else self._epoch, self._stop):
            self._set_epoch(epoch)
            if again:
                start, at_start, opening = again.start, again.random[0], (again.states or [None])[0]
                with torch.random.fork_rng([], enabled=is_trained):
                    batches, batch = self._replay(again, index)
                if batch is None and not (again.states or self._epochs):
                    return  # the job is past a pass that is now shorter
                if batch is None:
                    raise Refusal(
                        f"batch {index + 1} is not the one that the job trained on in that step, "
                        "or is missing. Pass the same batches in the same order from step 1 on"
                    )
                yield batch, _encoded(again)
                index, again = index + 1, None
            else:
                start, at_start = index, self._random()
                batches = iter(self._loader)
                opening = self._state()
            while True:
                random, state = self._random(), self._state()
                if (batch := next(batches, None)) is None:
                    break
                states = None if state is None else (opening, state)
                mark = _Mark(epoch, start, (at_start, random), states, states and digest(batch))
                if index == self._start:
                    self._first = self._first or mark
                yield batch, _encoded(mark)
                index += 1

    def _replay(self, mark: _Mark, index: int) -> tuple[Iterator[Batch], Batch | None]:
        """Read a batch again, by the quickest way that gives it: a state, and batches to skip."""
        earlier = index - mark.start
        ways: list[tuple[Any, int]] = [(None, earlier)]
        if mark.states and self._is_stateful:
            # A state may lack a shuffle buffer, and before a first batch be that of the last pass.
            opening, before = mark.states
            ways = [(before, 0), (opening, earlier)] if earlier else [(None, 0), (before, 0)]
        for state, skipped in ways:
            self._set_random(mark.random[0])
            if state is not None:
                self._loader.load_state_dict(deepcopy(state))
            batches = iter(self._loader)
            deque(islice(batches, skipped), 0)
            self._set_random(mark.random[1])
            if (batch := next(batches, None)) is not None and mark.digest in (None, digest(batch)):
                return batches, batch
        return batches, None

    def _set_epoch(self, epoch: int) -> None:
        parts = (
            getattr(self._loader, name, None) for name in ("sampler", "batch_sampler", "dataset")
        )
        for each in (self._loader, *parts) if self._epochs else ():
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)

    def _random(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set_random(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _state(self) -> Any:
        """Copy the loader's state. One that cannot be saved leaves the pass to be read again."""
        if self._is_stateful:
            state = self._loader.state_dict()
            with suppress(ValueError):
                return decode(encode(state, "the loader"))
        return None


def _encoded(mark: _Mark) -> str:
    return json.dumps(encode(list(mark), "the loader"))
