"""Reductions over logits that stay split by vocabulary, for losses of one's own.

Each takes this rank's part of the last dimension, and all ranks of a replica call it. They work in
fp32 and exchange a few numbers a token. A result without that dimension is alike on all of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.comm.operators import all_gather, all_reduce
from ntp_ext.layers.loss import IGNORED, own_part, vocab_parallel_cross_entropy
from ntp_ext.layers.partial import marked_like
from ntp_ext.layers.sharded import axes_of
from ntp_ext.plan import Axis

FLOOR = -1e4  # its exp is 0, like that of -inf, but 0 times it is no NaN


def vocab_parallel_logsumexp(logits: Tensor, vocabulary: int | Axis, job: Job) -> Tensor:
    """Return `logsumexp(-1)` of the whole logits."""
    shifted, peak = _shifted(logits, vocabulary, job)
    return _total(shifted.exp(), job).log() + peak


def vocab_parallel_log_softmax(logits: Tensor, vocabulary: int | Axis, job: Job) -> Tensor:
    """Return this rank's part of `log_softmax(-1)` of the whole logits."""
    shifted, _ = _shifted(logits, vocabulary, job)
    log_mass = _total(shifted.exp(), job).log().unsqueeze(-1)
    with torch.autocast(logits.device.type, enabled=False):  # which would round it
        return marked_like(logits, shifted - copy_to_shards(log_mass, job))


def vocab_parallel_log_probs(
    logits: Tensor, target: Tensor, vocabulary: int | Axis, job: Job, *, ignore_index: int = IGNORED
) -> Tensor:
    """Return the log-probability of each token of `target`, and 0 for one that is ignored."""
    return -vocab_parallel_cross_entropy(
        logits, target, vocabulary, job, ignore_index=ignore_index, reduction="none"
    )


def vocab_parallel_entropy(logits: Tensor, vocabulary: int | Axis, job: Job) -> Tensor:
    """Return the entropy of the softmax of the whole logits, in nats."""
    part, _ = own_part(logits, vocabulary, job)
    entropy: Tensor = _Entropy.apply(part, _peak(part, job).unsqueeze(-1), job.handle)
    return entropy


def vocab_parallel_argmax(logits: Tensor, vocabulary: int | Axis, job: Job) -> Tensor:
    """Return `argmax(-1)` of the whole logits: of several best tokens, the first."""
    (axis,) = axes_of(vocabulary)
    part, start = own_part(logits.detach(), axis, job)
    if part.shape[-1]:
        value, index = part.max(-1)
        offer = torch.stack([value.double(), (start + index).double()]).unsqueeze(0)
    else:
        offer = part.new_empty(0, 2, *part.shape[:-1], dtype=torch.float64)
    rows = [int(first < end) for first, end in axis.bounds(job.degree)]
    values, tokens = all_gather(offer, job.handle, rows, job.shard).unbind(1)
    return tokens.gather(0, values.argmax(0, keepdim=True)).squeeze(0).long()


def vocab_parallel_sum(terms: Tensor, vocabulary: int | Axis, job: Job) -> Tensor:
    """Return `sum(-1)` of terms that are split as logits are, such as those of a KL divergence."""
    part, _ = own_part(terms, vocabulary, job)
    return _total(part, job)


def _total(part: Tensor, job: Job) -> Tensor:
    dtype = torch.promote_types(part.dtype, torch.float32)
    return all_reduce(part.sum(-1, dtype=dtype), job.handle, "sum")


def _shifted(logits: Tensor, vocabulary: int | Axis, job: Job) -> tuple[Tensor, Tensor]:
    """Return the logits less each token's highest, so `exp` cannot overflow, and that highest."""
    part, _ = own_part(logits, vocabulary, job)
    peak = _peak(part, job)
    return part - peak.unsqueeze(-1), peak


def _peak(part: Tensor, job: Job) -> Tensor:
    peak = part.detach().amax(-1) if part.shape[-1] else part.new_full(part.shape[:-1], -torch.inf)
    return all_reduce(peak.float(), job.handle, "max").nan_to_num(posinf=0, neginf=0)


class _Entropy(torch.autograd.Function):
    """Keeps no copy of the logits for backward, as an entropy is mostly just logged."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, peak: Tensor, handle: int) -> Tensor:
        shifted = (part - peak).clamp_(min=FLOOR)
        weights = shifted.exp()
        sums = torch.stack([weights.sum(-1), shifted.mul_(weights).sum(-1)])
        mass, total = all_reduce(sums, handle, "sum").unbind()
        ctx.save_for_backward(part, peak, mass, total / mass)
        return mass.log() - total / mass

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        part, peak, mass, mean = ctx.saved_tensors
        shifted = (part - peak).clamp_(min=FLOOR)
        gradient = shifted.exp().mul_(shifted.sub_(mean.unsqueeze(-1)))
        return gradient.mul_((-upstream / mass).unsqueeze(-1)), None, None
