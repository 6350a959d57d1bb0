"""One rank's view of a job: its place in the layout, its device and its communicators."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Self

import torch
from torch.distributed import PrefixStore

from ntp_ext.comm.assembly import Assembly
from ntp_ext.comm.communicator import Communicator, Solo
from ntp_ext.comm.errors import CommunicationError
from ntp_ext.comm.gloo import GlooCommunicator
from ntp_ext.comm.nccl import NcclCommunicator
from ntp_ext.comm.watchdog import Watchdog
from ntp_ext.native import Nccl, load_kernels
from ntp_ext.plan import Layout, split_batch


class Job:
    """What `ntp_ext.init` returns. End it with `close`, or use it in a `with` statement.

    Attributes:
        layout: The degree of every replica.
        rank: This process, among all.
        replica: Its replica.
        shard: Its place in that replica.
        degree: The ranks in that replica.
        device: Where its tensors live.
        tp: The communicator of its replica.
        world: The communicator of all ranks.
    """

    def __init__(
        self, assembly: Assembly, layout: Layout, device: torch.device, nccl: Nccl | None = None
    ) -> None:
        self.assembly = assembly
        self.layout = layout
        self.device = device
        self.rank = assembly.rank
        self.replica, self.shard = layout.locate(self.rank)
        self.degree = layout.degrees[self.replica]
        self._nccl = nccl
        self._groups: list[Communicator] = []
        self._changing_groups = threading.Lock()
        self._closed = False
        # gloo times its operations out by itself.
        self._watchdog = Watchdog(self._check, self.abort, assembly.timeout) if nccl else None
        load_kernels(device)
        self.world = self.connect(range(layout.world_size))
        self.tp = self.connect(layout.ranks(self.replica))

    def __repr__(self) -> str:
        return f"Job(tp={self.layout}, replica={self.replica}, shard={self.shard}, {self.device})"

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model belong to the same job."""
        return self

    def share(self, samples: int) -> slice:
        """This replica's part of a global batch, in proportion to its degree. It may be empty."""
        mine = split_batch(samples, self.layout.degrees)[self.replica]
        return slice(mine.start, mine.stop)

    def connect(self, ranks: Sequence[int]) -> Communicator:
        """Split the job into new groups. Every rank calls this, with the ranks of its own."""
        store = PrefixStore(str(ranks[0]), self.assembly.fresh_store())
        if len(ranks) == 1:
            return Solo()
        place = store, ranks.index(self.rank), len(ranks), self.assembly.timeout
        group: Communicator
        if self._nccl and self._watchdog:
            group = NcclCommunicator(*place, self.device, self._nccl, self._watchdog)
        else:
            group = GlooCommunicator(*place)
        self._groups.append(group)
        return group

    def disconnect(self, groups: Sequence[Communicator]) -> None:
        """Release groups that `connect` made, once all ranks are done with them."""
        if self._closed:
            return
        self.wait()
        with self._changing_groups:  # before the barrier, past which a peer may hang up
            self._groups = [group for group in self._groups if group not in groups]
        try:
            self.assembly.barrier("close")
        finally:
            self._abort(groups)

    def wait(self) -> None:
        """Wait for the current stream, and raise if any communicator has failed.

        Results are sound only once this returns: a failed NCCL kernel ends and leaves garbage.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        try:
            self._check()
        except RuntimeError as error:
            self.abort()
            cause = (self._watchdog and self._watchdog.failure) or error
            raise CommunicationError(str(cause)) from error

    def close(self) -> None:
        """Wait for all ranks to get here, and release every communicator."""
        try:
            self.disconnect(self._groups)
        finally:
            self.abort()

    def abort(self) -> None:
        """Release every communicator at once, from any thread. Waiting operations raise."""
        self._closed = True
        if self._watchdog:
            self._watchdog.stop()
        self._abort(self._groups)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.abort() if kind else self.close()

    def _check(self) -> None:
        with self._changing_groups:
            for group in self._groups:
                group.check()

    def _abort(self, groups: Sequence[Communicator]) -> None:
        (NcclCommunicator if self._nccl else GlooCommunicator).abort_together(groups)
