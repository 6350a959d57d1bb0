"""The kernels, on CPU or on the current CUDA stream. Each call is one launch.

They take CuPy's and NumPy's arrays as well as tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntp_ext.native.buffers import Array, address, borrow, give_back
from ntp_ext.native.build import core

Move = tuple[int, int, int]  # destination offset, source offset, elements

MAX_BLOCKS = 1024  # enough to fill any GPU


class SquareSum:
    """Keeps a running fp64 sum of squares. Kernels that add to it must share a stream."""

    def __init__(self, device: torch.device) -> None:
        self.partials = torch.zeros(MAX_BLOCKS, dtype=torch.float64, device=device)

    def take(self) -> Tensor:
        """Return the total so far, and start the sum again."""
        total = self.partials.sum()
        self.partials.zero_()
        return total


class SegmentTable:
    """Holds moves between two flat buffers of fp32 or bf16, prepared once for many launches.

    Moves with overlapping destinations are summed in the order given, in fp32, and rounded once.
    `max_sms` caps how much of a GPU a launch takes.
    """

    def __init__(
        self, moves: Sequence[Move], device: torch.device, max_sms: int = MAX_BLOCKS
    ) -> None:
        check_max_sms(max_sms)
        _require_kernels(device)
        self._table = core.CombineTable(moves)
        self._words = table_words(self._table).to(device)
        self._max_sms = max_sms

    def copy(self, dst: Array, src: Array, squares: SquareSum | None = None) -> None:
        """Overwrite the moves' destinations, and add the squares of the results to `squares`."""
        self._run(dst, src, False, squares)

    def add(self, dst: Array, src: Array, squares: SquareSum | None = None) -> None:
        """Add the moves' sources to their destinations, and the results' squares to `squares`."""
        self._run(dst, src, True, squares)

    def bind(
        self, dst: Tensor, src: Tensor, squares: SquareSum | None = None, *, add: bool = False
    ) -> Callable[[], None]:
        """Return a `copy` or `add` that is checked only once. The tensors must not be resized."""
        table, device = self._table, self._words.device
        if not table.segments:
            return lambda: None
        dst_start = address(dst, device, table.dst_extent)
        src_start = address(src, device, table.src_extent)
        if dst_start < src_start + src.nbytes and src_start < dst_start + dst.nbytes:
            raise ValueError("source and destination overlap: use `repack` within one buffer")
        sums = [squares.partials] if squares else []
        args = core.CombineArgs(
            *(self._words.data_ptr(), table.segments, table.tiles),
            *(dst_start, element_type(dst), src_start, element_type(src)),
            core.CombineMode.add if add else core.CombineMode.copy,
            address(squares.partials, device) if squares else 0,
        )
        return _Launch("combine", args, [self._words, dst, src, *sums], self._max_sms)

    def _run(self, to: Array, source: Array, add: bool, squares: SquareSum | None) -> None:
        dst, src = borrow(to, written=True), borrow(source, written=False)
        self.bind(dst, src, squares, add=add)()
        give_back(to, dst)
        give_back(source, src)


def repack(buffer: Array, moves: Sequence[Move]) -> None:
    """Move ranges of `buffer` in place. They may land on each other but must keep their order."""
    tensor = borrow(buffer, written=True)
    device, width = tensor.device, tensor.element_size()
    _require_kernels(device)
    table = core.RepackTable([[value * width for value in move] for move in moves])
    start = address(tensor, device, table.extent // width)
    words = table_words(table).to(device)
    progress = torch.zeros(table.tiles + 1, dtype=torch.int32, device=device)
    args = core.RepackArgs(words.data_ptr(), table.tiles, start, progress.data_ptr())
    _Launch("repack", args, [words, progress, tensor], MAX_BLOCKS)()
    give_back(buffer, tensor)


def load_kernels(device: torch.device) -> None:
    """Load the kernels now: a lazy load can wait for a collective that is waiting for this rank."""
    _require_kernels(device)
    if device.type == "cuda":
        with torch.cuda.device(device):
            core.load_cuda_kernels(torch.cuda.current_device())


class _Launch:
    """Holds the tensors that `args` points into."""

    def __init__(self, kernel: str, args: Any, tensors: list[Tensor], max_blocks: int) -> None:
        self._device = tensors[0].device
        self._kernel = getattr(core, f"{kernel}_{self._device.type}")
        self._args = args
        self._tensors = tensors
        self._max_blocks = max_blocks
        self._stream: torch.cuda.Stream | None = None

    def __call__(self) -> None:
        device = self._device
        if device.type == "cpu":
            self._kernel(self._args)
            return
        stream = torch.cuda.current_stream(device)
        if self._stream is None or stream != self._stream:
            self._stream = stream
            for tensor in self._tensors:
                tensor.record_stream(stream)
        with torch.cuda.device(device):
            launch = core.CudaLaunch(device.index, stream.cuda_stream, self._max_blocks)
            self._kernel(self._args, launch)


def check_max_sms(max_sms: int) -> None:
    if not 0 < max_sms <= MAX_BLOCKS:
        raise ValueError(f"max_sms must be between 1 and {MAX_BLOCKS}, not {max_sms}")


def _require_kernels(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"ntp_ext has kernels for cpu and cuda, not for {device.type}")
    if device.type == "cuda" and core.cuda_version is None:
        raise ValueError(
            "ntp_ext was built without CUDA kernels: reinstall it with nvcc on PATH, "
            "or choose the cpu device"
        )


def table_words(table: Any) -> Tensor:
    """View one of the core's tables as the words that its kernel reads."""
    return torch.from_numpy(np.asarray(table))


def element_type(tensor: Tensor) -> Any:
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"the kernels take float32 and bfloat16, not {tensor.dtype}")
    return getattr(core.DType, str(tensor.dtype).removeprefix("torch."))
