"""A model's profile from its config, by the recipe that training would apply."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ntp_ext.cli.training.source import loading, read_config
from ntp_ext.elastic.pace import matrices_of
from ntp_ext.layers import ParallelAttention, ParallelExperts, RowParallelLinear
from ntp_ext.models.checks import specs_of
from ntp_ext.models.convert import RECIPES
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
    job: Any = SimpleNamespace(degree=1, shard=0, modules={}, device=torch.device("meta"))
    with job.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        recipe = RECIPES[config.model_type](model, job, None)
    specs = specs_of(model, recipe)
    tensors = [specs[name] for name, _ in model.named_parameters()]
    for path, module in recipe.sharded.items():
        model.set_submodule(path, module)
    attention = [each.heads for each in model.modules() if isinstance(each, ParallelAttention)]
    vocabulary = Cut("vocabulary", recipe.vocabulary)
    cuts = [[*_cuts(block), vocabulary] for block in model.get_submodule(recipe.blocks).children()]
    return Profile(name, tensors, matrices_of(model), attention, cuts)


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
