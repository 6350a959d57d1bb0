"""The pieces in which files are read, each of which can be tokenized by itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

CHUNK_ROWS = 1000


class Passage(NamedTuple):
    """Holds a part of a text, which begins in `line`."""

    source: str
    line: int
    text: str
    is_first: bool
    is_last: bool


class Records(NamedTuple):
    """Holds some rows with their numbers. One that is numbered by "line" may be unparsed JSON.

    Attributes:
        skipped: The lines of a table that are neither rows nor its header.
    """

    source: str
    unit: Literal["line", "row"]
    rows: Sequence[tuple[int, Any]]
    skipped: int = 0


Chunk = Passage | Records


def in_chunks(
    source: str, unit: Literal["line", "row"], rows: Iterable[tuple[int, Any]]
) -> Iterator[Records]:
    remaining = iter(rows)
    while some := list(islice(remaining, CHUNK_ROWS)):
        yield Records(source, unit, some)
