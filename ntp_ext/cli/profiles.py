"""A model's profile from its config, by the recipe that training would apply."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM

from ntp_ext.cli.training.source import loading, read_config
from ntp_ext.layers import MixtureOfExperts, ParallelAttention, ParallelExperts, RowParallelLinear
from ntp_ext.models.checks import specs_of
from ntp_ext.models.convert import RECIPES
from ntp_ext.pipeline.cutting import list_uses, usage_of
from ntp_ext.plan import Axis, Slot
from ntp_ext.plan.activations import (
    CAST,
    FLOAT,
    VALUE,
    Bytes,
    Saved,
    attention_saves,
    linear_saves,
    mlp_saves,
)
from ntp_ext.plan.profile import Cut, Profile, cuts_of

MAX_LAYERS = 1024


def read_profile(name: str) -> Profile:
    """Profile the model of a folder, a config.json or a hub id, without reading its weights."""
    path = Path(name)
    config = read_config(str(path.parent) if path.name == "config.json" else name)
    if not 1 <= config.num_hidden_layers <= MAX_LAYERS:
        raise ValueError(
            f"{name} has {config.num_hidden_layers:,} layers, and must have 1 to {MAX_LAYERS:,}"
        )
    with loading("config", name):
        return profile_of(name, config)


def profile_of(name: str, config: Any) -> Profile:
    # Specs are the same on every rank, and a layer needs no more of a job until it runs.
    slot, device = Slot(1, 0), torch.device("meta")
    job: Any = SimpleNamespace(**slot._asdict(), slot=slot, modules={}, device=device)
    with job.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        recipe = RECIPES[config.model_type](model, job, None)
    blocks = list(model.get_submodule(recipe.blocks).children())
    specs, uses = specs_of(model, recipe), list_uses(model, blocks, recipe.sharded)
    layers = defaultdict[Tensor, set[int]](set)  # of the plain model, which has the ties
    for use in uses:
        layers[model.get_parameter(use.name)].update(use.spec.layers)
    tensors = [
        replace(specs[name], layers=tuple(sorted(layers[parameter])))
        for name, parameter in model.named_parameters()
    ]
    matrices = [(use.spec, usage) for use in uses if (usage := usage_of(use.module, use.spec))]
    for path, module in recipe.sharded.items():
        model.set_submodule(path, module)
    attention = [each.heads for each in model.modules() if isinstance(each, ParallelAttention)]
    cuts = [[*_cuts(block), Cut("vocabulary", recipe.vocabulary)] for block in blocks]
    hidden = config.hidden_size
    saved = [[*_saves(block, hidden), *_mask(config, layer)] for layer, block in enumerate(blocks)]
    saved.append([*_head_saves(model, recipe.vocabulary, hidden)])
    return Profile(name, tensors, matrices, attention, cuts, saved, hidden)


def _cuts(module: nn.Module) -> Iterator[Cut]:
    if isinstance(module, ParallelAttention):
        yield from cuts_of(module.heads)
    elif isinstance(module, ParallelExperts):
        yield Cut("experts", module.axis)
    elif isinstance(module, RowParallelLinear):
        yield Cut("ffn_columns", module.axis)
    else:
        for child in module.children():
            yield from _cuts(child)


def _saves(module: Any, hidden: int) -> Iterator[Saved]:
    """List what a block, or a part of one, saves for backward on a GPU."""
    rows = [each for each in module.children() if isinstance(each, RowParallelLinear)]
    if isinstance(module, ParallelAttention):
        yield from _attention_saves(module, hidden)
    elif isinstance(module, MixtureOfExperts):
        yield from _expert_saves(module, hidden)
    elif rows:
        matrices = sum(len(getattr(each, "axes", ())) for each in module.children()) + 1
        names = "act_fn", "activation_fn", "act"
        activation = next(getattr(module, name) for name in names if hasattr(module, name))
        yield from mlp_saves(hidden, rows[0].axis, _inner(activation, matrices > 2), matrices)
    elif isinstance(module, nn.Dropout) and module.p:
        yield Saved(hidden, Bytes(1, 1), "residual")
    elif type(module).__name__.endswith("Norm"):  # torch's is fused, and transformers' are not
        yield Saved(hidden, FLOAT.times(1 if isinstance(module, nn.LayerNorm) else 2), "residual")
    for name, child in module.named_children():
        if name not in ("q_norm", "k_norm"):
            yield from _saves(child, hidden)


def _attention_saves(attention: ParallelAttention, hidden: int) -> Iterator[Saved]:
    heads = attention.heads
    yield from attention_saves(hidden, heads)
    if not isinstance(attention.q_norm, nn.Identity):
        yield from (Saved(axis, Bytes(6, 8)) for axis in (heads.query_axis, heads.kv_axis))
    if attention.softcap:  # no fused kernel caps scores, so their tanh and softmax are kept
        yield Saved(heads.query_axis, Bytes(10, 8).times(1 / heads.dim), "pairs")


def _expert_saves(mixture: MixtureOfExperts, hidden: int) -> Iterator[Saved]:
    experts, ffn = mixture.experts, mixture.experts.down_proj.shape[-1]
    yield Saved(hidden, VALUE.times(1 + mixture.top_k), "own")
    yield Saved(experts.axis.size, FLOAT, "own")
    for size in VALUE.times(hidden), _inner(experts.activation, True).times(ffn):
        yield Saved(experts.axis, size.times(experts.usage), "routed")
    yield linear_saves(3 * hidden * ffn, experts.axis)
    if hasattr(mixture, "shared_expert"):  # its result, and its gate's input
        yield from (Saved(hidden, size, "residual") for size in (VALUE, CAST))


def _head_saves(model: Any, vocabulary: Axis, hidden: int) -> Iterator[Saved]:
    norm = getattr(model.base_model, "norm", None) or model.base_model.ln_f
    yield from (each._replace(rows="tokens") for each in _saves(norm, hidden))
    yield from (Saved(hidden), linear_saves(hidden, vocabulary), Saved(vocabulary, FLOAT))
    if getattr(model.config, "final_logit_softcapping", None):
        yield Saved(vocabulary)


def _mask(config: Any, layer: int) -> Iterator[Saved]:
    """List the dense mask that a sliding window takes, once the sequence fills the window."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if window and (not kinds or kinds[layer] == "sliding_attention"):
        yield Saved(1, VALUE, "pairs", window)


def _inner(activation: Callable[[Tensor], Tensor], is_gated: bool) -> Bytes:
    """Measure what an MLP saves for each column, as activations differ from 1 tensor to 4."""
    saved: dict[int, Tensor] = {}
    gate, up = (torch.ones(1, device="cpu", requires_grad=True) for _ in range(2))
    hooks = saved_tensors_hooks(lambda each: saved.setdefault(each.data_ptr(), each), Tensor.detach)
    with torch.enable_grad(), hooks:
        (activation(gate) * up if is_gated else activation(gate)).square()
    return VALUE.times(sum(tensor.dim() for tensor in saved.values()))  # constants have none
