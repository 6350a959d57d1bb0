"""Turning chunks of text and of rows into tokens."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.metadata import version
from itertools import starmap, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntp_ext.data.chat import Chats
from ntp_ext.data.chunks import Chunk, Passage, Records
from ntp_ext.data.dialects import messages_of
from ntp_ext.data.rows import KINDS, Row, is_empty, kind_of, parse_row, renamed, tokenized
from ntp_ext.data.samples import outside_vocabulary
from ntp_ext.layers.loss import IGNORED

NAMED_KEYS = 12
SPLICED = (
    "the chat template drops a part of its own prompt once that is answered, so each answer is "
    "learnt after the prompt as it is served"
)
JOINED = "the model has no chat template, so each completion is learnt right after its prompt"

Sample = tuple[list[int], list[int]]


@dataclass
class Tally:
    """Counts what did not become tokens as it stood.

    Attributes:
        ignored: The keys that each kind of row has not used, in the order met.
        mapped: The user's columns that some row has had.
    """

    cut: int = 0
    unlearnt: int = 0
    skipped_lines: int = 0
    ignored: dict[tuple[str, str], None] = field(default_factory=dict)
    message_keys: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)
    remarks: set[str] = field(default_factory=set)
    turn_ends: set[int] = field(default_factory=set)

    def add(self, other: Tally) -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(self, name, own + value if isinstance(own, int) else own | value)

    def notes(self) -> list[str]:
        notes = [
            f'"{kind}" is used, and {_named(keys)} ignored'
            for kind in KINDS
            if (keys := [key for used, key in self.ignored if used == kind])
        ]
        if self.message_keys:
            notes.append(f"in messages, {_named(sorted(self.message_keys))} ignored")
        if self.unlearnt:
            notes.append(f"left out {self.unlearnt:,} of the rows, with no message to learn")
        if self.skipped_lines:
            notes.append(f"left out {self.skipped_lines:,} of the lines, as titles or headers")
        return notes + sorted(self.remarks)


class Encoded(NamedTuple):
    """Holds a chunk's tokens. A passage's have no `lengths`, as samples span passages."""

    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]
    lengths: list[int] | None
    tally: Tally
    ends_text: bool = False


@dataclass(frozen=True)
class Encoder:
    """Tokenizes a chunk, in any process. Its attributes are those of `SampleReader`."""

    tokenizer: Any
    vocabulary: int
    length: int
    rules: int
    columns: Mapping[str, str]

    def __call__(self, chunk: Chunk) -> Encoded:
        return self._passage(chunk) if isinstance(chunk, Passage) else self._records(chunk)

    def identity(self) -> list[object]:
        """List all that the tokens depend on, beside the data."""
        facts: list[object] = [self.vocabulary, self.length, self.rules, dict(self.columns)]
        if (tokenizer := self.tokenizer) is None:
            return facts
        tokenizer("a")  # a first call turns off the truncation and padding that it was saved with
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            content = backend.to_str()
        else:
            content = repr((sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs))
        names = "chat_template", "special_tokens_map", "split_special_tokens"
        facts += [type(tokenizer).__name__, *(getattr(tokenizer, name, None) for name in names)]
        return [*facts, sha256(content.encode()).hexdigest(), version("transformers")]

    def _passage(self, passage: Passage) -> Encoded:
        try:
            ids = self._encode(passage.text, passage.is_first, passage.is_last)
        except ValueError as error:
            raise ValueError(f"{passage.source}: {error}") from None
        if max(ids, default=0) >= self.vocabulary:
            at = next(i for i, token in enumerate(ids) if token >= self.vocabulary)
            line = passage.line + self.tokenizer.decode(ids[:at]).count("\n")
            raise self._stray(ids[at], f"{passage.source}, line {line}")
        tokens = np.array(ids, np.int32)
        return Encoded(tokens, tokens, None, Tally(), passage.is_last)

    def _records(self, records: Records) -> Encoded:
        """Make a sample for each row, or several or none for some conversations."""
        tokens, labels, lengths = list[int](), list[int](), []
        chats, tally = Chats(self.tokenizer, self.rules), Tally(skipped_lines=records.skipped)
        for number, row in records.rows:
            where = f"{records.source}, {records.unit} {number}"
            try:
                is_raw = records.unit == "line" and isinstance(row, str)
                kind, samples = self._row(parse_row(row) if is_raw else row, chats, tally)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from error
            tally.unlearnt += not samples
            for ids, targets in samples:
                self._check(ids, targets, where)
                tally.cut += len(ids) > self.length
                if kind not in ("input_ids", "text") and max(targets[: self.length]) == IGNORED:
                    continue  # the prompt alone fills the sample
                tokens += ids[: self.length]
                labels += targets[: self.length]
                lengths.append(min(len(ids), self.length))
        tally.message_keys, tally.turn_ends = chats.ignored, set(chats.turn_ends())
        tally.remarks |= {SPLICED} if chats.is_spliced else set()
        return Encoded(np.array(tokens, np.int32), np.array(labels, np.int32), lengths, tally)

    def _row(self, given: object, chats: Chats, tally: Tally) -> tuple[str, list[Sample]]:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object for each row")
        row = renamed(given, self.columns)
        kind = kind_of(row, self.rules > 1, self.columns)
        tally.mapped.update(name for name in self.columns.values() if name in given)
        tally.ignored |= {
            (kind, k): None for k in row if k not in KINDS[kind] and not is_empty(row[k])
        }
        if kind == "input_ids":
            return kind, [tokenized(row, loss_masks=self.rules > 1)]
        if kind == "text":
            return kind, [(ids := self._document(row["text"]), ids)]
        messages = messages_of(row, kind)
        if kind == "prompt" and self._is_plain(row):
            tally.remarks.add(JOINED)
            return kind, [] if is_empty(row["completion"]) else [self._completed(row)]
        return kind, chats.samples(row | {"messages": messages})

    def _is_plain(self, row: Row) -> bool:
        """Tell whether a prompt and its completion are just two texts, for a base model."""
        if getattr(self.tokenizer, "chat_template", None):
            return False
        others = KINDS["prompt"] - {"prompt", "completion"}
        are_texts = not any(isinstance(row[key], list) for key in ("prompt", "completion"))
        return are_texts and all(is_empty(row.get(key)) for key in others)

    def _completed(self, row: Row) -> Sample:
        ids = self._document(row["prompt"] + row["completion"])
        # A token that spans both is learnt.
        pairs = zip(ids, self._encode(row["prompt"], last=False), strict=False)
        context = sum(1 for _ in takewhile(bool, starmap(operator.eq, pairs)))
        return ids, [IGNORED] * context + ids[context:]

    def _document(self, text: str) -> list[int]:
        ids, end = self._encode(text), self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end] and not self._ends_with(text, end):
            ids.append(end)
        return ids

    def _check(self, ids: list[int], labels: list[int], where: str) -> None:
        if not ids:
            raise ValueError(f"{where}: the sample has no tokens")
        for tokens in ids, [] if labels is ids else [each for each in labels if each != IGNORED]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
                raise self._stray(next(t for t in tokens if not 0 <= t < self.vocabulary), where)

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


def _named(keys: Iterable[str]) -> str:
    names = [json.dumps(key, ensure_ascii=False) for key in keys]
    more = f" and {len(names) - NAMED_KEYS:,} more" * (len(names) > NAMED_KEYS)
    return ", ".join(names[:NAMED_KEYS]) + more
