"""Attention split by query head, with each KV head copied to the ranks that read it."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers.linear import ColumnParallelLinear, RowParallelLinear
from ntp_ext.layers.sharded import mark_partial
from ntp_ext.plan import Heads


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: Heads,
    job: Job,
    *,
    mask: Tensor | None = None,
    causal: bool = True,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Scaled dot-product attention on this rank's `[batch, heads, sequence, dim]` tensors.

    `mask` is torch's `attn_mask`, alike for all heads. It replaces the causal mask.
    """
    pairing = heads.pairing(job.degree, job.shard)
    expected = len(pairing), len(set(pairing))
    if (query.shape[1], key.shape[1]) != expected:
        raise ValueError(
            f"this rank has {expected} query and KV heads, not {query.shape[1], key.shape[1]}"
        )
    if not pairing:
        return query + key.sum() + value.sum()  # empty, but all three stay in the graph
    # A rank's queries can pair unevenly with its KV heads (4/4/1), which SDPA cannot express.
    uneven = len({pairing.count(head) for head in pairing}) > 1
    grouped = len(pairing) > key.shape[1]
    # On CUDA only the flash and cuDNN kernels take groups; the fallback stores every score.
    slow = query.is_cuda and (mask is not None or value.dtype == torch.float32)
    if uneven or (grouped and slow):
        key, value, grouped = _repeat(key, pairing), _repeat(value, pairing), False
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal and mask is None, scale=scale, enable_gqa=grouped
    )


def _repeat(kv: Tensor, pairing: list[int]) -> Tensor:
    """Unlike indexing, this needs no index on the device and has a deterministic backward."""
    heads = enumerate(kv.split(1, dim=1))
    return torch.cat([head.expand(-1, pairing.count(i), -1, -1) for i, head in heads], dim=1)


class ParallelAttention(nn.Module):
    """Self-attention from `[batch, sequence, hidden]` to the same, for any `Heads` at any degree.

    Args:
        q_norm, k_norm: Modules that act on each head's features alone.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: Heads,
        job: Job,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        causal: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.job = job
        self.causal = causal
        self.dropout = dropout
        self.scale = scale
        self.q_proj, self.k_proj, self.v_proj = (
            ColumnParallelLinear(hidden_size, axis, job, bias=qkv_bias, copy_input=False)
            for axis in (heads.query_axis, heads.kv_axis, heads.kv_axis)
        )
        self.o_proj = RowParallelLinear(heads.query_axis, hidden_size, job, bias=out_bias)
        self.q_norm = nn.Identity() if q_norm is None else mark_partial(q_norm)
        self.k_norm = nn.Identity() if k_norm is None else mark_partial(k_norm)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        rotate: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`rotate` applies positions to queries and keys, each `[batch, heads, sequence, dim]`."""
        input = copy_to_shards(input, self.job)
        query = self.q_norm(self._by_head(self.q_proj(input))).transpose(1, 2)
        key = self.k_norm(self._by_head(self.k_proj(input))).transpose(1, 2)
        value = self._by_head(self.v_proj(input)).transpose(1, 2)
        if rotate:
            query, key = rotate(query), rotate(key)
        output = attend(
            *(query, key, value, self.heads, self.job),
            mask=mask,
            causal=self.causal,
            dropout=self.dropout if self.training else 0.0,
            scale=self.scale,
        )
        return self.o_proj(output.transpose(1, 2).flatten(2))

    def _by_head(self, features: Tensor) -> Tensor:
        return features.unflatten(-1, (features.shape[-1] // self.heads.dim, self.heads.dim))
