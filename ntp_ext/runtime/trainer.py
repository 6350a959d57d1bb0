"""A training step over replicas of any degrees."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.comm import Job, Refusal
from ntp_ext.plan import split_batch
from ntp_ext.reshard import ReshardScheduler
from ntp_ext.runtime.objective import Batch, causal_lm_loss, count_targets
from ntp_ext.runtime.optimizers import check_optimizer, settings_of


@dataclass(frozen=True)
class StepResult:
    """The same on every rank.

    Attributes:
        step: Counts from 1, and includes skipped steps.
        loss: The mean over the global batch's labelled tokens.
        grad_norm: The global norm before clipping.
        tokens: Labelled tokens in the global batch.
        samples: How many samples each replica took.
        skipped: Why the weights and the learning rate were left alone, if they were.
    """

    step: int
    loss: float
    grad_norm: float
    tokens: int
    samples: tuple[int, ...]
    skipped: str | None = None


class Trainer:
    """Makes the update that the unsharded model would make on the same global batch.

    Args:
        max_grad_norm: Clip the global gradient norm to this.
        micro_batch: The most samples in one forward pass. By default, a replica's whole share.
        lr_scheduler: Stepped after every update.
        compute_dtype: bfloat16 runs forward under autocast. Weights and gradients stay fp32.
        speeds: Each replica's relative speed, which sets its share. By default, its degree.
        loss_fn: `loss_fn(model, samples)` gives the summed loss of some samples, and
            `count_fn(batch)` the number of terms in a batch. By default both are those of a
            transformers causal language model.
        reshard: Keyword arguments for the `ReshardScheduler`, such as `bucket_bytes`.
        assume_elementwise: Accept an optimizer that is not known to be element-wise.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        job: Job,
        *,
        max_grad_norm: float | None = None,
        micro_batch: int | None = None,
        lr_scheduler: LRScheduler | None = None,
        compute_dtype: torch.dtype = torch.float32,
        speeds: Sequence[float] | None = None,
        loss_fn: Callable[[Any, Batch], Tensor] | None = None,
        count_fn: Callable[[Batch], int] | None = None,
        reshard: Mapping[str, Any] | None = None,
        assume_elementwise: bool = False,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.job = job
        self.steps = 0
        self._max_grad_norm = max_grad_norm
        self._micro_batch = micro_batch
        self._lr_scheduler = lr_scheduler
        self._compute_dtype = compute_dtype
        self._speeds = job.layout.degrees if speeds is None else tuple(speeds)
        with job.assembly.all_or_none("Trainer"):
            check_optimizer(optimizer, model, assume_elementwise)
            self._check_settings()
            self._loss, self._count = _objective(model, loss_fn, count_fn)
        job.assembly.agree(
            "Trainer",
            settings_of(optimizer, model)
            | {"max_grad_norm": max_grad_norm, "micro_batch": micro_batch}
            | {"compute_dtype": compute_dtype, "speeds": self._speeds},
        )
        self._reshard = ReshardScheduler(model, job, **reshard or {})
        self._interrupted = False

    def step(self, batch: Batch) -> StepResult:
        """Train on a global batch: the same tensors on every rank, with samples first."""
        if self._interrupted:
            raise RuntimeError("an earlier step failed midway, and ranks cannot resume it together")
        self._check_in_step(batch)
        sizes = {len(tensor) for tensor in batch.values()}
        if len(sizes) != 1:
            raise ValueError(f"a batch's tensors must have one number of samples, not {sizes}")
        shares = split_batch(sizes.pop(), self._speeds)
        tokens = int(self._count(batch))
        self._interrupted = True
        if not self.model.training:
            self.model.train()
        self.model.zero_grad()
        loss, norm, skipped = 0.0, 0.0, None
        if tokens == 0:
            skipped = "no labelled tokens"
        else:
            term = self._backward(batch, shares[self.job.replica], tokens)
            totals = self._reshard.finish(term, max_grad_norm=self._max_grad_norm)
            loss, norm = totals.loss, totals.grad_norm
            if not math.isfinite(norm):
                skipped = "non-finite gradient"
        if not skipped:
            self.optimizer.step()
            if self._lr_scheduler:
                self._lr_scheduler.step()
        self.steps += 1
        self._interrupted = False
        return StepResult(self.steps, loss, norm, tokens, tuple(map(len, shares)), skipped)

    def _backward(self, batch: Batch, share: range, tokens: int) -> Tensor:
        """Accumulate this replica's gradient, and return its term of the loss."""
        device = self.job.device
        total = torch.zeros((), dtype=torch.float64, device=device)
        size = self._micro_batch or max(len(share), 1)
        for start in share[::size]:
            stop = min(start + size, share.stop)
            samples = {name: tensor[start:stop].to(device) for name, tensor in batch.items()}
            with torch.autocast(device.type, torch.bfloat16, self._compute_dtype != torch.float32):
                loss = self._loss(self.model, samples) / tokens
            with nullcontext() if stop == share.stop else self._reshard.no_sync():
                loss.backward()
            total += loss.detach()
        return total

    def _check_in_step(self, batch: Batch) -> None:
        """Ranks with their own batches, as under DDP, would hang or train on nonsense."""
        rates = [float(group.get("lr", 0)) for group in self.optimizer.param_groups]
        digests = {"the batch": _digest(batch), "the learning rate": _crc(rates)}
        own = torch.tensor(list(digests.values()), device=self.job.device)
        bounds = self.job.world.all_reduce(torch.stack([own, -own]), "max")
        self.job.wait()
        for name, equal in zip(digests, (bounds[0] == -bounds[1]).tolist(), strict=True):
            if not equal:
                raise Refusal(
                    f"ranks disagree on {name} in step {self.steps + 1}: "
                    "every rank must pass the same global batch and follow the same schedule"
                )

    def _check_settings(self) -> None:
        if self._max_grad_norm is not None and not self._max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self._max_grad_norm}")
        if self._micro_batch is not None and self._micro_batch < 1:
            raise ValueError(f"micro_batch must be positive or None, not {self._micro_batch}")
        if self._compute_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(
                f"compute_dtype must be float32 or bfloat16, not {self._compute_dtype}"
            )
        if len(split_batch(0, self._speeds)) != len(self.job.layout.degrees):
            raise ValueError(f"speeds needs one number for each replica of {self.job.layout}")


def _objective(
    model: Any,
    loss_fn: Callable[[Any, Batch], Tensor] | None,
    count_fn: Callable[[Batch], int] | None,
) -> tuple[Callable[[Any, Batch], Tensor], Callable[[Batch], int]]:
    if loss_fn and count_fn:
        return loss_fn, count_fn
    if loss_fn or count_fn or not hasattr(model, "get_input_embeddings"):
        raise ValueError("a model or a loss of your own needs both loss_fn and count_fn")
    return causal_lm_loss, partial(count_targets, model.get_input_embeddings().num_embeddings)


def _digest(batch: Batch) -> int:
    """Of shapes and of each sample's sum of bit patterns: far cheaper than a hash of every byte."""
    summary: list[object] = []
    for name, tensor in sorted(batch.items()):
        if not isinstance(tensor, Tensor) or tensor.dim() == 0:
            raise ValueError(f"the batch's {name!r} must be a tensor with samples first")
        rows = tensor.detach().unsqueeze(-1).flatten(1)
        if rows.is_floating_point() and rows.numel():
            rows = rows.contiguous().view(torch.int16)
        summary += [name, tensor.shape, rows.sum(1).tolist()]
    return _crc(summary)


def _crc(values: object) -> int:
    return zlib.crc32(repr(values).encode())
