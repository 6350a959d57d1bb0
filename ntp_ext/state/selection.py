"""Copying between a whole shard and the elements of it that a group keeps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ntp_ext.native import SegmentTable
from ntp_ext.plan.place import Parts
from ntp_ext.plan.stripes import Stripes


class Selection:
    """Picks some `parts`, or all, out of the intervals `shard`, in the striped order."""

    def __init__(
        self, stripes: Stripes, shard: Sequence[range], parts: Parts | None, device: torch.device
    ) -> None:
        moves = stripes.moves(shard, parts)
        self._numel = sum(numel for _, _, numel in moves)
        self._takes = SegmentTable(moves, device)
        self._puts = SegmentTable([(at, to, numel) for to, at, numel in moves], device)

    def take(self, shard: Tensor) -> Tensor:
        """Copy the kept elements into a new flat tensor."""
        self._takes.copy(kept := shard.new_empty(self._numel), shard.detach().reshape(-1))
        return kept

    def put(self, kept: Tensor, shard: Tensor) -> None:
        """Copy them back, in the shard's type."""
        self._puts.copy(shard.view(-1), kept)
