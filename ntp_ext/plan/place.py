"""Where a worker stands in a job."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# The runs of layers that a group holds, each as (start, stop). It has several if it interleaves.
Chunks = tuple[tuple[int, int], ...]
Parts = tuple[int, ...]  # those that a group keeps of a sharded optimizer's state


class Slot(NamedTuple):
    """Names one shard of a group, which is all that a worker's share of a tensor depends on.

    Attributes:
        chunks: The group's layers, in a job with stages.
        parts: Its parts, in a job with a sharded optimizer.
    """

    degree: int
    shard: int
    chunks: Chunks | None = None
    parts: Parts | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any] | None) -> "Slot | None":
        if not fields:
            return None
        degree, shard, chunks, parts = fields
        return cls(degree, shard, chunks_from_json(chunks), parts and tuple(parts))


class Place(NamedTuple):
    """Names a worker's group, its slot there, and the replica that the group is a stage of.

    Attributes:
        group_id: The group's index at launch, which stays when others are dropped. A joining
            worker may have none yet.
        slot: None for a spare.
        replica_id: Likewise the replica's. A group can move from one replica to another.
    """

    group_id: int | None
    slot: Slot | None = None
    replica_id: int | None = None


def chunks_from_json(chunks: Sequence[Sequence[int]] | None) -> Chunks | None:
    return None if chunks is None else tuple((start, stop) for start, stop in chunks)


def describe_chunks(chunks: Sequence[Sequence[int]]) -> str:
    return ",".join(f"{start}" + f"-{stop - 1}" * (stop > start + 1) for start, stop in chunks)
