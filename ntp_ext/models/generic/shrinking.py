"""A small config that runs the code of a large one. Fields are known by their usual names."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from math import gcd
from typing import Any, Literal

# How far to shrink. Each takes the later ones with it, and not all configs allow the earlier.
Cut = Literal["widths", "heads", "layers"]

HEADS = 4  # which three ranks share unevenly
HEAD_DIM = 32
POSITIONS = 32  # at least, for the check's rows
VOCABULARY, ORDINARY_TOKENS = 131, range(3, 99)  # special ones go above those
LIMITS = {  # the most that a field is left at
    r"(intermediate_size|ffn_hidden_size|ffn_dim|^n_inner|^d_ff|^dff|^d_inner)(_mlp)?$": 40,
    r"(^|_)(num|n)_(local_|routed_)?experts$": 8,
    r"experts_per_tok(en)?$|^(moe_|router_)?top_?k(_experts)?$|^moe_k$|^(n|num_expert)_group$": 2,
    r"^topk_group$": 1,
    r"^(sliding_window|sliding_window_size|attention_chunk_size|window_size)$": 5,
    r"^(mamba_)?chunk_size$|^(ssm_)?state_size$|d_state$": 8,
    r"lora_rank$": 32,
}
NOISES = r"dropout|pdrop|jitter|noise|layerdrop|drop_path"
STANDARD = "num_hidden_layers", "num_attention_heads", "hidden_size"


def is_noisy(config: Any) -> bool:
    fields = config.get_text_config().to_dict().items()
    return any(re.search(NOISES, k) and isinstance(v, float) and v for k, v in fields)


def shrunken(config: Any, layers: int, cut: Cut) -> Any:
    """Make a config with so many of the text model's first layers, and no dropout."""
    small = type(config).from_dict(_fields(config, config.get_text_config(), layers, cut))
    small._attn_implementation = small._experts_implementation = "eager"
    return small


def _fields(config: Any, text: Any, layers: int, cut: Cut) -> dict[str, Any]:
    fields: dict[str, Any] = config.to_dict()
    names = [config.attribute_map.get(name, name) for name in STANDARD]
    depth, heads, hidden = [each if type(each) is int else 0 for each in map(fields.get, names)]
    scale = _Scale(names[0], layers if config is text else 1, depth, heads, hidden, cut)
    if cut == "widths" and scale.heads and scale.hidden:
        width = gcd(scale.hidden // scale.heads, fields.get("head_dim") or 0)
        scale.narrowing = gcd(width, max((fields.get("head_dim") or width) // HEAD_DIM, 1))
    for name, value in fields.items():
        part = vars(config).get(name)
        is_config = name in config.sub_configs and hasattr(part, "to_dict")
        fields[name] = _fields(part, text, layers, cut) if is_config else scale.of(name, value)
    return fields


@dataclass
class _Scale:
    """Holds a config's real sizes, and shrinks its fields so that they still fit each other."""

    depth_name: str
    layers: int
    depth: int
    heads: int
    hidden: int
    cut: Cut
    narrowing: int = 1

    def of(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):  # of options, or by layer
            kept = (key for key in value if not str(key).isdigit() or int(key) < self.layers)
            return {key: self.of(str(key), value[key]) for key in kept}
        if isinstance(value, list | tuple):
            own = value[: self.layers] if len(value) == self.depth else value
            return [self.of(name, each) for each in own]
        if isinstance(value, float) and re.search(NOISES, name):
            return 0.0
        return self._number(name, value) if type(value) is int else value

    def _number(self, name: str, value: int) -> int:
        if re.search(r"max_position_embeddings|^n_positions$", name):
            return max(value, POSITIONS)
        if "vocab_size" in name:
            return value and VOCABULARY
        if re.search(r"token_(id|index)s?$", name):
            special = range(ORDINARY_TOKENS.stop, VOCABULARY)
            return value if value < ORDINARY_TOKENS.start else special[value % len(special)]
        if name in (self.depth_name, "depth", "decoder_layers", "encoder_layers"):
            return min(value, self.layers)
        if self.cut == "layers":
            return value
        if re.search(r"(key_value|kv)_heads", name) and value < self.heads:
            return min(value, 2)
        if re.search(r"heads(_per_layer)?$|^n_head$", name):
            fewer = value * self._share
            return int(fewer) if fewer.denominator == 1 else min(value, 2 * HEADS)
        if re.search(r"head_(dim|size)$|^rotary_dim$|d_head$|^kv_channels$", name):
            return value // self.narrowing if value % (2 * self.narrowing) == 0 else value
        if limits := [most for each, most in LIMITS.items() if re.search(each, name)]:
            return min(value, *limits)
        is_width = re.search(
            r"hidden|embed_dim|d_model|n_embd|width|d_ssm|embedding_(size|dim)$", name
        )
        if is_width and self.hidden and value % self.hidden == 0 and "layers" not in name:
            per_head = self.hidden // self.heads if self.heads else HEAD_DIM
            return (
                value // self.hidden * min(self.heads or HEADS, HEADS) * per_head // self.narrowing
            )
        return value

    @property
    def _share(self) -> Fraction:
        """Give the share of the heads that stays."""
        if self.heads:
            return Fraction(min(HEADS, self.heads), self.heads)
        return Fraction(HEADS * HEAD_DIM, self.hidden or HEADS * HEAD_DIM)
