"""Where a worker stands in a job."""

from typing import NamedTuple


class Slot(NamedTuple):
    """Names one shard of a tensor-parallel group, which is all that a tensor's cut depends on."""

    degree: int
    shard: int


class Place(NamedTuple):
    """Names a worker's tensor-parallel group, and its slot there.

    A replica is one such group. Code reads these fields by name, so a stage would be one more.

    Attributes:
        replica_id: The replica's index at launch, which stays when others are dropped. A joining
            worker may have none yet.
        slot: None for a spare.
    """

    replica_id: int | None
    slot: Slot | None = None
