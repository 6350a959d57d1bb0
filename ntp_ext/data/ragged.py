"""A global batch of rows of different lengths, of which a replica reads only its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ntp_ext.layers.loss import IGNORED

Tokens = NDArray[np.integer[Any]]
Ints = NDArray[np.integer[Any]]
Sample = tuple[Tokens, Tokens]  # its tokens, and their labels, which are not shifted


@dataclass(frozen=True, eq=False)
class Ragged:
    """Describes a global batch by what every rank needs to share it out, and reads rows on demand.

    Attributes:
        reader: Gives the samples of some `indices`.
        targets: How many tokens each row predicts.
        width: What rows are padded to. Packed, the tokens that `micro_batch` counts as a sample.
        is_masked: Padded rows come with an attention_mask, for a loss that would count padding.
        origin: The padded batch that it was made from, if it was. `indices` are its rows.
    """

    reader: Callable[[Ints], list[Sample]]
    indices: Ints
    lengths: Ints
    targets: Ints
    digest: int
    width: int
    is_packed: bool = False
    is_masked: bool = False
    origin: Mapping[str, Tensor] | None = None
    _held: dict[int, Sample] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, rows: range) -> Ragged:
        cut = slice(rows.start, rows.stop)
        return replace(
            self, indices=self.indices[cut], lengths=self.lengths[cut], targets=self.targets[cut]
        )

    def read(self, rows: Sequence[int]) -> list[Sample]:
        """Give some rows, and read those that have not been read before."""
        indices = self.indices[list(rows)].tolist()
        if missing := sorted(set(indices) - self._held.keys()):
            self._held.update(zip(missing, self.reader(np.array(missing)), strict=True))
        return [self._held[index] for index in indices]

    def count(self, count_fn: Callable[[Any], Any]) -> int:
        """Count the terms of the loss. Rows from a file have theirs in its index."""
        if self.origin is None:
            return int(self.targets.sum())
        rows = torch.from_numpy(self.indices)
        return int(count_fn({name: tensor[rows] for name, tensor in self.origin.items()}))

    def padded(self) -> dict[str, Tensor]:
        """Read the whole batch."""
        return padded(self.read(range(len(self))), self.width, self.is_masked)


def padded(samples: Sequence[Sample], width: int, masked: bool) -> dict[str, Tensor]:
    """Pad on the right, which needs no mask, as no real token attends to it."""
    shape = len(samples), width
    tokens, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED)
    for row, (ids, targets) in enumerate(samples):
        tokens[row, : len(ids)], labels[row, : len(ids)] = ids, targets
    batch = {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}
    if masked:
        lengths = torch.tensor([[len(ids)] for ids, _ in samples])
        batch["attention_mask"] = (torch.arange(width) < lengths).long()
    return batch


def packed(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Put samples end to end. Their positions keep them apart, and none predicts the next."""
    tokens, labels = (np.concatenate(each, dtype=np.int64) for each in zip(*samples, strict=True))
    positions = np.concatenate([np.arange(len(ids)) for ids, _ in samples])
    labels[positions == 0] = IGNORED
    batch = {"input_ids": tokens, "labels": labels, "position_ids": positions}
    return {name: torch.from_numpy(values)[None] for name, values in batch.items()}
