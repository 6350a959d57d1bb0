"""One try at one step, within one epoch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm import CommunicationError, Job, Refusal
from ntp_ext.plan import split_batch
from ntp_ext.plan.seating import Seating
from ntp_ext.reshard import ReshardScheduler, SyncResult
from ntp_ext.runtime.objective import Batch
from ntp_ext.runtime.results import StepResult
from ntp_ext.state import TrainingState
from ntp_ext.state.training import random_state


class OutOfStep(Refusal):
    """Ranks brought different batches or learning rates to a step."""


class Asked(CommunicationError):
    """Some rank knows of a request, so all give up the epoch before the step begins."""


@dataclass(frozen=True)
class StepSettings:
    """The Trainer's arguments of the same names."""

    max_grad_norm: float | None
    micro_batch: int | None
    compute_dtype: torch.dtype
    speeds: tuple[float, ...]
    reshard: Mapping[str, Any]

    def check(self, job: Job) -> None:
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self.max_grad_norm}")
        if self.micro_batch is not None and self.micro_batch < 1:
            raise ValueError(f"micro_batch must be positive or None, not {self.micro_batch}")
        if self.compute_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"compute_dtype must be float32 or bfloat16, not {self.compute_dtype}")
        if len(split_batch(0, self.speeds)) != len(job.launched.degrees):
            raise ValueError(f"speeds needs one number for each replica of {job.launched}")


class Stepper:
    """Changes `state` only once the all-reduce that ends the sync has returned: the commit.

    Attributes:
        midway: Whether a step has begun and has neither committed nor been given up.
        torn: Whether an update has begun and not ended, which nothing can mend.
        result: Of the latest step that this process applied.
    """

    def __init__(
        self,
        state: TrainingState,
        job: Job,
        settings: StepSettings,
        loss: Callable[[Any, Batch], Tensor],
        count: Callable[[Batch], int],
    ) -> None:
        self.settings = settings
        self.midway = self.torn = False
        self.result: StepResult | None = None
        self._state = state
        self._job = job
        self._loss = loss
        self._count = count
        self._reshard: ReshardScheduler | None = None
        self._speeds = settings.speeds
        self._buffers_before: dict[str, Tensor] = {}

    def prepare(self, seating: Seating) -> None:
        """Plan the sync and the batch shares of a new epoch."""
        job, options = self._job, dict(self.settings.reshard)
        if job.layout != job.launched:
            options.pop("grouping", None)
        self._reshard = ReshardScheduler(self._state.model, job, **options)
        self._speeds = tuple(
            self.settings.speeds[home] * len(workers) / job.launched.degrees[home]
            for home, workers in seating.replicas.items()
        )

    def attempt(self, batch: Batch, fingerprint: int, asked: bool) -> None:
        """Gives up before it begins if any rank was `asked` to change the job."""
        assert self._reshard
        self._open(fingerprint, asked)
        sizes = {len(tensor) for tensor in batch.values()}
        if len(sizes) != 1:
            raise ValueError(f"a batch's tensors must have one number of samples, not {sizes}")
        shares = split_batch(sizes.pop(), self._speeds)
        tokens, model = int(self._count(batch)), self._state.model
        self._buffers_before = {k: v.clone() for k, v in self._state.model_buffers().items()}
        self.midway = True
        if not model.training:
            model.train()
        model.zero_grad()
        totals, skipped = SyncResult(0.0, 0.0), None
        if tokens == 0:
            skipped = "no labelled tokens"
        else:
            term = self._backward(self._reshard, batch, shares[self._job.replica], tokens)
            totals = self._reshard.finish(term, max_grad_norm=self.settings.max_grad_norm)
            if not math.isfinite(totals.grad_norm):
                skipped = "non-finite gradient"
        step, samples = self._state.steps + 1, tuple(map(len, shares))
        result = StepResult(step, totals.loss, totals.grad_norm, tokens, samples, skipped)
        self._update({"result": asdict(result), "unused": totals.unused, "batch": fingerprint})

    def halt(self) -> None:
        """Let go of an aborted epoch, but keep the gradients: the step may yet have committed."""
        if self._reshard:
            self._reshard.close()

    def roll_forward(self, facts: dict[str, Any]) -> None:
        """Finish a step that another rank saw commit."""
        result = StepResult(**facts["result"])
        if not result.skipped:
            assert self._reshard
            totals = SyncResult(result.loss, result.grad_norm, facts["unused"])
            self._reshard.accept(totals, self.settings.max_grad_norm)
        self._update(facts)

    def release(self) -> None:
        """Undo an unfinished step, and free the gradients, which leaves room for a migration."""
        self.halt()
        for name, value in self._buffers_before.items() if self.midway else ():
            self._state.model.get_buffer(name).data.copy_(value)
        self.midway, self._reshard = False, None
        self._state.model.zero_grad()
        torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache

    def _open(self, fingerprint: int, asked: bool) -> None:
        """Ranks with their own batches, as under DDP, would hang or train on nonsense."""
        rates = tuple(float(group.get("lr", 0)) for group in self._state.optimizer.param_groups)
        own = torch.tensor([asked, fingerprint, hash(rates) >> 1], device=self._job.device)
        bounds = self._job.world.all_reduce(torch.stack([own, -own]), "max")
        self._job.wait()
        (any_asked, *highest), (_, *lowest) = bounds.tolist()
        if any_asked:
            raise Asked
        for name, high, low in zip(("batch", "learning rate"), highest, lowest, strict=True):
            if high != -low:
                self._job.confirm(self._job.world)
                raise OutOfStep(
                    f"ranks disagree on the {name} in step {self._state.steps + 1}: "
                    "every rank must pass the same global batch and follow the same schedule"
                )

    def _backward(
        self, reshard: ReshardScheduler, batch: Batch, share: range, tokens: int
    ) -> Tensor:
        """Accumulate this replica's gradient, and return its term of the loss."""
        device, autocast = self._job.device, self.settings.compute_dtype != torch.float32
        total = torch.zeros((), dtype=torch.float64, device=device)
        size = self.settings.micro_batch or self._pass_size(len(share), batch)
        for start in share[::size]:
            stop = min(start + size, share.stop)
            samples = {name: tensor[start:stop].to(device) for name, tensor in batch.items()}
            with torch.autocast(device.type, torch.bfloat16, autocast):
                loss = self._loss(self._state.model, samples) / tokens
            with nullcontext() if stop == share.stop else reshard.no_sync():
                loss.backward()
            total += loss.detach()
        return total

    def _pass_size(self, share: int, batch: Batch) -> int:
        """A share that has grown since the launch is split, so that activations still fit."""
        job, samples = self._job, len(next(iter(batch.values())))
        home = job.member.home or 0
        at_launch = len(split_batch(samples, self.settings.speeds)[home])
        most = max(math.ceil(at_launch * job.degree / job.launched.degrees[home]), 1)
        return math.ceil(share / math.ceil(share / most)) if share else 1

    def _update(self, facts: dict[str, Any]) -> None:
        result, state = StepResult(**facts["result"]), self._state
        self.torn = True
        if not result.skipped:
            state.optimizer.step()
            if state.lr_scheduler:
                state.lr_scheduler.step()
        state.steps, state.last, state.random = result.step, facts, random_state(state.device)
        self.result, self.midway, self.torn = result, False, False
