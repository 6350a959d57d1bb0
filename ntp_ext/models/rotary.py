"""Rotary embeddings whose frequencies depend on length: `dynamic` and `longrope`.

transformers picks them by the furthest position in a forward pass, padding included, and `dynamic`
remembers earlier passes. Here each sequence has those of its own length, found on the device.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.models.masks import sequence_starts


def depends_on_length(rope: object) -> bool:
    """Tell whether a rope's frequencies depend on length, from its type or its parameters."""
    if isinstance(rope, Mapping):
        return any(map(depends_on_length, rope.values()))
    return rope in ("dynamic", "longrope")


def take_over_rotary(model: Any, blocks: Sequence[nn.Module]) -> None:
    """Make length-dependent ropes treat each sequence alone. Call it before `take_over_masks`."""
    base, in_blocks = model.base_model, {module for block in blocks for module in block.modules()}
    for path, module in model.named_modules():
        if not depends_on_length(getattr(module, "rope_type", None)):
            continue
        # A block may run again in backward, when the call's mask is gone.
        is_usual = isinstance(module.rope_type, str) and module not in in_blocks
        if is_usual and (rotary := _Rotary(module, base)).is_faithful():
            vars(module)["forward"] = rotary
            base.register_forward_pre_hook(rotary.note_call, with_kwargs=True)
            base.register_forward_hook(rotary.forget_call, always_call=True)
        else:
            warnings.warn(
                f"{path} is an unusual rotary embedding that depends on length, so past the "
                "model's original context a sample's result depends on the other samples",
                stacklevel=3,
            )


class _Rotary:
    """Takes the place of a rotary embedding's `forward`, which is not told of padding."""

    def __init__(self, module: Any, base: Any) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        self._module, config = module, module.config
        self._positional = list(signature(base.forward).parameters)
        self._call: dict[str, Any] = {}
        self._context, self._long = config.max_position_embeddings, None
        if module.rope_type == "longrope":
            self._context = config.rope_parameters["original_max_position_embeddings"]
            long, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=self._context + 1)
            self._long = long.to(module.inv_freq.device)

    def __call__(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._tables(position_ids, self._lengths(position_ids), x.dtype)

    def note_call(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._call = dict(zip(self._positional, args, strict=False)) | kwargs

    def forget_call(self, *_: Any) -> None:
        self._call = {}

    def is_faithful(self) -> bool:
        """Tell whether our tables match the module's own, which another family's need not."""
        module, like = deepcopy(self._module), self._module.inv_freq.float()
        for length in 2, 2 * self._context:  # the short one first makes it forget earlier calls
            positions = torch.tensor([[1, length - 1]], device=like.device)
            ours = self._tables(positions, positions[:, 1:] + 1, like.dtype)
            for own, plain in zip(ours, module(like, positions), strict=False):
                if own.shape != plain.shape or not own[:, 0].allclose(plain[:, 0]):
                    return False
        return True

    def _lengths(self, positions: Tensor) -> Tensor:
        """Return the sequence length of each row, or of each token if sequences may be packed."""
        mask = self._call.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            sequence = sequence_starts(positions).cumsum(-1)
            ends = torch.zeros_like(positions).scatter_reduce(-1, sequence, positions + 1, "amax")
            return ends.gather(-1, sequence)
        if self._call.get("position_ids") is None:  # then padding on the left has positions too
            positions = positions - (mask.cumsum(-1) == 0).sum(-1, keepdim=True)
        return torch.where(mask != 0, positions + 1, 0).amax(-1, keepdim=True)

    def _tables(
        self, positions: Tensor, lengths: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        module, lengths = self._module, lengths.unsqueeze(-1)
        long = self._stretched(lengths) if self._long is None else self._long
        frequencies = torch.where(lengths > self._context, long, module.original_inv_freq.float())
        angles = (positions.unsqueeze(-1) * frequencies).tile(2)
        scale = module.attention_scaling
        return (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)

    def _stretched(self, lengths: Tensor) -> Tensor:
        """Return the frequencies of dynamic NTK scaling, whose base grows with the sequence."""
        rope, dim = self._module.config.rope_parameters, 2 * len(self._module.inv_freq)
        growth = rope["factor"] * lengths / self._context - (rope["factor"] - 1)
        base = rope["rope_theta"] * growth ** (dim / (dim - 2))
        return 1 / base ** (torch.arange(0, dim, 2, device=lengths.device) / dim)
