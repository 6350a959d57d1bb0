"""The flags of `ntp-ext train`, and which values make sense."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ntp_ext.plan.balance import BALANCES
from ntp_ext.plan.placement import ACTIONS, Policy
from ntp_ext.power import PowerBoost
from ntp_ext.textfile import TOKEN_RULES

LARGEST = 1e18  # within float32 and int64
MAX_BATCH_TOKENS = 1 << 30  # every rank holds the global batch's tokens
FILES = "data", "eval_data"
CHOICES = {
    "optimizer": ("adamw", "sgd"),
    "dtype": ("fp32", "bf16"),
    "on_failure": ACTIONS,
    "balance": BALANCES,
    "wire_dtype": ("fp32", "bf16"),
    "export_dtype": ("fp32", "bf16", "fp16"),
    "lr_schedule": ("constant", "cosine"),
}


@dataclass(frozen=True)
class Settings:
    model: str | None
    data: tuple[Path, ...]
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
    heartbeat_timeout: float
    on_failure: str
    min_tp: int
    memory_limit: float | None
    checkpoint_every: int
    keep: int
    resume: bool
    inject_failure: tuple[str, ...]
    balance: str
    power_boost: bool
    power_budget: float | None
    boost_cap: float
    sequence_parallel: bool
    recompute: bool
    compile: bool
    wire_dtype: str
    from_scratch: bool
    token_dtype: str | None
    warmup_steps: int
    lr_schedule: str
    min_lr: float
    eval_data: tuple[Path, ...]
    eval_every: int
    check_every: int
    tensorboard: bool
    profile: int | None
    revision: str | None
    export_dtype: str
    decay_norms_and_biases: bool
    max_skipped_steps: int
    token_rules: int

    @property
    def power(self) -> PowerBoost | None:
        return PowerBoost(self.power_budget, self.boost_cap) if self.power_boost else None

    @property
    def policy(self) -> Policy:
        action: Any = self.on_failure
        limit = max(round(self.memory_limit * 2**30), 1) if self.memory_limit else None
        return Policy(action, self.min_tp, limit)

    def check(self) -> None:
        least = {"steps": 1, "global_batch": 1, "micro_batch": 1, "seq_len": 2}
        least |= {"heartbeat_timeout": 1, "min_tp": 1, "keep": 1, "profile": 1}
        least |= dict.fromkeys(["lr", "weight_decay", "seed", "checkpoint_every"], 0)
        least |= {"max_skipped_steps": 0}
        least |= dict.fromkeys(["warmup_steps", "min_lr", "eval_every", "check_every"], 0)
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not bound <= value <= LARGEST:
                raise ValueError(f"{flag(name)} must be from {bound} to {LARGEST:g}, not {value}")
        if not self.max_grad_norm >= 0:
            raise ValueError(f"--max-grad-norm must be at least 0, not {self.max_grad_norm}")
        if not 1 <= self.token_rules <= TOKEN_RULES:
            raise ValueError(f"the run has token rules {self.token_rules}: upgrade ntp_ext")
        if self.global_batch * self.seq_len > MAX_BATCH_TOKENS:
            raise ValueError(f"--global-batch times --seq-len must be at most {MAX_BATCH_TOKENS:,}")
        if self.memory_limit is not None and not 0 < self.memory_limit <= LARGEST:
            raise ValueError(f"--memory-limit must be positive, not {self.memory_limit}")
        PowerBoost(self.power_budget, self.boost_cap)
        if self.min_lr and (self.min_lr > self.lr or self.lr_schedule != "cosine"):
            raise ValueError("--min-lr is for --lr-schedule cosine, and must be at most --lr")
        if (self.lr_schedule, self.balance, self.steps) == ("cosine", "elastic", None):
            raise ValueError("--lr-schedule cosine needs --steps, as an elastic pass takes more")
        if self.tensorboard and not find_spec("tensorboard"):
            raise ValueError("--tensorboard needs that package: pip install tensorboard")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, None):
                raise ValueError(f"{flag(name)} must be {' or '.join(choices)}, not {value!r}")

    def failures(self, workers: int, steps: int | None) -> set[tuple[int, int]]:
        """The (step, worker) of each failure to inject."""
        found = set()
        for text in self.inject_failure:
            if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
                raise ValueError(f"--inject-failure takes STEP or STEP:WORKER, not {text!r}")
            step, worker = int(match[1]), int(match[2] or workers - 1)
            if not 1 <= step <= (steps or step):
                raise ValueError(f"--inject-failure {text}: the run has no step {step}")
            if worker >= workers:
                raise ValueError(f"--inject-failure {text}: the workers are 0 to {workers - 1}")
            found.add((step, worker))
        return found

    def recorded(self) -> dict[str, Any]:
        """As JSON, and good in any working directory."""
        paths: dict[str, Any] = {}
        if self.model is not None and Path(self.model).exists():
            paths["model"] = str(Path(self.model).absolute())
        for name in FILES:
            files = [str(path.absolute()) for path in getattr(self, name)]
            paths[name] = files if len(files) > 1 else next(iter(files), None)
        passing = "out", "resume", "inject_failure", "profile"
        return {name: value for name, value in vars(self).items() if name not in passing} | paths

    def shared(self) -> dict[str, object]:
        """What all ranks must have in common. Paths may differ from host to host."""
        own = ("model", "data", "eval_data", "out", "tp", "device", "timeout")
        return {flag(name): value for name, value in vars(self).items() if name not in own}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
