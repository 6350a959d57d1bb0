"""Global batches: tensors with samples first in any nesting, `MicroBatches`, or a `Ragged`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map

from ntp_ext.data.ragged import Ints, Ragged, Sample

Batch = Any


class MicroBatches(tuple[Batch, ...]):
    """Holds a global batch as a collator has made it: replicas take whole micro-batches.

    Each counts as one sample of the step, and may have any shapes, and values that are no tensors.
    """

    @cached_property
    def tensors(self) -> list[list[Tensor]]:
        leaves = (tree_leaves(_as_tree(each)) for each in self)
        return [[leaf for leaf in some if isinstance(leaf, Tensor)] for some in leaves]

    @cached_property
    def places(self) -> list[int]:
        """Give each micro-batch a place among all rows, which sets its dropout apart."""
        rows = (max([1, *(len(t) for t in some if t.dim())]) for some in self.tensors)
        return list(accumulate(rows, initial=0))


def map_tensors(function: Callable[..., Any], *batches: Batch) -> Batch:
    return tree_map(function, *map(_as_tree, batches))


def count_terms(batch: Batch, count: Callable[[Batch], Any]) -> int:
    return batch.count(count) if isinstance(batch, Ragged) else int(count(batch))


def size_of(batch: Batch) -> int:
    if isinstance(batch, Ragged | MicroBatches):
        return len(batch)
    sizes = {len(tensor) for tensor in _tensors(batch).values()}
    if len(sizes) != 1:
        raise ValueError(f"a batch's tensors must have one number of samples, not {sizes}")
    return sizes.pop()


def digest(batch: Batch) -> int:
    """Checksum the shapes, and each sample's sum of bit patterns: far cheaper than every byte.

    Checkpoints hold one, so the method is part of their format.
    """
    if isinstance(batch, Ragged):
        return batch.digest
    if isinstance(batch, MicroBatches):
        return digest([tensor.unsqueeze(0) for some in batch.tensors for tensor in some])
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
        mark: What that batch's source needs to read it again, if anything.
    """

    batches: int
    rows: int = 0
    digest: int | None = None
    mark: str | None = None

    @classmethod
    def after(cls, steps: int, record: Mapping[str, Any]) -> Position:
        """Read the position from the record of the last of `steps` steps."""
        batches, rows = record.get("position", (steps, 0))
        return cls(batches, rows, record.get("batch"), record.get("mark"))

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
    marks: tuple[str | None, ...] = (None,)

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

    @property
    def is_packed(self) -> bool:
        return isinstance(self.batches[0], Ragged) and self.batches[0].is_packed

    @cached_property
    def lengths(self) -> Ints:
        """Give the lengths of the available rows of `Ragged` batches."""
        return np.concatenate([part.lengths for part in self.parts(0, self.available)])

    def parts(self, start: int, stop: int) -> list[Batch]:
        """Give some samples, as a part of each batch that has any."""
        parts, start, stop = [], start + self.skipped, stop + self.skipped
        for batch, size in zip(self.batches, self.sizes, strict=True):
            if rows := range(max(start, 0), min(stop, size)):
                parts.append(batch if len(rows) == size else _slice(batch, rows))
            start, stop = start - size, stop - size
        return parts

    def tensors(self, start: int, stop: int) -> list[Batch]:
        """Give some samples, padded, and as one batch if their shapes allow it."""
        pieces = [p.padded() if isinstance(p, Ragged) else p for p in self.parts(start, stop)]
        if len(pieces) < 2:
            return pieces
        kinds = [{k: (t.shape[1:], t.dtype) for k, t in _tensors(p).items()} for p in pieces]
        if any(kind != kinds[0] for kind in kinds):
            return pieces
        return [map_tensors(lambda *tensors: torch.cat(tensors), *pieces)]

    def read(self, places: Sequence[int]) -> list[Sample]:
        """Read some rows, in rising order, of those batches that are `Ragged`."""
        samples, first = [], -self.skipped
        for batch, size in zip(self.batches, self.sizes, strict=True):
            if isinstance(batch, Ragged):
                samples += batch.read([at - first for at in places if 0 <= at - first < size])
            first += size
        return samples

    def advance(self, position: Position, taken: int) -> Position:
        """Give the position after a step that began at `position` and took so many samples."""
        index, rows = 0, self.skipped + taken
        while rows > self.sizes[index]:
            index, rows = index + 1, rows - self.sizes[index]
        last = self.digests[index], self.marks[index]
        if rows == self.sizes[index]:
            return Position(position.batches + index + 1, 0, *last)
        return Position(position.batches + index, rows, *last)


def _slice(batch: Batch, rows: range) -> Batch:
    if isinstance(batch, Ragged):
        return batch.part(rows)
    if isinstance(batch, MicroBatches):
        return MicroBatches(batch[rows.start : rows.stop])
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
