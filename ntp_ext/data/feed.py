"""Following the job's position through a source of batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from threading import Thread

from torch import Tensor

from ntp_ext.data.batch import Batch, Position, Window, digest, map_tensors, size_of
from ntp_ext.data.ragged import Ragged
from ntp_ext.data.sources import Marked, Source
from ntp_ext.errors import Refusal

Batches = Iterable[Batch] | Callable[[int], Iterable[Batch]] | Source


class Feed:
    """Reads batches as one stream of samples, and goes back in it if the job does.

    Attributes:
        end: The index of the next batch to be read.
    """

    def __init__(self, source: Source) -> None:
        self.end = 0
        self._source = source
        self._batches: Marked | None = None
        self._held: deque[tuple[Batch, int, str | None]] = deque()  # with digests and marks
        self._ahead: Thread | None = None

    def seek(self, position: Position) -> bool:
        """Pass over the batches before `position`. Returns False if the source ends earlier."""
        if self._ahead:
            self._ahead.join()
        return self._seek(position)

    def window(self, position: Position) -> Window | None:
        """Give the samples for the step at the position of the last seek, if any are left."""
        held = self._held
        while not held or sum(size_of(b) for b, *_ in held) - position.rows < size_of(held[0][0]):
            if held and not isinstance(held[-1][0], Ragged):
                # A source may fill the same tensors again for its next batch.
                held[-1] = map_tensors(Tensor.clone, held[-1][0]), *held[-1][1:]
            if not (marked := self._read(position)):
                break
            held.append((marked[0], digest(marked[0]), marked[1]))
        if not held:
            return None
        batches, digests, marks = zip(*held, strict=True)
        return Window(batches, digests, position.rows, marks)

    def read_ahead(
        self, window: Window, position: Position, fetch: Callable[[Window], int]
    ) -> None:
        """Start on the step after the one at `position`, in a thread that the next seek waits for.

        Args:
            fetch: Reads this replica's rows of a window, and says how many the whole step takes.
        """

        def read() -> None:
            try:
                following = window.advance(position, fetch(window))
                if self._seek(following) and (coming := self.window(following)):
                    fetch(coming)
            except Exception:  # it is a guess, and the step that needs those rows reads them anew
                self._batches = None

        if self._source.reads_ahead:
            self._ahead = Thread(target=read, name="ntp-read-ahead", daemon=True)
            self._ahead.start()

    def _seek(self, position: Position) -> bool:
        if self._batches is None or position.batches < self.end - len(self._held):
            self._held.clear()
            self.end, self._batches = self._source.open(position)
        while self._held and self.end - len(self._held) < position.batches:
            self._held.popleft()
        while self.end < position.batches:
            if not self._read(position):
                return False
        return True

    def _read(self, position: Position) -> tuple[Batch, str | None] | None:
        assert self._batches is not None
        if marked := next(self._batches, None):
            if self.end == position.last_batch:
                check_order(marked[0], position)
            self.end += 1
        return marked


def is_last_batch(batch: Batch, position: Position) -> bool:
    """Tell whether `batch` is the last one that the job trained on, as far as that is known."""
    if position.digest in (None, digest(batch)):
        return True
    # Earlier releases knew a batch from files by its tensors.
    return isinstance(batch, Ragged) and position.digest == digest(batch.padded())


def check_order(batch: Batch, position: Position) -> None:
    if not is_last_batch(batch, position):
        raise Refusal(
            f"batch {position.last_batch + 1} is not the one that the job trained on in that step. "
            "Pass the same batches in the same order from step 1 on, or give trainer.run a function"
        )
