"""A run's folder, and the `metrics.jsonl` in it."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ntp_ext.plan import Layout
from ntp_ext.runtime.trainer import StepResult

FORMAT = 1
METRICS = "metrics.jsonl"
MODEL = "model"


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds another run, or that cannot be made."""
    for name in METRICS, MODEL:
        if os.path.lexists(folder / name):
            raise ValueError(f"{folder} already holds a run's {name}: choose another folder")
    parent = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"cannot write to {folder}: {parent} is not a writable folder")


class MetricsLog:
    """Creating it claims the folder. Each event is one write of one line of strict JSON."""

    def __init__(self, folder: Path) -> None:
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / METRICS
        self._path.touch(exist_ok=False)

    def layout(self, layout: Layout, pids: Sequence[int]) -> None:
        replicas = map(layout.ranks, range(len(layout.degrees)))
        by_replica = [[pids[rank] for rank in ranks] for ranks in replicas]
        self._write("layout", format=FORMAT, tp=layout.degrees, pids=by_replica)

    def step(self, result: StepResult, seconds: float) -> None:
        self._write(
            "step",
            step=result.step,
            loss=result.loss if math.isfinite(result.loss) else None,
            grad_norm=result.grad_norm if math.isfinite(result.grad_norm) else None,
            tokens=result.tokens,
            samples=result.samples,
            seconds=seconds,
            skipped=result.skipped,
        )

    def _write(self, event: str, **fields: object) -> None:
        line = json.dumps({"event": event, "time": time.time(), **fields}, allow_nan=False)
        with self._path.open("a") as file:
            file.write(line + "\n")
