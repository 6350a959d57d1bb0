"""Where faults come from. GPUs are numbered domain by domain, and times are in days."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import MAX_DAYS

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class Faults(NamedTuple):
    """Lists faults of `width` GPUs from `first` on. Those from before 0 are there at the start."""

    start: Floats
    end: Floats
    first: Ints
    width: Ints

    def blasted(self, radius: int, gpus: int) -> Faults:
        """Widen the faults to whole blocks of `radius` GPUs, such as trays or nodes."""
        first = self.first // radius * radius
        stop = np.minimum(-(-(self.first + self.width) // radius) * radius, gpus)
        return self._replace(first=first, width=stop - first)


class Source(Protocol):
    @property
    def days(self) -> float: ...

    def expected(self, gpus: int) -> float:
        """Estimate how many faults `draw` gives."""

    def draw(self, gpus: int, random: np.random.Generator) -> Faults: ...


@dataclass(frozen=True)
class Rates:
    """Draws independent failures. The defaults are Llama 3's, with the paper's repair times."""

    days: float = 365.0
    gpu_mtbf_days: float = 16384 * 54 / 419
    hardware_share: float = 0.78
    repair_days: tuple[float, float] = (3.0, 5.0)
    software_hours: float = 3.0

    def __post_init__(self) -> None:
        require("days", self.days, 0.001, MAX_DAYS)
        require("gpu_mtbf_days", self.gpu_mtbf_days, 0.001)
        require("hardware_share", self.hardware_share, 0, 1)
        require("repair_days", self.repair_days[0], 0, MAX_DAYS)
        require("repair_days", self.repair_days[1], self.repair_days[0], MAX_DAYS)
        require("software_hours", self.software_hours, 0, 24 * MAX_DAYS)

    @property
    def _lead(self) -> float:
        """Return how long before day 0 faults begin, so that the cluster is in its steady state."""
        return max(self.repair_days[1], self.software_hours / 24)

    def expected(self, gpus: int) -> float:
        return gpus * (self._lead + self.days) / self.gpu_mtbf_days

    def draw(self, gpus: int, random: np.random.Generator) -> Faults:
        count = random.poisson(self.expected(gpus))
        start = random.uniform(-self._lead, self.days, count)
        is_hardware = random.random(count) < self.hardware_share
        repair = random.uniform(*self.repair_days, count)
        end = start + np.where(is_hardware, repair, self.software_hours / 24)
        return Faults(start, end, random.integers(gpus, size=count), np.ones(count, np.int64))


def snapshots(fraction: float, runs: int, gpus: int, random: np.random.Generator) -> Faults:
    """Place faults anew for each day. A fraction of a GPU is a whole one on that share of days."""
    counts = (fraction * gpus + random.random(runs)).astype(np.int64).clip(max=gpus)
    first = np.concatenate([random.choice(gpus, count, replace=False) for count in counts])
    day = np.repeat(np.arange(runs, dtype=np.float64), counts)
    return Faults(day, day + 1, first, np.ones_like(first))
