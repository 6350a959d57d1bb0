"""Deciding, from gradient hooks, when each bucket's sync may start."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, Refusal
from ntp_ext.comm.tracing import traced
from ntp_ext.layers.sharded import shards_of
from ntp_ext.plan import Grouping, plan_sync
from ntp_ext.plan.sync import chunk_size, plan_sharded_sync, plan_staged_sync
from ntp_ext.reshard.buckets import Buckets, bucket_members, gradient_dtype
from ntp_ext.reshard.checks import check_copies, check_parameters, differs_in_replica
from ntp_ext.reshard.commit import Sums, Terms, sum_over_ranks
from ntp_ext.reshard.executor import SyncExecutor
from ntp_ext.reshard.gather import WeightGather
from ntp_ext.reshard.pacing import RoundPacer

BUCKET_BYTES = 64 << 20


@dataclass(frozen=True)
class SyncResult:
    """Holds what a sync has found, the same on every rank.

    Attributes:
        grad_norm: Taken before clipping. It may be non-finite.
        unused: The trainable parameters, by their order, that got no gradient on any rank.
        figures: The sums of those that `finish` was given.
        sums: The sums of the terms that `commit` was given.
    """

    loss: float
    grad_norm: float
    unused: tuple[int, ...] = ()
    figures: tuple[float, ...] = ()
    sums: Sums = field(default_factory=dict, compare=False, repr=False)

    def clipping(self, max_grad_norm: float | None) -> float:
        """Give the factor that clips the gradients, as torch's `clip_grad_norm_` does."""
        if max_grad_norm is None or not math.isfinite(self.grad_norm):
            return 1.0
        return min(max_grad_norm / (self.grad_norm + 1e-6), 1.0)


