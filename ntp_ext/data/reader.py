"""Samples from text, JSON Lines and token files."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ntp_ext.data.chat import Chats
from ntp_ext.data.mapped import MappedSamples
from ntp_ext.data.rows import KINDS, Row, is_empty, kind_of, parse_row, tokenized
from ntp_ext.data.samples import JoinedSamples, LoadedSamples, Samples, outside_vocabulary
from ntp_ext.data.tokenfile import find_tokens
from ntp_ext.layers.loss import IGNORED
from ntp_ext.textfile import TOKEN_RULES, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
COLUMNS = {*KINDS, "prompt", "completion", "instruction", "output", "question", "answer"}
PIECE = 1 << 20  # characters tokenized at a time: a tokenizer needs many times its input's memory
NAMED_KEYS = 12


@dataclass(frozen=True)
class SampleReader:
    """Makes samples of up to `length` tokens.

    Attributes:
        tokenizer: None for a model that has none.
        token_dtype: The type of the tokens in a file without a header.
        rules: The version of the rules that turn files into tokens. A run keeps its own.
    """

    tokenizer: Any
    vocabulary: int
    length: int
    token_dtype: str | None = None
    rules: int = TOKEN_RULES

    def read_all(self, paths: Sequence[Path]) -> Samples:
        """Read the samples of several files, one file after the other."""
        parts = [self.read(path) for path in (paths if self.rules > 1 else paths[-1:])]
        return parts[0] if len(parts) == 1 else JoinedSamples(parts)

    def read(self, path: Path) -> Samples:
        if file := find_tokens(path, self.token_dtype, self.vocabulary):
            return MappedSamples(file, self.vocabulary, self.length)
        text = read_text(path)
        if path.suffix.lower() in JSON_SUFFIXES or _starts_with_json_row(text):
            return self.from_rows(text, str(path))
        if self.rules > 1 and (kind := _table_kind(path, text)):
            raise ValueError(
                f"{path} is {kind}, whose punctuation and column names would be learnt too. "
                "Convert it to JSON Lines, with one row on each line"
            )
        return self.from_text(text, str(path))

    def from_text(self, text: str, source: str) -> LoadedSamples:
        """Tokenize a text as one stream, and cut it into samples."""
        text = text.lstrip("\n").rstrip() + "\n"
        if text.isspace():
            raise ValueError(f"{source} has no text")
        pieces, start = [], 0
        while start < len(text):
            stop = text.find("\n", start + PIECE, start + 2 * PIECE) + 1 or start + 2 * PIECE
            try:
                ids = self._encode(text[start:stop], start == 0, stop >= len(text))
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
            if max(ids, default=0) >= self.vocabulary:
                at = next(i for i, token in enumerate(ids) if token >= self.vocabulary)
                line = 1 + text.count("\n", 0, start) + self.tokenizer.decode(ids[:at]).count("\n")
                raise self._stray(ids[at], f"{source}, line {line}")
            pieces.append(np.array(ids, dtype=np.int32))
            start = stop
        tokens = np.concatenate(pieces)
        if len(tokens) < 2:
            raise ValueError(f"{source} has too little text: it takes two tokens to predict one")
        # A single token left over joins no sample, as it would have nothing to predict.
        starts = np.arange(0, len(tokens) - 1, self.length)
        return LoadedSamples(
            tokens, tokens, np.append(starts, min(starts[-1] + self.length, len(tokens)))
        )

    def from_rows(self, text: str, source: str) -> LoadedSamples:
        """Make a sample for each line that is not blank, or several for some conversations."""
        if not text.strip():
            raise ValueError(f"{source} has no rows")
        tokens, labels, cut, unlearnt = [], [], 0, 0
        chats, ignored = Chats(self.tokenizer, self.rules), Counter[tuple[str, str]]()
        # Not `splitlines`, which also splits at characters that JSON allows inside a string.
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            where = f"{source}, line {number}"
            try:
                row = parse_row(line)
                kind = kind_of(row, skip_empty=self.rules > 1)
                samples = chats.samples(row) if kind == "messages" else [self._sample(row, kind)]
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from error
            ignored.update((kind, k) for k in row if k not in KINDS[kind] and not is_empty(row[k]))
            unlearnt += not samples
            for ids, targets in samples:
                self._check(ids, targets, where)
                cut += len(ids) > self.length
                if kind == "messages" and max(targets[: self.length]) == IGNORED:
                    continue  # the prompt alone fills the sample
                tokens.append(np.array(ids[: self.length], dtype=np.int32))
                labels.append(np.array(targets[: self.length], dtype=np.int32))
        if all((row[1:] == IGNORED).all() for row in labels):
            raise ValueError(f"{source} has no token to predict in a row's first {self.length}")
        notes = _ignored_keys(ignored, sorted(chats.ignored))
        notes += [f"left out {unlearnt:,} of the rows, with no message to learn"] * bool(unlearnt)
        return LoadedSamples(
            np.concatenate(tokens),
            np.concatenate(labels),
            np.cumsum([0, *map(len, tokens)]),
            cut,
            tuple(f"{source}: {note}" for note in notes),
            chats.turn_ends(),
        )

    def _sample(self, row: Row, kind: str) -> tuple[list[int], list[int]]:
        if kind == "input_ids":
            return tokenized(row, loss_masks=self.rules > 1)
        ids, end = self._encode(row["text"]), self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end] and not self._ends_with(row["text"], end):
            ids.append(end)
        return ids, ids

    def _check(self, ids: list[int], labels: list[int], where: str) -> None:
        if not ids:
            raise ValueError(f"{where}: the sample has no tokens")
        for token in (*ids, *(label for label in labels if label != IGNORED)):
            if not 0 <= token < self.vocabulary:
                raise self._stray(token, where)

    def _stray(self, token: int, where: str) -> ValueError:
        error = outside_vocabulary(token, self.vocabulary, where)
        if self.tokenizer is None or not 0 <= token < (size := len(self.tokenizer)):
            return error
        return ValueError(
            f"{error}. The tokenizer has {self.tokenizer.convert_ids_to_tokens(token)!r} there, "
            f"so resize the model with resize_token_embeddings({size}), and save it again"
        )

    def _encode(self, text: str, first: bool = True, last: bool = True) -> list[int]:
        """Tokenize a piece of a document, with the special tokens that its ends still lack."""
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer, so it needs rows of input_ids")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text has half of a surrogate pair") from None
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        start, stop = [*added, 0].index(0), len(ids) - [*reversed(added), 0].index(0)
        before, own, after = ids[:start], ids[start:stop], ids[max(start, stop) :]
        if self.rules == 1:
            last = first
        elif before and text.lstrip().startswith(self.tokenizer.convert_ids_to_tokens(before[0])):
            first = False
        if after and self._ends_with(text, after[-1]):
            last = False
        return [*before * first, *own, *after * last]

    def _ends_with(self, text: str, token: int) -> bool:
        name = self.tokenizer.convert_ids_to_tokens(token)
        return self.rules > 1 and text.rstrip().endswith(name)


def _ignored_keys(of_rows: Counter[tuple[str, str]], of_messages: list[str]) -> list[str]:
    def named(keys: list[str]) -> str:
        more = f" and {len(keys) - NAMED_KEYS:,} more" * (len(keys) > NAMED_KEYS)
        return ", ".join(json.dumps(key, ensure_ascii=False) for key in keys[:NAMED_KEYS]) + more

    notes = [
        f'"{kind}" is used, and {named(keys)} ignored'
        for kind in KINDS
        if (keys := [key for used, key in of_rows if used == kind])
    ]
    return notes + [f"in messages, {named(of_messages)} ignored"] * bool(of_messages)


def _starts_with_json_row(text: str) -> bool:
    """Tell whether a text is JSON Lines under another suffix, whose braces would be learnt."""
    first = text[:PIECE].lstrip().partition("\n")[0]
    try:
        return isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def _table_kind(path: Path, text: str) -> str | None:
    """Name the format of a file that holds rows in a form which is not read."""
    head = text[:PIECE].lstrip()
    names = {name.strip('" ').lower() for name in re.split("[,;\t|]", head.partition("\n")[0])}
    is_header = len(names) > 1 and all(re.fullmatch(r"\w*", name) for name in names)
    if path.suffix.lower() in TABLE_SUFFIXES or (is_header and names & COLUMNS):
        return "a table"
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(head.removeprefix("[").lstrip())
        if isinstance(first, dict) and first:
            return "JSON"
    return None
