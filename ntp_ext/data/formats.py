"""Telling a file's format, and reading it chunk by chunk."""

from __future__ import annotations

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ntp_ext.data.chunks import Chunk, Passage, Records, in_chunks
from ntp_ext.data.rows import ANSWERS, KINDS
from ntp_ext.data.tables import arrow_chunks, arrow_format, csv_chunks
from ntp_ext.textfile import decoded

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
CSV_SUFFIXES = ".csv", ".tsv"
USUAL_COLUMNS = {*KINDS, *ANSWERS.values(), "question", "answer"}
PIECE = 1 << 20  # characters tokenized at a time: a tokenizer needs many times its input's memory
VALUE = re.compile(r"\S")


def _zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
    ".zstd": _zstd,
}


def suffix_of(path: Path) -> str:
    """Give the suffix that names a file's format, which comes before that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in UNPACKERS else path).suffix.lower()


def read_chunks(
    path: Path, columns: Mapping[str, str], rules: int
) -> Iterator[tuple[Chunk, float]]:
    """Yield a file's chunks, each with the share of the file that has been read by then."""
    try:
        if kind := arrow_format(path):
            yield from arrow_chunks(path, kind, columns)
            return
        with path.open("rb") as file:
            size = path.stat().st_size if path.is_file() else 0  # a pipe has none
            unpack = UNPACKERS.get(path.suffix.lower())
            blocks = decoded(unpack(file) if unpack else file, str(path))
            for chunk in _text_chunks(path, blocks, columns, rules):
                yield chunk, file.tell() / size if size and not file.closed else 1
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {cause}") from error


def passages(source: str, blocks: Iterable[str]) -> Iterator[Passage]:
    """Cut a text at line ends. Stored runs rely on where, as tokens do not span the cuts."""
    text, line, is_first = "", 1, True
    for block in chain(blocks, [None]):
        text = text.rstrip() + "\n" if block is None else text + block
        if is_first:
            line += len(text) - len(text := text.lstrip("\n"))
        # White space may turn out to be the end, which is dropped.
        while len(text.rstrip()) > 2 * PIECE or (text and block is None):
            stop = text.find("\n", PIECE, 2 * PIECE) + 1 or 2 * PIECE
            yield Passage(source, line, text[:stop], is_first, stop >= len(text))
            line, text, is_first = line + text.count("\n", 0, stop), text[stop:], False
    if is_first:
        raise ValueError(f"{source} has no text")


def _text_chunks(
    path: Path, blocks: Iterator[str], columns: Mapping[str, str], rules: int
) -> Iterator[Chunk]:
    source, suffix, head = str(path), suffix_of(path), ""
    while len(head) < PIECE and (block := next(blocks, None)) is not None:
        head += block
    blocks, head = chain([head], blocks), head[:PIECE].lstrip()
    first = head.partition("\n")[0]
    if _is_json_row(first):
        return _json_lines(source, blocks)
    if suffix in JSON_SUFFIXES or (rules > 1 and _is_json_document(head)):
        is_whole = first.startswith("[") or first.rstrip().endswith(("{", "[", ","))
        return _json_document(source, blocks) if is_whole else _json_lines(source, blocks)
    if rules > 1 and (suffix in CSV_SUFFIXES or _is_header(first, columns)):
        lines = (line + "\n" for batch in _lines(blocks) for line in batch)
        return csv_chunks(source, lines, columns, "\t" if suffix == ".tsv" else ",")
    return passages(source, blocks)


def _lines(blocks: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines that end in each block."""
    begun: list[str] = []
    for block in blocks:
        # Not `splitlines`, which also splits at characters that JSON allows inside a string.
        *lines, rest = block.split("\n")
        if lines:
            yield ["".join([*begun, lines[0]]), *lines[1:]]
            begun = []
        begun.append(rest)
    yield ["".join(begun)]


def _json_lines(source: str, blocks: Iterable[str]) -> Iterator[Records]:
    """Leave the lines unparsed, for the processes that tokenize them."""
    first = 1
    for lines in _lines(blocks):
        if rows := [(number, line) for number, line in enumerate(lines, first) if line.strip()]:
            yield Records(source, "line", rows)
        first += len(lines)


def _json_document(source: str, blocks: Iterable[str]) -> Iterator[Records]:
    """Read an array of rows, or rows that each span several lines."""
    text, decoder, end, rows = "".join(blocks), json.JSONDecoder(), 0, []
    while found := VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{source}, line {error.lineno}: not JSON ({error.msg})") from None
        except RecursionError:
            raise ValueError(f"{source}: not JSON (it is nested too deeply)") from None
        rows += value if isinstance(value, list) else [value]
    return in_chunks(source, "row", enumerate(rows, 1))


def _is_json_row(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_json_document(head: str) -> bool:
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(head.removeprefix("[").lstrip())
        return isinstance(first, dict) and bool(first)
    return False


def _is_header(line: str, columns: Mapping[str, str]) -> bool:
    """Tell whether a text is a table under another suffix, whose punctuation would be learnt."""
    names = {name.strip('" ').lower() for name in re.split("[,;\t|]", line)}
    known = USUAL_COLUMNS | {name.lower() for name in columns.values()}
    return len(names) > 1 and all(re.fullmatch(r"\w*", n) for n in names) and bool(names & known)
