"""The flags of `ntp-ext train`, and which values make sense."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

LARGEST = 1e18  # within float32 and int64
MAX_BATCH_TOKENS = 1 << 30  # every rank holds the global batch's tokens


@dataclass(frozen=True)
class Settings:
    model: str | None
    data: Path | None
    tp: str | None
    out: Path
    steps: int | None
    global_batch: int
    micro_batch: int | None
    seq_len: int
    optimizer: str
    lr: float
    weight_decay: float | None
    max_grad_norm: float
    dtype: str | None
    shuffle: bool
    seed: int
    device: str
    timeout: float

    def check(self) -> None:
        least = {"steps": 1, "global_batch": 1, "micro_batch": 1, "seq_len": 2}
        least |= dict.fromkeys(["lr", "weight_decay", "seed"], 0)
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not bound <= value <= LARGEST:
                raise ValueError(f"{flag(name)} must be from {bound} to {LARGEST:g}, not {value}")
        if not self.max_grad_norm >= 0:
            raise ValueError(f"--max-grad-norm must be at least 0, not {self.max_grad_norm}")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"--timeout must be a positive number of seconds, not {self.timeout}")
        if self.global_batch * self.seq_len > MAX_BATCH_TOKENS:
            raise ValueError(f"--global-batch times --seq-len must be at most {MAX_BATCH_TOKENS:,}")
        for name, choices in ("optimizer", ("adamw", "sgd")), ("dtype", ("fp32", "bf16")):
            if (value := getattr(self, name)) not in (*choices, None):
                raise ValueError(f"{flag(name)} must be {' or '.join(choices)}, not {value!r}")

    def shared(self) -> dict[str, object]:
        """What all ranks must have in common. Paths may differ from host to host."""
        own = ("model", "data", "out", "tp", "device", "timeout")
        return {flag(name): value for name, value in vars(self).items() if name not in own}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
