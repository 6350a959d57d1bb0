"""Packing a program's own padded batches."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from ntp_ext.data.batch import digest
from ntp_ext.data.ragged import Ints, Ragged, Sample
from ntp_ext.layers.loss import IGNORED

KEYS = {"input_ids", "attention_mask", "labels"}


def pack(batch: Mapping[str, Tensor]) -> Ragged:
    """Mark a global batch to be shared out by its rows' lengths, and run without its padding.

    Each micro-batch is then one sequence of `input_ids`, `labels` and `position_ids`. A `count_fn`
    still gets padded rows.

    Args:
        batch: `input_ids`, an `attention_mask` and optionally `labels`, all `[samples, length]`.
    """
    if not KEYS - {"labels"} <= set(batch) <= KEYS:
        raise ValueError(
            f"pack takes input_ids, an attention_mask and optionally labels, not {list(batch)}"
        )
    own = {name: tensor.to("cpu", copy=True) for name, tensor in batch.items()}
    if (
        len(shapes := {tuple(each.shape) for each in own.values()}) > 1
        or own["input_ids"].dim() != 2
    ):
        raise ValueError(f"pack takes tensors that are all [samples, length], not {shapes}")
    real = own["attention_mask"] != 0
    for sample in (~real.any(1)).nonzero()[:1, 0].tolist():
        raise ValueError(f"sample {sample} is all padding")
    # Padding is no target, and neither is a row's first token.
    is_target = real & (real.cumsum(1) > 1)
    own["labels"] = own.get("labels", own["input_ids"]).masked_fill(~is_target, IGNORED)
    lengths, targets = real.sum(1).numpy(), (own["labels"] != IGNORED).sum(1).numpy()
    return Ragged(
        *(partial(_unpadded, own), np.arange(len(real)), lengths, targets),
        *(digest(dict(batch)), real.shape[1]),
        is_packed=True,
        origin=own,
    )


def _unpadded(batch: Mapping[str, Tensor], indices: Ints) -> list[Sample]:
    tokens, labels, mask = (
        batch[name].numpy() for name in ("input_ids", "labels", "attention_mask")
    )
    return [(tokens[row, mask[row] != 0], labels[row, mask[row] != 0]) for row in indices]
