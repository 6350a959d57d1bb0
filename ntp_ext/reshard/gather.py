"""Gathering a sharded optimizer's new weights from their keepers, behind the next forward pass.

It is the second half of the sync, on the same executor and in the gradients' memory. NCCL starts
kernels in the order issued, so rounds go out a few at a time, as in `pacing.py`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.communicator import SYNC
from ntp_ext.layers.sharded import Shard
from ntp_ext.plan import schedule_rounds
from ntp_ext.plan.rounds import WIRE
from ntp_ext.plan.sync import plan_sharded_sync
from ntp_ext.reshard.arriving import Arriving
from ntp_ext.reshard.buckets import bucket_members, bucket_views
from ntp_ext.reshard.executor import SyncExecutor

BURST = 2  # rounds after each tensor-parallel collective: a forward pass has about half as many
Waiting = Callable[[], AbstractContextManager[object]]


class WeightGather:
    """Brings every group the weights that it does not keep. A scheduler sets it up.

    Args:
        shards: The weights, with their stripes.
        land: Takes a weight's complete values, which are valid only during the call.

    Attributes:
        views: Where each weight's kept elements go before `expect`.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        dtype: torch.dtype,
        job: Job,
        land: Callable[[nn.Parameter, Tensor], None],
    ) -> None:
        self.specs = {shard.parameter: shard.spec for shard in shards}
        self._shards, self._dtype, self._job, self._land = shards, dtype, job, land
        self._tp, self._activity = job.tp, job.epoch.activity
        self._beyond_group = [job.world, *[job.pipeline] * (job.stages > 1)]
        self._marks: deque[Callable[[], None]] = deque()  # of the buckets that are on their way
        self._landed = self._count = 0  # buckets
        self._waiting: Waiting | None = None  # while a step may release rounds

    @property
    def is_pending(self) -> bool:
        return self._landed < self._count

    def plan(self, bucket_numel: int, chunk_numel: int) -> int:
        """Plan the rounds, in forward's order, and give the bytes that they need."""
        job, specs = self._job, list(self.specs.values())
        members = bucket_members(self._shards, job.cuts, max(job.layout.degrees), bucket_numel)
        self._members = members = members[::-1]
        self._plan = plan_sharded_sync(
            specs, members, job.layout, job.groups, job.rank, chunk_numel, gathers=True
        )
        self._schedule = schedule_rounds(self._plan, pack=not job.world.groups_messages)
        chunks = accumulate(len(bucket.chunks) for bucket in self._plan.buckets)
        self._ends = [count + self._schedule.depth - 1 for count in chunks]  # of each bucket
        return self._schedule.numel[WIRE] * self._dtype.itemsize

    def borrow(self, executor: SyncExecutor) -> None:
        self._rounds = executor.lend(self._plan, self._schedule, self._dtype)
        views = bucket_views(self._shards, self._plan, self._rounds.buckets)
        self.views = {self._shards[index].parameter: view for index, view in views.items()}

    def expect(self) -> None:
        """Make every weight wait for its values. Nothing is sent until `begin` or `finish`."""
        self._landed, self._count, self._rounds.released = 0, len(self._members), 0
        for bucket, members in enumerate(self._members):
            for name, parameter, _ in map(self._shards.__getitem__, members):
                Arriving.expect(parameter, partial(self._on_use, name, bucket))

    def begin(self, waiting: Waiting, is_idle: bool) -> None:
        """Let the step that has just opened fetch its weights.

        Args:
            waiting: Wraps each wait for them.
            is_idle: This replica has no samples, and so no forward pass to pace the rounds by.
        """
        if not self.is_pending:
            return
        self._waiting, self._tp.after_collective = waiting, self._release_some
        # Another group may need these rounds before it can answer.
        for group in self._beyond_group:
            group.before_use = self._release_all
        self._release(self._ends[-1] if is_idle or self._job.is_alone else BURST)

    def finish(self) -> None:
        """Give all weights their values."""
        if self.is_pending:
            self._release_all()
            self._land_through(self._count - 1)

    def close(self) -> None:
        """Give up the weights that have not come."""
        for members in self._members[self._landed : self._count]:
            for index in members:
                Arriving.admit(self._shards[index].parameter)
        self._end()
        self._rounds.close()

    def _on_use(self, name: str, bucket: int) -> None:
        if not self._waiting:
            raise RuntimeError(
                f"{name} is not there between steps, as overlap_gather leaves it to the next "
                "forward pass: use it in job.retry(...), on all ranks"
            )
        self._release(self._ends[bucket])
        self._land_through(bucket)

    def _release_some(self) -> None:
        self._release(self._rounds.released + BURST)

    def _release_all(self) -> None:
        self._release(self._ends[-1])

    def _release(self, end: int) -> None:
        for each in self._ends[self._landed + len(self._marks) : bisect_right(self._ends, end)]:
            self._rounds.release(each)
            self._marks.append(self._rounds.mark())
        self._rounds.release(min(end, self._ends[-1]))

    def _land_through(self, bucket: int) -> None:
        while self._landed <= bucket:
            with (self._waiting or nullcontext)(), self._activity.waiting(SYNC):
                self._marks[0]()
            self._marks.popleft()
            self._landed += 1
            for index in self._members[self._landed - 1]:
                Arriving.admit(parameter := self._shards[index].parameter)
                self._land(parameter, self.views[parameter])
        if not self.is_pending:
            self._end()

    def _end(self) -> None:
        if self._waiting:
            self._waiting = self._tp.after_collective = None
            for group in self._beyond_group:
                group.before_use = None
        self._landed = self._count = 0
        self._marks.clear()
