"""Cross-entropy on logits that stay split by vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ntp_ext.comm import Job
from ntp_ext.comm.operators import all_reduce
from ntp_ext.layers.partial import unmarked
from ntp_ext.layers.sharded import axes_of
from ntp_ext.layers.vocabulary import require_tokens
from ntp_ext.plan import Axis

IGNORED = -100


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    vocabulary: int | Axis,
    job: Job,
    *,
    ignore_index: int = IGNORED,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `cross_entropy` on `logits` whose last dimension is this rank's vocabulary.

    It works in fp32 and exchanges four numbers a token. The mean of no targets is 0, not NaN.
    With several replicas, take the sum and divide by the tokens of the global batch.
    """
    (axis,) = axes_of(vocabulary)
    logits, start = own_part(logits, axis, job, target.shape)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    require_tokens(target, axis.size)
    losses: Tensor = _CrossEntropy.apply(
        logits, target - start, axis.size, label_smoothing, job.handle
    )
    losses = losses.masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (~ignored).sum().clamp(min=1)


def own_part(
    logits: Tensor, vocabulary: int | Axis, job: Job, tokens: Sequence[int] | None = None
) -> tuple[Tensor, int]:
    """Check that `logits` are this rank's part, and return them unmarked, with their start."""
    (axis,), logits = axes_of(vocabulary), unmarked(logits)
    start, stop = axis.bounds(job.degree)[job.shard]
    expected = (*(logits.shape[:-1] if tokens is None else tokens), stop - start)
    if logits.shape != expected:
        raise ValueError(
            f"expected logits of shape {expected} for this rank's part of {axis}, not "
            f"{tuple(logits.shape)}. A parallelized model's axis is model.vocabulary, and whole "
            "logits go to torch's own functions"
        )
    return logits, start


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, size: int, smoothing: float, handle: int
    ) -> Tensor:
        """Compute each token's loss. `target` counts from this rank's first row."""
        rows = logits.shape[-1]
        nothing = torch.zeros(target.shape, device=target.device, dtype=torch.float32)
        peak = logits.amax(-1).float() if rows else nothing - torch.inf
        shifted = logits - all_reduce(peak, handle, "max").unsqueeze(-1)
        owned = (target >= 0) & (target < rows)
        index = target.masked_fill(~owned, 0).unsqueeze(-1)
        picked = shifted.gather(-1, index).squeeze(-1).where(owned, 0) if rows else nothing
        total = shifted.sum(-1) if smoothing else nothing
        weights = shifted.exp_()
        terms = torch.stack([picked, total, weights.sum(-1)])
        picked, total, mass = all_reduce(terms, handle, "sum").unbind()
        ctx.save_for_backward(weights, mass, index, owned)
        ctx.size, ctx.smoothing = size, smoothing
        return mass.log() - (1 - smoothing) * picked - smoothing / size * total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weights, mass, index, owned = ctx.saved_tensors
        gradient = weights * (upstream / mass).unsqueeze(-1)
        if ctx.smoothing:
            gradient -= (upstream * ctx.smoothing / ctx.size).unsqueeze(-1)
        if gradient.shape[-1]:
            gradient.scatter_add_(-1, index, (upstream * owned * (ctx.smoothing - 1)).unsqueeze(-1))
        return gradient, None, None, None, None
