"""From the flags of `ntp-ext train` to an optimizer, a schedule and a Trainer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.checkpoint import Checkpoints
from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.cli.training.settings import OptimizerSettings, Settings
from ntp_ext.comm import Job
from ntp_ext.metrics import Change, Metrics
from ntp_ext.state import ChainedOptimizer
from ntp_ext.train import Trainer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def make_trainer(
    settings: Settings,
    steps: int,
    model: Any,
    job: Job,
    on_change: Callable[[Change], object],
    note: str,
) -> Trainer:
    optimizer = make_optimizer(settings, model, job.device)
    is_scheduled = settings.warmup_steps or settings.lr_schedule != "constant"
    balance: Any = settings.balance
    usual = "bf16" if job.device.type == "cuda" else settings.weight_dtype
    every = settings.checkpoint_every or None
    return Trainer(
        model,
        optimizer,
        job,
        max_grad_norm=settings.max_grad_norm or None,
        micro_batch=settings.micro_batch,
        lr_scheduler=Schedule(optimizer, settings, steps) if is_scheduled else None,
        compute_dtype=DTYPES[settings.dtype or usual],
        checkpoints=Checkpoints(RunFolder(settings.out).checkpoints, every, settings.keep, note),
        metrics=Metrics(settings.out, settings.tensorboard),
        policy=settings.policy,
        on_change=on_change,
        balance=balance,
        power=settings.power,
        check_every=settings.check_every or None,
        hang_timeout=settings.hang_timeout or None,
        reshard={"wire_dtype": DTYPES[settings.wire_dtype]},
        optimizer_copies=settings.optimizer_copies or None,
        weight_dtype=DTYPES[settings.weight_dtype],
        overlap_gather=True,
    )


def make_optimizer(
    settings: OptimizerSettings, model: Any, device: torch.device
) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": settings.lr}
    if settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay
    is_muon = settings.optimizer == "muon"
    trained = [each for each in model.parameters() if each.requires_grad]
    matrices = {}
    if is_muon:
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        matrices = {each: None for each in trained if each.dim() == 2 and each not in ends}
    rest = [each for each in trained if each not in matrices]
    groups: list[dict[str, Any]] = [{"params": rest}]
    if not settings.decay_norms_and_biases:
        groups = [
            {"params": [each for each in rest if each.dim() > 1]},
            {"params": [each for each in rest if each.dim() <= 1], "weight_decay": 0},
        ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, **options)
    # On CPU the fused kernel rounds by an element's place in its shard.
    adamw = torch.optim.AdamW(groups, fused=device.type == "cuda" or None, **options)
    if not is_muon:
        return adamw
    # With this scaling, AdamW's rate suits Muon too.
    muon = torch.optim.Muon([*matrices], adjust_lr_fn="match_rms_adamw", **options)
    return ChainedOptimizer(muon, adamw)


class Schedule(LRScheduler):
    """Sets the rate from the step alone, so that a resume with more --steps follows the flags."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: OptimizerSettings, steps: int
    ) -> None:
        self._settings = settings
        self._steps = steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Give the rate, which is full in the warm-up's last step and in the cosine's first."""
        done, settings = self.last_epoch, self._settings
        rate, warmup = settings.lr, settings.warmup_steps
        if done < warmup:
            rate *= (done + 1) / warmup
        elif settings.lr_schedule == "cosine":
            progress = min((done - warmup) / max(self._steps - warmup, 1), 1)
            rate -= (rate - settings.min_lr) * (1 - math.cos(math.pi * progress)) / 2
        return [rate] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
