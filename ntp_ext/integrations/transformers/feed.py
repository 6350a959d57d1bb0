"""Reading the Trainer's loader from wherever the job is."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import skip_first_batches


def reseed(*keys: int) -> None:
    """Give all workers one random state, whatever each has drawn so far."""
    random.seed(seed := hash(keys) % 2**32)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes milliseconds
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class Feed:
    """Gives each step's micro-batches, the same on every worker."""

    def __init__(self, loader: Any, per_step: int, seed: int) -> None:
        self._loader, self._per_step, self._seed = loader, per_step, seed
        self._place: tuple[int, int] | None = None
        self._batches: Iterator[Any] = iter(())
        self._ahead: list[Any] = []

    def take(self, epoch: int, start: int) -> tuple[list[Any], bool]:
        """Give a step's micro-batches from `start` on, and whether they are the epoch's last."""
        if self._place != (epoch, start):
            self._seek(epoch, start)
        reseed(self._seed, epoch, start)
        read = self._ahead + list(islice(self._batches, self._per_step))
        taken, self._ahead = read[: self._per_step], read[self._per_step :]
        self._place = epoch, start + len(taken)
        reseed(self._seed, *self._place)
        return taken, not self._ahead

    def _seek(self, epoch: int, start: int) -> None:
        loader = self._loader
        if start:
            loader = skip_first_batches(loader, start)
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        reseed(self._seed, epoch)  # for a sampler that has no generator of its own
        self._batches = iter(loader)
        self._ahead = list(islice(self._batches, 1))
