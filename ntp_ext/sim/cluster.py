"""The hardware, the job on it, and the constants of the cost model."""

from __future__ import annotations

from dataclasses import dataclass

from ntp_ext.plan.profile import EXPONENT, MAX_DEGREE, state_width
from ntp_ext.plan.ranges import require

MAX_GPUS = 1 << 22
MAX_LOCAL_BATCH = 1024
MAX_ROWS = 1 << 18  # in a global batch of packed rows
MAX_DAYS = 3650
DAY = 86400.0
FLOPS = 400e12  # of a GPU in training: Llama 3 had 380 to 430 TFLOP/s on H100


@dataclass(frozen=True)
class Cluster:
    """Describes the cluster: domains hold groups of `tp` GPUs, and a replica is `pp` groups.

    Attributes:
        row_lengths: The fewest and the most tokens of a row, if samples are packed rows.
    """

    gpus: int
    domain_size: int
    tp: int
    pp: int = 1
    local_batch: int = 8
    seq_len: int = 16384
    optimizer_copies: int = 0
    weight_dtype: str = "fp32"
    row_lengths: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require("gpus", self.gpus, 1, MAX_GPUS)
        require("tp", self.tp, 1, MAX_DEGREE)
        require("domain_size", self.domain_size, 1, MAX_DEGREE)
        require("pp", self.pp, 1)
        require("local_batch", self.local_batch, 1, MAX_LOCAL_BATCH)
        require("seq_len", self.seq_len, 1, 1 << 24)
        if self.tp > self.domain_size:
            raise ValueError(f"`tp` {self.tp} does not fit in a domain of {self.domain_size} GPUs")
        if not self.replicas:
            needed = -(-self.pp // self.groups_per_domain) * self.domain_size
            raise ValueError(
                f"one replica at `tp` {self.tp} and `pp` {self.pp} takes {needed:,} GPUs in whole "
                f"domains of {self.domain_size}, and `gpus` is {self.gpus:,}"
            )
        if self.row_lengths:
            if not 1 <= self.row_lengths[0] <= self.row_lengths[1] <= self.seq_len:
                raise ValueError("`row_lengths` must rise, from at least 1 to at most `seq_len`")
            if (rows := self.replicas * self.local_batch) > MAX_ROWS:
                raise ValueError(f"a batch has {rows:,} packed rows, and the limit is {MAX_ROWS:,}")

    @property
    def domains(self) -> int:
        return self.gpus // self.domain_size

    @property
    def size(self) -> int:
        """Count the GPUs in whole domains. The rest are left out."""
        return self.domains * self.domain_size

    @property
    def groups_per_domain(self) -> int:
        return self.domain_size // self.tp

    @property
    def groups(self) -> int:
        return self.domains * self.groups_per_domain

    @property
    def replicas(self) -> int:
        return self.groups // self.pp

    @property
    def state_width(self) -> float:
        """Give the bytes of state for a parameter in each replica, under AdamW."""
        return state_width("adamw", self.replicas, self.optimizer_copies, self.weight_dtype)

    @property
    def idle_gpus(self) -> int:
        """Count the GPUs that no replica needs while nothing has failed."""
        return self.gpus - self.replicas * self.pp * self.tp


@dataclass(frozen=True)
class Costs:
    """Holds the cost model's assumed constants. docs/planning.md gives their meaning and source."""

    stall_seconds: float = 180.0
    restart_seconds: float = 600.0
    checkpoint_seconds: float = 10.0
    checkpoint_minutes: float | None = None
    step_seconds: float | None = None
    rejoin_hours: float = 4.0
    boost_cap: float = 1.3
    boost_budget: float | None = None
    speed_exponent: float = EXPONENT
    interleave: int | None = None
    min_tp: int = 1
    spares: int | None = None

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "stall_seconds": (0, 10**6),
            "restart_seconds": (0, 10**6),
            "checkpoint_seconds": (0, 10**6),
            "checkpoint_minutes": (0.01, 10**7),
            "step_seconds": (0.001, 10**6),
            "rejoin_hours": (0, 10**5),
            "boost_cap": (1, 10),
            "boost_budget": (1, 10),
            "speed_exponent": (0, 1),
            "interleave": (1, 10**6),
            "min_tp": (1, MAX_DEGREE),
            "spares": (0, MAX_GPUS),
        }
        for name, bounds in ranges.items():
            if (value := getattr(self, name)) is not None:
                require(name, value, *bounds)
