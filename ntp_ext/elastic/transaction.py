"""One step as a transaction: open it, commit it, and then update the weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from enum import Enum, auto
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ntp_ext.comm import Job
from ntp_ext.comm.hangs import HangDetector
from ntp_ext.comm.tracing import traced
from ntp_ext.comm.transfers import download, upload
from ntp_ext.control.decision import Roster
from ntp_ext.data.batch import Batch, Position, Window, count_terms
from ntp_ext.elastic.attempt import Attempt, Work
from ntp_ext.elastic.experts import ExpertTally
from ntp_ext.elastic.metric_names import MetricNames
from ntp_ext.elastic.muon import ShardedMuon
from ntp_ext.elastic.pace import Pacer
from ntp_ext.elastic.settings import Settings
from ntp_ext.elastic.sharing import Shares
from ntp_ext.errors import CommunicationError, Refusal
from ntp_ext.layers import Dropout, MixtureOfExperts
from ntp_ext.layers.attention import AttentionCore
from ntp_ext.metrics import StepResult
from ntp_ext.plan.placement import Placement
from ntp_ext.reshard import ReshardScheduler, SyncResult
from ntp_ext.reshard.commit import Sums
from ntp_ext.reshard.gather import WeightGather
from ntp_ext.state import TrainingState
from ntp_ext.state.training import NON_FINITE

NOISES = (Dropout, "p"), (AttentionCore, "dropout"), (MixtureOfExperts, "jitter")

Record = dict[str, Any]  # of a committed step: all that a rank needs to make its update


class OutOfStep(Refusal):
    """Ranks brought different batches or learning rates to a step."""


class Unreadable(Refusal):
    """Some replica cannot read its rows, so no rank has begun the step."""


class Asked(CommunicationError):
    """Some rank knows of a request, so all give up the epoch before the step begins."""


class Stranded(Exception):
    """Some rank has given up on the store, so all are to save and stop before the step begins."""


class Phase(Enum):
    IDLE = auto()
    OPEN = auto()  # a recovery can undo the step, or finish it if any rank saw it commit
    UPDATING = auto()  # nothing can mend an error here


class Transaction:
    """Changes the training state only after the commit, the all-reduce that ends the sync.

    Attributes:
        result: Of the latest step, once this rank has applied it, and until the next begins.
    """

    def __init__(self, state: TrainingState, job: Job, settings: Settings) -> None:
        self.phase = Phase.IDLE
        self.result: StepResult | None = None
        self.pacer = Pacer(state.model, job, settings)
        self._state = state
        self._job = job
        self._settings = settings
        self._experts = ExpertTally(state.model, job)
        self._names = MetricNames(job.member.store)
        self._scheduler: ReshardScheduler | None = None
        self._gather: WeightGather | None = None
        self._muon: ShardedMuon | None = None
        self._undo: Callable[[], None] = lambda: None
        modules = list(state.model.modules())
        self._noises = [(m, rate) for m in modules for kind, rate in NOISES if isinstance(m, kind)]

    @property
    def owes_weights(self) -> bool:
        return bool(self._gather and self._gather.is_pending)

    def plan(self, placement: Placement, workers: Roster, verify: bool) -> None:
        """Plan the sync and the batch shares of a new epoch. All its ranks call this."""
        job, options = self._job, dict(self._settings.reshard)
        if job.layout != job.launched:
            options.pop("grouping", None)
        options["verify"] = verify
        masters = self._state.tensors.masters
        masters.settle_in(job.slot)
        gather = WeightGather(masters.shards, masters.dtype, job, masters.land) if masters else None
        self._scheduler = ReshardScheduler(self._state.model, job, **options, gather=gather)
        self._gather, self._muon = gather, ShardedMuon(self._state, job)
        self._expect_weights()
        self.settle()
        self.pacer.plan(placement, workers)
        HangDetector(job, placement.workers, self._settings.hang_timeout).start()

    def open(self, window: Window | None, count: Callable[[Batch], Any], asked: bool) -> Attempt:
        """Agree with all ranks on the step's work, unless any was `asked` to change the job."""
        assert self._scheduler
        shares, fault = self.pacer.shares(window), None
        try:
            if window:
                window.read(shares.own)
        except ValueError as error:
            fault = error
        seed = self._agree(window, shares, asked, fault)
        parts = window.parts(0, sum(shares.counts)) if window else []
        terms = sum(count_terms(part, count) for part in parts)
        self.phase, self._undo = Phase.OPEN, self._state.savepoint()
        self._state.model.zero_grad()
        split = partial(self.pacer.sharer.split, window, shares.own)
        work = Work(window, shares, terms, seed)
        attempt = Attempt(work, self._job, self._scheduler, split, self._experts)
        if self._gather:
            is_idle = bool(window) and not shares.counts[self._job.replica]
            self._gather.begin(partial(attempt.stopwatch.lap, None), is_idle)
        return attempt

    def announce_stranding(self) -> None:
        """Meet the ranks that are opening the next step, as the store has failed this one."""
        with suppress(Stranded):
            self._agree(None, Shares(), asked=False)

    def commit(self, attempt: Attempt) -> tuple[Record, Sums]:
        """Complete the sync, and sum all ranks' norms, metrics and times."""
        scheduler, work = self._scheduler, attempt.work
        assert scheduler
        if work.is_empty:
            self.settle()
            return self._record(work, SyncResult(0.0, 0.0), {"loss": 0.0}, "no labelled tokens"), {}
        scheduler.sync()
        terms = self._names.terms(attempt.metrics if self._job.shard == 0 else {})
        totals = scheduler.commit(terms={**terms, **self.pacer.terms(attempt)})
        if len(totals.unused) == len(scheduler.synced):
            raise Refusal("elastic.step's function ran no backward pass through the model")
        skipped = None if math.isfinite(totals.grad_norm) else NON_FINITE
        if self._muon and not skipped:
            clipping = totals.clipping(self._settings.max_grad_norm)
            self._muon.prepare(scheduler.sums(totals), clipping)
        attempt.stopwatch.stop()
        metrics = self._names.read(totals.sums)
        if isinstance(self._state.lr_scheduler, ReduceLROnPlateau) and "loss" not in metrics:
            raise Refusal("ReduceLROnPlateau needs the step's loss: call attempt.record(loss=...)")
        return self._record(work, totals, metrics, skipped), totals.sums

    def update(self, record: Record) -> StepResult:
        """Apply a step that has committed, here or on any other rank."""
        result, state = StepResult(**record["result"]), self._state
        self.phase = Phase.UPDATING
        if result.skipped in (None, NON_FINITE):
            assert self._scheduler
            totals = SyncResult(result.loss, result.grad_norm, record["unused"])
            self._scheduler.accept(totals, self._settings.max_grad_norm)
        if not result.skipped:
            with traced("optimizer", state.device), state.tensors.masters.as_parameters():
                if self._muon:
                    self._muon.update()
                state.optimizer.step()
            self._expect_weights()
            if isinstance(state.lr_scheduler, ReduceLROnPlateau):
                state.lr_scheduler.step(result.loss)
            elif state.lr_scheduler:
                state.lr_scheduler.step()
        state.commit(record)
        self._job.epoch.activity.close(state.device)
        self.phase, self.result = Phase.IDLE, result
        return result

    def settle(self) -> None:
        """Complete the weights, if they are still to be gathered. All ranks call this."""
        if self._gather and self.owes_weights:
            with traced("gather", self._job.device):
                self._gather.finish()
            if self.phase is not Phase.OPEN:  # in a step, some ranks may be through already
                self._job.confirm(self._job.world)

    def observe(self, attempt: Attempt, sums: Sums) -> None:
        """Learn the replicas' speeds from the step. On a GPU, the optimizer runs meanwhile."""
        if sums and self.result:
            self.result = replace(self.result, replicas=self.pacer.observe(attempt, sums))

    def halt(self) -> None:
        """Let go of an aborted epoch, but keep the gradients: the step may yet have committed."""
        if self._scheduler:
            self._scheduler.close()
        self._gather = None

    def undo(self) -> None:
        """Undo an unfinished step, and free the gradients, which leaves room for a migration."""
        self.halt()
        if self.phase is Phase.OPEN:
            self._undo()
        self.phase, self._scheduler, self._muon = Phase.IDLE, None, None
        self._state.model.zero_grad()
        torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache

    def _expect_weights(self) -> None:
        if self._gather:
            self._state.tensors.masters.offer(self._gather.views)
            self._gather.expect()

    def _agree(
        self, window: Window | None, shares: Shares, asked: bool, fault: ValueError | None = None
    ) -> int | None:
        """Check that all ranks are about to do the same, and give them one seed for dropout."""
        activity, fingerprint = self._job.epoch.activity, window.fingerprint if window else 0
        digests = [fingerprint, hash(self._rates()) >> 1, shares.digest]
        # Each stage calls the loss, and must draw the same noise for a micro-batch.
        is_random = self._job.launched.has_stages or any(starmap(getattr, self._noises))
        seed = int(torch.randint(1, 2**60, (), device="cpu")) if is_random else 0
        facts = self._job.member.is_stranded, asked, bool(fault), seed, int(activity.took * 1000)
        own = torch.tensor([*facts, *digests], device="cpu")
        bounds = upload(torch.stack([own, -own]), self._job.device)
        bounds = download(self._job.world.all_reduce(bounds, "max"))
        self._job.wait()
        highest, lowest = bounds[:, len(facts) :].tolist()
        any_stranded, any_asked, any_fault, seed, milliseconds = bounds[0, : len(facts)].tolist()
        if any_stranded:
            raise Stranded
        if any_asked:
            raise Asked
        for name, high, low in zip(("batch", "learning rate"), highest, lowest, strict=False):
            if high != -low:
                self._job.confirm(self._job.world)
                raise OutOfStep(
                    f"ranks disagree on the {name} in step {self._state.steps + 1}: "
                    "every rank must pass the same global batch and follow the same schedule"
                )
        if highest[-1] != -lowest[-1]:  # hosts may round differently; a new epoch evens that out
            raise CommunicationError("ranks came to different shares of the batch")
        if any_fault:
            self._refuse_together(fault)
        activity.open(milliseconds / 1000, has_batch=window is not None)
        return seed or None

    def _refuse_together(self, fault: ValueError | None) -> None:
        """Tell all ranks what only those that read the rows have found."""
        try:
            with self._job.control.all_or_none("reading"):
                if fault:
                    raise fault
        except Refusal as refusal:
            raise Unreadable(str(refusal)) from None

    def _record(
        self, work: Work, totals: SyncResult, metrics: dict[str, float], skipped: str | None
    ) -> Record:
        state = self._state
        loss, balancing = metrics.pop("loss", math.nan), metrics.pop("balancing_loss", None)
        result = StepResult(
            *(state.steps + 1, loss, totals.grad_norm, work.terms, work.shares.counts, skipped),
            *(self._rates()[0], balancing),
            metrics=metrics,
        )
        position = Position.after(state.steps, state.last)
        if work.window:
            position = work.window.advance(position, sum(work.shares.counts))
        else:
            position = Position(position.batches + 1)
        return {
            "result": {name: value for name, value in asdict(result).items() if name != "replicas"},
            "unused": totals.unused,
            "batch": position.digest,
            "mark": position.mark,
            "position": [position.batches, position.rows],
        }

    def _rates(self) -> tuple[float, ...]:
        return tuple(float(group.get("lr", 0)) for group in self._state.optimizer.param_groups)
