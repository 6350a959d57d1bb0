"""Samples that stay on disk, their order, and the global batches that they make."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from ntp_ext.data.ragged import Ints, Ragged, Sample
from ntp_ext.data.shuffle import permuted

WIDTH_STEP = 64  # batches come in few widths, as cuDNN plans its attention anew for each


class Samples(ABC):
    """Serves the samples of any kind of data.

    Attributes:
        cut: How many samples were too long.
        notes: What the user should know of how the files were read.
        turn_ends: The special tokens that end the answers in conversations.
    """

    cut: int
    notes: tuple[str, ...] = ()
    turn_ends: frozenset[int] = frozenset()

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def token_count(self) -> int: ...

    @property
    @abstractmethod
    def target_count(self) -> int:
        """Count the tokens that are predicted in one pass."""

    @property
    @abstractmethod
    def longest(self) -> int: ...

    @abstractmethod
    def checksum(self) -> list[int]:
        """Return checksums for a run's record. How they are made is part of its format."""

    @abstractmethod
    def measure(self, indices: Ints) -> tuple[Ints, Ints]:
        """Give the lengths of some samples and how many tokens each predicts, and read none."""

    @abstractmethod
    def read(self, indices: Ints) -> list[Sample]: ...

    def check(self) -> None:  # noqa: B027
        """Refuse now what would otherwise be found only when its sample is read."""

    def order(self, seed: int | None, start: int, count: int) -> Ints:
        """Give `count` indices from place `start` on, in passes that a `seed` shuffles."""
        indices: list[int] = []
        while len(indices) < count:
            lap, first = divmod(start + len(indices), len(self))
            places = range(first, min(first + count - len(indices), len(self)))
            indices += places if seed is None else self._shuffled(seed, lap, places)
        return np.array(indices, np.int64)

    def batch(self, indices: Ints, masked: bool = False, packed: bool = False) -> Ragged:
        lengths, targets = self.measure(indices)
        padded = min(-(-int(lengths.max()) // WIDTH_STEP) * WIDTH_STEP, self.longest)
        digest = zlib.crc32(np.concatenate([self.checksum(), indices]).astype("<i8").data)
        width = self.longest if packed else padded
        return Ragged(self.read, indices, lengths, targets, digest, width, packed, masked)

    def in_order(self, size: int, masked: bool = False, packed: bool = False) -> Iterator[Ragged]:
        """Yield batches that hold each sample once, so the last may be smaller."""
        for first in range(0, len(self), size):
            yield self.batch(np.arange(first, min(first + size, len(self))), masked, packed)

    def _shuffled(self, seed: int, lap: int, places: range) -> Iterable[int]:
        return (permuted(place, len(self), f"{seed} {lap}") for place in places)


class JoinedSamples(Samples):
    """Joins the samples of several sources, and shuffles them as one."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.cut = sum(part.cut for part in parts)
        self.notes = tuple(note for part in parts for note in part.notes)
        self.turn_ends = frozenset(token for part in parts for token in part.turn_ends)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def token_count(self) -> int:
        return sum(part.token_count for part in self._parts)

    @property
    def target_count(self) -> int:
        return sum(part.target_count for part in self._parts)

    @cached_property
    def longest(self) -> int:
        return max(part.longest for part in self._parts)

    def checksum(self) -> list[int]:
        return [number for part in self._parts for number in part.checksum()]

    def measure(self, indices: Ints) -> tuple[Ints, Ints]:
        lengths, targets = np.zeros((2, len(indices)), np.int64)
        for part, places, own in self._by_part(indices):
            lengths[places], targets[places] = part.measure(own)
        return lengths, targets

    def read(self, indices: Ints) -> list[Sample]:
        found: dict[int, Sample] = {}
        for part, places, own in self._by_part(indices):
            found.update(zip(places.tolist(), part.read(own), strict=True))
        return [found[place] for place in range(len(indices))]

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def _by_part(self, indices: Ints) -> Iterator[tuple[Samples, Ints, Ints]]:
        """Yield each part that has some of the samples, their places, and its indices for them."""
        owners = np.searchsorted(self._starts, indices, "right") - 1
        for owner in np.unique(owners).tolist():
            places = np.flatnonzero(owners == owner)
            yield self._parts[owner], places, indices[places] - self._starts[owner]


def outside_vocabulary(token: int, vocabulary: int, where: str) -> ValueError:
    return ValueError(f"{where}: token {token} is outside the vocabulary of {vocabulary}")
