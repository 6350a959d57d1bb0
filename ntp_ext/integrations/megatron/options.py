"""Which of Megatron's options we take. One that is not listed here must be at its default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import nn

from ntp_ext import Job

HONOURED = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups
kv_channels add_bias_linear add_qkv_bias softmax_scale qk_layernorm qk_l2_norm window_size
window_attn_skip_freq rotary_interleaved no_rope_freq activation_func gated_linear_unit
glu_linear_offset activation_func_clamp_value bias_activation_fusion layernorm_epsilon
layernorm_zero_centered_gamma hidden_dropout attention_dropout bf16 enable_autocast
fp32_residual_connection sequence_parallel recompute_granularity recompute_method
recompute_num_layers recompute_modules perform_initialization init_method init_method_std
output_layer_init_method embedding_init_method embedding_init_method_std
yarn_rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
yarn_mscale yarn_mscale_all_dim yarn_correction_range_round_to_int"""
# These choose between ways to the same result, or Megatron derives them from those that we check.
SAME_RESULT = """apply_query_key_layer_scaling attention_softmax_in_fp32 masked_softmax_fusion
apply_rope_fusion bias_dropout_fusion gradient_accumulation_fusion cross_entropy_loss_fusion
cross_entropy_fusion_impl persist_layer_norm attention_backend transformer_impl
use_cpu_initialization calculate_per_token_loss pipeline_dtype deallocate_pipeline_outputs
variable_seq_lengths expert_tensor_parallel_size microbatch_group_size_per_vp_stage"""
ARGUMENTS = """parallel_output share_embeddings_and_output_weights rotary_percent rotary_base
rope_scaling rope_scaling_factor seq_len_interpolation_factor scatter_embedding_sequence_parallel"""


def check(config: TransformerConfig, arguments: Mapping[str, Any], job: Job) -> None:
    """Refuse, each by its name, the options of a config and of `GPTModel` that we cannot honour."""
    plain = TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)
    replicas, dtypes = job.launched.replicas, [torch.float32, torch.bfloat16]
    fields: dict[str, list[Any]] = {name: [value] for name, value in vars(plain).items()}
    fields |= {
        "tensor_model_parallel_size": [1, max(job.launched.degrees)],
        "pipeline_model_parallel_size": [1, max(map(len, replicas))],
        "virtual_pipeline_model_parallel_size": [None, job.interleave],
        "normalization": ["LayerNorm", "RMSNorm"],
        "params_dtype": dtypes,
        "autocast_dtype": dtypes,
    }
    parameters = {name: [each.default] for name, each in signature(GPTModel).parameters.items()}
    parameters["position_embedding_type"] = ["learned_absolute", "rope", "yarn", "none"]
    problems = [
        *_outside(vars(config), fields, f"{HONOURED} {SAME_RESULT}"),
        *_outside(arguments, parameters, ARGUMENTS),
        *_conflicts(config, job),
    ]
    if problems:
        raise ValueError(f"ntp_ext cannot honour Megatron's {'; '.join(problems)}")


def _outside(given: Mapping[str, Any], choices: dict[str, list[Any]], free: str) -> Iterator[str]:
    for name in sorted(given.keys() - free.split()):
        if name not in choices:
            yield f"{name}, which it does not know"
        elif given[name] not in choices[name]:
            allowed = " or ".join(dict.fromkeys(map(repr, choices[name])))
            yield f"{name}={given[name]!r}, which must be {allowed}"


def _conflicts(config: TransformerConfig, job: Job) -> Iterator[str]:
    if not _is_elementwise(config.activation_func):
        yield "activation_func, which must treat each feature alone and have no weights"
    if config.bias_activation_fusion and config.activation_func_clamp_value is not None:
        yield "activation_func_clamp_value with bias_activation_fusion, whose kernels do not clamp"
    if config.window_size and min(config.window_size) < 0:
        yield f"window_size={config.window_size}, which must not be negative"
    if config.recompute_granularity == "selective" and {*config.recompute_modules} - {"core_attn"}:
        yield f"recompute_modules={config.recompute_modules}, which must be ['core_attn']"
    if config.recompute_granularity == "full":
        if config.recompute_method == "uniform" and config.recompute_num_layers != 1:
            yield "recompute_num_layers, which must be 1 with recompute_method='uniform'"
        if config.recompute_method == "block" and job.launched.has_stages:
            yield "recompute_method='block' with stages, whose layers change at a failure"


def _is_elementwise(activation: Any) -> bool:
    if isinstance(activation, nn.Module) and activation.state_dict():
        return False
    probe = torch.linspace(-2, 3, 4, device="cpu")[None]
    with torch.compiler.set_stance("force_eager"):  # Megatron's own would compile for the probe
        whole = activation(probe.clone())
        return whole.shape == probe.shape and torch.allclose(
            whole, torch.cat([activation(each.clone()) for each in probe.split(1, -1)], -1)
        )
