"""Moving an activation, or its gradient, between two groups of any degrees.

Every rank sends a slice through its own NIC, and the other group gathers inside its domain. With
sequence parallelism the slices are the ranks' own tokens, and nothing is gathered.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from ntp_ext.comm import Job
from ntp_ext.comm.communicator import Messages
from ntp_ext.comm.ops import SEQUENCE, even_parts
from ntp_ext.plan import Axis
from ntp_ext.plan.intervals import Offer, cover
from ntp_ext.plan.sync import CUT_ALIGNMENT


@dataclass(frozen=True)
class Boundary:
    """Describes what a micro-batch has between any two blocks: its whole `shape`, and its type."""

    job: Job
    shape: tuple[int, ...]
    dtype: torch.dtype
    by_tokens: bool

    @property
    def local_shape(self) -> tuple[int, ...]:
        if not self.by_tokens:
            return self.shape
        samples, length, *rest = self.shape
        return samples, even_parts(length, self.job.degree)[self.job.shard], *rest

    def empty_slice(self) -> Tensor:
        numel = len(self._slices(self.job.degree)[self.job.shard])
        return torch.empty(numel, dtype=self.dtype, device=self.job.device)

    def slice_of(self, hidden: Tensor) -> Tensor:
        if self.by_tokens:
            return hidden.detach().movedim(SEQUENCE, 0).contiguous().view(-1)
        own = self._slices(self.job.degree)[self.job.shard]
        return hidden.detach().contiguous().view(-1)[own.start : own.stop]

    def assemble(self, own: Tensor) -> Tensor:
        """Reverse `slice_of`. All ranks of the group call this."""
        job = self.job
        if self.by_tokens:
            samples, length, *rest = self.local_shape
            return own.view(length, samples, *rest).movedim(0, SEQUENCE).contiguous()
        if not job.is_alone:
            own = job.tp.all_gather(own, list(map(len, self._slices(job.degree))))
        return own.view(self.shape)

    def messages(self, own: Tensor, stage: int) -> Messages:
        """Cut this rank's slice into the pieces that it has in common with the ranks of `stage`."""
        job = self.job
        peers = job.stage_ranks(stage)
        theirs = map(Offer, peers, self._slices(len(peers)), [0] * len(peers))
        pieces, _ = cover([self._slices(job.degree)[job.shard]], theirs)
        return [(peer, own[start : start + numel]) for peer, start, _, numel in pieces]

    def _slices(self, degree: int) -> list[range]:
        """List each shard's interval of the flat tensor, which by tokens has those first."""
        if not self.by_tokens:
            return list(Axis(prod(self.shape), CUT_ALIGNMENT).spans(degree))
        samples, length, *rest = self.shape
        sizes = (tokens * samples * prod(rest) for tokens in even_parts(length, degree))
        return [range(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
