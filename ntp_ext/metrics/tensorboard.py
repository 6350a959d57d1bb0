"""A run's metrics for TensorBoard."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ntp_ext.metrics.results import Change, StepResult


class Charts:
    """Writes TensorBoard's events. A full disk costs the charts, and not the run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._ranks = 0

    def layout(self, change: Change) -> None:
        """Begin a new file, which hides any steps that the job has gone back on."""
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self._ranks = change.layout.world_size
        try:
            self._writer = SummaryWriter(str(self._folder), purge_step=change.step + 1)
        except OSError as error:
            self._give_up(error)

    def step(self, result: StepResult, seconds: float | None, lost: float) -> None:
        scalars = {
            "train/loss": result.loss,
            "train/grad_norm": result.grad_norm,
            "train/lr": result.lr or 0.0,
            "job/ranks": self._ranks,
            "job/lost_seconds": lost,
        } | {f"train/{name}": value for name, value in result.metrics.items()}
        if seconds:
            scalars["speed/tokens_per_second"] = result.tokens / seconds
        if replicas := result.replicas:
            scalars["speed/exposed_sync"] = replicas[0].sync
            scalars["speed/longest_wait"] = max(replica.wait for replica in replicas)
            if loads := [load for replica in replicas for load in replica.expert_load]:
                scalars["experts/busiest_rank"] = max(loads)
        if result.balancing_loss is not None:
            scalars["experts/balancing_loss"] = result.balancing_loss
        self._add(result.step, scalars)

    def evaluation(self, step: int, loss: float) -> None:
        self._add(step, {"eval/loss": loss})

    def close(self) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer:
                writer.close()
        except OSError as error:
            self._give_up(error)

    def _add(self, step: int, scalars: dict[str, float]) -> None:
        try:
            for name, value in scalars.items() if self._writer else ():
                self._writer.add_scalar(name, value, step)
            if self._writer:
                self._writer.flush()  # this worker may be the next to die
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._writer = None
        logging.getLogger("ntp_ext").warning("cannot write to %s: %s", self._folder, error)
