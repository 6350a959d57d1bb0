"""Autograd ops between activations that all ranks of a replica hold and those they share out.

In a sequence-parallel block, a rank has only its part of the sequence where it would have had all
of it. The same two ops then gather and scatter that, so a layer needs to know nothing of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm.job import Job
from ntp_ext.comm.operators import all_gather, all_reduce, reduce_scatter

SEQUENCE = 1  # the dimension


def copy_to_shards(tensor: Tensor, job: Job) -> Tensor:
    """Pass a tensor into sharded computation, and sum its gradient over the replica.

    Under autocast the result has autocast's type, so that no collective carries a wider one.
    """
    tensor = autocast(tensor)
    if job.is_alone:
        return tensor
    if job.current_pass.sequence is None:
        return _Copy.apply(tensor, job.handle)
    return _along(SEQUENCE, all_gather, tensor, job.handle, sequence_parts(job), job.shard)


def reduce_from_shards(tensor: Tensor, job: Job) -> Tensor:
    """Sum a tensor over the replica to leave sharded computation. Its gradient passes through."""
    if job.is_alone:
        return tensor
    if job.current_pass.sequence is None:
        return all_reduce(tensor, job.handle, "sum")
    return _along(SEQUENCE, reduce_scatter, tensor, job.handle, sequence_parts(job), job.shard)


def sum_over_shards(tensor: Tensor, job: Job) -> Tensor:
    """Sum a tensor and its gradient over the replica, as each rank uses the sum in its own way."""
    if job.is_alone:
        return tensor
    return _Copy.apply(all_reduce(tensor, job.handle, "sum"), job.handle)


def gather_from_shards(tensor: Tensor, widths: Sequence[int], job: Job, dim: int = -1) -> Tensor:
    """Join the shards along `dim`, of which shard `s` has `widths[s]`, on every rank."""
    if job.is_alone:
        return tensor
    return _along(dim, _Gather.apply, tensor, job.handle, widths, job.shard)


def split_to_shards(tensor: Tensor, widths: Sequence[int], job: Job, dim: int = -1) -> Tensor:
    """Take this rank's part along `dim`, in autocast's type. It reverses `gather_from_shards`."""
    tensor = autocast(tensor)
    if job.is_alone:
        return tensor
    return _along(dim, _Split.apply, tensor, job.handle, widths, job.shard)


def autocast(tensor: Tensor) -> Tensor:
    """Round a tensor as autocast would for a matrix product.

    A replica of one rank does so too, or else its results would differ from the others' by more.
    """
    kind = tensor.device.type
    is_cast = tensor.dtype == torch.float32 and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor


def sequence_parts(job: Job, length: int | None = None) -> list[int]:
    """Return each shard's part of `length`, by default the sequence-parallel block's."""
    # A compiler may know only a symbol for that length.
    if length is None:
        assert job.current_pass.sequence is not None
        length = job.current_pass.sequence.shape[0]
    return even_parts(length, job.degree)


def even_parts(length: int, degree: int) -> list[int]:
    return [(length + degree - 1 - shard) // degree for shard in range(degree)]


def _along(dim: int, operation: Any, tensor: Tensor, *arguments: object) -> Tensor:
    result: Tensor = operation(tensor.movedim(dim, 0), *arguments)
    return result.movedim(0, dim).clone(memory_format=torch.contiguous_format)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, handle: int) -> Tensor:
        ctx.handle = handle
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, ctx.handle, "sum"), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, handle: int, rows: Sequence[int], shard: int) -> Tensor:
        ctx.start, ctx.length = sum(rows[:shard]), rows[shard]
        return all_gather(part, handle, rows, shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.narrow(0, ctx.start, ctx.length), None, None, None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, handle: int, rows: Sequence[int], shard: int) -> Tensor:
        ctx.handle, ctx.rows, ctx.shard = handle, rows, shard
        return whole.narrow(0, sum(rows[:shard]), rows[shard])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return all_gather(gradient, ctx.handle, ctx.rows, ctx.shard), None, None, None
