"""Checks for mistakes that would otherwise train on, with wrong numbers."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor

from ntp_ext.comm import Job, Refusal
from ntp_ext.layers.sharded import Shard

ABSTAIN = -(2**62)
GRADIENT_TOLERANCE = 0.05  # far above what nondeterministic kernels cause, far below a partial sum


def check_parameters(shards: Sequence[Shard], job: Job, gathered: Container[Tensor]) -> None:
    if not any(shard.parameter.requires_grad for shard in shards):
        raise ValueError("the model has no trainable parameter")
    if job.launched.has_stages and not any(shard.spec.layers for shard in shards):
        raise ValueError("the job has stages, and the model is not cut: call cut_into_stages")
    for name, parameter, _ in shards:
        if parameter.device != job.device:
            raise ValueError(f"{name} is on {parameter.device}: call model.to(job.device)")
        if not parameter.requires_grad:
            continue
        if parameter.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"{name} is {parameter.dtype}; only float32 and bfloat16 are synced")
        if not parameter.is_contiguous() and parameter not in gathered:
            raise ValueError(f"{name} is not contiguous, as its gradient will be")


def check_copies(shards: Sequence[Shard], job: Job, abstains: bool = False) -> None:
    """Refuse on all ranks if the copies of a weight, in one replica or across them, differ."""
    if name := differing_copy(shards, job, abstains):
        raise Refusal(
            f"ranks hold different values of {name}: load the same weights on every rank, "
            "or give them all the same seed before building the model"
        )


def differing_copy(shards: Sequence[Shard], job: Job, abstains: bool = False) -> str | None:
    """Name the first weight whose copies differ. All ranks call this, and get the same answer.

    Args:
        abstains: This rank's group is left out of the comparison, and so reads no weight.
    """
    names, sums, is_split = [], [], []
    for shard in shards:
        for checksum, split in _checksums(shard, job, abstains):
            names.append(shard.name)
            sums.append(checksum)
            is_split.append(split)
    own, split_mask = torch.stack(sums), torch.tensor(is_split, device=job.device)
    whole = torch.where(split_mask, job.tp.all_reduce(own.where(split_mask, 0)), own)
    bounds = job.world.all_reduce(torch.stack([whole, (-whole).where(own != ABSTAIN, own)]), "max")
    job.confirm(job.world)
    differs = ((bounds[0] != -bounds[1]) & (bounds[1] != ABSTAIN)).tolist()
    return next((name for name, differ in zip(names, differs, strict=True) if differ), None)


def _checksums(shard: Shard, job: Job, abstains: bool) -> Iterator[tuple[Tensor, bool]]:
    """Yield sums of bit patterns, and whether each is one term of a sum over the replica."""
    _, parameter, spec = shard
    abstention = torch.full((), ABSTAIN, device=job.device), False
    if abstains or not spec.is_in(job.slot.chunks):
        counts = [1 if axis.readers == 1 else axis.size // axis.block for axis in spec.axes]
        yield from [abstention] * (sum(counts) or 1)
        return
    if not spec.axes:
        yield bit_sum(parameter), False
        return
    parts = parameter.split([len(rows) for rows in spec.rows(job.degree, job.shard)])
    for part, axis in zip(parts, spec.axes, strict=True):
        if axis.readers == 1:
            yield bit_sum(part), True
            continue
        span = axis.spans(job.degree)[job.shard]
        for row in range(0, axis.size, axis.block):
            if row in span:
                yield bit_sum(part.narrow(0, row - span.start, axis.block)), False
            else:
                yield abstention


def bit_sum(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    words = flat.view(torch.int16 if flat.element_size() > 1 else torch.int8) if len(flat) else flat
    # In pieces, since the sum makes a 64-bit copy of its input.
    return torch.stack([piece.sum(dtype=torch.int64) for piece in words.split(1 << 22)]).sum()


def differs_in_replica(gradient: Tensor, job: Job) -> Tensor:
    """Tell whether a gradient that should be whole on every rank of the replica differs."""
    mean = job.tp.all_reduce(gradient.to(torch.float32, copy=True)) / job.degree
    return (gradient - mean).norm() > GRADIENT_TOLERANCE * mean.norm()
