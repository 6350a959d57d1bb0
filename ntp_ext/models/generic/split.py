"""Running a module's own `forward` on this rank's heads or columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers import ColumnParallelLinear, RowParallelLinear
from ntp_ext.layers.sharded import ShardedModule, mark_partial
from ntp_ext.plan import Axis, TensorSpec

Axes = tuple[Axis, ...]


class Resized(ShardedModule):
    """Mixes into a copy of a plain module, whose sizes and own parameters then follow the shard.

    A rank with no head counts one, as few modules can run on none: see `Split`.
    """

    kind: str  # the name of the plain class
    _sizes: Mapping[str, Axes]  # the attributes that count items of these axes

    @classmethod
    def of(
        cls, plain: nn.Module, job: Job, sizes: Mapping[str, Axes], parameters: Mapping[str, Axes]
    ) -> Self:
        bases: Any = cls, type(plain)
        module: Any = object.__new__(_mixed(bases))
        nn.Module.__init__(module)
        own = {name: each for name, each in vars(plain).items() if name not in vars(module)}
        vars(module).update(own, job=job, kind=type(plain).__name__, tensor_specs={}, _sizes=sizes)
        for registry in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set":
            vars(module)[registry] = copy(vars(plain)[registry])
        if "config" in own:
            module.config = copy(module.config)
        for name, parameter in plain.named_parameters(recurse=False):
            shape, axes = tuple(parameter.shape), parameters.get(name, ())
            spec = TensorSpec(shape, axes, partial=not axes)
            module._take(name, torch.empty(shape), spec)
        job.modules[module] = None
        module.reshard()
        return module

    def reshard(self) -> None:
        degree, shard = self.job.degree, self.job.shard
        for name, axes in self._sizes.items():
            size = sum(len(axis.spans(degree)[shard]) or axis.block for axis in axes)
            for owner in self, getattr(self, "config", self):
                if name in vars(owner):
                    vars(owner)[name] = size


class Split(Resized):
    """Takes the whole input into column-parallel layers, and ends in a row-parallel one."""

    _axis: Axis

    @classmethod
    def between(
        cls,
        plain: nn.Module,
        job: Job,
        columns: Mapping[str, Axes],
        row: tuple[str, Axis],
        sizes: Mapping[str, Axes] = {},
        parameters: Mapping[str, Axes] = {},
    ) -> Self:
        """Split the linear layers that are named. Every rank applies the other children whole."""
        module = cls.of(plain, job, sizes, parameters)
        for name, child in plain.named_children():
            part: nn.Module
            linear: Any = child
            if name in columns:
                has_bias = linear.bias is not None
                part = ColumnParallelLinear(
                    linear.in_features, columns[name], job, bias=has_bias, copy_input=False
                )
            elif name == row[0]:
                has_bias = linear.bias is not None
                part = RowParallelLinear(row[1], linear.out_features, job, bias=has_bias)
            else:
                part = mark_partial(_shallow_copy(child))
            module.add_module(name, part)
        module._axis = row[1]
        module.reshard()
        return module

    def reshard(self) -> None:
        super().reshard()
        axis = vars(self).get("_axis")
        self._is_empty = bool(axis and not axis.spans(self.job.degree)[self.job.shard])

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._run(copy_to_shards(hidden_states, self.job), *args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with self._phantom() if self._is_empty else nullcontext():
            return super().forward(*args, **kwargs)

    @contextmanager
    def _phantom(self) -> Iterator[None]:
        """Give an empty shard one head of zeros, which adds nothing and keeps the same graph."""
        empty = [
            (module._parameters, name, getattr(module, name), spec)
            for module in self.modules()
            for name, spec in getattr(module, "tensor_specs", {}).items()
            if spec.axes
        ]
        for parameters, name, parameter, spec in empty:
            zeros = parameter.new_zeros(sum(axis.block for axis in spec.axes), *spec.shape[1:])
            parameters[name] = torch.cat([parameter, zeros])  # type: ignore[assignment]
        try:
            yield
        finally:
            for parameters, name, parameter, _ in empty:
                parameters[name] = parameter


def _shallow_copy(module: nn.Module) -> nn.Module:
    """Copy a module but for its tensors, so that a recipe leaves the plain model as it is."""
    twin = copy(module)
    vars(twin).update({k: copy(v) for k, v in vars(module).items() if isinstance(v, dict | set)})
    for name, child in module.named_children():
        twin._modules[name] = _shallow_copy(child)
    return twin


@cache
def _mixed(bases: tuple[type, type]) -> type:
    """Make a class of a mixin and a plain one. transformers knows modules by its name."""
    return type(bases[1].__name__, bases, {"__module__": __name__})
