"""Global batches from samples, and the samples that are held in memory."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ntp_ext.data.shuffle import permuted
from ntp_ext.layers.loss import IGNORED

Tokens = NDArray[np.integer[Any]]

WIDTH_STEP = 64  # batches come in few widths, as cuDNN plans its attention anew for each


class Samples(ABC):
    """Serves the samples of any kind of data as global batches.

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

    @abstractmethod
    def checksum(self) -> list[int]:
        """Return checksums for a run's record. How they are made is part of its format."""

    def batches(
        self, size: int, seed: int | None, start: int = 0, masked: bool = False
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Yield global batches from `start` on, shuffled for each pass unless `seed` is None.

        Args:
            masked: Give an attention_mask too, for a loss that would otherwise count padding.
        """
        order = self._order(seed, start * size)
        while True:
            yield self._batch(islice(order, size), masked)

    @property
    @abstractmethod
    def target_count(self) -> int:
        """Count the tokens that are predicted in one pass."""

    def first(self, count: int, seed: int | None) -> list[tuple[Tokens, Tokens]]:
        """Return the tokens and the labels of the samples that training begins with."""
        return self._rows(islice(self._order(seed, 0), min(count, len(self))))

    def in_order(self, size: int, masked: bool = False) -> Iterator[dict[str, torch.Tensor]]:
        """Yield batches that hold each sample once, so the last may be smaller."""
        for first in range(0, len(self), size):
            yield self._batch(range(first, min(first + size, len(self))), masked)

    def _order(self, seed: int | None, position: int) -> Iterator[int]:
        first_lap, skip = divmod(position, len(self))
        for lap in count(first_lap):
            yield from range(skip, len(self)) if seed is None else self._shuffled(seed, lap, skip)
            skip = 0

    def _batch(self, indices: Iterable[int], masked: bool = False) -> dict[str, torch.Tensor]:
        rows = self._rows(indices)
        needed = max(len(ids) for ids, _ in rows)
        shape = len(rows), min(-(-needed // WIDTH_STEP) * WIDTH_STEP, self._longest)
        # Padding on the right needs no mask, as no real token attends to it.
        tokens, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED)
        for row, (ids, targets) in enumerate(rows):
            tokens[row, : len(ids)], labels[row, : len(ids)] = ids, targets
        batch = {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}
        if masked:
            lengths = torch.tensor([[len(ids)] for ids, _ in rows])
            batch["attention_mask"] = (torch.arange(shape[1]) < lengths).long()
        return batch

    @property
    @abstractmethod
    def _longest(self) -> int: ...

    def _shuffled(self, seed: int, lap: int, skip: int) -> Iterable[int]:
        return (permuted(place, len(self), f"{seed} {lap}") for place in range(skip, len(self)))

    @abstractmethod
    def _rows(self, indices: Iterable[int]) -> list[tuple[Tokens, Tokens]]:
        """Return the tokens and the labels of these samples."""


@dataclass(frozen=True)
class LoadedSamples(Samples):
    """Holds samples in memory. Sample `i` is `tokens[starts[i] : starts[i + 1]]`."""

    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]
    starts: NDArray[np.int64]
    cut: int = 0
    notes: tuple[str, ...] = ()
    turn_ends: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def target_count(self) -> int:
        learnt = self.labels[: self.starts[-1]] != IGNORED
        return int(learnt.sum() - learnt[self.starts[:-1]].sum())

    def checksum(self) -> list[int]:
        return list(self._checksum)

    @cached_property
    def _checksum(self) -> tuple[int, ...]:
        return tuple(zlib.crc32(array.data) for array in (self.tokens, self.labels, self.starts))

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.starts).max())

    def _shuffled(self, seed: int, lap: int, skip: int) -> Iterable[int]:
        return np.random.default_rng([seed, lap]).permutation(len(self))[skip:]

    def _rows(self, indices: Iterable[int]) -> list[tuple[Tokens, Tokens]]:
        spans = (slice(*self.starts[index : index + 2]) for index in indices)
        return [(self.tokens[span], self.labels[span]) for span in spans]


class JoinedSamples(Samples):
    """Joins the samples of several files, and shuffles them as one."""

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

    def checksum(self) -> list[int]:
        return [number for part in self._parts for number in part.checksum()]

    @cached_property
    def _longest(self) -> int:
        return max(part._longest for part in self._parts)

    def _rows(self, indices: Iterable[int]) -> list[tuple[Tokens, Tokens]]:
        places = ((bisect_right(self._starts, index) - 1, index) for index in indices)
        return [self._parts[at]._rows([index - self._starts[at]])[0] for at, index in places]


def outside_vocabulary(token: int, vocabulary: int, where: str) -> ValueError:
    return ValueError(f"{where}: token {token} is outside the vocabulary of {vocabulary}")
