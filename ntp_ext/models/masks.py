"""Choosing on the host which mask attention needs, if any.

transformers would ask the device whether a batch is padded or packed, and takes any padding for a
reason to build a dense mask. It finds its mask function by the config's `_attn_implementation`, so
for the length of a call that names the function for this kind of batch. For packed rows, that
returns a `Packing` in place of a mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm.transfers import on_host
from ntp_ext.layers.attention import AttentionCore
from ntp_ext.layers.loss import IGNORED
from ntp_ext.layers.packing import Packing, can_flex

STOCK, CAUSAL, PADDED, PACKED = "sdpa", "ntp_ext_causal", "ntp_ext_padded", "ntp_ext_packed"
ROWS = "_ntp_ext_rows"  # of a config, during a call: where rows start, and whether flex runs


def take_over_masks(model: Any, blocks: Sequence[nn.Module], packs: bool | None) -> None:
    """Choose the mask at each call of a model whose attention is all causal and all ours.

    Args:
        packs: Whether it keeps packed rows apart in the usual way, or None if that is not known.
    """
    from transformers import AttentionMaskInterface

    model._keeps_rows_apart = packs
    attentions = [[m for m in b.modules() if isinstance(m, AttentionCore)] for b in blocks]
    is_ours = all(attentions) and model.config.get_text_config() is model.config
    model.config._attn_implementation = STOCK if is_ours or model._supports_sdpa else "eager"
    is_causal = is_ours and all(m.causal for each in attentions for m in each)
    if not is_causal or not getattr(model.config, "is_causal", True):
        return
    for name, function in (CAUSAL, _causal), (PADDED, _padded), (PACKED, _packed):
        AttentionMaskInterface.register(name, function)
    chooser = _Chooser(model, [each for some in attentions for each in some], bool(packs))
    model.register_forward_pre_hook(chooser.note_targets, with_kwargs=True)
    model.base_model.register_forward_pre_hook(chooser.choose, with_kwargs=True)
    model.base_model.register_forward_hook(chooser.reset, always_call=True)


def keeps_rows_apart(model: nn.Module) -> bool | None:
    """Tell whether a model treats rows that `position_ids` mark as separate samples, if known."""
    known = {vars(each).get("_keeps_rows_apart") for each in model.modules()} - {None}
    return all(known) if known else None


class _Chooser:
    """Picks the base model's mask for each call, from labels that only the whole model gets."""

    def __init__(self, model: Any, attentions: list[AttentionCore], knows_packing: bool) -> None:
        self._model, self._config, self._attentions = model, model.config, attentions
        self._knows_packing = knows_packing
        self._positional = list(signature(model.forward).parameters)
        self._call: dict[str, Any] = {}

    def note_targets(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._call = dict(zip(self._positional, args, strict=False)) | kwargs

    def choose(self, base: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kind, mask = self._kind_and_mask(args, kwargs)
        _select(base.config, kind)
        return args, kwargs if mask is None else kwargs | {"attention_mask": mask}

    def reset(self, base: Any, *_: Any) -> None:
        self._call = {}
        vars(base.config).pop(ROWS, None)
        _select(base.config, STOCK)

    def _kind_and_mask(self, args: Any, kwargs: dict[str, Any]) -> tuple[str, Tensor | None]:
        """Choose a mask function, and any mask that stops transformers from looking for packing."""
        tokens = args[0] if args else kwargs.get("input_ids")
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if (embeddings := kwargs.get("inputs_embeds")) is not None:
            tokens = embeddings[..., 0]
        if torch.compiler.is_compiling() or len(args) > 1 or tokens is None or tokens.dim() != 2:
            return STOCK, None
        if mask is not None and getattr(mask, "shape", None) != tokens.shape:
            return STOCK, None
        if mask is not None and self._needs(on_host(mask).bool()):
            return PADDED, None
        starts = torch.zeros(tokens.shape, dtype=torch.bool, device="cpu")
        if mask is None and positions is not None:
            starts = sequence_starts(on_host(positions))
        all_real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else None
        has_flex = all(
            can_flex(tokens.device, each.heads.dim, each.dropout * each.training)
            for each in self._attentions
        )
        if self._knows_packing and (starts.any() or (has_flex and self._is_dense(tokens.shape[1]))):
            vars(self._config)[ROWS] = starts.expand(tokens.shape), has_flex
            return PACKED, all_real
        return (STOCK, None) if starts.any() else (CAUSAL, all_real)

    def _is_dense(self, length: int) -> bool:
        """Tell whether SDPA would need a mask for the window, or could not cap the scores."""
        window = getattr(self._config, "sliding_window", None)
        return bool(window and length >= window) or any(m.softcap for m in self._attentions)

    def _needs(self, real: Tensor) -> bool:
        """Tell whether padding must be hidden: from a real token after it, or from the loss."""
        if real.all():
            return False
        # With no call noted, as when `forward` is called by name, the labels are unknown.
        # Whole logits are for code that may read any position.
        if not self._call or self._model.whole_logits or (real[:, 1:] > real[:, :-1]).any():
            return True
        call, ignored = self._call, self._call.get("ignore_index", IGNORED)
        if call.get("shift_labels") is not None:
            has_target = on_host(call["shift_labels"]) != ignored
        elif call.get("labels") is not None:
            has_target = F.pad(on_host(call["labels"])[..., 1:] != ignored, (0, 1))
        else:
            return False
        return has_target.shape != real.shape or bool((has_target & ~real).any())


def _select(config: Any, kind: str) -> None:
    if config._attn_implementation != kind:  # a compiler need not trace the setter
        config._attn_implementation = kind


def sequence_starts(positions: Tensor) -> Tensor:
    """Mark where a packed sequence follows another."""
    return F.pad(positions.diff(dim=-1) != 1, (1, 0))


def _causal(**options: Any) -> Tensor | None:
    """Return no mask but a window's, unless the model adds a pattern that may look ahead."""
    if options.get("allow_is_causal_skip"):
        options["attention_mask"] = None
    return _sdpa_mask(**options)


def _padded(**options: Any) -> Tensor | None:
    return _sdpa_mask(**options | {"allow_is_causal_skip": False})


def _packed(config: Any, device: torch.device, local_size: int | None = None, **_: Any) -> Packing:
    starts, has_flex = vars(config)[ROWS]
    return Packing.of(starts, local_size, device if has_flex else None)


def _sdpa_mask(**options: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask: Tensor | None = sdpa_mask(**options)
    return mask
