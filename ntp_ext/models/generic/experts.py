"""Sharing out a model's own experts. Its router stays as it is."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.ops import even_parts, gather_from_shards, split_to_shards
from ntp_ext.layers import ParallelExperts
from ntp_ext.layers.grouped import grouped_product
from ntp_ext.layers.sharded import ShardedModule
from ntp_ext.models.generic.split import Split
from ntp_ext.plan import Axis, TensorSpec

MATRICES = "gate_up_proj", "up_proj", "down_proj"


def has_interface(module: nn.Module) -> bool:
    """Tell whether a module has transformers' interface for experts, and no other weights."""
    names = {name.removesuffix("_bias") for name, _ in module.named_parameters()}
    return hasattr(module, "is_transposed") and "down_proj" in names and names <= {*MATRICES}


class DenseExperts(Split):
    """Shares out experts that each take a copy of all tokens, as Llama 4's do."""

    @classmethod
    def by_expert(cls, plain: Any, job: Job, turn: int) -> DenseExperts:
        axis = Axis(plain.num_experts, rotation=turn)
        module = cls.of(plain, job, {}, dict.fromkeys(MATRICES, (axis,)))
        module._axis = axis
        module.reshard()
        return module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        job, tokens = self.job, len(hidden_states) // self._axis.size
        parts = [(stop - start) * tokens for start, stop in self._axis.bounds(job.degree)]
        own = split_to_shards(hidden_states, parts, job, 0)
        output = self._run(F.pad(own, (0, 0, 0, self._is_empty)))
        return gather_from_shards(output[: len(own)], parts, job, 0).to(hidden_states.dtype)


class InterfaceExperts(ParallelExperts):
    """Runs experts of any layout, gate and biases, on tokens that all ranks of a replica have."""

    def __init__(self, plain: Any, job: Job, turn: int) -> None:
        ShardedModule.__init__(self, job)
        self.kind = type(plain).__name__
        self.axis = Axis(len(plain.down_proj), rotation=turn)
        self.load = torch.zeros((), dtype=torch.int64, device="cpu")
        self.usage = getattr(plain.config, "num_experts_per_tok", 1) / self.axis.size
        for name, parameter in plain.named_parameters():
            self._take(
                name, torch.empty(parameter.shape), TensorSpec((*parameter.shape,), (self.axis,))
            )
        self._first = "gate_up_proj" if hasattr(plain, "gate_up_proj") else "up_proj"
        self._is_transposed = plain.is_transposed
        rules = copy(plain)
        rules._parameters = {}  # which would keep the whole weights alive
        vars(self)["activation"] = rules._apply_gate if plain.has_gate else rules.act_fn
        self.reshard()

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        job = self.job
        if job.current_pass.sequence is not None:  # they are this rank's own already
            return super().forward(tokens, choices, weights)
        parts = even_parts(len(tokens), job.degree)
        with torch.autocast(tokens.device.type, enabled=False):  # the weights are not rounded
            weights = split_to_shards(weights, parts, job, 0)
        own = split_to_shards(tokens, parts, job, 0), choices.split(parts)[job.shard], weights
        return gather_from_shards(super().forward(*own), parts, job, 0).to(tokens.dtype)

    def transform(self, rows: Tensor, sizes: Tensor) -> Tensor:
        inner = self.activation(self._project(self._first, rows, sizes)).to(rows.dtype)
        return self._project("down_proj", inner, sizes)

    def _project(self, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
        weight, bias = getattr(self, name).to(rows.dtype), getattr(self, f"{name}_bias", None)
        result: Tensor = grouped_product(rows, weight if self._is_transposed else weight.mT, sizes)
        if bias is None:
            return result
        # As a product, whose gradient a GPU adds up in a fixed order.
        ones = rows.new_ones(len(rows), 1)
        return result + grouped_product(ones, bias.to(rows.dtype).unsqueeze(1), sizes)
