"""Samples from text and JSON Lines, and global batches from samples."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ntp_ext.layers.loss import IGNORED
from ntp_ext.runtime.textfile import read_text

Tokens = NDArray[np.int32]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WIDTH_STEP = 64  # batches come in few widths, as cuDNN plans its attention anew for each
PIECE = 1 << 20  # characters tokenized at a time: a tokenizer needs many times its input's memory


@dataclass(frozen=True)
class Samples:
    """Sample `i` is `tokens[starts[i] : starts[i + 1]]`. `cut` counts those that were too long."""

    tokens: Tokens
    labels: Tokens
    starts: NDArray[np.int64]
    cut: int = 0

    def __len__(self) -> int:
        return len(self.starts) - 1

    def batches(
        self, size: int, seed: int | None, start: int = 0
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Global batches from `start` on, shuffled anew for each pass unless `seed` is None."""
        first_lap, offset = divmod(start * size, len(self))
        order = (
            index
            for lap in count(first_lap)
            for index in (
                range(len(self))
                if seed is None
                else np.random.default_rng([seed, lap]).permutation(len(self))
            )[offset if lap == first_lap else 0 :]
        )
        longest = int(np.diff(self.starts).max())
        while True:
            spans = [slice(*self.starts[index : index + 2]) for index in islice(order, size)]
            needed = max(span.stop - span.start for span in spans)
            width = min(-(-needed // WIDTH_STEP) * WIDTH_STEP, longest)
            # Padding on the right needs no mask, as no real token attends to it.
            tokens, labels = np.zeros((size, width), np.int64), np.full((size, width), IGNORED)
            for row, span in enumerate(spans):
                tokens[row, : span.stop - span.start] = self.tokens[span]
                labels[row, : span.stop - span.start] = self.labels[span]
            yield {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}


@dataclass(frozen=True)
class SampleReader:
    """Makes samples of up to `length` tokens. `tokenizer` is None for a model that has none."""

    tokenizer: Any
    vocabulary: int
    length: int

    def read(self, path: Path) -> Samples:
        text = read_text(path)
        if path.suffix.lower() in JSON_SUFFIXES or _starts_with_json_row(text):
            return self.from_rows(text, str(path))
        return self.from_text(text, str(path))

    def from_text(self, text: str, source: str) -> Samples:
        """One stream of tokens, cut into samples."""
        text = text.lstrip("\n").rstrip() + "\n"
        if text.isspace():
            raise ValueError(f"{source} has no text")
        pieces, start = [], 0
        while start < len(text):
            stop = text.find("\n", start + PIECE, start + 2 * PIECE) + 1 or start + 2 * PIECE
            ids = self._encode(text[start:stop], source, special=start == 0)
            if max(ids, default=0) >= self.vocabulary:
                raise self._stray_token(text, start, stop, source)
            pieces.append(np.array(ids, dtype=np.int32))
            start = stop
        tokens = np.concatenate(pieces)
        if len(tokens) < 2:
            raise ValueError(f"{source} has too little text: it takes two tokens to predict one")
        # A single token left over joins no sample, as it would have nothing to predict.
        starts = np.arange(0, len(tokens) - 1, self.length)
        return Samples(
            tokens, tokens, np.append(starts, min(starts[-1] + self.length, len(tokens)))
        )

    def from_rows(self, text: str, source: str) -> Samples:
        """One sample for each line that is not blank."""
        tokens, labels, cut = [], [], 0
        # Not `splitlines`, which also splits at characters that JSON allows inside a string.
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                ids, targets = self._row(line, f"{source}, line {number}")
                cut += len(ids) > self.length
                tokens.append(np.array(ids[: self.length], dtype=np.int32))
                labels.append(np.array(targets[: self.length], dtype=np.int32))
        if not tokens:
            raise ValueError(f"{source} has no rows")
        if all((row[1:] == IGNORED).all() for row in labels):
            raise ValueError(f"{source} has no token to predict in a row's first {self.length}")
        starts = np.cumsum([0, *map(len, tokens)])
        return Samples(np.concatenate(tokens), np.concatenate(labels), starts, cut)

    def _row(self, line: str, where: str) -> tuple[list[int], list[int]]:
        try:
            row = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{where}: not JSON ({cause}). Put one object on each line") from None
        if not isinstance(row, dict):
            raise ValueError(f"{where}: expected one JSON object on each line")
        if row.get("input_ids") is not None:
            ids = _integers(row, "input_ids", where)
            labels = ids if row.get("labels") is None else _integers(row, "labels", where)
            if row.get("attention_mask") is not None:
                mask = _integers(row, "attention_mask", where)
                ids, labels = (
                    [v for v, m in zip(x, mask, strict=True) if m] for x in (ids, labels)
                )
        elif isinstance(row.get("text"), str):
            ids = labels = self._document(row["text"], where)
        else:
            raise ValueError(f'{where}: expected "input_ids" or a string "text", found {list(row)}')
        if not ids:
            raise ValueError(f"{where}: the sample has no tokens")
        for token in (*ids, *(label for label in labels if label != IGNORED)):
            if not 0 <= token < self.vocabulary:
                raise self._outside(token, where)
        return ids, labels

    def _document(self, text: str, where: str) -> list[int]:
        ids, end = self._encode(text, where, special=True), self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _encode(self, text: str, where: str, special: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"{where}: the model has no tokenizer, so it needs rows of input_ids")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{where}: the text has half of a surrogate pair") from None
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _stray_token(self, text: str, start: int, stop: int, source: str) -> ValueError:
        ids = self._encode(text[start:stop], source, special=start == 0)
        index = next(i for i, token in enumerate(ids) if token >= self.vocabulary)
        line = 1 + text.count("\n", 0, start) + self.tokenizer.decode(ids[:index]).count("\n")
        return self._outside(ids[index], f"{source}, line {line}")

    def _outside(self, token: int, where: str) -> ValueError:
        return ValueError(f"{where}: token {token} is outside the vocabulary of {self.vocabulary}")


def _integers(row: dict[str, Any], key: str, where: str) -> list[int]:
    values = row[key]
    # Tables hold a column of integers as floats as soon as it has a gap.
    if not isinstance(values, list) or not all(
        type(value) is int or (type(value) is float and value.is_integer()) for value in values
    ):
        raise ValueError(f'{where}: "{key}" must be a list of integers')
    if len(values) != len(row["input_ids"]):
        raise ValueError(f'{where}: {len(values)} "{key}" for {len(row["input_ids"])} "input_ids"')
    return [int(value) for value in values]


def _starts_with_json_row(text: str) -> bool:
    """Rows under another suffix would otherwise be learnt as text, braces and all."""
    first = text[:PIECE].lstrip().partition("\n")[0]
    try:
        return isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False
