"""Between a replica's shards and the tensors of the plain, unsharded model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers.sharded import declared_specs, shard_of, shards_of
from ntp_ext.plan import Axis, TensorSpec


def full_tensor(local: Tensor, spec: TensorSpec, job: Job) -> Tensor:
    """Join the shards of a weight, or of its gradient, on CPU. All ranks of a replica call this."""
    full = joined(local, spec, job)
    return full.to("cpu", memory_format=torch.contiguous_format, copy=True)


def joined(local: Tensor, spec: TensorSpec, job: Job) -> Tensor:
    """Join the shards as `full_tensor` does, but on the device. The result may be a view."""
    full = local.detach()
    if job.stages > 1 and spec.layers:
        owners, rows = job.stage_ranks(job.stage_of(spec)), [0] * job.pipeline.size
        rows[owners.start] = spec.shape[0]
        full = _join_group(full, spec, job) if job.pipeline.rank in owners else full
        full = job.pipeline.all_gather(full[: rows[job.pipeline.rank]], rows)
        job.confirm(job.pipeline)
    else:
        full = _join_group(full, spec, job)
    return full.T if spec.transposed else full


def _join_group(local: Tensor, spec: TensorSpec, job: Job) -> Tensor:
    if not spec.axes or job.is_alone:
        return local
    parts = local.split([len(rows) for rows in spec.rows(job.degree, job.shard)])
    if len(parts) == 1:
        full = _join(local, spec.axes[0], job)
    else:
        full = local.new_empty(spec.shape)
        places = full.split([axis.size for axis in spec.axes])
        for place, part, axis in zip(places, parts, spec.axes, strict=True):
            place.copy_(_join(part, axis, job))
    job.confirm(job.tp)
    return full


def _join(part: Tensor, axis: Axis, job: Job) -> Tensor:
    """Gather one axis, taking a copied block from the first shard that has it."""
    counts, end = [], 0
    for span in axis.spans(job.degree):
        counts.append(max(span.stop - end, 0))
        end += counts[-1]
    return job.tp.all_gather(part[len(part) - counts[job.shard] :], counts)


def full_state_dict(model: nn.Module, job: Job) -> dict[str, Tensor]:
    """Return the state dict of the unsharded model, on CPU. All ranks of a replica call this."""
    shards = shards_of(model, job)
    is_spread = any(shard.spec.axes or shard.spec.layers for shard in shards)
    if job.replica_control and job.pipeline.size > 1 and is_spread and not job.closed:
        job.replica_control.barrier("full_state_dict")  # so that a lone caller is found out
    full: dict[Tensor, Tensor] = {
        shard.parameter: full_tensor(shard.parameter, shard.spec, job) for shard in shards
    }
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {
        name: full[parameters[name]] if name in parameters else tensor.to("cpu", copy=True)
        for name, tensor in model.state_dict().items()
    }


def load_full_state_dict(
    model: nn.Module, job: Job, state: Mapping[str, Tensor], strict: bool = True
) -> None:
    """Load this rank's shards from the state dict of the unsharded model."""
    local = dict(state)
    for name, spec in declared_specs(model):
        if name in state:  # torch reports what is missing
            if state[name].shape != spec.plain_shape:
                raise ValueError(
                    f"{name} has shape {tuple(state[name].shape)}, expected {spec.plain_shape}"
                )
            shard = shard_of(state[name], spec, job)
            local[name] = shard.T if spec.transposed else shard
    model.load_state_dict(local, strict)
