"""The settings that all ranks of a job train with, and which values make sense."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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

    def check(self, launched: Layout, has_checkpoints: bool) -> None:
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self.max_grad_norm}")
        if self.check_every is not None and self.check_every < 1:
            raise ValueError(f"check_every must be positive or None, not {self.check_every}")
        if self.hang_timeout is not None and not self.hang_timeout >= 1:
            raise ValueError(f"hang_timeout must be at least 1 or None, not {self.hang_timeout}")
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
