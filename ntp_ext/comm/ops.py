"""Autograd ops between activations that all ranks of a replica hold and those they share out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm.job import Job


def copy_to_shards(tensor: Tensor, job: Job) -> Tensor:
    """Enter sharded computation: the identity, whose gradient is summed over the replica."""
    return tensor if job.degree == 1 else _Copy.apply(tensor, job)


def reduce_from_shards(tensor: Tensor, job: Job) -> Tensor:
    """Leave sharded computation: the sum over the replica, whose gradient passes through."""
    return tensor if job.degree == 1 else _Reduce.apply(tensor, job)


def gather_from_shards(tensor: Tensor, widths: Sequence[int], job: Job) -> Tensor:
    """Leave sharded computation: join the last dimension, of which shard `s` has `widths[s]`."""
    return tensor if job.degree == 1 else _Gather.apply(tensor, widths, job)


def _summed(tensor: Tensor, job: Job) -> Tensor:
    # A copy, since autograd may have handed the same tensor to another consumer.
    return job.tp.all_reduce(tensor.clone(memory_format=torch.contiguous_format))


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, job: Job) -> Tensor:
        ctx.job = job
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.job), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, job: Job) -> Tensor:
        return _summed(tensor, job)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, widths: Sequence[int], job: Job) -> Tensor:
        ctx.span = sum(widths[: job.shard]), widths[job.shard]
        whole = job.tp.all_gather(tensor.movedim(-1, 0), widths)
        return whole.movedim(0, -1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.narrow(-1, *ctx.span), None, None
