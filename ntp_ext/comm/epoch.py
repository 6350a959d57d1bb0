"""One membership of a job, with all that ends when it does."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ntp_ext.comm.activity import Activity
from ntp_ext.comm.communicator import Communicator, Solo
from ntp_ext.comm.gloo import GlooCommunicator
from ntp_ext.comm.nccl import NcclCommunicator
from ntp_ext.comm.watchdog import Operation, Watchdog
from ntp_ext.control import EpochStore, JobStore, StoreGroup
from ntp_ext.errors import CommunicationError
from ntp_ext.native import Nccl
from ntp_ext.native.pulse import Tripwire


class Backend(NamedTuple):
    """Says what carries a job's messages: gloo, unless there is an `nccl`."""

    device: torch.device
    nccl: Nccl | None = None


class Epoch:
    """Owns the communicators of one membership, and its waits in the store.

    Its number is the length of the job's log when it began. Nothing outlives it, so a rank that
    was left behind in one epoch cannot reach those in the next.

    Attributes:
        stuck: Why its communicators could not be released, if they could not.
    """

    def __init__(self, store: JobStore, number: int, timeout: float, tripwire: Tripwire) -> None:
        self.number = number
        self.store = EpochStore(store, number, timeout)
        self.activity = Activity()
        self.aborted = False
        self.stuck: str | None = None
        self._tripwire = tripwire
        self._groups: list[Communicator] = []
        self._changing_groups = threading.Lock()
        self._watchdog: Watchdog | None = None

    def connect(self, ranks: StoreGroup, backend: Backend) -> Communicator:
        """Make a communicator. All its `ranks` call this, once for each such group."""
        name, rank, size = ranks.name, ranks.rank, ranks.size
        if size == 1:
            return Solo()
        group: Communicator
        if backend.nccl:
            # gloo times its operations out by itself.
            self._watchdog = self._watchdog or Watchdog(self._check, self.abort, self.store.timeout)
            group = NcclCommunicator(
                self.store, name, rank, size, backend.device, backend.nccl, self._watchdog
            )
            self._tripwire.add(self.number, group.native)
        else:
            group = GlooCommunicator(self.store, name, rank, size)
        group.activity = self.activity
        with self._changing_groups:
            self._groups.append(group)
        if self.aborted:
            self.abort()
        group.connect()
        return group

    def disconnect(
        self, groups: Sequence[Communicator], ranks: StoreGroup, purpose: str = "close"
    ) -> None:
        """Release communicators once all `ranks` are done with them."""
        with self._changing_groups:  # before the barrier, past which a peer may hang up
            self._groups = [group for group in self._groups if group not in groups]
        try:
            ranks.barrier(purpose)
        finally:
            release(groups)

    @property
    def groups(self) -> list[Communicator]:
        return list(self._groups)

    def queued(self) -> list[Operation]:
        """List the communications that a GPU has yet to finish."""
        return self._watchdog.unfinished() if self._watchdog else []

    def wait(self, device: torch.device) -> None:
        """Wait for the current stream, and raise if any communicator has failed."""
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        try:
            self._check()
        except RuntimeError as error:
            self.abort()
            cause = (self._watchdog and self._watchdog.failure) or error
            raise CommunicationError(str(cause)) from error

    def abort(self) -> None:
        """Release every communicator at once, from any thread. Waiting operations raise."""
        self.aborted = True
        if self._watchdog:
            self._watchdog.stop()
        try:
            release([] if self.stuck else self.groups)
        except TimeoutError as error:
            self.stuck = str(error)
        if self._watchdog and not self.stuck:
            self._watchdog.join()  # last, as it may be waiting for a kernel that this has ended

    def interrupt(self, cause: str, store: JobStore) -> None:
        """Abort, and end the waits in the store too, through the caller's own connection."""
        self.store.interrupt(cause, store)
        self.abort()

    def _check(self) -> None:
        with self._changing_groups:
            for group in self._groups:
                group.check()


def release(groups: Sequence[Communicator]) -> None:
    NcclCommunicator.abort_together(groups)
    GlooCommunicator.abort_together(groups)
