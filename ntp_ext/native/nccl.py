"""NCCL operations on tensors, queued on the current stream."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntp_ext.native.buffers import address, stream_handle
from ntp_ext.native.build import core

GLANCE_SECONDS = 0.1
ABORT_SECONDS = 60.0  # far more than any teardown takes on a working GPU


class Nccl:
    """Loads an NCCL library, by default the one that torch loaded."""

    def __init__(self, path: str = "libnccl.so.2") -> None:
        self.library = core.NcclLibrary(path)

    @property
    def version(self) -> tuple[int, int, int]:
        code = self.library.version()
        return code // 10000, code // 100 % 100, code % 100

    def unique_id(self) -> bytes:
        return bytes(self.library.unique_id())


class NcclGroup:
    """Wraps one non-blocking NCCL communicator.

    Args:
        id_: A unique id, or several joined, whose makers then share the work of connecting.
        timeout: Bounds, in seconds, every wait on the host.
    """

    def __init__(
        self, nccl: Nccl, id_: bytes, rank: int, size: int, device: torch.device, timeout: float
    ) -> None:
        self._rank = rank
        self._device = device
        # NCCL works on the calling thread's device, which in a new thread is GPU 0.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            index = torch.cuda.current_device() if device.type == "cuda" else -1
            self._core = core.NcclCommunicator(nccl.library, id_, rank, size, index, timeout)

    def connect(self) -> None:
        """Wait for the other ranks. `abort` ends the wait."""
        self._core.connect()

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        start, stream = address(tensor, self._device), stream_handle(self._device)
        spans = [(start, tensor.numel())]
        self._core.all_reduce(spans, nccl_type(tensor), getattr(core.NcclOp, op), stream)

    def all_gather(self, part: Tensor, whole: Tensor, counts: Sequence[int]) -> None:
        sizes = [count * whole.element_size() for count in counts]
        part_start, whole_start = self._addresses(part, whole, counts)
        self._core.all_gather(part_start, whole_start, sizes, stream_handle(self._device))

    def reduce_scatter(self, whole: Tensor, part: Tensor, counts: Sequence[int]) -> None:
        part_start, whole_start = self._addresses(part, whole, counts)
        stream = stream_handle(self._device)
        self._core.reduce_scatter(whole_start, part_start, counts, nccl_type(whole), stream)

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        messages = (
            [(peer, address(tensor, self._device), tensor.nbytes) for peer, tensor in side]
            for side in (sends, receives)
        )
        self._core.exchange(*messages, stream_handle(self._device))

    def check(self) -> None:
        self._core.check()

    @staticmethod
    def abort(groups: Sequence[NcclGroup]) -> None:
        """Abort `groups` together, and wait unless the GPU is broken and that may never end."""
        core.NcclCommunicator.abort([group._core for group in groups])
        deadline = time.monotonic() + ABORT_SECONDS
        for group in groups:
            while not group._core.await_abort(GLANCE_SECONDS):
                if sticky_error(group._device.index):
                    return
                if time.monotonic() > deadline:
                    raise TimeoutError(f"NCCL's abort did not end within {ABORT_SECONDS:g} s")

    def _addresses(self, part: Tensor, whole: Tensor, counts: Sequence[int]) -> tuple[int, int]:
        if part.dtype != whole.dtype:
            raise ValueError(f"cannot mix {part.dtype} and {whole.dtype} in one collective")
        return (
            address(part, self._device, counts[self._rank]),
            address(whole, self._device, sum(counts)),
        )


def sticky_error(gpu: int | None = None) -> str:
    """Ask, without waiting for any kernel, what has ruined this process's CUDA context."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream(gpu).query()
    except RuntimeError as error:
        return str(error)
    return ""


def nccl_type(tensor: Tensor) -> Any:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in core.NcclType.__members__:
        raise ValueError(f"NCCL reductions take {', '.join(core.NcclType.__members__)}, not {name}")
    return getattr(core.NcclType, name)
