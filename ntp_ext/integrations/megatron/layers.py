"""The parts of Megatron's GPT model, under its names.

Megatron passes `[sequence, batch, hidden]` between them, and our layers take the batch first. So
what it passes on is a transposed view, which each part turns back at no cost.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from ntp_ext import (
    Axis,
    ColumnParallelLinear,
    Dropout,
    Heads,
    Job,
    ParallelAttention,
    RowParallelLinear,
    VocabParallelEmbedding,
    ffn_axis,
)

# Not Megatron's name, so that a stock model refuses rows that are in our order.
QKV, STOCK_QKV = "qkv_proj", "linear_qkv"


def layer_spec(config: TransformerConfig, job: Job) -> TransformerBlockSubmodules:
    """Give the spec from which Megatron builds its decoder."""
    layer = ModuleSpec(Layer, params={"options": config, "job": job})
    return TransformerBlockSubmodules([layer] * config.num_layers, layer_norm=Norm)


class Norm(nn.Module):
    """Applies the config's norm, in fp32."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.is_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size))
        has_bias = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty(hidden_size)) if has_bias else None

    def forward(self, input: Tensor) -> Tensor:
        gain = self.weight.float() + 1 if self.is_centered else self.weight.float()
        if self.bias is None:
            return F.rms_norm(input.float(), gain.shape, gain, self.eps).type_as(input)
        normed = F.layer_norm(input.float(), gain.shape, gain, self.bias.float(), self.eps)
        return normed.type_as(input)


class Mlp(nn.Module):
    def __init__(self, config: TransformerConfig, index: int, job: Job) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.add_bias_linear
        ffn = ffn_axis(config.ffn_hidden_size, index, None)
        self.is_gated, self.activation = config.gated_linear_unit, config.activation_func
        self.limit, self.offset = config.activation_func_clamp_value, config.glu_linear_offset
        if config.bias_activation_fusion and self.activation is F.gelu:
            self.activation = partial(F.gelu, approximate="tanh")  # as Megatron's kernel has it
        self.linear_fc1 = ColumnParallelLinear(hidden, [ffn] * (1 + self.is_gated), job, bias=bias)
        self.linear_fc2 = RowParallelLinear(ffn, hidden, job, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        features = self.linear_fc1(input)
        if not self.is_gated:
            return self.linear_fc2(self.activation(features))
        gate, linear = self.linear_fc1.split(features)
        if self.limit is not None:
            gate, linear = gate.clamp(max=self.limit), linear.clamp(-self.limit, self.limit)
        if self.offset:
            linear = linear + self.offset
        return self.linear_fc2(self.activation(gate) * linear)


class Layer(nn.Module):
    """Takes the place of a `TransformerLayer`. `options` is the config as the user wrote it."""

    def __init__(self, options: TransformerConfig, job: Job, layer_number: int, **_: Any) -> None:
        super().__init__()
        hidden, dim, eps = options.hidden_size, options.kv_channels, options.layernorm_epsilon
        index, self.layer_number = layer_number - 1, layer_number

        def head_norm() -> nn.Module | None:
            if options.qk_l2_norm:
                return nn.RMSNorm(dim, eps, elementwise_affine=False)
            return Norm(options, dim, eps) if options.qk_layernorm else None

        self.input_layernorm = Norm(options, hidden, eps)
        self.self_attention = ParallelAttention(
            hidden,
            Heads(options.num_attention_heads, options.num_query_groups, dim, index),
            job,
            qkv_bias=options.add_bias_linear or options.add_qkv_bias,
            out_bias=options.add_bias_linear,
            q_norm=head_norm(),
            k_norm=head_norm(),
            dropout=options.attention_dropout,
            scale=options.softmax_scale,
            qkv="block",
            names=(QKV, "linear_proj"),
        )
        self.attention_output_dropout = Dropout(options.hidden_dropout, job)
        self.pre_mlp_layernorm = Norm(options, hidden, eps)
        self.mlp = Mlp(options, index, job)
        self.mlp_output_dropout = Dropout(options.hidden_dropout, job)
        window = options.window_size
        slides = is_layer_window_attention(window, options.window_attn_skip_freq, layer_number)
        self.window = window if slides else None
        self.rotates = not (options.no_rope_freq and options.no_rope_freq[index])
        self.is_interleaved = options.rotary_interleaved
        self.gain = yarn._yarn_get_concentration_factor_from_config(options)

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        rotary_pos_emb: Tensor | None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Answer Megatron's call, so that `forward` can be a block as our stages know them."""
        hidden = hidden_states.transpose(0, 1)
        visible = None if attention_mask is None else ~attention_mask
        if self.window:
            length, (before, after) = hidden.shape[1], self.window
            visible = hidden.new_ones(length, length, dtype=torch.bool).triu(-before).tril(after)
        angles = rotary_pos_emb[:, 0, 0] if rotary_pos_emb is not None and self.rotates else None
        return super().__call__(hidden, visible, angles).transpose(0, 1), None

    def forward(self, hidden: Tensor, visible: Tensor | None, angles: Tensor | None) -> Tensor:
        rotate = None
        if angles is not None:
            rotate = partial(self._rotate, angles.cos() * self.gain, angles.sin() * self.gain)
        attended = self.self_attention(self.input_layernorm(hidden), visible, rotate)
        hidden = hidden + self.attention_output_dropout(attended)
        return hidden + self.mlp_output_dropout(self.mlp(self.pre_mlp_layernorm(hidden)))

    def _rotate(self, cos: Tensor, sin: Tensor, heads: Tensor) -> Tensor:
        """Do as Megatron's function does, which cannot take a rank that has no head."""
        width = cos.shape[-1]
        turning = heads if width == heads.shape[-1] else heads[..., :width]
        pairs, dim = ((width // 2, 2), -1) if self.is_interleaved else ((2, width // 2), -2)
        first, second = turning.unflatten(-1, pairs).unbind(dim)
        across = torch.stack([-second, first], dim).flatten(-2)
        turned = turning * cos.type_as(heads) + across * sin.type_as(heads)
        return turned if turning is heads else torch.cat([turned, heads[..., width:]], -1)


class Embedding(nn.Module):
    """Looks up tokens, and any learnt `positions`, which every rank holds whole."""

    def __init__(
        self, config: TransformerConfig, vocabulary: Axis, positions: int, job: Job
    ) -> None:
        super().__init__()
        self.word_embeddings = VocabParallelEmbedding(vocabulary, config.hidden_size, job)
        self.position_embeddings = (
            nn.Embedding(positions, config.hidden_size) if positions else None
        )
        self.embedding_dropout = Dropout(config.hidden_dropout, job)
        self.is_fp32 = config.fp32_residual_connection

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        hidden = self.word_embeddings(input_ids)
        if self.position_embeddings is not None:
            hidden = hidden + self.position_embeddings(position_ids)
        return self.embedding_dropout(hidden.float() if self.is_fp32 else hidden).transpose(0, 1)


class OutputLayer(ColumnParallelLinear):
    def forward(  # type: ignore[override]
        self, input: Tensor, weight: Tensor | None = None, runtime_gather_output: bool = False
    ) -> tuple[Tensor, None]:
        """Give the logits. A `weight` is the embedding's, to which this layer is tied already."""
        self.gather_output = runtime_gather_output
        return super().forward(input.transpose(0, 1)).transpose(0, 1), None
