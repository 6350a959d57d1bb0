"""Handing a sync's rounds to the core, which runs them with no Python in between."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntp_ext.native.buffers import address
from ntp_ext.native.build import core
from ntp_ext.native.kernels import SquareSum, check_max_sms, element_type, table_words
from ntp_ext.native.nccl import NcclGroup, nccl_type
from ntp_ext.plan.rounds import Kernel, Round, Rows


class Streams(NamedTuple):
    """Holds the sync's side streams, which a CPU has none of."""

    kernels: torch.cuda.Stream | None = None
    exchange: torch.cuda.Stream | None = None
    hub: torch.cuda.Stream | None = None

    @classmethod
    def on(cls, device: torch.device) -> Streams:
        if device.type != "cuda":
            return cls()
        return cls(*(torch.cuda.Stream(device, priority=-1) for _ in cls._fields))


class NcclGroups(NamedTuple):
    peers: NcclGroup | None = None
    hub: NcclGroup | None = None


# A function is called with a round's index. It starts that round's messages, and makes what
# follows wait for those of the round before.
Carrier = NcclGroups | Callable[[int], None]


class RoundExecutor:
    """Runs `rounds` on `memory`, which has a flat tensor for each space that they address."""

    def __init__(
        self,
        rounds: Sequence[Round],
        memory: Sequence[Tensor],
        squares: SquareSum,
        streams: Streams,
        carrier: Carrier,
        max_sms: int,
    ) -> None:
        check_max_sms(max_sms)
        self._memory, self._squares = memory, squares
        kernels = [kernel for each in rounds for kernel in (*each.before, *each.after)]
        tables = [core.CombineTable(kernel.moves) for kernel in kernels]
        words = [torch.zeros(0, dtype=torch.int64, device="cpu"), *map(table_words, tables)]
        self._words = torch.cat(words).to(memory[0].device)
        parts = self._words.split([len(each) for each in words])[1:]
        bound = map(self._bind, kernels, tables, parts)
        program = [
            core.Round(
                [next(bound) for _ in each.before],
                self._messages(each.sends),
                self._messages(each.receives),
                [(start, size // memory[0].itemsize) for _, start, size in reductions],
                [next(bound) for _ in each.after],
            )
            for each in rounds
            for reductions in [self._messages(each.reductions)]
        ]
        for stream in filter(None, streams):
            for tensor in *memory, self._words, squares.partials:
                tensor.record_stream(stream)
        transport: list[Any] = [carrier]
        if isinstance(carrier, NcclGroups):
            transport = [*(each and each._core for each in carrier), nccl_type(memory[0])]
        device, handles = _device(memory[0].device, streams, max_sms)
        self._core = core.Executor(program, device, core.Streams(*handles), *transport)

    def run(self, begin: int, end: int, caller: int) -> None:
        """Queue rounds behind the stream `caller`, which after the last round waits for them."""
        self._core.run(begin, end, caller)

    def _bind(self, kernel: Kernel, table: Any, words: Tensor) -> Any:
        dst, src = self._memory[kernel.dst], self._memory[kernel.src]
        return core.CombineArgs(
            *(words.data_ptr(), table.segments, table.tiles),
            *(address(dst, words.device, table.dst_extent), element_type(dst)),
            *(address(src, words.device, table.src_extent), element_type(src)),
            getattr(core.CombineMode, kernel.mode),
            self._squares.partials.data_ptr() if kernel.counts else 0,
        )

    def _messages(self, rows: Rows) -> list[list[int]]:
        """Turn (peer, offset, elements) into (peer, address, bytes)."""
        wire = self._memory[0]
        start = address(wire, wire.device, rows[:, 1:].sum(1).max(initial=0))
        messages: list[list[int]] = (
            rows * (1, wire.itemsize, wire.itemsize) + (0, start, 0)
        ).tolist()
        return messages


def _device(device: torch.device, streams: Streams, max_sms: int) -> tuple[Any, list[int]]:
    handles = [stream.cuda_stream if stream else 0 for stream in streams]
    if device.type == "cuda":
        return core.cuda_device(device.index, max_sms), handles
    return core.cpu_device(), handles
