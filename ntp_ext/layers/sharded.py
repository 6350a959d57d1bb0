"""How modules say where their parameters belong.

The specs live on the module and not on the parameter, which torch replaces when it moves or loads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.plan import Axis, TensorSpec

Features = int | Axis | Sequence[int | Axis]
M = TypeVar("M", bound=nn.Module)


class Shard(NamedTuple):
    name: str
    parameter: nn.Parameter
    spec: TensorSpec


class ShardedModule(nn.Module):
    """Holds this rank's shards of a module's parameters.

    It takes its initial weights from the plain torch module, so a seed gives the same model at
    every layout. Under `torch.device("meta")` it allocates nothing.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.tensor_specs: dict[str, TensorSpec] = {}
        job.modules[self] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.job.modules[self] = None

    def reshard(self) -> None:
        """Work out what `forward` needs to know of this rank's shard."""
        # If `forward` read the axes, whose rotations differ, each block would be compiled anew.

    def _take(self, name: str, full: Tensor | None, spec: TensorSpec) -> None:
        parameter = None
        if full is not None:
            self.tensor_specs[name] = spec
            local = shard_of(full, spec, self.job)
            parameter = nn.Parameter(local if local.is_meta else local.to(self.job.device))
        self.register_parameter(name, parameter)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save weights in the plain module's order, so that a square one is not misread."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, spec in self.tensor_specs.items():
            if spec.transposed and prefix + name in destination:
                destination[prefix + name] = destination[prefix + name].T

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        for name, spec in self.tensor_specs.items():
            if spec.transposed and prefix + name in state_dict:
                state_dict[prefix + name] = state_dict[prefix + name].T.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def mark_partial(module: M) -> M:
    """Declare that every rank applies `module`, whole, to its own heads or columns only.

    Its gradient is then summed over the replica, once per step. A per-head norm needs this.
    """
    for part in module.modules():
        for name, _ in part.named_parameters(recurse=False):
            spec = spec_of(part, name)
            declare(part, name, replace(spec, partial=not spec.axes))
    return module


def spec_of(module: nn.Module, name: str) -> TensorSpec:
    declared: dict[str, TensorSpec] = getattr(module, "tensor_specs", {})
    return declared.get(name) or TensorSpec(tuple(module.get_parameter(name).shape))


def declare(module: nn.Module, name: str, spec: TensorSpec) -> None:
    vars(module)["tensor_specs"] = getattr(module, "tensor_specs", {}) | {name: spec}


def axes_of(features: Features) -> tuple[Axis, ...]:
    parts = features if isinstance(features, Sequence) else [features]
    return tuple(part if isinstance(part, Axis) else Axis(part) for part in parts)


def shard_of(full: Tensor, spec: TensorSpec, job: Job, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous copy of this rank's part of a plain module's tensor."""
    full = full.detach().T if spec.transposed else full.detach()
    local = full.new_empty(spec.local_shape(*job.slot), dtype=dtype)
    if not spec.is_in(job.slot.chunks):
        return local
    if not spec.axes:
        return local.copy_(full)
    spans = spec.rows(job.degree, job.shard)
    for place, rows in zip(local.split(list(map(len, spans))), spans, strict=True):
        place.copy_(full[rows.start : rows.stop])
    return local


def declared_specs(model: nn.Module) -> Iterator[tuple[str, TensorSpec]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, spec in getattr(module, "tensor_specs", {}).items():
            yield f"{path}.{name}" if path else name, spec


def shards_of(model: nn.Module, job: Job) -> list[Shard]:
    """List every parameter, a tied one once. One that no module declares is replicated."""
    declared = dict(declared_specs(model))
    shards: dict[nn.Parameter, Shard] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        spec = declared.pop(name, TensorSpec(tuple(parameter.shape)))
        first = shards.setdefault(parameter, Shard(name, parameter, spec))
        if first.spec != spec:
            raise ValueError(f"{first.name} and {name} are tied but not sharded alike")
        if parameter.shape != (expected := spec.local_shape(*job.slot)):
            raise ValueError(f"{name} has shape {tuple(parameter.shape)}; its shard has {expected}")
    for name in declared:
        raise ValueError(f"{name} is no longer a plain parameter, so its sharding is not known")
    return list(shards.values())
