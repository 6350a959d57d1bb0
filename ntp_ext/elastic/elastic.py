"""The owner of a training step, which commits it whatever dies on the way.

```
   ┌─► top of the loop ─► open ─► attempt ─► commit ─► update ─┐
   │         ▲             ▲ └───────┴──┬──────┘         ▲     │
   │         │             │            ▼                │     │
   │         │             └─ redo ─ recover ─ roll forward    │
   │         └── another step's state ──┘                      │
   └───────────────────────────────────────────────────────────┘
```
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.checkpoint import CheckpointManager, Checkpoints
from ntp_ext.checkpoint.manager import config_of
from ntp_ext.comm import Job
from ntp_ext.comm.job import RecoveryHandler
from ntp_ext.comm.tracing import traced
from ntp_ext.control import Event
from ntp_ext.control.quorum import Situation
from ntp_ext.data.batch import Batch, Position, Window, size_of
from ntp_ext.elastic.attempt import Attempt
from ntp_ext.elastic.guards import Guards
from ntp_ext.elastic.optimizers import check_optimizer, mark_sharded, settings_of
from ntp_ext.elastic.recovery import Outcome, Recovery
from ntp_ext.elastic.settings import Settings
from ntp_ext.elastic.stranding import stop_if_stranded
from ntp_ext.elastic.transaction import Asked, Phase, Transaction
from ntp_ext.errors import JobFailure, Refusal, RolledBack
from ntp_ext.metrics import Change, Metrics, StepResult
from ntp_ext.metrics.recorder import Recorder
from ntp_ext.metrics.results import ALREADY_TRAINED, ROLLED_BACK
from ntp_ext.models.export import describe
from ntp_ext.plan import Policy
from ntp_ext.plan.balance import Balance
from ntp_ext.power import PowerBoost
from ntp_ext.state import TrainingState
from ntp_ext.state.chain import members_of
from ntp_ext.state.models import other_models
from ntp_ext.state.training import random_state, set_random_state

T = TypeVar("T")


class Elastic:
    """Takes a training loop of your own through deaths, drains, joins and resumes.

    All ranks create one, after all the job's sharded models, and then make the same calls:

        for index in elastic.loop(1000):
            result = elastic.step(backward, batches[index])

    Args:
        model: All that `optimizer` trains. For several models, pass an `nn.ModuleList`.
        max_grad_norm: Clip the global gradient norm to this.
        lr_scheduler: Stepped after every update; a `ReduceLROnPlateau` with the step's loss.
        state: Other modules, and any objects with a state dict, by name. They are saved, rolled
            back and handed to a joining worker. An object must be alike on all ranks, unless it
            has `differs_by_rank = True`, as a log with times in it may.
        checkpoints: Where to save, and to resume from.
        metrics: Where to write the run's log.
        policy: What to do about a replica that has lost ranks. By default it shrinks.
        on_change: Called on every rank after a death, a drain or a join. It must not
            communicate. By default, rank 0 logs a warning.
        balance: How shares follow the replicas' measured speeds. "fixed" keeps the global batch,
            and "off" the first shares. "elastic" is for `Trainer.run`. By default "fixed", or
            "off" if `speeds` are given.
        speeds: Each replica's relative speed at launch, which sets its first share. By default,
            that of its busiest rank's part of the model.
        power: Raise the power limits of a degraded replica's GPUs, within these bounds.
        check_every: Steps between checks that all copies of every weight are still the same.
        hang_timeout: Exclude a worker that holds up a step for so many seconds, or for four steps'
            time if that is longer. None leaves it to the job's `timeout`.
        reshard: Keyword arguments for the `ReshardScheduler`, such as `bucket_bytes`.
        optimizer_copies: Shard the optimizer's state, and keep each element's in so many domains.
            By default every replica keeps all of it.
        weight_dtype: bfloat16 casts the trained weights, and their keepers update fp32 masters.
        overlap_gather: Gather a sharded optimizer's weights behind the next forward pass. Between
            steps they can then be used only in `job.retry`.
        assume_elementwise: Accept an optimizer that is not known to be element-wise.
        settings: Any settings of the loop that all ranks, and joining workers, must share.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        job: Job,
        *,
        max_grad_norm: float | None = None,
        lr_scheduler: LRScheduler | None = None,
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
        reshard: Mapping[str, Any] | None = None,
        optimizer_copies: int | None = None,
        weight_dtype: torch.dtype = torch.float32,
        overlap_gather: bool = False,
        assume_elementwise: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._job, self._member = job, job.member
        self._settings = own = Settings(
            max_grad_norm=max_grad_norm,
            policy=policy or Policy(),
            balance=balance or ("fixed" if speeds is None else "off"),
            speeds=None if speeds is None else tuple(speeds),
            power=power,
            check_every=check_every,
            hang_timeout=hang_timeout,
            reshard=reshard or {},
            optimizer_copies=optimizer_copies,
            weight_dtype=weight_dtype,
            overlap_gather=overlap_gather,
        )
        others = other_models(model, state or {}, job)
        with job.control.all_or_none("Elastic"):
            check_optimizer(optimizer, model, assume_elementwise)
            own.check(job.launched, has_checkpoints=bool(checkpoints))
            self._state = TrainingState(
                model,
                optimizer,
                lr_scheduler,
                job,
                others,
                state or {},
                optimizer_copies,
                weight_dtype,
            )
            self._state.metadata()  # refuses now what a save or a join could not encode
            self._recorder = metrics and Recorder(metrics, job.worker)
        pace = checkpoints and (checkpoints.every, checkpoints.keep)
        shared = {**vars(own), **(settings or {}), "checkpoints' every and keep": pace}
        shared |= {"the names in state": list(state or {}), "interleave": job.interleave}
        job.control.agree("Elastic", settings_of(optimizer, model) | shared)

        self._checkpoints = (
            CheckpointManager(checkpoints, self._state, job) if checkpoints else None
        )
        self._transaction = Transaction(self._state, job, own)
        self._guards = Guards(self._state, job, check_every)
        identity = (
            self._state.identity() | self._state.tensors.sharding() | config_of(describe(model))
        )
        self._recovery = Recovery(
            self._state, self._transaction, self._checkpoints, job, own, identity | shared
        )
        if self._recorder:
            job.member.on_leaving("metrics", self._recorder.close)
        self._on_change = on_change or self._log_change
        self._has_begun = self._may_step = self._owes_save = False
        self._turn_began = 0.0
        if job.handler:
            job.handler.flush()
        self._guards.compare_objects()
        self._recovery.start() if job.member.is_active else self._state.tensors.discard()
        if self._state.tensors.masters:
            mark_sharded(optimizer)
        job.handler = RecoveryHandler(self._persist, self._flush, self._transaction.settle)

    @property
    def steps(self) -> int:
        """Give the number of steps that the job has done."""
        return self._state.steps

    @property
    def position(self) -> Position:
        """Say how far those steps have got in the data."""
        position = Position.after(self._state.steps, self._state.last)
        # A newcomer must not fail on its data, as it holds shards. The job will send it away.
        return position if self._member.is_proven else position._replace(digest=None)

    @property
    def membership(self) -> Change | None:
        """Give the latest change, or else the start. A worker that joins has none until it has."""
        return self._recovery.latest

    @property
    def non_finite_steps(self) -> int:
        """Count the steps that were skipped for their gradient since the last update."""
        return self._state.non_finite_steps

    def join(self) -> None:
        """Return once this worker has a place and the job's state. `loop` does this by itself."""
        if not self._has_begun and self._recorder and self.membership:
            self._recorder.layout(self.membership)
        self._has_begun = True
        if not self._member.is_active:
            self._recovery.apply()
            self._recover("ready", time.perf_counter())

    def loop(self, stop: int | None = None) -> Generator[int, None, None]:
        """Yield the index of each step to take, until the job has done `stop` steps.

        It starts where a resume or a join has put the job, and goes back after a rollback.
        """
        if self._transaction.phase is not Phase.IDLE:
            raise RuntimeError("an earlier step failed midway, and ranks cannot resume it together")
        self.join()
        optimizers = {self._state.optimizer, *members_of(self._state.optimizer)}
        hooks = [each.register_step_pre_hook(self._refuse_own_update) for each in optimizers]
        try:
            while stop is None or self.steps < stop:
                self._turn_began, self._may_step = time.perf_counter(), True
                self._state.apply_random()
                self._state.objects.reach_top()
                self._guards.at_top()
                yield self.steps
                if self._may_step and not self._state.adopted:
                    raise RuntimeError("each turn of elastic.loop must call elastic.step, or break")
            if self.steps == stop:
                self._state.apply_random()
        finally:
            self._may_step = False
            for hook in hooks:
                hook.remove()

    def step(
        self,
        backward: Callable[[Attempt], object],
        batch: Batch | None = None,
        *,
        count: Callable[[Batch], Any] = size_of,
    ) -> StepResult:
        """Train one step: call `backward`, sum the gradients over all replicas, and update.

        If the result is not `committed`, the job is at another step, which the loop yields next.

        Args:
            backward: Runs this replica's forward and backward passes. It is called again if a
                worker dies before the commit.
            batch: The global batch, the same on every rank: tensors with samples first.
            count: Gives the number of terms of the loss in a batch, by default its samples. A
                step with none is skipped.
        """
        first = self.steps
        window = self._begin_step(batch)
        random = random_state(self._job.device)
        while self.steps == first and not self._state.adopted:
            began = time.perf_counter()
            try:
                self._try_step(backward, window, count)
                break
            except Exception as error:
                stop_if_stranded(error, self._job, self._transaction, self._checkpoints)
                if not self._recovery.survives(error):
                    raise
            # This undoes the step or finishes it, or else brings the state of another step.
            self._recover("ready", began)
            if self.steps == first:
                set_random_state(random, self._job.device)
        return self._end_step(first)

    def split(self, batch: Batch, size: int | None = None) -> list[Batch]:
        """Give this replica's micro-batches of a global batch outside a step, as to evaluate."""
        pacer, window = self._transaction.pacer, Window.of(batch)
        return list(pacer.sharer.split(window, pacer.shares(window, whole=True).own, size).values())

    def prefetch(self, window: Window) -> int:
        """Read the rows that this replica would take now, and count those that all would."""
        shares = self._transaction.pacer.shares(window)
        window.read(shares.own)
        return sum(shares.counts)

    def save(self) -> Path:
        """Write a checkpoint now, and return it once it is complete. All ranks call this."""
        if not self._checkpoints:
            raise ValueError("there is nowhere to save: give Elastic or the Trainer checkpoints")
        if self._transaction.phase is not Phase.IDLE:
            raise RuntimeError("elastic.save cannot be called within a step, or after a failed one")
        if not self._may_step:  # or else the top of the loop has just done so
            self._state.objects.take()
            self._guards.note_save()
        return self._job.retry(self._checkpoints.save)

    def log_evaluation(self, loss: float) -> None:
        """Write a held-out loss to the run's metrics. All ranks call this, and one writes."""
        if self._recorder and self.membership:
            self.join()
            self._recorder.evaluation(self.steps, float(loss))

    def _begin_step(self, batch: Batch | None) -> Window | None:
        if not self._may_step:
            raise RuntimeError("call elastic.step once in each turn of `for ... in elastic.loop()`")
        if self._settings.balance == "elastic" and not isinstance(batch, Window):
            raise ValueError(
                "with balance='elastic', steps and batches do not line up: "
                "loop over trainer.run(batches), which keeps what a step leaves"
            )
        window = batch if batch is None or isinstance(batch, Window) else Window.of(batch)
        self._guards.before_step()
        self._may_step = False
        self._save_if_owed()
        self._transaction.result = None
        return window

    def _try_step(
        self,
        backward: Callable[[Attempt], object],
        window: Window | None,
        count: Callable[[Batch], Any],
    ) -> None:
        transaction = self._transaction
        self._member.step_in_flight = self.steps + 1
        if self._member.is_deserted:
            raise Asked
        attempt = transaction.open(window, count, self._recovery.is_asked)
        attempt.run(backward)
        record, sums = transaction.commit(attempt)
        transaction.update(record)
        transaction.observe(attempt, sums)

        self._member.step_in_flight = 0
        self._recovery.note_step()
        if self._guards.is_due or not self._settings.overlap_gather:
            transaction.settle()
        self._guards.after_step()  # before a checkpoint could take a fault in
        if self._checkpoints:
            self._checkpoints.note_step()
            if not self._state.objects:  # or else the loop has yet to bring those up to date
                self._checkpoints.save_if_due()

    def _end_step(self, first: int) -> StepResult:
        self._member.step_in_flight = 0
        self._guards.remember()
        if not (result := self._transaction.result):
            cause = ALREADY_TRAINED if self.steps > first else ROLLED_BACK
            return StepResult(first + 1, math.nan, math.nan, 0, (), cause)
        is_due = self._checkpoints and self._checkpoints.is_due
        self._owes_save = bool(is_due and self._state.objects)
        if self._recorder:
            self._recorder.step(result, time.perf_counter() - self._turn_began)
        return result

    def _recover(self, situation: Situation, began: float) -> None:
        with traced("recovery", self._job.device):
            outcome = self._recovery.run(situation, began)
        self._guards.remember()
        self._owes_save &= not self._state.adopted
        if outcome.change:
            if self._recorder:
                self._recorder.layout(outcome.change)
            self._on_change(outcome.change)
        if outcome.stop or outcome.fault:
            self._stop(outcome)

    def _persist(self, action: Callable[[], T], closing: bool = False) -> T:
        """Call `action` between steps, and after each failure recover and call it again."""
        if self._transaction.phase is Phase.OPEN and not closing:
            self._transaction.settle()  # now, as peers may need this rank's rounds to get here
            return action()  # the whole attempt is made again
        steps = self.steps
        while True:
            began = time.perf_counter()
            try:
                if closing:
                    self._member.log.post(
                        Event("close", self._job.worker, "closed the job", step=steps)
                    )
                return action()
            except Exception as error:
                stop_if_stranded(error, self._job, self._transaction, self._checkpoints)
                if self._job.closed or not self._recovery.survives(error):
                    raise
            self.join()
            self._recover("closing" if closing else "between", began)
            if self.steps != steps:
                raise RolledBack(self.steps)

    def _save_if_owed(self) -> None:
        """Start a checkpoint that has waited for the loop to bring its objects up to date."""
        if self._owes_save and self._checkpoints:
            self._owes_save = False
            with suppress(RolledBack):
                self._job.retry(self._checkpoints.save_if_due)

    def _flush(self) -> None:
        if self._transaction.owes_weights:  # which a job that is closing could not recover
            with suppress(RolledBack):
                self._job.retry(self._transaction.settle)
        self._state.objects.take()
        self._save_if_owed()
        if self._checkpoints:
            self._checkpoints.flush()

    def _stop(self, outcome: Outcome) -> NoReturn:
        """Save, and end the job for a signal or for a step that keeps failing."""
        self._member.prove()
        saved = "nothing is saved"
        try:
            if self._checkpoints:
                saved = f"step {self.steps} is saved in {self._persist(self._checkpoints.save)}"
        except RolledBack:
            saved = f"a death during the save leaves the checkpoint of step {self.steps}"
        except Refusal as refusal:
            raise JobFailure(f"the job stops, and {refusal}") from None
        if outcome.fault:
            raise JobFailure(f"{outcome.fault}. So the job ends, and {saved}")
        self._member.post("stop", "stopped the job", outcome.stop)
        if self._job.rank == 0:
            logging.getLogger("ntp_ext").warning("stopped by a signal; %s", saved)
        self._job.close()
        raise SystemExit(outcome.stop)

    def _refuse_own_update(self, *_: object) -> None:
        if self._transaction.phase is not Phase.UPDATING:
            raise RuntimeError("leave optimizer.step to elastic.step, which calls it at the commit")

    def _log_change(self, change: Change) -> None:
        if self._job.rank == 0:
            logging.getLogger("ntp_ext").warning("%s", change)
