"""A replica's collectives as torch operators, which is what lets a compiler trace through them.

They name a job by its `handle` and look its communicator up when they run, so a compiled graph
outlives an epoch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm.job import Job
from ntp_ext.comm.ordering import ordered_operator


@ordered_operator(lambda tensor, *_: tensor.new_empty(tensor.shape))
def all_reduce(tensor: Tensor, handle: int, op: str) -> Tensor:
    """Reduce over the replica. The gradient passes through, as all ranks use the sum alike."""
    whole = tensor.clone(memory_format=torch.contiguous_format)
    return Job.of(handle).tp.all_reduce(whole, op)  # type: ignore[arg-type]


@ordered_operator(lambda part, handle, rows, shard: part.new_empty(sum(rows), *part.shape[1:]))
def all_gather(part: Tensor, handle: int, rows: Sequence[int], shard: int) -> Tensor:
    return Job.of(handle).tp.all_gather(part, rows)


@ordered_operator(lambda whole, handle, rows, shard: whole.new_empty(rows[shard], *whole.shape[1:]))
def reduce_scatter(whole: Tensor, handle: int, rows: Sequence[int], shard: int) -> Tensor:
    return Job.of(handle).tp.reduce_scatter(whole, rows)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _backward_by(inverse: Any) -> Callable[..., tuple[Tensor | None, ...]]:
    return lambda ctx, gradient: (inverse(gradient, *ctx.arguments), None, None, None)


all_reduce.register_autograd(lambda ctx, gradient: (gradient, None, None))
all_gather.register_autograd(_backward_by(reduce_scatter), setup_context=_keep_arguments)
reduce_scatter.register_autograd(_backward_by(all_gather), setup_context=_keep_arguments)