class ReshardScheduler:
    """Sums a model's gradients over all replicas while backward runs.

    Every rank creates one, and calls `finish` once per step even if it ran no backward. Gradients
    are summed, not averaged: divide the loss by the size of the global batch. A later scheduler
    for the same model takes over from this one. From the last backward pass until `finish`, leave
    `job.world` to the sync.

    Args:
        bucket_bytes: Gradient bytes per rank that are sent off together. It bounds the scratch.
        wire_dtype: float32, or bfloat16 to halve the traffic and round at every hop.
        max_sms: The most of a GPU that one of the sync's kernels may take.
        grouping: `ntp_ext.plan.Grouping` to use in place of the planner's choice.
        verify: Compare the ranks' settings, parameters and weights first.
        gather: With it, only an element's keepers get its sum. `Elastic` passes one.

    Attributes:
        synced: The trainable parameters.
        on_sync: Called once, at the next gradient that is not under `no_sync`.
    """

    def __init__(
        self,
        model: nn.Module,
        job: Job,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        wire_dtype: torch.dtype = torch.float32,
        max_sms: int = 32,
        grouping: Grouping | None = None,
        verify: bool = True,
        gather: WeightGather | None = None,
    ) -> None:
        striped = gather.specs if gather else {}
        with job.control.all_or_none("ReshardScheduler") if verify else nullcontext():
            shards = shards_of(model, job)
            check_parameters(shards, job, striped)
            if wire_dtype not in (torch.float32, torch.bfloat16):
                raise ValueError(f"wire_dtype must be float32 or bfloat16, not {wire_dtype}")
            if bucket_bytes < 1:
                raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
            if grouping and job.launched.has_stages:
                raise ValueError("a job with stages takes no grouping, as it has one for each cut")
            if grouping and gather:
                raise ValueError("a job with a sharded optimizer takes no grouping")
            if grouping and grouping.layout != job.layout:
                raise ValueError(f"the grouping is for layout {grouping.layout}, not {job.layout}")
        if verify:
            job.control.agree(
                "ReshardScheduler",
                {"bucket_bytes": bucket_bytes, "wire_dtype": wire_dtype, "grouping": grouping}
                | {name: (spec, p.dtype, "trains" * p.requires_grad) for name, p, spec in shards}
                | {"the order of parameters": [shard.name for shard in shards]},
            )
            check_copies(shards, job)
        if previous := vars(model).get("_reshard_scheduler"):
            previous.close()

        self._model = model
        self._job = job
        self._known = {shard.parameter: shard.parameter.requires_grad for shard in shards}
        self.synced = [shard for shard in shards if shard.parameter.requires_grad]
        specs = [striped.get(parameter, spec) for _, parameter, spec in self.synced]
        numel = max(bucket_bytes // 4, 1)
        self._members = bucket_members(self.synced, job.cuts, max(job.layout.degrees), numel)
        # A rank has only its stage's share of the rounds.
        chunk = chunk_size(specs, min(job.layout.degrees) * max(job.layout.stages), numel)
        if grouping:
            plan = plan_sync(specs, self._members, grouping, job.rank, chunk)
        elif gather:
            plan = plan_sharded_sync(specs, self._members, job.layout, job.groups, job.rank, chunk)
        else:
            plan = plan_staged_sync(specs, self._members, job.layout, job.cuts, job.rank, chunk)
        self._plan, self._wire_dtype, self._gather = plan, wire_dtype, gather
        dtypes = [gradient_dtype(self.synced[members[0]].parameter) for members in self._members]
        loan = gather.plan(numel, chunk) if gather else 0
        self._executor = SyncExecutor(plan, dtypes, job, wire_dtype, max_sms, loan)
        if gather:
            gather.borrow(self._executor)
        self._buckets = Buckets(self.synced, plan, self._executor.buckets)
        self._pacer = RoundPacer(self._executor, job)

        self.on_sync: Callable[[], None] | None = None
        self._syncing = True
        self._launched = 0
        self._squares: Tensor | float = 0.0  # this rank's term of the squared norm
        # The first gradient of each of these is kept, to see that it really is replicated.
        self._unverified = {
            index
            for index, spec in enumerate(specs)
            if spec.is_in(job.slot.chunks) and not (spec.axes or spec.partial)
        }
        self._witnesses: dict[int, Tensor] = {}
        self._hooks = [
            shard.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, shard in enumerate(self.synced)
        ]
        vars(model)["_reshard_scheduler"] = self

    @property
    def scratch_bytes(self) -> int:
        """Give the memory that the sync takes beside the gradients themselves."""
        return self._executor.scratch_bytes

    @property
    def network_bytes(self) -> int:
        """Give what this rank sends out of its domain in one sync, by its plan."""
        return round(self._plan.network_numel * self._wire_dtype.itemsize)

    def sums(self, result: SyncResult) -> dict[Tensor, Tensor]:
        """Give the summed gradients by parameter, between `commit` and `accept`."""
        used = self._buckets.views.keys() - result.unused
        return {self.synced[index].parameter: self._buckets.views[index] for index in used}

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Make backward passes only accumulate. Wrap all but a step's last."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def pass_layer(self, layer: int) -> None:
        """Note that this replica's backward pass is through with `layer` and all after it.

        Rounds never start ahead of an earlier stage's layers. On a GPU, the gradient that is sent
        to that stage would queue behind rounds that wait for it.
        """
        if self._syncing:
            starts = (min(shard.spec.layers, default=-1) for shard in self.synced)
            self._seal_rest(index for index, start in enumerate(starts) if start >= layer)
            self._executor.release(self._ready_rounds())

    def finish(
        self,
        loss: Tensor | float = 0.0,
        *,
        max_grad_norm: float | None = None,
        figures: Callable[[], Sequence[Tensor | float]] = tuple,
    ) -> SyncResult:
        """Complete the sync, so that every `.grad` is the sum over all replicas.

        A parameter that got no gradient on any rank keeps `.grad` as None.

        Args:
            loss: This replica's term of the loss, to be summed with the others'. The last stage's
                counts.
            max_grad_norm: Scale the gradients down to this global norm, if theirs is finite.
            figures: Gives numbers to sum over all ranks, in an all-reduce that runs anyway. It is
                called once the whole sync has been started.
        """
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        self.sync()
        result = self.commit(loss, {"figures": figures()})
        self.accept(result, max_grad_norm)
        return replace(result, figures=result.sums["figures"])

    def sync(self) -> None:
        """Start all of the sync that backward has not. This is the first part of `finish`."""
        self._check_usable()
        self._buckets.check_untouched()
        self._seal_rest(self._buckets.views)
        self._pacer.end_step()
        self._squares = self._executor.drain()

    def commit(self, loss: Tensor | float = 0.0, terms: Terms | None = None) -> SyncResult:
        """Agree on the norm and on `terms`. If this returns on any rank, all have their sums."""
        job, shards = self._job, self.synced
        with traced("commit", job.device):
            differs: list[Tensor | float] = [0] * len(shards)
            for index in sorted(self._witnesses):
                differs[index] = differs_in_replica(self._witnesses.pop(index), job)
            own: Terms = {
                "squares": [self._squares],
                "loss": [loss if job.shard == 0 and job.is_last_stage else 0],
                "used": [shard.parameter.grad is not None for shard in shards],
                "differs": differs,
            }
            sums = sum_over_ranks({**own, **(terms or {})}, job)
        for shard in compress(shards, sums["differs"]):
            raise Refusal(
                f"{shard.name} is replicated, but the ranks of a replica got different "
                "gradients for it. If each applies it to its own heads or columns, pass its "
                "module to mark_partial. Otherwise give them the same inputs and random state"
            )
        unused = tuple(index for index, ranks in enumerate(sums["used"]) if not ranks)
        self._unverified.intersection_update(unused)
        return SyncResult(sums["loss"][0], math.sqrt(sums["squares"][0]), unused, sums=sums)

    def accept(self, result: SyncResult, max_grad_norm: float | None) -> None:
        """Hand the summed gradients to their parameters, and clip them. It does not communicate."""
        self._buckets.hand_over(set(result.unused))
        self._launched = 0
        if (scale := result.clipping(max_grad_norm)) < 1:
            torch._foreach_mul_(self._buckets.buffers, scale)

    def close(self) -> None:
        """Remove the hooks and release the communicators. All ranks call this, or none."""
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            del vars(self._model)["_reshard_scheduler"]
            self.on_sync = None
            self._pacer.stop()
            if self._gather:
                self._gather.close()
            self._executor.close()

    def __deepcopy__(self, _: object) -> None:
        """Give a copy of the model no scheduler."""

    def _on_gradient(self, index: int, _: Tensor) -> None:
        self._reclaim_buckets()
        self._buckets.attach(index, accumulated=True)
        if not self._syncing:
            return
        if notify := self.on_sync:
            self.on_sync = None
            notify()
        # What several chunks share may get more, here or on an earlier stage: see `pass_layer`.
        if self._job.stages == 1 or len(self.synced[index].spec.layers) == 1:
            self._seal(index)
        self._pacer.offer(self._ready_rounds())

    def _reclaim_buckets(self) -> None:
        if self._gather:
            self._gather.finish()

    def _ready_rounds(self) -> int:
        # In one fixed order on all ranks, whatever order the hooks fire in.
        for members in self._members[self._launched :]:
            if not all(member in self._buckets.sealed for member in members):
                break
            self._launched += 1
        return self._executor.ready[self._launched]

    def _seal_rest(self, indices: Iterable[int]) -> None:
        """Count gradients that have not come as complete."""
        self._reclaim_buckets()
        for index in set(indices) - self._buckets.sealed.keys():
            self._buckets.attach(index, accumulated=False)
            self._seal(index)

    def _seal(self, index: int) -> None:
        self._buckets.seal(index)
        if index in self._unverified and self._job.degree > 1:
            self._witnesses[index] = self._buckets.views[index].clone()

    def _check_usable(self) -> None:
        if not self._hooks:
            raise RuntimeError("this scheduler was closed, or a newer one took over its model")
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and not self._known.get(parameter):
                raise RuntimeError(
                    f"{name} was unfrozen, added or replaced: create a new scheduler or Trainer"
                )
