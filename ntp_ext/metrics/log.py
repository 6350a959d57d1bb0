"""A run's `metrics.jsonl`, which has one `step` line for each step whichever writer dies."""

from __future__ import annotations

import json
import logging
import math
import mmap
import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from ntp_ext.metrics.results import Change, StepResult
from ntp_ext.metrics.schema import FORMAT, EvalLine, LayoutLine, Line, StepLine


class MetricsLog:
    """Appends to the log where the last writer stopped, each event in one write of strict JSON."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.highest, self.lost = _read_end(path)
        self._stall = 0.0  # of the changes since the last step, whose own time includes it
        self._position = 0  # the step that the job is at, by this log
        self._failing = False
        self._end = 0  # of the file, after this writer's last line

    def layout(self, change: Change) -> None:
        self._position, layout = change.step, change.layout
        self.lost += change.seconds
        self._stall += change.seconds
        groups = [layout.ranks(group) for group in range(len(layout.degrees))]
        line = LayoutLine(
            event="layout",
            time=time.time(),
            format=FORMAT,
            tp=list(layout.degrees),
            stages=list(layout.stages),
            pids=[[change.pids[rank] for rank in ranks] for ranks in groups],
            workers=[[change.workers[rank] for rank in ranks] for ranks in groups],
            step=change.step,
            causes=list(change.causes),
            seconds=change.seconds,
            checkpoint=change.checkpoint.name if change.checkpoint else None,
            bytes_within=change.bytes_within,
            bytes_across=change.bytes_across,
            lost=self.lost,
        )
        self._write(line)

    def step(self, result: StepResult, seconds: float | None) -> bool:
        """Write a step, unless the log has it already, and tell whether it was written."""
        if result.step <= self._position:
            return False
        if result.step <= self.highest:
            self.lost += max((seconds or 0) - self._stall, 0)
        self._stall = 0.0
        line = StepLine(
            event="step" if result.step > self.highest else "redo",
            time=time.time(),
            step=result.step,
            loss=_finite(result.loss),
            grad_norm=_finite(result.grad_norm),
            lr=result.lr,
            balancing_loss=_finite(result.balancing_loss),
            tokens=result.tokens,
            samples=list(result.samples),
            seconds=seconds,
            skipped=result.skipped,
            replicas=[_rounded(asdict(replica)) for replica in result.replicas],
            lost=self.lost,
        )
        if result.metrics:
            line["metrics"] = {name: _finite(value) for name, value in result.metrics.items()}
        self._position, self.highest = result.step, max(self.highest, result.step)
        return self._write(line)

    def evaluation(self, step: int, loss: float) -> bool:
        return self._write(EvalLine(event="eval", time=time.time(), step=step, loss=_finite(loss)))

    def _write(self, line: Line) -> bool:
        """Append a line, unless deposed. A full disk costs lines of the log, and not the run."""
        text = json.dumps(line, allow_nan=False) + "\n"
        try:
            if self._failing:
                _read_end(self._path)
            with self._path.open("a+b") as file:
                if self._is_deposed(file):
                    return False
                file.write(text.encode())
                file.flush()
                self._end = file.tell()
            self._failing = False
        except OSError as error:
            if not self._failing:
                logging.getLogger("ntp_ext").warning("cannot write to %s: %s", self._path, error)
            self._failing = True
        return True

    def _is_deposed(self, file: BinaryIO) -> bool:
        """Tell whether another writer has taken over, as while this one's host was frozen."""
        if not self._end:
            return False
        file.seek(self._end)
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["event"] == "layout":
                    return True
        return False


def _rounded(fields: dict[str, Any]) -> Any:
    return {name: round(v, 6) if type(v) is float else v for name, v in fields.items()}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _read_end(path: Path) -> tuple[int, float]:
    """Give the highest step and the seconds lost so far, and cut off a damaged end.

    A writer that dies leaves half a line, and a host that crashes can leave NUL bytes.
    """
    if not path.exists() or not path.stat().st_size:
        return 0, 0.0
    highest, lost, end = 0, None, 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        size, stop = len(text), text.rfind(b"\n") + 1
        while stop and not highest:
            start = text.rfind(b"\n", 0, stop - 1) + 1
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                event = json.loads(text[start:stop].decode())
                highest, end = int(event["step"]) if event["event"] == "step" else 0, end or stop
                lost = event.get("lost") if lost is None else lost
            stop = start
    if end < size:
        os.truncate(path, end)
        logging.getLogger("ntp_ext").warning(
            "cut %d damaged bytes off the end of %s", size - end, path
        )
    return highest, lost or 0.0
