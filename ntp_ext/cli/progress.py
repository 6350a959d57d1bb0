"""What the user sees while `ntp-ext train` runs."""

from __future__ import annotations

import math
from collections import deque
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ntp_ext.comm import Job
from ntp_ext.runtime import StepResult
from ntp_ext.runtime.data import Samples

LINES = 15  # in a log file, where there is no bar, or one every `QUIET_SECONDS`
QUIET_SECONDS = 30
RECENT_STEPS = 20


class Display:
    def __init__(self, job: Job, samples: Samples, steps: int) -> None:
        # Paths are the user's text, so nothing is read as markup.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._steps = steps
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)
        self._losses: list[float] = []  # of the first and the latest update
        self._skipped = 0
        self._diverged = False
        self._quiet_for = 0.0
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps)
        backend = "CUDA kernels, NCCL" if job.device.type == "cuda" else "CPU kernels, gloo"
        self._console.print(
            f"layout {job.layout} ({backend}); {len(samples):,} samples, "
            f"{len(samples.tokens):,} tokens; {steps:,} steps"
        )
        if samples.cut:
            self._console.print(f"{samples.cut:,} samples were longer than --seq-len and were cut")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def step(self, result: StepResult, seconds: float) -> None:
        self._recent.append((result.tokens, seconds))
        tokens, elapsed = map(sum, zip(*self._recent, strict=True))
        figures = f"loss {result.loss:.4f}  {tokens / elapsed:,.0f} tokens/s"
        self._bar.update(self._task, completed=result.step, description=figures)
        self._quiet_for += seconds
        self._diverged = not math.isfinite(result.grad_norm)
        if result.skipped:
            self._skipped += 1
            self._console.print(f"step {result.step} skipped: {result.skipped}")
            return
        self._losses[1:] = [result.loss]
        due = result.step in (1, self._steps) or result.step % -(-self._steps // LINES) == 0
        if self._bar.disable and (due or self._quiet_for > QUIET_SECONDS):
            self._quiet_for = 0.0
            self._console.print(f"step {result.step}/{self._steps}  {figures}")

    def done(self, model: Path) -> None:
        self._stop()
        if self._diverged:
            self._console.print(
                "warning: the last gradient was not finite; the model may be ruined"
            )
        elif self._losses:
            self._console.print(f"loss went from {self._losses[0]:.4f} to {self._losses[-1]:.4f}")
        if self._skipped:
            self._console.print(f"{self._skipped:,} of {self._steps:,} steps were skipped")
        self._console.print(f"the model is in {model}")

    def _stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
