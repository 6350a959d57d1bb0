"""Reading a trace of faults: InfiniteHBD's JSON, or a table with a row for each."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from unicodedata import normalize

from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import MAX_DEGREE
from ntp_ext.sim.times import Cell, TraceError, in_days, read_times

COLUMNS = {
    "node": ("node", "nodeid", "host", "hostname"),
    "start": ("start", "starttime", "faultstart"),
    "end": ("end", "endtime", "faultend"),
    "gpus": ("gpus",),
    "gpu": ("gpu",),
    "class": ("class",),
}
REQUIRED = {"node", "start", "end"}
DELIMITERS = ",;\t|"
TITLE_LINES = 50
BETWEEN_EVENTS = re.compile(r"[\s,\[\]]*")


class Outage(NamedTuple):
    """Describes a fault of a node, in days.

    An `end` of infinity is yet to come. `gpu` is its index in the node, if known.
    """

    node: str
    start: float
    end: float
    gpus: int
    gpu: int | None = None


def read_trace(text: str, name: str, node_size: int, unit: str | None = None) -> list[Outage]:
    """Read a trace's outages. Times that are plain numbers are in `unit`, or else in days."""
    require("node_size", node_size, 1, MAX_DEGREE)
    read = _from_events if re.match(r'\s*(\[\s*[{\]]|\{\s*["}])', text) else _from_table
    try:
        outages = list(read(text, node_size, unit))
    except TraceError as error:
        raise ValueError(f"{name}, line {error.line}: {error}") from None
    if not outages:
        raise ValueError(f"{name} has no fault")
    return outages


def _plain(word: str) -> str:
    return re.sub(r"[\W_]", "", normalize("NFKC", word).lower())


def _gpus_of(fault_class: str, node_size: int) -> int:
    return 1 if _plain(fault_class) == "gpu" else node_size


def _from_events(text: str, node_size: int, unit: str | None) -> Iterator[Outage]:
    """Pair each end with the oldest open fault of its node and class."""
    events = sorted(_event(line, fields, unit) for line, fields in _json_values(text))
    begun: dict[tuple[str, str], deque[float]] = defaultdict(deque)
    for time, is_end, line, fault in events:
        node, fault_class = fault
        if not is_end:
            begun[fault].append(time)
        elif begun[fault]:
            yield Outage(node, begun[fault].popleft(), time, _gpus_of(fault_class, node_size))
        else:
            raise TraceError(line, f"node {node!r} has no open fault of this class to end")
    for (node, fault_class), starts in begun.items():
        yield from (Outage(node, at, math.inf, _gpus_of(fault_class, node_size)) for at in starts)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """List the values of an array or of JSON Lines, each with its line."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    try:
        if text.lstrip().startswith("["):
            json.loads(text)  # the walk below would not notice a file that is cut short
        while (gap := BETWEEN_EVENTS.match(text, end)) and gap.end() < len(text):
            line, start = line + text.count("\n", start, gap.end()), gap.end()
            value, end = decoder.raw_decode(text, start)
            yield line, value
    except json.JSONDecodeError as error:
        raise TraceError(error.lineno, f"not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise TraceError(line, "the JSON is nested too deeply, or has an endless number") from None


def _event(line: int, event: Any, unit: str | None) -> tuple[float, bool, int, tuple[str, str]]:
    if not isinstance(event, dict):
        raise TraceError(line, "an event must be an object")
    node, time, kind = (event.get(key) for key in ("node_id", "event_time", "event_type"))
    fault = event.get("fault_type", {"Class": ""})
    if type(node) not in (str, int) or not str(node).strip():
        raise TraceError(line, 'an event needs a "node_id"')
    if not isinstance(time, int | float) or isinstance(time, bool):
        raise TraceError(line, f'"event_time" must be a number, not {json.dumps(time)[:40]}')
    if kind not in ("fault_start", "fault_end"):
        raise TraceError(line, '"event_type" must be "fault_start" or "fault_end"')
    if not isinstance(fault, dict) or not isinstance(fault.get("Class"), str):
        raise TraceError(line, '"fault_type" must be an object with a "Class"')
    identity = str(node).strip(), _plain(fault["Class"])
    return in_days(time, unit, line), kind == "fault_end", line, identity


def _from_table(text: str, node_size: int, unit: str | None) -> Iterator[Outage]:
    delimiter, rows = _table(text)
    cells = [Cell(line, row[key]) for line, row in rows for key in ("start", "end") if row[key]]
    days = read_times(cells, unit, point_is_decimal=delimiter == ",")
    for line, row in rows:
        for key in "node", "start":
            if not row[key]:
                raise TraceError(line, f"the {key} is empty")
        start, end = days[row["start"]], days.get(row["end"], math.inf)
        if end < start:
            raise TraceError(line, f"it ends at {row['end']}, before its start at {row['start']}")
        gpu, gpus = _whole(row, "gpu", 0, node_size - 1, line), _gpus_of(row["class"], node_size)
        gpus = _whole(row, "gpus", 1, node_size, line) or (gpus if gpu is None else 1)
        if gpu is not None and gpus > 1:
            raise TraceError(line, f"gpu names one GPU, and gpus is {gpus}")
        yield Outage(row["node"], start, end, gpus, gpu)


def _whole(row: dict[str, str], key: str, least: int, most: int, line: int) -> int | None:
    if not row[key]:
        return None
    match = re.fullmatch(r"\+?([0-9]{1,9})([.,]0{1,2})?", row[key])
    if not match or not least <= int(match[1]) <= most:
        raise TraceError(
            line,
            f"{key} must be a whole number from {least} to {most} at this `node_size`, "
            f"not {row[key][:40]!r}",
        )
    return int(match[1])


def _table(text: str) -> tuple[str, list[tuple[int, dict[str, str]]]]:
    """Give the delimiter, and the rows below the header with their lines."""
    lines = io.StringIO(text).readlines()
    above, delimiter, header = _find_header(lines)
    for key in COLUMNS:
        if header.count(key) > 1:
            raise TraceError(above, f"two columns give the {key}")
    width = 1 + max(header.index(key) for key in COLUMNS if key in header)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[tuple[int, dict[str, str]]] = []
    line = above + 1
    try:
        for fields in reader:
            fields = [field.strip() for field in fields]
            if any(fields) and not set(_keys(fields)) >= REQUIRED:
                if len(fields) < width or any(fields[len(header) :]):
                    raise TraceError(
                        line, f"{len(fields)} fields, and the header has {len(header)}"
                    )
                rows.append((line, defaultdict(str, zip(header, fields, strict=False))))
            elif any(fields) and _keys(fields) != header:
                raise TraceError(line, "a second header, with other columns")
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(line, f"not CSV ({error})") from None
    return delimiter, rows


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            header = _keys(next(csv.reader([line[:10_000]], delimiter=delimiter), []))
            if set(header) >= REQUIRED:
                return number, delimiter, header
    raise TraceError(1, "found neither a JSON list of events nor a header with node, start and end")


def _keys(fields: list[str]) -> list[str]:
    """Give each column's key, which is empty for an unknown column."""
    names = map(_plain, fields)
    return [next((key for key in COLUMNS if name in COLUMNS[key]), "") for name in names]
