"""What a running job says of itself in its store, for its operator and its supervisors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ntp_ext.control.store import JobStore


class Worker(NamedTuple):
    """Says where a worker runs. `replica` and `group` are indices at launch.

    A spare has no `shard` or `stage`, and with stages no `replica`.
    """

    worker: int
    host: str
    pid: int
    local_rank: int
    replica: int | None
    shard: int | None
    group: int | None = None
    stage: int | None = None
    layers: Sequence[Sequence[int]] | None = None


class Status(NamedTuple):
    """Describes the job as its latest epoch began.

    Attributes:
        answered: The requests before this place in the log have been granted or refused.
        tp, launched: The layout now and at launch.
        dropped: Why some replicas are not in it.
        causes: Of the latest change.
        copies: How many groups hold the rarest piece of the training state.
    """

    epoch: int
    answered: int
    tp: str
    launched: str
    workers: Sequence[Worker]
    dropped: Sequence[str]
    causes: Sequence[str]
    copies: int

    @classmethod
    def read(cls, store: JobStore) -> Status | None:
        """Return the status, or None if the job has not begun to train."""
        return cls.wait_for(store) if store.read("status") else None

    @classmethod
    def wait_for(cls, store: JobStore) -> Status:
        status = cls(*store.wait_for("status"))
        return status._replace(workers=[Worker(*fields) for fields in status.workers])
