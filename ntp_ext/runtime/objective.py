"""The Trainer's default objective: next-token prediction with a transformers model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ntp_ext.layers.loss import IGNORED

Batch = Mapping[str, Tensor]


def causal_lm_loss(model: Any, batch: Batch) -> Tensor:
    loss: Tensor = model(**{**batch, "labels": _labels(batch)}, num_items_in_batch=1).loss
    return loss


def count_targets(vocabulary: int, batch: Batch) -> int:
    """Every rank sees the global batch, so all refuse a bad token, and not just its replica."""
    if "input_ids" not in batch:
        raise ValueError(f"the batch needs input_ids, and has only {list(batch)}")
    tokens, labels = batch["input_ids"], _labels(batch)
    if tokens.dim() != 2 or labels.shape != tokens.shape:
        raise ValueError(
            "input_ids and labels must both be [samples, length], "
            f"not {tuple(tokens.shape)} and {tuple(labels.shape)}"
        )
    targets = batch.get("shift_labels", labels[:, 1:])
    for name, ids in ("input_ids", tokens), ("labels", targets.where(targets != IGNORED, 0)):
        for sample, position in ((ids < 0) | (ids >= vocabulary)).nonzero()[:1].tolist():
            raise ValueError(
                f"sample {sample} has {int(ids[sample, position])} in its {name}, "
                f"outside the vocabulary of {vocabulary}"
            )
    return int((targets != IGNORED).sum())


def _labels(batch: Batch) -> Tensor:
    if "labels" in batch:
        return batch["labels"]
    tokens, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is None:
        return tokens
    if mask.shape != tokens.shape:
        raise ValueError("a batch whose attention_mask is not [samples, length] needs labels")
    # Padding is no target, and neither is the first token after it.
    return tokens.masked_fill((mask == 0) | (mask.roll(1, dims=-1) == 0), IGNORED)
