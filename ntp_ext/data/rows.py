"""A row of data: which of its columns is trained on, and which tokens of it are learnt."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ntp_ext.layers.loss import IGNORED

Row = dict[str, Any]

# A token is learnt unless one of these says 0, as transformers, TRL and Megatron spell it.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
CHAT = {"tools", "documents", "chat_template_kwargs"}
# A row that was prepared in stages has several kinds, and the last stage counts.
KINDS = {
    "input_ids": {"input_ids", "labels", "attention_mask", *LOSS_MASKS},
    "text": {"text"},
    "messages": {"messages", *CHAT},
    "conversations": {"conversations", "system", *CHAT},
    "instruction": {"instruction", "input", "output", "system", "history", *CHAT},
    "prompt": {"prompt", "completion", "system", *CHAT},
}
ANSWERS = {"instruction": "output", "prompt": "completion"}  # without which a row is not that kind
COLUMNS = frozenset().union(*KINDS.values())


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Read each `--column NAME=YOURS`, and give the user's column for each of our names."""
    columns = {}
    for text in texts:
        name, _, theirs = text.partition("=")
        if name not in COLUMNS or not theirs or name in columns:
            raise ValueError(
                f"--column takes NAME=YOURS, with each NAME once, and not {text!r}. "
                f"The names are {', '.join(sorted(COLUMNS))}"
            )
        columns[name] = theirs
    return columns


def renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """Give the user's columns our names. The row's own columns of those names give way."""
    taken = {name: row[theirs] for name, theirs in columns.items() if theirs in row}
    return {k: v for k, v in row.items() if k not in columns.values()} | taken if taken else row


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


def kind_of(row: Row, skip_empty: bool, chosen: Mapping[str, str]) -> str:
    """Name the column that is trained on. One that the user has `chosen` comes first."""
    kinds = [k for k in KINDS if row.get(k) is not None and ANSWERS.get(k, k) in row]
    kinds = [kind for kind in kinds if kind != "text" or isinstance(row[kind], str)]
    if not kinds:
        raise no_kind(list(row))
    kinds.sort(key=lambda kind: kind not in chosen and ANSWERS.get(kind) not in chosen)
    return next((kind for kind in kinds if not (skip_empty and is_empty(row[kind]))), kinds[0])


def no_kind(found: list[str]) -> ValueError:
    return ValueError(
        'expected "input_ids" or a string "text", "messages", "conversations", "instruction" with '
        f'"output", or "prompt" with "completion", found {found[:20]}. '
        "Name yours with --column, as in --column text=body"
    )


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
    if isinstance(values, list) and float in set(map(type, values)):
        # Tables hold a column of integers as floats as soon as it has a gap.
        values = [int(v) if type(v) is float and v.is_integer() else v for v in values]
    if not isinstance(values, list) or set(map(type, values)) - {int}:
        raise ValueError(f'"{key}" must be a list of integers')
    if len(values) != len(row["input_ids"]):
        raise ValueError(f'{len(values)} "{key}" for {len(row["input_ids"])} "input_ids"')
    return values
