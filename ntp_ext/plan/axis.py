"""How one dimension of a model is cut among the ranks of a replica."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Axis:
    """Splits `size` features in rank order, as evenly as whole blocks allow.

    Args:
        size: Features in the unsharded dimension.
        block: Features that are never separated, such as one head's. The last block may be short.
        rotation: Picks the ranks that take the blocks left over. Pass the layer's index, and
            they take turns.
        readers: Blocks of another axis that read each block of this one. A rank then holds a
            copy of every block that one of its readers needs, as for KV heads.
    """

    size: int
    block: int = 1
    rotation: int = 0
    readers: int = 1

    def __post_init__(self) -> None:
        if min(self.size, self.block, self.readers) < 1:
            raise ValueError(f"size, block and readers must be positive in {self}")
        if self.readers > 1 and self.size % self.block:
            raise ValueError(f"copied blocks must be whole in {self}")

    def marks(self, degree: int) -> list[int]:
        """Return the cuts in blocks or readers: shard `s` gets `marks[s]` to `marks[s + 1]`."""
        each, spare = divmod(-(-self.size // self.block) * self.readers, degree)
        first = self.rotation * spare
        counts = [each + ((shard - first) % degree < spare) for shard in range(degree)]
        return [0, *accumulate(counts)]

    @lru_cache(maxsize=4096)  # noqa: B019  (an axis is four numbers)
    def spans(self, degree: int) -> tuple[range, ...]:
        """Return the features that each shard holds. A span may be empty."""
        return tuple(range(*each) for each in self.bounds(degree))

    def bounds(self, degree: int) -> list[tuple[int, int]]:
        """Return each span's start and stop, with no cache, for code that a compiler traces."""
        return [self.edges(*units) for units in pairwise(self.marks(degree))]

    def edges(self, start: int, stop: int) -> tuple[int, int]:
        """Return the bounds of the features that go with the units from `start` to `stop`."""
        first = start // self.readers
        end = -(-stop // self.readers) if stop > start else first
        return min(first * self.block, self.size), min(end * self.block, self.size)


@dataclass(frozen=True)
class Heads:
    """Splits attention by query head, and copies KV heads to wherever their queries are."""

    query: int
    kv: int
    dim: int
    rotation: int = 0

    def __post_init__(self) -> None:
        if min(self.query, self.kv, self.dim) < 1 or self.query % self.kv:
            raise ValueError(f"query heads must be a positive multiple of KV heads in {self}")

    @property
    def query_axis(self) -> Axis:
        return Axis(self.query * self.dim, self.dim, self.rotation)

    @property
    def kv_axis(self) -> Axis:
        return Axis(self.kv * self.dim, self.dim, self.rotation, readers=self.query // self.kv)

    def pairing(self, degree: int, shard: int) -> list[int]:
        """Return, for each query head of a shard, the index of its KV head in that shard."""
        start, stop = self.query_axis.marks(degree)[shard : shard + 2]
        group = self.query // self.kv
        return [head // group - start // group for head in range(start, stop)]
