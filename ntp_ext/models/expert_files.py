"""Published files have a matrix for each expert, where a model has one tensor for all of them."""

from __future__ import annotations

import re

from torch import Tensor

# The matrices of one expert in each of a model's tensors, in order.
QWEN = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
MIXTRAL = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
PARTS = {"mixtral": MIXTRAL, "qwen2_moe": QWEN, "qwen3_moe": QWEN}
MLP, MIXTRAL_MLP = ".mlp.", ".block_sparse_moe."


def as_published(name: str, tensor: Tensor, model_type: str | None) -> dict[str, Tensor]:
    """Split a model's tensor into views by their published keys, which older readers need."""
    if model_type not in PARTS:
        return {name: tensor}
    name = name.replace(MLP, MIXTRAL_MLP) if model_type == "mixtral" else name
    path, _, attribute = name.rpartition(".")
    if not path.endswith(".experts"):
        return {name: tensor}
    parts = PARTS[model_type][attribute]
    return {
        f"{path}.{index}.{part}.weight": matrix
        for index, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def find_expert(key: str) -> tuple[str, int, int] | None:
    """Return the tensor that a key belongs to, its expert, and which of that one's matrices."""
    match = re.fullmatch(r"(.+\.experts)\.([0-9]+)\.(\w+)\.weight", key)
    for attribute, parts in (*QWEN.items(), *MIXTRAL.items()):
        if match and match[3] in parts:
            return f"{match[1]}.{attribute}", int(match[2]), parts.index(match[3])
    return None
