"""A small model with the code and the kinds of layer of a large one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from typing import Any, get_args

import torch

from ntp_ext.models.generic.recipe import blocks_path
from ntp_ext.models.generic.shrinking import Cut, shrunken

MOST_PARAMETERS = 100_000_000


def twin_of(model: Any) -> Any:
    """Build a twin on CPU, with random weights and with as few layers as have every kind."""
    kinds, layers = set(_kinds(model)), len(model.get_submodule(blocks_path(model)))
    counts = sorted({min(each, layers) for each in (2, 4, 6, 8, 16, layers)})
    for cut, count in product(get_args(Cut), counts):
        try:
            return _build(type(model), shrunken(model.config, count, cut), kinds)
        except Exception as error:  # a config or a model may refuse anything, in any way
            problem = str(error).strip().splitlines()[-1].strip()
    raise ValueError(f"no small twin of it runs: {problem}")


def _build(kind: type[Any], config: Any, kinds: set[object]) -> Any:
    with torch.device("meta"):
        blank = kind(deepcopy(config))
    if not kinds <= set(_kinds(blank)):
        raise ValueError("its config does not give all its modules")
    if sum(each.numel() for each in blank.parameters()) > MOST_PARAMETERS:
        raise ValueError("its config cannot be shrunk enough")
    twin = kind(config).float().train()
    for parameter in twin.parameters():  # as zeros and ones would hide mistakes
        size = max(parameter.shape[1:], default=100)
        parameter.data.nan_to_num_(0, 0, 0).clamp_(-3, 3)
        parameter.data.add_(torch.randn_like(parameter), alpha=0.5 * size**-0.5)
    with torch.no_grad():
        deepcopy(twin)(input_ids=torch.full((1, 3), 3), use_cache=False)
    return twin


def _kinds(model: Any) -> Iterator[object]:
    """List the blocks' modules and parameters, and the kinds of layer that the config names."""
    blocks = model.get_submodule(blocks_path(model))
    for name, value in model.config.get_text_config().to_dict().items():
        if isinstance(value, list) and len(value) == len(blocks):
            is_size = any(type(each) is int and each > 1 for each in value)  # and so is shrunk
            yield from ((name, str(each)) for each in value if not is_size)
    for block in blocks:
        yield from ((re.sub("[0-9]+", "", path), type(m)) for path, m in block.named_modules())
        yield from (re.sub("[0-9]+", "", path) for path, _ in block.named_parameters())
