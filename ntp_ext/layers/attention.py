"""Attention split by query head, with each KV head copied to the ranks that read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers import dropout as masks
from ntp_ext.layers.linear import ColumnParallelLinear, RowParallelLinear
from ntp_ext.layers.packing import Packing, flex
from ntp_ext.layers.sharded import ShardedModule, mark_partial
from ntp_ext.plan import Axis, Heads

Qkv = Literal["separate", "block", "interleaved"]
Piece = tuple[Tensor, Tensor, Tensor, Tensor | None]  # queries, keys, values and their mask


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
    softcap: float | None = None,
) -> Tensor:
    """Run scaled dot-product attention on this rank's `[batch, heads, sequence, dim]` tensors.

    `mask` is torch's `attn_mask`, alike for all heads. It replaces the causal mask.
    """
    pairing = heads.pairing(job.degree, job.shard)
    return attend_paired(query, key, value, pairing, job, mask, causal, dropout, scale, softcap)


def attend_paired(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pairing: list[int],
    job: Job,
    mask: Tensor | Packing | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    expected = len(pairing), len(set(pairing))
    if (query.shape[1], key.shape[1]) != expected:
        raise ValueError(
            f"this rank has {expected} query and KV heads, not {query.shape[1], key.shape[1]}"
        )
    packing = mask if isinstance(mask, Packing) else None
    is_flex = packing is not None and packing.blocks is not None
    # Only flex attention caps scores in its kernel, and on CPU no kernel drops any.
    is_fused = is_flex or (not softcap and (query.is_cuda or not dropout))
    # A rank's queries can pair unevenly with its KV heads (4/4/1), which SDPA cannot express.
    uneven = len({pairing.count(head) for head in pairing}) > 1
    grouped = len(pairing) > key.shape[1]
    # On CUDA only the flash and cuDNN kernels take groups; the fallback stores every score.
    has_mask = mask is not None and (packing is None or packing.window is not None)
    slow = query.is_cuda and not is_flex and (has_mask or value.dtype == torch.float32)
    if uneven or (grouped and (slow or not is_fused)):
        key, value = (for_each_query(each, pairing, 1) for each in (key, value))
        grouped = False
    if is_fused and dropout:
        query = masks.seed_device(query, job.handle, True)

    def run(pieces: list[Piece]) -> list[Tensor]:
        if not is_fused:
            return _with_scores(pieces, causal, dropout, scale, softcap, job)
        return [
            F.scaled_dot_product_attention(
                q, k, v, m, dropout, causal and m is None, scale=scale, enable_gqa=grouped
            )
            for q, k, v, m in pieces
        ]

    if is_fused and not pairing:
        output = query + key.sum() + value.sum()  # empty, but all three stay in the graph
    elif isinstance(mask, Packing):
        q, k, v = (each.transpose(0, 1).flatten(1, 2)[None] for each in (query, key, value))
        if is_flex:
            output = flex(q, k, v, mask.blocks, scale, softcap)
        else:
            output = torch.cat(run(list(mask.pieces(q, k, v))), 2)
        output = output[0].unflatten(1, (query.shape[0], query.shape[2])).transpose(0, 1)
    else:
        (output,) = run([(query, key, value, mask)])
    # Whatever draws from that generator next must again agree within the replica.
    return masks.seed_device(output, job.handle, False) if is_fused and dropout else output


def _with_scores(
    pieces: list[Piece],
    causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    job: Job,
) -> list[Tensor]:
    """Attend step by step, which keeps each piece's scores."""
    weights = []
    for query, key, _, mask in pieces:
        scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if causal and mask is None:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None and mask.dtype == torch.bool:
            # Not -inf, which makes NaN of a row of padding.
            scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        elif mask is not None:
            scores = scores + mask
        weights.append(scores.softmax(-1))
    if len(weights) == 1:
        weights = [masks.dropout(weights[0], dropout, job, sharded=True)]
    elif dropout:  # with one mask for all, as later ones depend on how many came before
        flat = masks.dropout(torch.cat([w.flatten() for w in weights]), dropout, job, sharded=True)
        parts = flat.split([each.numel() for each in weights])
        weights = list(map(Tensor.view_as, parts, weights))
    return [w.to(value.dtype) @ value for w, (_, _, value, _) in zip(weights, pieces, strict=True)]


