"""Recording a run from whichever worker has been in the job longest."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ntp_ext.metrics.log import MetricsLog
from ntp_ext.metrics.results import Change, StepResult
from ntp_ext.metrics.tensorboard import Charts


@dataclass(frozen=True)
class Metrics:
    """Says where a run writes `metrics.jsonl`, which `ntp-ext report` reads.

    Args:
        folder: All hosts must share it, as any worker may become the writer.
        tensorboard: Also write events to `tensorboard/` in that folder.
    """

    folder: str | os.PathLike[str]
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if self.tensorboard and not find_spec("tensorboard"):
            raise ValueError("tensorboard needs that package: pip install tensorboard")


class Recorder:
    """Writes the run's metrics while its worker is the oldest. Every worker has one."""

    def __init__(self, metrics: Metrics, worker: int) -> None:
        self._folder = Path(metrics.folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._worker = worker
        self._log: MetricsLog | None = None
        self._charts = Charts(self._folder / "tensorboard") if metrics.tensorboard else None

    def layout(self, change: Change) -> None:
        """Take over or hand over. The log is read anew, as others may have written since."""
        self.close()
        if self._worker != change.writer:
            return
        self._log = MetricsLog(self._folder / "metrics.jsonl")
        if self._charts:
            self._charts.layout(change)
        if change.last and change.step > self._log.highest:  # its writer died
            self.step(change.last, None)
        self._log.layout(change)

    def step(self, result: StepResult, seconds: float | None) -> None:
        if self._log and self._log.step(result, seconds) and self._charts:
            self._charts.step(result, seconds, self._log.lost)

    def evaluation(self, step: int, loss: float) -> None:
        if self._log and self._log.evaluation(step, loss) and self._charts:
            self._charts.evaluation(step, loss)

    def close(self) -> None:
        self._log = None
        if self._charts:
            self._charts.close()
