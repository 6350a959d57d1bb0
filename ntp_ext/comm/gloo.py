"""The CPU backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ntp_ext.comm.communicator import Communicator, Messages, ReduceOp

UNUSED_TAG = 2**31 - 1


class GlooCommunicator(Communicator):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size)
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))

    def check(self) -> None:
        self._live_group()

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        for each in groups:
            if isinstance(each, cls) and (group := each._group):
                each._group = None
                # gloo's own abort does nothing, but a receive that times out closes every socket.
                for peer in set(range(each.size)) - {each.rank}:
                    with suppress(RuntimeError):
                        group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(seconds=1e-3))

    def _live_group(self) -> Any:
        if (group := self._group) is None:
            raise RuntimeError("the communicator was aborted")
        return group

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._live_group().allreduce([tensor], getattr(dist.ReduceOp, op.upper())).wait()

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        parts = whole.split(counts)
        parts[self.rank].copy_(part)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._exchange([(peer, part) for peer in peers], [(peer, parts[peer]) for peer in peers])

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        parts, terms = whole.split(counts), whole.new_empty(self.size, len(part))
        terms[self.rank] = parts[self.rank]
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._exchange([(p, parts[p]) for p in peers], [(p, terms[p]) for p in peers])
        torch.sum(terms, dim=0, out=part)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        group, works = self._live_group(), []
        for post, messages in (group.recv, receives), (group.send, sends):
            tags: Counter[int] = Counter()
            for peer, tensor in messages:
                if tensor.numel():
                    works.append(post([tensor], peer, tags[peer]))
                    tags[peer] += 1
        for work in works:
            work.wait()
