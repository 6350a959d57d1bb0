"""OLMo 2: a Llama whose queries and keys are normalized across all heads."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, sum_over_shards
from ntp_ext.layers.attention import for_each_query
from ntp_ext.layers.sharded import ShardedModule
from ntp_ext.models.llama import Attention, llama_recipe
from ntp_ext.plan import Axis, TensorSpec


class Gain(ShardedModule):
    """Holds the weight of an RMS norm over a sharded axis."""

    weight: nn.Parameter

    def __init__(self, plain: Any, axis: Axis, job: Job) -> None:
        super().__init__(job)
        self.epsilon = plain.variance_epsilon
        self._take("weight", torch.ones(axis.size), TensorSpec((axis.size,), (axis,)))

    def forward(self, heads: Tensor, mean_square: Tensor) -> Tensor:
        normal = heads.float() * (mean_square + self.epsilon).rsqrt()[..., None, None]
        return (self.weight.view(heads.shape[-2:]) * normal).to(heads.dtype)


class NormedAttention(Attention):
    def __init__(self, plain: Any, index: int, job: Job) -> None:
        super().__init__(plain, index, job)
        self._features = self.heads.query_axis.size
        self.q_norm = Gain(plain.q_norm, self.heads.query_axis, job)
        self.k_norm = Gain(plain.k_norm, self.heads.kv_axis, job)

    def normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = (heads.float().square().sum(-1) for heads in (query, key))
        # Counted once for each query, a KV head weighs the same however many ranks have a copy.
        squares = torch.stack([queries, for_each_query(keys, self.pairing, -1)]).sum(-1)
        means = sum_over_shards(squares, self.job) / self._features
        return self.q_norm(query, means[0]), self.k_norm(key, means[1])


olmo2_recipe = partial(llama_recipe, attention=NormedAttention)
