"""What the user sees while `ntp-ext train` runs."""

from __future__ import annotations

import math
from collections import deque
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.control import Control
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.segment import ControlType

from ntp_ext.comm import Job
from ntp_ext.console import time_of_day
from ntp_ext.data.samples import Samples
from ntp_ext.metrics import Change, StepResult
from ntp_ext.plan.place import describe_chunks

LINES = 15  # in a log file, where there is no bar, or one every `QUIET_SECONDS`
QUIET_SECONDS = 30
RECENT_STEPS = 20


class Display:
    """Shows the run while its worker is the one that writes the logs. Every worker has one."""

    def __init__(self, worker: int, steps: int) -> None:
        self.leads = False
        self._worker = worker
        # Paths are the user's text, so nothing is read as markup.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._steps = steps
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)
        self._losses: list[float] = []  # of the first and the latest update
        self._skipped = 0
        self._diverged = False
        self._quiet_for = 0.0
        self._stalls: list[float] = []
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def introduce(self, job: Job, samples: Samples) -> None:
        backend = "CUDA kernels, NCCL" if job.device.type == "cuda" else "CPU kernels, gloo"
        self.say(
            f"layout {job.layout} ({backend}); {len(samples):,} samples, "
            f"{samples.token_count:,} tokens; {self._steps:,} steps"
        )
        for row in dict.fromkeys(job.layout.replicas) if job.chain else ():
            groups = job.layout.groups(job.layout.replicas.index(row))
            layers = " / ".join(describe_chunks(job.cuts[group] or ()) for group in groups)
            self.say(f"a replica at {'/'.join(map(str, row))} has layers {layers}")
        if len(job.layout.stages) == 1 < job.layout.world_size:
            self.say("with one replica, a death goes back to the last checkpoint")

    def say(self, text: str) -> None:
        if self.leads:
            self._console.print(text if self._console.is_terminal else f"{time_of_day()} {text}")

    def follow(self, change: Change) -> None:
        """Take the screen or give it up, as the membership says."""
        self.leads = self._worker == change.writer
        if not self.leads:
            self.stop()
        elif not self._bar.live.is_started:
            # A worker that died with the screen has left its bar there.
            self._console.control(
                Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))
            )
            self._bar.start()

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def change(self, change: Change) -> None:
        self._stalls.append(change.seconds)
        self.follow(change)
        self.say(str(change))

    def step(self, result: StepResult, seconds: float) -> None:
        # Every worker keeps count, as any may have the screen at the end.
        self._diverged = not math.isfinite(result.grad_norm)
        if result.skipped:
            self._skipped += 1
        else:
            self._losses[1:] = [result.loss]
        self._recent.append((result.tokens, seconds))
        tokens, elapsed = map(sum, zip(*self._recent, strict=True))
        metrics = f"loss {result.loss:.4f}  {tokens / elapsed:,.0f} tokens/s"
        self._steps = max(self._steps, result.step)  # an elastic pass takes more
        self._bar.update(self._task, total=self._steps, completed=result.step, description=metrics)
        self._quiet_for += seconds
        if result.skipped:
            self.say(f"step {result.step} skipped: {result.skipped}")
            return
        due = result.step in (1, self._steps) or result.step % -(-self._steps // LINES) == 0
        if self._bar.disable and (due or self._quiet_for > QUIET_SECONDS):
            self._quiet_for = 0.0
            self.say(f"step {result.step}/{self._steps}  {metrics}")

    def done(self, model: Path) -> None:
        self.stop()
        if self._diverged:
            self.say("warning: the last gradient was not finite; the model may be ruined")
        elif self._losses:
            self.say(f"loss went from {self._losses[0]:.4f} to {self._losses[-1]:.4f}")
        if self._skipped:
            self.say(f"{self._skipped:,} of {self._steps:,} steps were skipped")
        if count := len(self._stalls):
            changes = "1 change" if count == 1 else f"{count:,} changes"
            self.say(f"{changes} of membership cost {sum(self._stalls):.2f} s in all")
        self.say(f"the model is in {model}")
