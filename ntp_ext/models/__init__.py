"""Sharding transformers models. Importing this does not import transformers."""

from ntp_ext.models.convert import needs_mask, parallelize, self_check
from ntp_ext.models.llama import RotaryAttention
from ntp_ext.models.pretrained import from_pretrained
from ntp_ext.models.recipe import Recipe, ffn_axis, vocabulary_recipe

__all__ = [
    "Recipe",
    "RotaryAttention",
    "ffn_axis",
    "from_pretrained",
    "needs_mask",
    "parallelize",
    "self_check",
    "vocabulary_recipe",
]
