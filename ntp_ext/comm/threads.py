"""A replica whose ranks are threads of this process, for trying a small model out on CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ntp_ext.comm.communicator import Communicator, Messages, ReduceOp
from ntp_ext.comm.epoch import Backend
from ntp_ext.comm.job import Job
from ntp_ext.control import StoreGroup
from ntp_ext.errors import CommunicationError
from ntp_ext.plan import Layout, Place
from ntp_ext.plan.place import Chunks

T = TypeVar("T")
Mailboxes = dict[tuple[int, int], SimpleQueue[Tensor | None]]  # by sender and receiver


class ThreadedReplica:
    """Holds a job for each rank of one replica, whose stages have these `degrees`."""

    def __init__(self, degrees: Sequence[int]) -> None:
        layout, ranks = Layout.of([degrees]), range(sum(degrees))
        self._mail: Mailboxes = {(one, other): SimpleQueue() for one in ranks for other in ranks}
        self.jobs: list[Job] = [_ThreadJob(layout, rank, self._mail) for rank in ranks]

    def run(self, work: Callable[[Job], T]) -> list[T]:
        """Call `work` for all ranks at once, and raise the error that stopped any."""

        def on_thread(job: Job) -> T:
            try:
                return work(job)
            finally:  # nobody may wait for a rank that has ended
                for other in self.jobs:
                    self._mail[job.rank, other.rank].put(None)

        with ThreadPoolExecutor(len(self.jobs)) as pool:
            futures = [pool.submit(on_thread, job) for job in self.jobs]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, CommunicationError))
        return [future.result() for future in futures]


class _ThreadJob(Job):
    def __init__(self, layout: Layout, rank: int, mail: Mailboxes) -> None:
        self._rank, self._mail = rank, mail
        member: Any = SimpleNamespace(worker=rank, joiner=False, is_active=True, place=Place(0))
        member.control = member.epoch = None
        member.move_to = lambda _: None
        super().__init__(member, layout, Backend(torch.device("cpu")))

    def take_place(
        self, control: StoreGroup, layout: Layout, cuts: Sequence[Chunks | None] = ()
    ) -> None:
        self._place(control, layout, self._rank, cuts)
        self.tp = _Threads(layout.ranks(self.group), self._rank, self._mail)
        self.world = self.pipeline = _Threads(range(layout.world_size), self._rank, self._mail)


class _Threads(Communicator):
    """Passes messages through queues. Ranks that have parted ways time out."""

    PATIENCE = 60  # seconds

    def __init__(self, ranks: range, rank: int, mail: Mailboxes) -> None:
        super().__init__(ranks.index(rank), len(ranks))
        self._ranks, self._own, self._mail = ranks, rank, mail

    def check(self) -> None:
        """Do nothing, as a failure shows in the call that meets it."""

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        """Do nothing, as a rank's end wakes the others."""

    def _connect(self) -> None:
        """Do nothing, as the queues are there."""

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        terms = torch.stack(self._swap([tensor] * self.size))
        tensor.copy_(terms.sum(0) if op == "sum" else terms.amax(0))

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        whole.copy_(torch.cat(self._swap([part] * self.size)))

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        part.copy_(torch.stack(self._swap(whole.split(counts))).sum(0))

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        for peer, tensor in sends:
            if tensor.numel():
                self._send(peer, tensor)
        for peer, tensor in receives:
            if tensor.numel():
                tensor.copy_(self._receive(peer).view_as(tensor))

    def _swap(self, parts: Sequence[Tensor]) -> list[Tensor]:
        for peer, part in enumerate(parts):
            self._send(peer, part)
        return [self._receive(peer) for peer in range(self.size)]

    def _send(self, peer: int, tensor: Tensor) -> None:
        self._mail[self._own, self._ranks[peer]].put(tensor.detach().clone())

    def _receive(self, peer: int) -> Tensor:
        message = self._mail[self._ranks[peer], self._own].get(timeout=self.PATIENCE)
        if message is None:
            raise CommunicationError("the ranks of a replica made different collectives")
        return message
