"""What a running job says of itself in its store, for its operator and its supervisors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed import Store

STATUS, STEPS = "status", "steps"  # keys


class Worker(NamedTuple):
    """`replica` is the index at launch. A spare has no `shard`."""

    worker: int
    host: str
    pid: int
    local_rank: int
    replica: int | None
    shard: int | None


class Status(NamedTuple):
    """
    Attributes:
        answered: The requests before this place in the log have been granted or refused.
        tp, launched: The layout now and at launch.
        dropped: Why some replicas are not in it.
        causes: Of the latest change.
    """

    epoch: int
    answered: int
    tp: str
    launched: str
    workers: Sequence[Worker]
    dropped: Sequence[str]
    causes: Sequence[str]

    def write(self, store: Store) -> None:
        store.set(STATUS, json.dumps(self))

    @classmethod
    def read(cls, store: Store) -> Status | None:
        """None until the job has a Trainer."""
        return cls.await_first(store) if store.check([STATUS]) else None

    @classmethod
    def await_first(cls, store: Store) -> Status:
        status = cls(*json.loads(store.get(STATUS)))
        return status._replace(workers=[Worker(*fields) for fields in status.workers])
