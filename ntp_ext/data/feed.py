"""Following the job's position through a source of batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from ntp_ext.data.batch import Batch, Position, Window, digest, map_tensors, size_of
from ntp_ext.errors import Refusal, RolledBack

Batches = Iterable[Batch] | Callable[[int], Iterable[Batch]]


class Feed:
    """Reads batches as one stream of samples, and goes back in it if the job does.

    Args:
        batches: One pass, or a function that gives all batches from an index on.
        start: The index of the pass's first batch.

    Attributes:
        end: The index of the next batch to be read.
    """

    def __init__(self, batches: Batches, start: int) -> None:
        self.end = self._start = start
        self._batches = batches
        self._source: Iterator[Batch] | None = None
        self._held: deque[tuple[Batch, int]] = deque()  # the last ones read, with their digests

    def seek(self, position: Position) -> bool:
        """Pass over the batches before `position`. Returns False if the source ends earlier."""
        if self._source is None or position.batches < self.end - len(self._held):
            self._rewind(position)
        while self._held and self.end - len(self._held) < position.batches:
            self._held.popleft()
        while self.end < position.batches:
            if self._read(position) is None:
                return False
        return True

    def window(self, position: Position) -> Window | None:
        """Give the samples for the step at the position of the last seek, if any are left."""
        held = self._held
        while not held or sum(size_of(b) for b, _ in held) - position.rows < size_of(held[0][0]):
            if held:  # a source may fill the same tensors again for its next batch
                held[-1] = map_tensors(Tensor.clone, held[-1][0]), held[-1][1]
            if (batch := self._read(position)) is None:
                break
            held.append((batch, digest(batch)))
        if not held:
            return None
        batches, digests = zip(*held, strict=True)
        return Window(batches, digests, position.rows)

    def _rewind(self, position: Position) -> None:
        batches, is_spent = self._batches, self._source is not None
        self._held.clear()
        if callable(batches):
            self._source, self.end = iter(batches(position.batches)), position.batches
        elif position.batches < self._start or (is_spent and isinstance(batches, Iterator)):
            raise RolledBack(position.batches)
        else:
            # Lazily: a loader draws a random number as it begins, after the job has set the state.
            self._source, self.end = (batch for each in [batches] for batch in each), self._start

    def _read(self, position: Position) -> Batch | None:
        assert self._source is not None
        if (batch := next(self._source, None)) is not None:
            if self.end == position.last_batch:
                check_order(batch, position)
            self.end += 1
        return batch


def check_order(batch: Batch, position: Position) -> None:
    """Refuse unless `batch` is the last one that the job trained on."""
    if position.digest not in (None, digest(batch)):
        raise Refusal(
            f"batch {position.last_batch + 1} is not the one that the job trained on in that step. "
            "Pass the same batches in the same order from step 1 on, or give trainer.run a function"
        )
