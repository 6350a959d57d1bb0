"""A model's profile from its config, by the recipe that training would apply."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ntp_ext.cli.training.source import loading, read_config
from ntp_ext.layers import MixtureOfExperts, ParallelExperts, RowParallelLinear
from ntp_ext.layers.attention import AttentionCore
from ntp_ext.models import Recipe, self_check
from ntp_ext.models.checks import specs_of
from ntp_ext.models.families import known_recipe, whole_modules
from ntp_ext.models.generic.check import Verdict
from ntp_ext.models.generic.experts import InterfaceExperts
from ntp_ext.models.generic.recipe import generic_recipe
from ntp_ext.models.pretrained import meta_model
from ntp_ext.pipeline.cutting import Use, list_uses, usage_of
from ntp_ext.plan import Axis, Heads, Slot, TensorSpec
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
    model = read_model(name)
    with loading("config", name):
        return _profile(name, model)


def read_model(name: str, trust_remote_code: bool = False) -> Any:
    """Build the model of a folder, a config.json or a hub id on the meta device."""
    path = Path(name)
    config = read_config(
        str(path.parent) if path.name == "config.json" else name, trust_remote_code
    )
    if not 1 <= (layers := getattr(config.get_text_config(), "num_hidden_layers", 1)) <= MAX_LAYERS:
        raise ValueError(f"{name} has {layers:,} layers, and must have 1 to {MAX_LAYERS:,}")
    with loading("config", name):
        return meta_model(config, trust_remote_code)


def profile_of(name: str, config: Any) -> Profile:
    return _profile(name, meta_model(config))


def sharded_on_paper(
    model: Any, verdict: Verdict | None = None
) -> tuple[Recipe, dict[str, TensorSpec], list[Use]]:
    """Put its recipe's modules into a model on the meta device, and describe its parameters."""
    # Specs are the same on every rank, and a layer needs no more of a job until it runs.
    slot, device = Slot(1, 0), torch.device("meta")
    job: Any = SimpleNamespace(**slot._asdict(), slot=slot, modules={}, device=device)
    family = known_recipe(model) or partial(
        generic_recipe, allows=(verdict or self_check(model)).allows
    )
    with job.device:
        recipe = family(model, job, None)
    blocks = list(model.get_submodule(recipe.blocks).children())
    specs, uses = specs_of(model, recipe), list_uses(model, blocks, recipe.sharded)
    for path, module in recipe.sharded.items():
        model.set_submodule(path, module)
    return recipe, specs, uses


def _profile(name: str, model: Any) -> Profile:
    plain, config = (
        dict(model.named_parameters(remove_duplicate=False)),
        model.config.get_text_config(),
    )
    untied = dict(model.named_parameters())
    recipe, specs, uses = sharded_on_paper(model)
    blocks = list(model.get_submodule(recipe.blocks).children())
    layers = defaultdict[Tensor, set[int]](set)  # of the plain model, which has the ties
    for use in uses:
        layers[plain[use.name]].update(use.spec.layers)
    tensors = [
        replace(specs[name], layers=tuple(sorted(layers[parameter])))
        for name, parameter in untied.items()
    ]
    matrices = [(use.spec, usage) for use in uses if (usage := usage_of(use.module, use.spec))]
    found = ((m.heads for m in each.modules() if isinstance(m, AttentionCore)) for each in blocks)
    attention = [next(heads, Heads(1, 1, 1)) for heads in found]  # any other has hardly any scores
    cuts = [[*_cuts(block), Cut("vocabulary", recipe.vocabulary)] for block in blocks]
    hidden = config.hidden_size
    saved = [[*_saves(block, hidden), *_mask(config, layer)] for layer, block in enumerate(blocks)]
    saved.append([*_head_saves(model, recipe.vocabulary, hidden)])
    return Profile(name, tensors, matrices, attention, cuts, saved, hidden, whole_modules(model))


def _cuts(module: nn.Module) -> Iterator[Cut]:
    if isinstance(heads := getattr(module, "ntp_heads", module), AttentionCore):
        yield from cuts_of(heads.heads)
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
    if isinstance(module, AttentionCore):
        yield from _attention_saves(module, hidden)
    elif isinstance(module, MixtureOfExperts):
        yield from _expert_saves(module, hidden)
    elif isinstance(module, InterfaceExperts):
        yield from _routed_saves(module, hidden, round(module.usage * module.axis.size))
    elif rows and not hasattr(module, "ntp_heads"):
        matrices = sum(len(getattr(each, "axes", ())) for each in module.children()) + 1
        names = "act_fn", "activation_fn", "act"
        activation = next((getattr(module, n) for n in names if hasattr(module, n)), F.silu)
        yield from mlp_saves(hidden, rows[0].axis, _inner(activation, matrices > 2), matrices)
    elif isinstance(module, nn.Dropout) and module.p:
        yield Saved(hidden, Bytes(1, 1), "residual")
    elif type(module).__name__.endswith("Norm"):  # torch's is fused, and transformers' are not
        yield Saved(hidden, FLOAT.times(1 if isinstance(module, nn.LayerNorm) else 2), "residual")
    for name, child in module.named_children():
        if name not in ("q_norm", "k_norm"):
            yield from _saves(child, hidden)


def _attention_saves(attention: AttentionCore, hidden: int) -> Iterator[Saved]:
    heads = attention.heads
    yield from attention_saves(hidden, heads)
    if not isinstance(getattr(attention, "q_norm", None), nn.Identity | None):
        yield from (Saved(axis, Bytes(6, 8)) for axis in (heads.query_axis, heads.kv_axis))
    if attention.softcap:  # no fused kernel caps scores, so their tanh and softmax are kept
        yield Saved(heads.query_axis, Bytes(10, 8).times(1 / heads.dim), "pairs")


def _expert_saves(mixture: MixtureOfExperts, hidden: int) -> Iterator[Saved]:
    yield from _routed_saves(mixture.experts, hidden, mixture.top_k)
    if hasattr(mixture, "shared_expert"):  # its result, and its gate's input
        yield from (Saved(hidden, size, "residual") for size in (VALUE, CAST))


def _routed_saves(experts: ParallelExperts, hidden: int, top_k: int) -> Iterator[Saved]:
    ffn = experts.down_proj[0].numel() // hidden
    yield Saved(hidden, VALUE.times(1 + top_k), "own")
    yield Saved(experts.axis.size, FLOAT, "own")
    activation = F.silu if isinstance(experts, InterfaceExperts) else experts.activation
    for size in VALUE.times(hidden), _inner(activation, True).times(ffn):
        yield Saved(experts.axis, size.times(experts.usage), "routed")
    yield linear_saves(3 * hidden * ffn, experts.axis)


def _head_saves(model: Any, vocabulary: Axis, hidden: int) -> Iterator[Saved]:
    for norm in (m for m in model.base_model.children() if type(m).__name__.endswith("Norm")):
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
