"""The flat buffers that gradients live in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ntp_ext.layers.sharded import Shard
from ntp_ext.plan import SyncPlan, fill_buckets
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.sync import holders_of


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def bucket_members(
    shards: Sequence[Shard], cuts: Sequence[Chunks | None], degree: int, numel: int
) -> list[list[int]]:
    """Group parameters into buckets of one dtype and the same holders, in backward's order."""
    specs = [shard.spec for shard in shards]
    holders = holders_of(specs, cuts)

    def earliness(index: int) -> tuple[int, int]:
        """Put last what several stages share, as it is complete only when all are done."""
        layers = specs[index].layers
        return (min(layers) if layers else -1), index

    kinds = defaultdict(list)
    for index in sorted(range(len(shards)), key=earliness, reverse=True):
        kinds[gradient_dtype(shards[index].parameter)].append(index)
    buckets = [
        bucket
        for order in kinds.values()
        for _, run in groupby(order, holders.__getitem__)
        for bucket in fill_buckets(specs, run, degree, numel)
    ]
    return sorted(buckets, key=lambda bucket: earliness(bucket[-1]), reverse=True)


def bucket_views(
    shards: Sequence[Shard], plan: SyncPlan, buffers: Sequence[Tensor]
) -> dict[int, Tensor]:
    """Give each shard's place in its bucket, with a version counter of its own."""
    return {
        index: buffer.narrow(0, offset, parameter.numel()).view(parameter.shape).data
        for (offsets, _, _), buffer in zip(plan.buckets, buffers, strict=True)
        for index, offset in offsets.items()
        for parameter in [shards[index].parameter]
    }


class Buckets:
    """Makes each `.grad` a view into a bucket, and notices a loop that misuses one.

    Attributes:
        sealed: For each gradient that is ready to be synced, the version that it had then, and
            whether it had come.
    """

    def __init__(self, shards: Sequence[Shard], plan: SyncPlan, buffers: list[Tensor]) -> None:
        self._shards = shards
        self.buffers = buffers
        self.views = bucket_views(shards, plan, buffers)
        self.sealed: dict[int, tuple[int, bool]] = {}
        self._summed: dict[int, int] = {}  # the versions of the last step's results

    def attach(self, index: int, accumulated: bool) -> None:
        """Move a gradient into its bucket. `zero_grad` drops it, so this happens every step."""
        name, parameter, _ = self._shards[index]
        view, summed = self.views[index], self._summed.pop(index, None)
        if index in self.sealed:
            raise RuntimeError(
                f"{name} got a second gradient after its sync could start: call finish() after "
                "each step, and run all earlier backward passes of the step under no_sync()"
            )
        if parameter.grad is None:
            view.zero_()
        elif parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad.detach().to_dense())
        elif view._version - accumulated == summed:
            raise RuntimeError(
                f"{name} still has the last step's gradient, which every replica would add again: "
                "call model.zero_grad() after each finish(), and accumulate under no_sync()"
            )

    def seal(self, index: int) -> None:
        self.sealed[index] = (
            self.views[index]._version,
            self._shards[index].parameter.grad is not None,
        )

    def check_untouched(self) -> None:
        for index, (version, has_come) in self.sealed.items():
            (name, parameter, _), view = self._shards[index], self.views[index]
            if parameter.grad is not (view if has_come else None) or view._version != version:
                raise RuntimeError(
                    f"the gradient of {name} was changed while it was being synced: "
                    "scale the loss before backward(), or change gradients after finish()"
                )

    def hand_over(self, unused: set[int]) -> None:
        """End the step: parameters that any rank used get the sum, and the others None."""
        self.sealed.clear()
        for index, view in self.views.items():
            self._shards[index].parameter.grad = None if index in unused else view
            self._summed[index] = view._version
