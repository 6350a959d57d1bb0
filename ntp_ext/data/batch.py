"""Global batches: tensors with samples first, alone or in mappings, tuples and lists."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map

Batch = Any


def map_tensors(function: Callable[..., Any], *batches: Batch) -> Batch:
    return tree_map(function, *map(_as_tree, batches))


def size_of(batch: Batch) -> int:
    sizes = {len(tensor) for tensor in _tensors(batch).values()}
    if len(sizes) != 1:
        raise ValueError(f"a batch's tensors must have one number of samples, not {sizes}")
    return sizes.pop()


def digest(batch: Batch) -> int:
    """Checksum the shapes, and each sample's sum of bit patterns: far cheaper than every byte.

    Checkpoints hold one, so the method is part of their format.
    """
    summary: list[object] = []
    for name, tensor in sorted(_tensors(batch).items()):
        rows = tensor.detach().unsqueeze(-1).flatten(1)
        if rows.is_floating_point() and rows.numel():
            rows = rows.contiguous().view(torch.int16)
        summary += [name, list(tensor.shape), rows.sum(1).tolist()]
    return zlib.crc32(repr(summary).encode())


class Position(NamedTuple):
    """Says how far training is in the data: whole `batches`, and `rows` of the next.

    Attributes:
        digest: That of the batch with the last sample that was trained on, if it is known.
    """

    batches: int
    rows: int = 0
    digest: int | None = None

    @classmethod
    def after(cls, steps: int, record: Mapping[str, Any]) -> Position:
        """Read the position from the record of the last of `steps` steps."""
        batches, rows = record.get("position", (steps, 0))
        return cls(batches, rows, record.get("batch"))

    @property
    def last_batch(self) -> int:
        """Give the index of the batch that `digest` is of."""
        return self.batches - (not self.rows)


@dataclass(frozen=True)
class Window:
    """Holds the samples that a step may take: those of some batches, but for the first few.

    Unless the balance is elastic, that is one whole batch.
    """

    batches: tuple[Batch, ...]
    digests: tuple[int, ...]
    skipped: int = 0

    @classmethod
    def of(cls, batch: Batch) -> Window:
        return cls((batch,), (digest(batch),))

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(size_of, self.batches))

    @property
    def fingerprint(self) -> int:
        return hash((self.digests, self.skipped)) >> 1

    @property
    def size(self) -> int:
        """Give the samples that a step is to take: as many as the batch that it begins in has."""
        return self.sizes[0]

    @property
    def available(self) -> int:
        return min(sum(self.sizes) - self.skipped, self.size)

    def rows(self, start: int, stop: int) -> list[Batch]:
        """Give some samples, as one batch if their shapes allow it."""
        pieces, start, stop = [], start + self.skipped, stop + self.skipped
        for batch, size in zip(self.batches, self.sizes, strict=True):
            if rows := range(max(start, 0), min(stop, size)):
                pieces.append(batch if len(rows) == size else _slice(batch, rows))
            start, stop = start - size, stop - size
        if len(pieces) < 2:
            return pieces
        kinds = [{k: (t.shape[1:], t.dtype) for k, t in _tensors(p).items()} for p in pieces]
        if any(kind != kinds[0] for kind in kinds):
            return pieces
        return [map_tensors(lambda *tensors: torch.cat(tensors), *pieces)]

    def advance(self, position: Position, taken: int) -> Position:
        """Give the position after a step that began at `position` and took so many samples."""
        index, rows = 0, self.skipped + taken
        while rows > self.sizes[index]:
            index, rows = index + 1, rows - self.sizes[index]
        if rows == self.sizes[index]:
            return Position(position.batches + index + 1, 0, self.digests[index])
        return Position(position.batches + index, rows, self.digests[index])


def _slice(batch: Batch, rows: range) -> Batch:
    return map_tensors(lambda tensor: tensor[rows.start : rows.stop], batch)


def _as_tree(batch: Batch) -> Batch:
    return dict(batch) if isinstance(batch, Mapping) else batch  # such as a tokenizer's output


def _tensors(batch: Batch) -> dict[str, Tensor]:
    tensors = {}
    for path, tensor in tree_flatten_with_path(_as_tree(batch))[0]:
        name = "".join(str(getattr(key, "key", key)) for key in path)
        if not isinstance(tensor, Tensor) or tensor.dim() == 0:
            raise ValueError(f"the batch's {name!r} must be a tensor with samples first")
        tensors[name] = tensor
    return tensors
