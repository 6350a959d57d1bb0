"""One recipe for any family, from the tensor-parallel plan that transformers has for it.

Attention, MLPs, experts and Gated DeltaNets are split, and each keeps its own code. All else runs
whole on every rank. Nothing here is sure to be right: `check.py` tries it on each model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ntp_ext.comm import Job
from ntp_ext.models.generic.attention import split_attention, split_delta_net, uses_interface
from ntp_ext.models.generic.experts import DenseExperts, InterfaceExperts, has_interface
from ntp_ext.models.generic.split import Split
from ntp_ext.models.recipe import Recipe, ffn_axis, vocabulary_recipe

# For what a plan leaves out. It gathers fused projections, whose parts our axes can keep apart.
COLUMNS = r"[qkv]_proj|query_key_value|(gate|up)_proj|fc1|dense_h_to_4h"
ROWS = r"(o|out|down)_proj|dense|fc2|dense_4h_to_h"
FUSED = "qkv_proj", "gate_up_proj"


def generic_recipe(
    model: Any, job: Job, ffn_block: int | None, allows: Callable[[str], bool] = bool
) -> Recipe:
    """Split all that has a known structure, if `allows` says so of the name of its class."""
    path = blocks_path(model)
    recipe = vocabulary_recipe(model, job, path)
    recipe.replicated.append("")
    config = model.config.get_text_config()
    plan = getattr(config, "base_model_tp_plan", None) or {}
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def visit(path: str, module: nn.Module, turn: int) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            own = f"{path}.{name}"
            inner = dict(visit(own, child, turn))
            is_shared = any(uses[parameter] > 1 for parameter in child.parameters())
            if inner or is_shared or not allows(type(child).__name__):
                yield from inner.items()
            elif split := _split(child, own, plan, job, ffn_block, turn):
                yield own, split

    # Layers that read an earlier one's keys must have its heads.
    takes_turns = not getattr(config, "num_kv_shared_layers", 0)
    for index, (name, block) in enumerate(model.get_submodule(path).named_children()):
        recipe.sharded.update(visit(f"{path}.{name}", block, index * takes_turns))
    return recipe


def blocks_path(model: Any) -> str:
    """Find the list of the text model's blocks."""
    has_others = model.config.get_text_config() is not model.config
    inside = set((model.get_decoder() if has_others else model).modules())
    lists = {
        path: sum(each.numel() for each in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and module in inside
    }
    if not lists:
        raise ValueError("it has no list of blocks")
    return max(lists, key=lists.__getitem__)


def _split(
    plain: Any, path: str, plan: Mapping[str, str], job: Job, ffn_block: int | None, turn: int
) -> nn.Module | None:
    if has_interface(plain):
        return InterfaceExperts(plain, job, turn)
    if _style(f"{path}.gate_up_proj", plan) == "packed_rowwise":
        return DenseExperts.by_expert(plain, job, turn)
    if type(plain).__name__.endswith("GatedDeltaNet") and hasattr(plain, "in_proj_qkvz") | hasattr(
        plain, "in_proj_qkv"
    ):
        return split_delta_net(plain, job, turn)
    linears = {name: each for name, each in plain.named_children() if type(each) is nn.Linear}
    styles = {name: _style(f"{path}.{name}", plan) for name in linears}
    columns = [name for name in linears if styles[name] == "colwise" or name in FUSED]
    rows = [name for name in linears if styles[name].startswith("rowwise")]
    is_gathered = any(styles[name].startswith("colwise_") for name in linears.keys() - columns)
    if not columns or len(rows) != 1 or is_gathered:
        return None
    if uses_interface(plain):
        return split_attention(plain, columns, rows[0], job, turn)
    ffn = ffn_axis(linears[rows[0]].in_features, turn, ffn_block)
    widths = {name: linears[name].out_features for name in columns}
    is_attention = any(re.match(r"q|k_|v_", name) for name in linears)
    if is_attention or not {*widths.values()} <= {ffn.size, 2 * ffn.size}:
        return None
    axes = {name: (ffn,) * (width // ffn.size) for name, width in widths.items()}
    return Split.between(plain, job, axes, (rows[0], ffn))


def _style(path: str, plan: Mapping[str, str]) -> str:
    for pattern, style in plan.items():
        if fnmatchcase(f".{path}", f"*.{pattern}"):
            return style.removeprefix("unit_")
    name = path.rpartition(".")[2]
    return (
        "colwise" if re.fullmatch(COLUMNS, name) else "rowwise" if re.fullmatch(ROWS, name) else ""
    )
