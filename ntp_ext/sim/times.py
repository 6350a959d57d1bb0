"""A trace's times, as spreadsheets write them. What could be read in two ways is refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from ntp_ext.sim.cluster import DAY

UNITS = {"days": 1, "hours": 24, "minutes": 24 * 60, "seconds": 24 * 60 * 60}
LATEST_DAY = 100_000  # beyond a spreadsheet's serial dates
FORMS = "is no time: write all as plain numbers, or all as dates like 2025-01-31 14:30"
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
DATE = re.compile(
    r"([0-9]{1,4})([-./])([0-9]{1,2})\2([0-9]{1,4})"
    r"(?:,?\s+([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?\s*([ap]m)?)?",
    re.IGNORECASE,
)


class TraceError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Cell(NamedTuple):
    line: int
    text: str

    def error(self, message: str) -> TraceError:
        return TraceError(self.line, f"{self.text[:40]!r} {message}")


def in_days(number: float, unit: str | None, line: int) -> float:
    if unit not in (None, *UNITS):
        raise ValueError(f"`unit` must be one of {', '.join(UNITS)}, not {unit!r}")
    per_day = UNITS[unit or "days"]
    if not abs(number) <= LATEST_DAY * per_day:
        raise TraceError(line, f"{number} is no time in {unit or 'days'}: see `unit`")
    return number / per_day


def read_times(cells: Sequence[Cell], unit: str | None, point_is_decimal: bool) -> dict[str, float]:
    """Give each text's time in days. All must be numbers, or all dates, and written alike."""
    if cells and not NUMBER.fullmatch(cells[0].text):
        return _dates(cells)
    for cell in cells:
        if not NUMBER.fullmatch(cell.text):
            raise cell.error(FORMS)
    points, commas = ([cell for cell in cells if mark in cell.text] for mark in ".,")
    if points and commas:
        raise max(points[0], commas[0]).error("has another decimal mark than the times before it")
    doubtful = commas or ([] if point_is_decimal else points)
    if doubtful and all(MAYBE_THOUSANDS.fullmatch(cell.text) for cell in doubtful):
        raise doubtful[0].error("may have decimals or thousands: write no thousands, or 4 decimals")
    return {text: in_days(float(text.replace(",", ".")), unit, line) for line, text in cells}


def _dates(cells: Sequence[Cell]) -> dict[str, float]:
    readings, errors = [], []
    for day_first in True, False:
        try:
            readings.append(_all_dates(cells, partial(_date, day_first=day_first)))
        except TraceError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for cell in cells:
        if readings[0][cell.text] != readings[-1][cell.text]:
            raise cell.error("may have the day or the month first: write dates as 2025-01-31")
    return readings[0]


def _all_dates(cells: Sequence[Cell], parse: Callable[[str], datetime]) -> dict[str, float]:
    days, zones = {}, set()
    for cell in cells:
        try:
            date = parse(cell.text)
        except ValueError:
            raise cell.error(FORMS) from None
        zones.add(date.tzinfo is None)
        if len(zones) > 1:
            raise cell.error("must have a time zone if the times before it do, and only then")
        days[cell.text] = date.replace(tzinfo=date.tzinfo or UTC).timestamp() / DAY
    return days


def _date(text: str, day_first: bool) -> datetime:
    """Read a date in exactly this order. dateutil would take another wherever this one fails."""
    if not (match := DATE.fullmatch(text)):
        return datetime.fromisoformat(text.removesuffix(" UTC") + "Z" * text.endswith(" UTC"))
    first, mark, second, third, *clock, half = match.groups()
    if len(first) == 4:
        year, month, day = first, second, third
    elif len(third) == 4 or (len(third) == 2 and mark != "-"):
        day, month = (first, second) if day_first or mark == "." else (second, first)
        year = third.rjust(3, "0").rjust(4, "2")
    else:
        raise ValueError(text)
    hour, minute, seconds = (int(field or 0) for field in clock)
    if half:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (half.lower() == "pm")
    return datetime(int(year), int(month), int(day), hour, minute, seconds)
