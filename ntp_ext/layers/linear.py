"""Linear layers, split by output or by input features."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards, gather_from_shards, reduce_from_shards
from ntp_ext.layers.sharded import Features, ShardedModule, axes_of
from ntp_ext.plan import Axis, TensorSpec


class ColumnParallelLinear(ShardedModule):
    """Takes the whole input and gives this rank's output features.

    Args:
        out_features: A count or an `Axis`; or several, for a fused weight whose parts are each
            split on their own. `split` separates their outputs.
        copy_input: Pass False if the input has been through `copy_to_shards`, so that layers with
            one input share one all-reduce in backward.
        gather_output: Give all the output features on every rank.
        transposed: State dicts have the weight as `[in, out]`, as those of GPT-2's `Conv1D` do.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: Features,
        job: Job,
        *,
        bias: bool = True,
        copy_input: bool = True,
        gather_output: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(job)
        self.axes = axes_of(out_features)
        self.in_features = in_features
        self.out_features = sum(axis.size for axis in self.axes)
        self.copy_input = copy_input
        self.gather_output = gather_output
        if gather_output and any(axis.readers > 1 for axis in self.axes):
            raise ValueError("gather_output cannot join an axis whose blocks are copied")
        plain = nn.Linear(in_features, self.out_features, bias)
        spec = TensorSpec((self.out_features, in_features), self.axes, transposed=transposed)
        self._take("weight", plain.weight.T if transposed else plain.weight, spec)
        self._take("bias", plain.bias, TensorSpec((self.out_features,), self.axes))
        self.reshard()

    def reshard(self) -> None:
        self._widths = [[len(span) for span in axis.spans(self.job.degree)] for axis in self.axes]
        self._local_widths = [widths[self.job.shard] for widths in self._widths]

    def forward(self, input: Tensor) -> Tensor:
        if self.copy_input:
            input = copy_to_shards(input, self.job)
        output = F.linear(input, self.weight, self.bias)
        if not self.gather_output:
            return output
        parts = zip(output.split(self._local_widths, dim=-1), self._widths, strict=True)
        return torch.cat([gather_from_shards(*part, self.job) for part in parts], dim=-1)

    def split(self, output: Tensor) -> tuple[Tensor, ...]:
        """Split a fused layer's output into its parts."""
        widths = [axis.size for axis in self.axes] if self.gather_output else self._local_widths
        return tuple(output.split(widths, dim=-1))

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {len(self.weight)} of {self.out_features}"


class RowParallelLinear(ShardedModule):
    """Takes this rank's input features and gives the whole output.

    The weight is stored as `[in, out]`, the transpose of `nn.Linear`'s, so that a shard is one
    contiguous interval. State dicts use `nn.Linear`'s order, unless `transposed`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int | Axis,
        out_features: int,
        job: Job,
        *,
        bias: bool = True,
        transposed: bool = False,
    ) -> None:
        super().__init__(job)
        (self.axis,) = axes_of(in_features)
        self.in_features = self.axis.size
        self.out_features = out_features
        if self.axis.readers > 1:
            raise ValueError("a row-parallel layer would count copied blocks more than once")
        plain = nn.Linear(self.in_features, out_features, bias)
        spec = TensorSpec((self.in_features, out_features), (self.axis,), transposed=not transposed)
        self._take("weight", plain.weight.T if transposed else plain.weight, spec)
        self._take("bias", plain.bias, TensorSpec((out_features,)))

    def forward(self, input: Tensor) -> Tensor:
        output = reduce_from_shards(input @ self.weight, self.job)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.in_features} -> {self.out_features}"
