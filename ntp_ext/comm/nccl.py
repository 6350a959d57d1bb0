"""The GPU backend: our own NCCL communicator, since torch's ends the process on an error."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import is_initialized

from ntp_ext.comm.activity import mark
from ntp_ext.comm.communicator import (
    COLLECTIVE,
    EXCHANGE,
    SYNC,
    Communicator,
    Messages,
    ReduceOp,
    Transport,
)
from ntp_ext.comm.watchdog import Watchdog
from ntp_ext.control.epoch import EpochStore
from ntp_ext.native import Nccl, NcclGroup
from ntp_ext.native.executor import NcclGroups, Streams
from ntp_ext.plan.rounds import Round

RANKS_PER_ROOT = 128  # a root of NCCL's bootstrap talks to its ranks one by one


class NcclCommunicator(Communicator):
    def __init__(
        self,
        store: EpochStore,
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        nccl: Nccl,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(rank, size)
        _set_environment()
        self._device = device
        self._watchdog = watchdog
        roots = range(0, size, RANKS_PER_ROOT)
        if rank in roots:
            store.pin(f"{name}/id {rank}", nccl.unique_id())
        if rank == 0:  # all fetch these, and they are much alike
            ids = b"".join(store.read(f"{name}/id {root}") for root in roots)
            store.pin(f"{name}/ids", zlib.compress(ids))
        ids = zlib.decompress(store.read(f"{name}/ids"))
        self.native = NcclGroup(nccl, ids, rank, size, device, store.timeout)
        self.groups_messages = nccl.library.groups_messages()

    def transport(self, hub: Communicator, rounds: Sequence[Round], memory: Tensor) -> Transport:
        groups = NcclGroups(self.native, hub.native if isinstance(hub, NcclCommunicator) else None)
        return _WatchedTransport(Streams.on(self._device), groups, self._watchdog, self._device)

    def check(self) -> None:
        self.native.check()

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        NcclGroup.abort([each.native for each in groups if isinstance(each, cls)])

    def _connect(self) -> None:
        self.native.connect()

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        with self._watched(COLLECTIVE):
            self.native.all_reduce(tensor, op)

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        with self._watched(COLLECTIVE):
            self.native.all_gather(part, whole, counts)

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        with self._watched(COLLECTIVE):
            self.native.reduce_scatter(whole, part, counts)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        with self._watched(EXCHANGE):
            self.native.exchange(sends, receives)

    @contextmanager
    def _watched(self, name: str) -> Iterator[None]:
        has_begun = mark(self._device)
        yield
        if self._device.type == "cuda":
            self._watchdog.watch(mark(self._device), has_begun, name)


class _WatchedTransport(Transport):
    def __init__(
        self, streams: Streams, groups: NcclGroups, watchdog: Watchdog, device: torch.device
    ) -> None:
        super().__init__(streams, groups)
        self._watchdog, self._device = watchdog, device
        self._watched = list(filter(None, [streams.exchange, streams.hub if groups.hub else None]))

    def submit(self, task: Callable[[], None]) -> None:
        has_begun = mark(self._device)
        super().submit(task)
        for stream in self._watched:
            self._watchdog.watch(stream.record_event().query, has_begun, SYNC)


def _set_environment() -> None:
    """Set the NCCL options that only exist as environment variables, which it reads once."""
    # With PXN a rank sends through a neighbour's process, and its abort can wait for a dead one.
    os.environ.setdefault("NCCL_PXN_DISABLE", "1")
    # Several communicators run at once, so their kernels must start in the order issued.
    name = "NCCL_LAUNCH_ORDER_IMPLICIT"
    if name not in os.environ and is_initialized():
        warnings.warn(
            f"torch.distributed may already have started NCCL: set {name}=1 when launching, "
            "or concurrent collectives can deadlock",
            stacklevel=1,
        )
    os.environ.setdefault(name, "1")
