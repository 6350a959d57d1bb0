"""The settings that all ranks of a job train with, and which values make sense."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ntp_ext.plan import Layout, Policy, split_batch
from ntp_ext.plan.balance import BALANCES, Balance
from ntp_ext.power import PowerBoost


@dataclass(frozen=True)
class Settings:
    """Holds `Elastic`'s arguments of the same names."""

    max_grad_norm: float | None
    policy: Policy
    balance: Balance
    speeds: tuple[float, ...] | None
    power: PowerBoost | None
    check_every: int | None
    hang_timeout: float | None
    reshard: Mapping[str, Any]
    optimizer_copies: int | None
    weight_dtype: torch.dtype
    overlap_gather: bool

    def check(self, launched: Layout, has_checkpoints: bool) -> None:
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self.max_grad_norm}")
        if self.check_every is not None and self.check_every < 1:
            raise ValueError(f"check_every must be positive or None, not {self.check_every}")
        if self.hang_timeout is not None and not self.hang_timeout >= 1:
            raise ValueError(f"hang_timeout must be at least 1 or None, not {self.hang_timeout}")
        copies = self.optimizer_copies
        if copies is not None and (type(copies) is not int or copies < 1):
            raise ValueError(f"optimizer_copies must be a positive number or None, not {copies!r}")
        if self.weight_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"weight_dtype must be float32 or bfloat16, not {self.weight_dtype}")
        if self.weight_dtype != torch.float32 and not copies:
            raise ValueError("bfloat16 weights need optimizer_copies, to keep their fp32 masters")
        if self.balance not in BALANCES:
            raise ValueError(f"balance must be one of {BALANCES}, not {self.balance!r}")
        if not isinstance(self.power, PowerBoost | None):
            raise ValueError(f"power must be a PowerBoost or None, not {self.power!r}")
        if self.speeds is not None and len(split_batch(0, self.speeds)) != len(launched.stages):
            raise ValueError(f"speeds needs one number for each replica of {launched}")
        if self.policy.on_failure == "restart" and not has_checkpoints:
            raise ValueError("the policy to restart needs checkpoints to restart from")
        if min(launched.degrees) < self.policy.min_tp:
            raise ValueError(f"layout {launched} starts below min_tp of {self.policy.min_tp}")
