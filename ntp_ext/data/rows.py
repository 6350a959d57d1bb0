"""A row of JSON Lines: which of its columns is trained on, and which tokens of it are learnt."""

from __future__ import annotations

import json
from typing import Any

from ntp_ext.layers.loss import IGNORED

Row = dict[str, Any]

# A token is learnt unless one of these says 0, as transformers, TRL and Megatron spell it.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
# A row that was prepared in stages has several kinds, and the last stage counts.
KINDS = {
    "input_ids": {"input_ids", "labels", "attention_mask", *LOSS_MASKS},
    "text": {"text"},
    "messages": {"messages", "tools", "documents", "chat_template_kwargs"},
}


def parse_row(line: str) -> Row:
    try:
        row = json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"not JSON ({cause}). Put one object on each line") from None
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object on each line")
    return row


def is_empty(value: object) -> bool:
    """Tell whether a value is None, blank or NaN, as merged tables fill unused columns."""
    blank = isinstance(value, str) and not value.strip()
    return blank or value in (None, [], {}) or value != value


def kind_of(row: Row, skip_empty: bool) -> str:
    """Name the column that is trained on."""
    kinds = [kind for kind in KINDS if row.get(kind) is not None]
    kinds = [kind for kind in kinds if kind != "text" or isinstance(row[kind], str)]
    if not kinds:
        raise ValueError(
            f'expected "input_ids" or a string "text" or "messages", found {list(row)}'
        )
    return next((kind for kind in kinds if not (skip_empty and is_empty(row[kind]))), kinds[0])


def tokenized(row: Row, loss_masks: bool) -> tuple[list[int], list[int]]:
    ids = _integers(row, "input_ids")
    labels = ids if is_empty(row.get("labels")) else _integers(row, "labels")
    for key in LOSS_MASKS if loss_masks else ():
        if not is_empty(row.get(key)):
            labels = [v if m else IGNORED for v, m in zip(labels, _mask(row, key), strict=True)]
    if not is_empty(row.get("attention_mask")):
        mask = _integers(row, "attention_mask")
        ids, labels = ([v for v, m in zip(x, mask, strict=True) if m] for x in (ids, labels))
    return ids, labels


def _mask(row: Row, key: str) -> list[int]:
    mask = row[key]
    if not isinstance(mask, list) or any(value not in (0, 1) for value in mask):
        raise ValueError(f'"{key}" must be a list of 0 and 1')
    return _integers(row | {key: list(map(int, mask))}, key)


def _integers(row: Row, key: str) -> list[int]:
    values = row[key]
    # Tables hold a column of integers as floats as soon as it has a gap.
    if not isinstance(values, list) or not all(
        type(value) is int or (type(value) is float and value.is_integer()) for value in values
    ):
        raise ValueError(f'"{key}" must be a list of integers')
    if len(values) != len(row["input_ids"]):
        raise ValueError(f'{len(values)} "{key}" for {len(row["input_ids"])} "input_ids"')
    return [int(value) for value in values]
