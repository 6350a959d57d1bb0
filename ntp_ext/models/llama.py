"""Llama, and the families that are built like it: Mistral, Qwen2, Qwen3 and Gemma 2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers import ColumnParallelLinear, ParallelAttention, RowParallelLinear
from ntp_ext.models.recipe import Recipe, ffn_axis, vocabulary_recipe
from ntp_ext.plan import Heads

NORMS = "input", "post_attention", "pre_feedforward", "post_feedforward"


class RotaryAttention(ParallelAttention):
    """Replaces transformers' attention, which cannot run with no head or with uneven groups."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Attend under `attention_mask`, which carries padding, packing and sliding windows."""
        cos, sin = (table.unsqueeze(1) for table in position_embeddings)

        def rotate(heads: Tensor) -> Tensor:
            turning, still = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
            first, second = turning.chunk(2, dim=-1)
            turned = turning * cos + torch.cat([-second, first], dim=-1) * sin
            return torch.cat([turned, still], dim=-1) if still.shape[-1] else turned

        return super().forward(hidden_states, attention_mask, rotate), None


class Attention(RotaryAttention):
    def __init__(self, plain: Any, index: int, job: Job) -> None:
        config = plain.config
        if getattr(config, "use_bidirectional_attention", False):
            # transformers then looks ahead in some batches, and not in those that have padding.
            raise ValueError("no known sharding for use_bidirectional_attention")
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
            softcap=getattr(plain, "attn_logit_softcapping", None),
        )


class GatedMlp(nn.Module):
    def __init__(self, plain: Any, index: int, job: Job, ffn_block: int | None) -> None:
        super().__init__()
        ffn = ffn_axis(plain.down_proj.in_features, index, ffn_block)
        hidden, bias = plain.hidden_size, plain.gate_proj.bias is not None
        self.job = job
        self.gate_proj = ColumnParallelLinear(hidden, ffn, job, bias=bias, copy_input=False)
        self.up_proj = ColumnParallelLinear(hidden, ffn, job, bias=bias, copy_input=False)
        self.down_proj = RowParallelLinear(ffn, hidden, job, bias=bias)
        self.act_fn = plain.act_fn

    def forward(self, input: Tensor) -> Tensor:
        input = copy_to_shards(input, self.job)
        return self.down_proj(self.act_fn(self.gate_proj(input)) * self.up_proj(input))


def llama_recipe(
    model: Any,
    job: Job,
    ffn_block: int | None,
    attention: Callable[[Any, int, Job], nn.Module] = Attention,
    mlp: Callable[[Any, int, Job, int | None], nn.Module] = GatedMlp,
) -> Recipe:
    recipe = vocabulary_recipe(model, job, "model.layers")
    recipe.replicated.append("model.norm")
    for index, layer in enumerate(model.model.layers):
        path = f"model.layers.{index}"
        recipe.sharded[f"{path}.self_attn"] = attention(layer.self_attn, index, job)
        recipe.sharded[f"{path}.mlp"] = mlp(layer.mlp, index, job, ffn_block)
        norms = [f"{name}_layernorm" for name in NORMS]
        recipe.replicated.extend(f"{path}.{name}" for name in norms if hasattr(layer, name))
    return recipe