def for_each_query(kv: Tensor, pairing: list[int], dim: int) -> Tensor:
    """Repeat each KV head for the query heads that read it."""
    # Not by an index, whose gradient a GPU adds up in no fixed order, and in bf16.
    if not pairing:
        return kv
    shape, copies = list(kv.shape), []
    for head in range(kv.shape[dim]):
        shape[dim] = pairing.count(head)
        copies.append(kv.narrow(dim, head, 1).expand(shape))
    return torch.cat(copies, dim)


class AttentionCore(ShardedModule):
    """Knows this rank's heads, and how they attend. It has no weights."""

    def __init__(
        self, heads: Heads, job: Job, causal: bool, dropout: float, softcap: float | None
    ) -> None:
        super().__init__(job)
        self.heads = heads
        self.causal = causal
        self.dropout = dropout
        self.softcap = softcap
        self.reshard()

    def reshard(self) -> None:
        self.pairing = self.heads.pairing(self.job.degree, self.job.shard)

    def masks_drawn(self) -> int:
        """Count the seeds that its dropout takes: a fused kernel has one before and one after."""
        return bool(self.dropout) * (1 + (self.job.device.type == "cuda" and not self.softcap))


class ParallelAttention(AttentionCore):
    """Runs self-attention on `[batch, sequence, hidden]`, for any `Heads` at any degree.

    Args:
        q_norm, k_norm: Modules that act on each head's features alone.
        softcap: Scores are squashed to within this. Only flex attention then keeps none.
        qkv: "separate" has three projections. "block" has one, with all queries, then all keys,
            then all values. "interleaved" has one, with each head's query, key and value together.
        names: Of a fused projection and of the output's, where a model has its own.
        transposed: As for the linear layers.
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
        softcap: float | None = None,
        qkv: Qkv = "separate",
        names: tuple[str, str] = ("qkv_proj", "o_proj"),
        transposed: bool = False,
    ) -> None:
        super().__init__(heads, job, causal, dropout, softcap)
        self.scale = scale
        self.qkv = qkv
        self._head_dim = heads.dim
        self._fused, self._output = names
        for name, axes in _projections(heads, qkv, self._fused).items():
            projection = ColumnParallelLinear(
                hidden_size, axes, job, bias=qkv_bias, copy_input=False, transposed=transposed
            )
            self.add_module(name, projection)
        self.add_module(
            self._output,
            RowParallelLinear(
                heads.query_axis, hidden_size, job, bias=out_bias, transposed=transposed
            ),
        )
        self.q_norm = nn.Identity() if q_norm is None else mark_partial(q_norm)
        self.k_norm = nn.Identity() if k_norm is None else mark_partial(k_norm)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | Packing | None = None,
        rotate: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Attend, with `rotate` applied to queries and keys of `[batch, heads, sequence, dim]`."""
        query, key, value = self._project(copy_to_shards(input, self.job))
        query, key = (heads.transpose(1, 2) for heads in self.normalize(query, key))
        if rotate is not None:
            query, key = rotate(query), rotate(key)
        output = attend_paired(
            *(query, key, value.transpose(1, 2), self.pairing, self.job, mask, self.causal),
            *(self.dropout if self.training else 0.0, self.scale, self.softcap),
        )
        return getattr(self, self._output)(output.transpose(1, 2).flatten(2))

    def normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the norms to queries and keys, each `[batch, sequence, heads, dim]`."""
        return self.q_norm(query), self.k_norm(key)

    def _project(self, input: Tensor) -> list[Tensor]:
        if self.qkv == "separate":
            parts = [getattr(self, name)(input) for name in ("q_proj", "k_proj", "v_proj")]
            return [_by_head(part, self._head_dim) for part in parts]
        fused = getattr(self, self._fused)
        if self.qkv == "block":
            return [_by_head(part, self._head_dim) for part in fused.split(fused(input))]
        return list(_by_head(fused(input), 3 * self._head_dim).split(self._head_dim, dim=-1))


def _projections(heads: Heads, qkv: Qkv, fused: str) -> dict[str, list[Axis]]:
    query, kv = heads.query_axis, heads.kv_axis
    if qkv == "separate":
        return {"q_proj": [query], "k_proj": [kv], "v_proj": [kv]}
    if qkv == "block":
        return {fused: [query, kv, kv]}
    if qkv != "interleaved":
        raise ValueError(f"qkv must be 'separate', 'block' or 'interleaved', not {qkv!r}")
    if heads.kv != heads.query:
        raise ValueError(f"no known interleaved layout for grouped queries, as in {heads}")
    return {fused: [Axis(3 * query.size, 3 * heads.dim, heads.rotation)]}


def _by_head(features: Tensor, dim: int) -> Tensor:
    return features.unflatten(-1, (features.shape[-1] // dim, dim))
