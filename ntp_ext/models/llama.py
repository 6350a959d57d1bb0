"""Llama, and the families that are built like it: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers import (
    ColumnParallelLinear,
    ParallelAttention,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from ntp_ext.models.recipe import Recipe, default_block
from ntp_ext.plan import Axis, Heads


def llama_recipe(model: Any, job: Job, ffn_block: int | None) -> Recipe:
    embedding = model.model.embed_tokens
    size, hidden = embedding.num_embeddings, embedding.embedding_dim
    vocabulary = Axis(size, default_block(size))
    sharded: dict[str, nn.Module] = {
        "model.embed_tokens": VocabParallelEmbedding(
            vocabulary, hidden, job, padding_idx=embedding.padding_idx
        ),
        "lm_head": ColumnParallelLinear(hidden, vocabulary, job, bias=False),
    }
    replicated = ["model.norm"]
    for index, layer in enumerate(model.model.layers):
        path, width = f"model.layers.{index}", layer.mlp.intermediate_size
        ffn = Axis(width, default_block(width) if ffn_block is None else ffn_block, rotation=index)
        sharded[f"{path}.self_attn"] = Attention(layer.self_attn, index, job)
        sharded[f"{path}.mlp"] = GatedMlp(layer.mlp, ffn, job)
        replicated += [f"{path}.input_layernorm", f"{path}.post_attention_layernorm"]
    return Recipe(sharded, replicated, vocabulary)


class Attention(ParallelAttention):
    """Stands in for transformers' module, which cannot run with no head or with uneven groups."""

    def __init__(self, plain: Any, index: int, job: Job) -> None:
        config = plain.config
        super().__init__(
            config.hidden_size,
            Heads(config.num_attention_heads, config.num_key_value_heads, plain.head_dim, index),
            job,
            qkv_bias=plain.q_proj.bias is not None,
            out_bias=plain.o_proj.bias is not None,
            q_norm=getattr(plain, "q_norm", None),
            k_norm=getattr(plain, "k_norm", None),
            causal=getattr(config, "is_causal", True),
            dropout=plain.attention_dropout,
            scale=plain.scaling,
        )

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        is_causal: bool | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Padding, packed sequences and sliding windows all arrive in `attention_mask`."""
        if is_causal not in (None, self.causal):
            raise ValueError("set is_causal in the config, before parallelize")
        cos, sin = (table.unsqueeze(1) for table in position_embeddings)

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        return super().forward(hidden_states, attention_mask, rotate), None


class GatedMlp(nn.Module):
    def __init__(self, plain: Any, ffn: Axis, job: Job) -> None:
        super().__init__()
        hidden, bias = plain.hidden_size, plain.gate_proj.bias is not None
        self.job = job
        self.gate_proj = ColumnParallelLinear(hidden, ffn, job, bias=bias, copy_input=False)
        self.up_proj = ColumnParallelLinear(hidden, ffn, job, bias=bias, copy_input=False)
        self.down_proj = RowParallelLinear(ffn, hidden, job, bias=bias)
        self.act_fn = plain.act_fn

    def forward(self, input: Tensor) -> Tensor:
        input = copy_to_shards(input, self.job)
        return self.down_proj(self.act_fn(self.gate_proj(input)) * self.up_proj(input))
