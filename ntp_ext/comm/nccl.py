"""The GPU backend: our own NCCL communicator, since torch's ends the process on an error."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import Store

from ntp_ext.comm.communicator import Communicator, Messages, ReduceOp
from ntp_ext.native import Nccl, NcclGroup


class NcclCommunicator(Communicator):
    def __init__(
        self, store: Store, rank: int, size: int, timeout: float, device: torch.device, nccl: Nccl
    ) -> None:
        super().__init__(rank, size)
        # Several communicators run at once. NCCL must start their kernels in the order that
        # every rank issued them, and only its environment can ask for that.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        if rank == 0:
            store.set("id", nccl.unique_id().hex())
        unique_id = bytes.fromhex(store.get("id").decode())
        self._group = NcclGroup(nccl, unique_id, rank, size, device, timeout)

    def check(self) -> None:
        self._group.check()

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        NcclGroup.abort([each._group for each in groups if isinstance(each, cls)])

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._group.all_reduce(tensor, op)

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        self._group.all_gather(part, whole, counts)

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        self._group.reduce_scatter(whole, part, counts)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        self._group.exchange(sends, receives)
