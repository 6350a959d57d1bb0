"""Choosing a model's recipe: the one written for its family, or else the generic one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from ntp_ext.layers.sharded import declared_specs
from ntp_ext.models.gpt2 import gpt2_recipe
from ntp_ext.models.llama import llama_recipe
from ntp_ext.models.lora import base_of
from ntp_ext.models.moe import moe_recipe
from ntp_ext.models.olmo2 import olmo2_recipe
from ntp_ext.models.recipe import Family

# These do what the generic recipe cannot, or are what those are built on.
RECIPES: dict[str, Family] = {
    "gemma2": llama_recipe,
    "gpt2": gpt2_recipe,
    "llama": llama_recipe,
    "mistral": llama_recipe,
    "mixtral": moe_recipe,
    "olmo2": olmo2_recipe,
    "qwen2": llama_recipe,
    "qwen2_moe": moe_recipe,
    "qwen3": llama_recipe,
    "qwen3_moe": moe_recipe,
}
NOTABLE = 0.002  # of a model's parameters: more than its routers have


def known_recipe(model: Any) -> Family | None:
    is_remote = type(model).__module__.startswith("transformers_modules.")
    return None if is_remote else RECIPES.get(model.config.model_type)


def whole_modules(model: Any) -> list[str]:
    """Say which of a sharded model's modules every rank has whole, and what that costs."""
    specs, sizes, total = dict(declared_specs(model := base_of(model))), Counter[str](), 0
    split = {path for name, spec in specs.items() if spec.axes for path in _ancestors(name)}
    for name, parameter in model.named_parameters():
        total += (numel := specs[name].numel if name in specs else parameter.numel())
        if parameter.dim() > 1 and name not in split and ".lora_" not in name:
            largest = next(path for path in _ancestors(name) if path not in split)
            sizes[re.sub(r"\.[0-9]+", ".*", largest)] += numel
    return [
        f"{path} is whole on every rank: {size:,} parameters, {size / total:.1%} of the model"
        for path, size in sizes.most_common()
        if size >= NOTABLE * total
    ]


def _ancestors(name: str) -> Iterator[str]:
    """List the paths from the outermost module down to a parameter itself."""
    return accumulate(name.split("."), "{}.{}".format)
