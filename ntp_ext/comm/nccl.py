"""The GPU backend: our own NCCL communicator, since torch's ends the process on an error."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import is_initialized

from ntp_ext.comm.board import Board
from ntp_ext.comm.communicator import Communicator, Messages, ReduceOp
from ntp_ext.comm.watchdog import Watchdog
from ntp_ext.native import Nccl, NcclGroup


class NcclCommunicator(Communicator):
    def __init__(
        self,
        board: Board,
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        nccl: Nccl,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(rank, size)
        _order_launches()
        self._device = device
        self._watchdog = watchdog
        if rank == 0:
            board.pin(f"{name}/id", nccl.unique_id())
        unique_id = board.read(f"{name}/id")
        self._group = NcclGroup(nccl, unique_id, rank, size, device, board.timeout)

    def check(self) -> None:
        self._group.check()

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        NcclGroup.abort([each._group for each in groups if isinstance(each, cls)])

    def _connect(self) -> None:
        self._group.connect()

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._group.all_reduce(tensor, op)
        self._watch()

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        self._group.all_gather(part, whole, counts)
        self._watch()

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        self._group.reduce_scatter(whole, part, counts)
        self._watch()

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        self._group.exchange(sends, receives)
        self._watch()

    def _watch(self) -> None:
        if self._device.type == "cuda":
            self._watchdog.watch(torch.cuda.current_stream(self._device).record_event().query)


def _order_launches() -> None:
    """Several communicators run at once, so NCCL must start their kernels in the order issued.

    Only its environment can ask for that, and it looks just once.
    """
    name = "NCCL_LAUNCH_ORDER_IMPLICIT"
    if name not in os.environ and is_initialized():
        warnings.warn(
            f"torch.distributed may already have started NCCL: set {name}=1 when launching, "
            "or concurrent collectives can deadlock",
            stacklevel=1,
        )
    os.environ.setdefault(name, "1")
