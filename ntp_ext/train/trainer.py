"""A training loop over global batches, for a language model or for any summed loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.checkpoint import Checkpoints
from ntp_ext.comm import Job
from ntp_ext.comm.tracing import traced
from ntp_ext.data.batch import Batch, Window, count_terms, digest
from ntp_ext.data.feed import Batches, Feed, check_order
from ntp_ext.data.sources import Indexed, Passes, Source
from ntp_ext.elastic import Attempt, Elastic
from ntp_ext.elastic.experts import ExpertTally
from ntp_ext.errors import Refusal, RolledBack
from ntp_ext.metrics import Change, Metrics, StepResult
from ntp_ext.metrics.results import ALREADY_TRAINED
from ntp_ext.models.masks import keeps_rows_apart
from ntp_ext.pipeline import forward_backward
from ntp_ext.plan import Policy
from ntp_ext.plan.balance import Balance
from ntp_ext.power import PowerBoost
from ntp_ext.train.objective import LossFn, causal_lm_loss, choose_objective, loss_and_metrics


class Trainer:
    """Makes the update that the unsharded model would make on the same global batch.

    The arguments that are not listed here are those of `Elastic`.

    Args:
        micro_batch: The most samples in one forward pass. By default, a replica's share at launch,
            or with stages, so much of it as gives each stage four micro-batches.
        compute_dtype: bfloat16 runs forward under autocast. Gradients stay fp32.
        balance: May also be "elastic", which leaves what a slow replica cannot take for the next
            step, and needs `run`.
        loss_fn: `loss_fn(model, samples)` gives the summed loss of some samples, alone or with a
            mapping of other sums. `count_fn(batch)` gives the number of terms in a batch, which
            all are divided by. By default both are those of a transformers causal language model.

    Attributes:
        steps: How far this process is: its next step is `steps + 1`.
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
        state: Mapping[str, Any] | None = None,
        checkpoints: Checkpoints | None = None,
        metrics: Metrics | None = None,
        policy: Policy | None = None,
        on_change: Callable[[Change], object] | None = None,
        balance: Balance | None = None,
        speeds: Sequence[float] | None = None,
        power: PowerBoost | None = None,
        check_every: int | None = 100,
        hang_timeout: float | None = 30.0,
        loss_fn: LossFn | None = None,
        count_fn: Callable[[Batch], int] | None = None,
        reshard: Mapping[str, Any] | None = None,
        optimizer_copies: int | None = None,
        weight_dtype: torch.dtype = torch.float32,
        overlap_gather: bool = False,
        assume_elementwise: bool = False,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.job = job
        self.steps = self._passes = self._pass_start = 0
        self._micro_batch, self._compute_dtype = micro_batch, compute_dtype
        self._experts = ExpertTally(model, job)
        self._keeps_rows_apart = keeps_rows_apart(model)
        with job.control.all_or_none("Trainer"):
            if micro_batch is not None and micro_batch < 1:
                raise ValueError(f"micro_batch must be positive or None, not {micro_batch}")
            if compute_dtype not in (torch.float32, torch.bfloat16):
                raise ValueError(f"compute_dtype must be float32 or bfloat16, not {compute_dtype}")
            if (weight_dtype, compute_dtype) == (torch.bfloat16, torch.float32):
                raise ValueError("bfloat16 weights need compute_dtype=torch.bfloat16")
            self._loss, self._count = choose_objective(model, loss_fn, count_fn)
        self._elastic = Elastic(
            model,
            optimizer,
            job,
            max_grad_norm=max_grad_norm,
            lr_scheduler=lr_scheduler,
            state=state,
            checkpoints=checkpoints,
            metrics=metrics,
            policy=policy,
            on_change=on_change,
            balance=balance,
            speeds=speeds,
            power=power,
            check_every=check_every,
            hang_timeout=hang_timeout,
            reshard=reshard,
            optimizer_copies=optimizer_copies,
            weight_dtype=weight_dtype,
            overlap_gather=overlap_gather,
            assume_elementwise=assume_elementwise,
            settings={"micro_batch": micro_batch, "compute_dtype": compute_dtype},
        )

    @property
    def membership(self) -> Change | None:
        """Give the latest change, or else the start. A worker that joins has none until it has."""
        return self._elastic.membership

    @property
    def non_finite_steps(self) -> int:
        """Count the steps that were skipped for their gradient since the last update."""
        return self._elastic.non_finite_steps

    def run(self, batches: Batches, epochs: int | None = None) -> Iterator[StepResult]:
        """Train on all of `batches`, going to wherever a resume, a join or a rollback says.

        Args:
            batches: A list or a loader with one pass of global batches, which follows the passes
                that earlier calls have finished. Or a function that gives all batches from a given
                index on, which saves reading the earlier ones.
            epochs: Make so many passes, and call any `set_epoch` before each. A rollback can then
                go back into an earlier one.
        """
        source: Source
        if isinstance(batches, Source) or callable(batches):
            if epochs is not None:
                raise ValueError("epochs is for a list or a loader, as a function gives all passes")
            source = batches if isinstance(batches, Source) else Indexed(batches)
        else:
            source = Passes(batches, self._passes, self._pass_start, epochs)
        elastic, feed = self._elastic, Feed(source)
        elastic.join()
        while feed.seek(position := elastic.position):
            with closing(elastic.loop()) as turns:
                self.steps = next(turns)
                if not (window := feed.window(position)):
                    break
                feed.read_ahead(window, position, elastic.prefetch)
                result = elastic.step(self._backward, window, count=self._count)
            self.steps = elastic.steps
            if result.committed:
                yield result
        else:
            self.steps = feed.end  # the job is past this whole pass
        self._passes, self._pass_start = self._passes + (epochs or 1), feed.end

    def step(self, batch: Batch) -> StepResult:
        """Train on a global batch: the same tensors on every rank, with samples first.

        It returns once the step has committed. The n-th call is step n, so after a resume or a
        join, the calls for steps that the job has done already return at once.
        """
        elastic = self._elastic
        elastic.join()
        if elastic.position[:2] != (elastic.steps, 0):
            raise ValueError(
                "after steps with balance='elastic', steps and batches do not line up: "
                "loop over trainer.run(batches), which keeps what a step leaves"
            )
        with closing(elastic.loop(self.steps + 1)) as turns:
            for index in turns:
                if index < self.steps:
                    self.steps = index
                    raise RolledBack(index)
                if (result := elastic.step(self._backward, batch, count=self._count)).committed:
                    self.steps += 1
                    return result
        self.steps += 1
        if self.steps == elastic.steps:
            check_order(batch, elastic.position)
        return StepResult(self.steps, math.nan, math.nan, 0, (), ALREADY_TRAINED)

    def evaluate(self, batches: Iterable[Batch] | Callable[[], Iterable[Batch]]) -> float:
        """Give the mean loss over the labelled tokens of some global batches. All ranks call this.

        It begins again if a worker dies, so an iterator is read into a list. A function that gives
        the batches saves that. Training goes on as if this had not been called.
        """
        again = list(batches) if isinstance(batches, Iterator) else batches
        loss = self.job.retry(lambda: self._mean_loss(again() if callable(again) else again))
        self._elastic.log_evaluation(loss)
        return loss

    def save(self) -> Path:
        """Write a checkpoint now, and return it once it is complete. All ranks call this."""
        return self._elastic.save()

    def _backward(self, attempt: Attempt) -> None:
        """Run this replica's forward and backward passes."""

        def loss_of(batch: Batch) -> Tensor:
            means = {name: value / attempt.count for name, value in self._forward(batch).items()}
            attempt.record(**means)
            return means["loss"]

        self._check_packing(attempt.work.window)
        if not self.model.training:
            self.model.train()
        attempt.forward_backward(loss_of, self._micro_batch)

    def _check_packing(self, window: Window | None) -> None:
        is_apart = self._keeps_rows_apart if window and window.is_packed else True
        if is_apart is False:
            raise Refusal(
                f"the self-check found that a {type(self.model).__name__} cannot be packed"
            )
        if is_apart is None and self._loss is causal_lm_loss:
            raise Refusal(
                f"a {type(self.model).__name__} is not known to keep packed rows apart. If its "
                "causal attention does so by position_ids, say that with a loss_fn of your own"
            )

    def _forward(self, batch: Batch) -> dict[str, Tensor]:
        device, autocast = self.job.device, self._compute_dtype != torch.float32
        with traced("forward", device), torch.autocast(device.type, torch.bfloat16, autocast):
            own = dict(batch) if isinstance(batch, Mapping) else batch  # the loss may edit it
            return loss_and_metrics(self._loss(self.model, own))

    def _mean_loss(self, batches: Iterable[Batch]) -> float:
        job, modes = self.job, {module: module.training for module in self.model.modules()}
        total, tokens, fingerprint = torch.zeros((), dtype=torch.float64, device=job.device), 0, 0

        def loss_of(batch: Batch) -> Tensor:
            self._experts.clear()
            return self._forward(batch)["loss"].double()

        try:
            self.model.eval()
            gpus = [job.device] * (job.device.type == "cuda")
            with torch.no_grad(), torch.random.fork_rng(gpus), self._experts.deferred():
                for batch in batches:
                    fingerprint = hash((fingerprint, digest(batch)))
                    tokens += count_terms(batch, self._count)
                    self._check_packing(Window.of(batch))
                    pieces = self._elastic.split(batch, self._micro_batch)
                    total += sum(forward_backward(loss_of, pieces, job))
        finally:
            for module, mode in modes.items():
                module.training = mode
        job.world.all_reduce(total if job.shard == 0 else total.zero_())
        job.confirm(job.world)
        job.control.agree("evaluate", {"the batches": fingerprint})
        if not tokens:
            raise Refusal("there is no labelled token to evaluate on")
        return total.item() / tokens
