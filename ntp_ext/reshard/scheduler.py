"""Deciding, from gradient hooks, when each bucket's sync may start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, Refusal
from ntp_ext.layers.sharded import shards_of
from ntp_ext.plan import Grouping, choose_grouping, fill_buckets, plan_sync
from ntp_ext.reshard.checks import check_copies, check_parameters, differs_in_replica
from ntp_ext.reshard.pipeline import Pipeline

BUCKET_BYTES = 64 << 20
CHUNKS_PER_BUCKET = 4


class SyncResult(NamedTuple):
    """The same on every rank. `grad_norm` is taken before clipping, and may be non-finite."""

    loss: float
    grad_norm: float


class ReshardScheduler:
    """Sums a model's gradients over all replicas while backward runs.

    Every rank creates one, and calls `finish` once per step even if it ran no backward. Gradients
    are summed, not averaged: divide the loss by the size of the global batch. A later scheduler
    for the same model takes over from this one.

    Args:
        bucket_bytes: Gradient bytes per rank that are sent off together.
        wire_dtype: float32, or bfloat16 to halve the traffic and round at every hop.
        max_sms: The most of a GPU that one of the sync's kernels may take.
        grouping: Cohorts to use in place of the planner's choice.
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
    ) -> None:
        grouping = grouping or choose_grouping(job.layout)
        with job.assembly.all_or_none():
            shards = shards_of(model, job)
            check_parameters(shards, job)
            if wire_dtype not in (torch.float32, torch.bfloat16):
                raise ValueError(f"wire_dtype must be float32 or bfloat16, not {wire_dtype}")
            if bucket_bytes < 1:
                raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
            if grouping.layout != job.layout:
                raise ValueError(f"the grouping is for layout {grouping.layout}, not {job.layout}")
        job.assembly.agree(
            {"bucket_bytes": bucket_bytes, "wire_dtype": wire_dtype, "grouping": grouping}
            | {name: (spec, p.dtype, "trains" * p.requires_grad) for name, p, spec in shards}
            | {"the order of parameters": [shard.name for shard in shards]}
        )
        check_copies(shards, job)
        if previous := vars(model).get("_reshard_scheduler"):
            previous.close()
        vars(model)["_reshard_scheduler"] = self

        self._job = job
        self._shards = [shard for shard in shards if shard.parameter.requires_grad]
        self._frozen = [shard for shard in shards if not shard.parameter.requires_grad]
        self._members = self._fill_buckets(max(bucket_bytes // 4, 1))
        specs = [shard.spec for shard in self._shards]
        chunk_numel = max(bucket_bytes // 4 // CHUNKS_PER_BUCKET, 1)
        self.plan = plan_sync(specs, self._members, grouping, job.rank, chunk_numel)
        self._buckets: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        for offsets, numel, _ in self.plan.buckets:
            self._buckets.append(self._shards[min(offsets)].parameter.new_zeros(numel))
            for index, offset in offsets.items():
                parameter = self._shards[index].parameter
                view = self._buckets[-1].narrow(0, offset, parameter.numel())
                self._views[index] = view.view_as(parameter)
        self._pipeline = Pipeline(self.plan, self._buckets, job, wire_dtype, max_sms)

        self._syncing = True
        self._ready: set[int] = set()
        self._launched = 0
        # The first gradient of each of these is kept, to see that it really is replicated.
        self._unverified = {i for i, spec in enumerate(specs) if not (spec.axes or spec.partial)}
        self._witnesses: dict[int, Tensor] = {}
        self._hooks = [
            shard.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, shard in enumerate(self._shards)
        ]

    @property
    def scratch_bytes(self) -> int:
        """Memory that the sync takes beside the gradients themselves."""
        return self._pipeline.scratch_bytes

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. Wrap all but a step's last."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def finish(
        self, loss: Tensor | float = 0.0, *, max_grad_norm: float | None = None
    ) -> SyncResult:
        """Complete the sync, so that every `.grad` is the sum over all replicas.

        A parameter that got no gradient on any rank keeps `.grad` as None.

        Args:
            loss: This replica's term of the loss, to be summed with the others'.
            max_grad_norm: Scale the gradients down to this global norm, if theirs is finite.
        """
        self._check_usable(max_grad_norm)
        for index in self._views.keys() - self._ready:
            self._collect(index)
        squares = self._pipeline.drain()
        self._ready.clear()
        self._launched = 0
        result, used = self._commit(squares, loss)
        for index, shard in enumerate(self._shards):
            shard.parameter.grad = self._views[index] if used[index] else None
        if max_grad_norm is not None and math.isfinite(result.grad_norm):
            scale = max_grad_norm / (result.grad_norm + 1e-6)  # as torch's clip_grad_norm_
            if scale < 1:
                torch._foreach_mul_(self._buckets, scale)
        return result

    def close(self) -> None:
        """Remove the hooks and release the communicators. All ranks call this, or none."""
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            self._pipeline.close()

    def _fill_buckets(self, numel: int) -> list[list[int]]:
        """Buckets of one dtype each, in about the order that backward fills them."""
        specs = [shard.spec for shard in self._shards]
        buckets = []
        for dtype in torch.float32, torch.bfloat16:
            order = [i for i, shard in enumerate(self._shards) if shard.parameter.dtype == dtype]
            buckets += fill_buckets(specs, reversed(order), max(self._job.layout.degrees), numel)
        return sorted(buckets, key=min, reverse=True)

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if index in self._ready:
            raise RuntimeError(
                f"{self._shards[index].name} got a second gradient after its sync could start: "
                "call finish() after each step, and run all earlier backward passes of the step "
                "under no_sync()"
            )
        if not self._syncing:
            self._attach(index)
            return
        self._collect(index)
        # In one fixed order on all ranks, whatever order the hooks fire in.
        for members in self._members[self._launched :]:
            if not self._ready.issuperset(members):
                break
            self._launched += 1
        self._pipeline.advance(self._launched)

    def _attach(self, index: int) -> None:
        """Move the gradient into its bucket. `zero_grad` drops it, so this happens every step."""
        parameter, view = self._shards[index].parameter, self._views[index]
        if parameter.grad is None:
            view.zero_()
        elif parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad.detach().to_dense())

    def _collect(self, index: int) -> None:
        self._attach(index)
        self._ready.add(index)
        if index in self._unverified and self._job.degree > 1:
            self._witnesses[index] = self._views[index].clone()

    def _commit(self, squares: Tensor, loss: Tensor | float) -> tuple[SyncResult, list[float]]:
        """The one all-reduce between sync and optimizer, which gives all ranks the same facts."""
        job, count = self._job, len(self._shards)
        has_gradient = [shard.parameter.grad is not None for shard in self._shards]
        facts = torch.zeros(2 + 2 * count, dtype=torch.float64, device=job.device)
        facts[0] = squares
        if job.shard == 0:
            facts[1] = loss.detach() if isinstance(loss, Tensor) else loss
        facts[2 : 2 + count].copy_(torch.tensor(has_gradient, device="cpu"), non_blocking=True)
        for index in sorted(self._witnesses):
            facts[2 + count + index] = differs_in_replica(self._witnesses.pop(index), job)
        job.world.all_reduce(facts)
        job.wait()
        total_squares, total_loss, *flags = facts.tolist()
        used, differing = flags[:count], flags[count:]
        for shard, differs in zip(self._shards, differing, strict=True):
            if differs:
                raise Refusal(
                    f"{shard.name} is replicated, but the ranks of a replica got different "
                    "gradients for it. If each applies it to its own heads or columns, pass its "
                    "module to mark_partial. Otherwise give them the same inputs and random state"
                )
        self._unverified = {index for index in self._unverified if not used[index]}
        return SyncResult(total_loss, math.sqrt(total_squares)), used

    def _check_usable(self, max_grad_norm: float | None) -> None:
        if not self._hooks:
            raise RuntimeError("this scheduler was closed, or a newer one took over its model")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        for name, parameter, _ in self._frozen:
            if parameter.requires_grad:
                raise RuntimeError(f"{name} was unfrozen: create a new scheduler to sync it")
