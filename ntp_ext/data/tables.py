"""Rows from CSV, Parquet and Arrow. Only the last two need pyarrow."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ntp_ext.data.chunks import CHUNK_ROWS, Records, in_chunks
from ntp_ext.data.rows import ANSWERS, COLUMNS, KINDS, Row, no_kind

ARROW_SUFFIXES = ".parquet", ".arrow", ".feather"
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # in which the header is looked for, below any titles
MAX_CELL = 1 << 30  # characters
MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}


def csv_chunks(
    source: str, lines: Iterator[str], columns: Mapping[str, str], usual: str
) -> Iterator[Records]:
    """Read a table. Its header settles the delimiter, which for one column is the `usual` one."""
    csv.field_size_limit(MAX_CELL)
    top = list(islice(lines, HEADER_LINES))
    above, delimiter = _find_header(source, top, columns, usual)
    skipped = sum(bool(line.strip(DELIMITERS + ' "\n')) for line in top[:above])
    # A header that is typed with a space after each delimiter says that those are no content.
    is_spaced = top[above].count(f"{delimiter} ") == top[above].count(delimiter) > 0
    body = chain(top[above:], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header = next(reader)
    names = [_name(cell, columns) for cell in header]
    for name in (name for name in {*COLUMNS, *columns.values()} if names.count(name) > 1):
        raise ValueError(f'{source}, line {above + 1}: two columns are named "{name}"')
    lists = {columns.get(name, name) for name in KINDS["input_ids"]}

    def rows() -> Iterator[tuple[int, Row]]:
        nonlocal skipped
        number = above + reader.line_num + 1
        try:
            for cells in reader:
                if cells == header:  # as where files were joined
                    skipped += 1
                elif any(cell.strip() for cell in cells):
                    yield number, _row(names, cells, lists)
                number = above + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{source}, line {number}: not CSV ({error}). A cell with a quote, a line end or "
                f"{delimiter!r} goes in quotes, with its own quotes doubled"
            ) from None

    yield from in_chunks(source, "line", rows())
    yield Records(source, "line", [], skipped)


def _find_header(
    source: str, lines: list[str], columns: Mapping[str, str], usual: str
) -> tuple[int, str]:
    """Find the first line that names a kind of row, and the delimiter with which it does."""
    tables = {
        delimiter: [
            [_name(cell, columns) for cell in next(csv.reader([line], delimiter=delimiter)) if cell]
            for line in lines
        ]
        for delimiter in usual + DELIMITERS
    }
    for index in range(len(lines)):
        for delimiter, table in tables.items():
            names = table[index]
            found = {*names, *(name for name, theirs in columns.items() if theirs in names)}
            # A title is narrower. Under another header, "text" would be just a cell's value.
            is_top = all(len(above) < max(len(names), 2) for above in table[:index])
            if is_top and any({kind, ANSWERS.get(kind, kind)} <= found for kind in KINDS):
                return index, delimiter
    firsts = (next(filter(None, table), []) for table in tables.values())
    if not (names := max(firsts, key=len)):
        raise ValueError(f"{source} has no rows")
    raise ValueError(f"{source}, in its header: {no_kind(names)}")


def _name(cell: str, columns: Mapping[str, str]) -> str:
    """Spell a column's name as we or `--column` do, as people type headers in any case."""
    known = {name.casefold(): name for name in (*COLUMNS, *columns.values())}
    name = cell.strip().strip('"')
    return known.get(name.casefold(), name)


def _row(names: list[str], cells: list[str], lists: set[str]) -> Row:
    width = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cells[width:]):
        raise csv.Error(f"{len(cells)} cells under {width} names")
    row: Row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    for name in lists & row.keys():
        with suppress(ValueError, RecursionError):  # it is then refused as no list of integers
            row[name] = json.loads(row[name])
    return row


def arrow_format(path: Path) -> str | None:
    """Name the format of a Parquet or Arrow file, by its first bytes."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(16)
    kind = next((kind for magic, kind in MAGIC.items() if head.startswith(magic)), None)
    if path.suffix.lower() in ARROW_SUFFIXES and not kind:
        raise ValueError(
            f"{path} is neither Parquet nor Arrow, and begins with {head!r}. "
            "If it is a pointer from Git LFS, run `git lfs pull`"
        )
    # The stream's mark could be a token, and a text could begin with those letters.
    is_sure = path.suffix.lower() in ARROW_SUFFIXES
    return kind if is_sure or (kind != "Arrow stream" and min(head, default=9) < 9) else None


def arrow_chunks(
    path: Path, kind: str, columns: Mapping[str, str]
) -> Iterator[tuple[Records, float]]:
    """Yield a file's rows, with the share of it that has been read."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            if kind == "Parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                for chunk in arrow_records(str(path), table.iter_batches(CHUNK_ROWS), columns):
                    yield chunk, chunk.rows[-1][0] / table.metadata.num_rows
                return
            if kind == "Arrow":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for chunk in arrow_records(str(path), batches, columns):
                yield chunk, file.tell() / file.size()
    except pyarrow.ArrowException as error:
        raise ValueError(f"cannot read {path} as {kind}: {error}") from error


def arrow_records(
    source: str, batches: Iterable[Any], columns: Mapping[str, str]
) -> Iterator[Records]:
    """Turn Arrow's record batches or tables into rows."""
    wanted = {*COLUMNS, *columns.values()}

    def values(field: Any, column: Any) -> list[Any]:
        if field.name not in wanted:  # as it may be large, only whether it is there
            return [is_valid or None for is_valid in column.is_valid().to_pylist()]
        if not any(word in str(field.type) for word in ("struct", "json")):
            return column.to_pylist()
        return [_as_written(value, field.type) for value in column.to_pylist()]

    def rows() -> Iterator[Row]:
        for batch in batches:
            for start in range(0, batch.num_rows, CHUNK_ROWS):
                part = batch.slice(start, CHUNK_ROWS)
                for row in zip(*map(values, part.schema, part.columns), strict=True):
                    yield dict(zip(part.schema.names, row, strict=True))

    return in_chunks(source, "row", enumerate(rows(), 1))


def _as_written(value: Any, kind: Any) -> Any:
    """Drop the nulls that a struct has for other rows' keys, which a template would write out."""
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_written(item, kind.field(key).type) for key, item in items}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    is_json = value is not None and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value
