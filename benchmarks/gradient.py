"""A model that is nothing but a gradient of a given size, for timing the sync alone."""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ntp_ext
from ntp_ext.comm.communicator import Solo
from ntp_ext.native import SquareSum
from ntp_ext.native.buffers import stream_handle
from ntp_ext.native.executor import RoundExecutor
from ntp_ext.plan import Grouping, schedule_rounds
from ntp_ext.plan.rounds import WIRE


class Gradient:
    """Holds `size` bytes a replica, in `buckets` matrices that each fill a bucket."""

    def __init__(
        self, job: ntp_ext.Job, size: int, buckets: int, grouping: Grouping | None = None
    ) -> None:
        numel = size // 4 // buckets
        width = min(numel // 64, 256)
        axes = [ntp_ext.Axis(numel // width, rotation=index) for index in range(buckets)]
        self.job = job
        self.model = nn.ModuleList(
            ntp_ext.ColumnParallelLinear(width, axis, job, bias=False) for axis in axes
        ).to(job.device)
        for weight in self.model.parameters():
            weight.data.mul_(1000).round_()  # whose sums are exact
        options: dict[str, Any] = {"grouping": grouping}
        if buckets > 1:
            options["bucket_bytes"] = 4 * width * (numel // width // max(job.layout.degrees))
        self.scheduler = ntp_ext.ReshardScheduler(self.model, job, **options)

    def sync(self) -> None:
        """Run all the rounds, with their kernels, without the commit that follows in a step."""
        self.scheduler._executor.drain()

    def check_sync(self) -> None:
        weights = {index: shard.parameter for index, shard in enumerate(self.scheduler.synced)}
        for index, view in self.scheduler._buckets.views.items():
            view.copy_(self._term(weights[index], self.job.replica))
        self.sync()
        for index, view in self.scheduler._buckets.views.items():
            assert torch.equal(view, self._sum(weights[index])), "the sync gave a wrong sum"

    def step(self, seconds: float, overlap: bool) -> None:
        """Sleep through a backward pass of `seconds`, which keeps no core busy, and then sync."""
        weights, began = list(self.model.parameters()), time.perf_counter()
        self.model.zero_grad()
        for done, weight in enumerate(reversed(weights), 1):
            gradient = self._term(weight, self.job.replica)
            time.sleep(max(began + seconds * done / len(weights) - time.perf_counter(), 0))
            if overlap:
                weight.backward(gradient)
            else:
                with self.scheduler.no_sync():
                    weight.backward(gradient)
        self.scheduler.finish()

    def check_step(self) -> None:
        for weight in self.model.parameters():
            assert torch.equal(weight.grad, self._sum(weight)), "the step gave a wrong sum"

    def _sum(self, weight: Tensor) -> Tensor:
        return sum(self._term(weight, each) for each in range(len(self.job.layout.degrees)))

    def _term(self, weight: Tensor, replica: int) -> Tensor:
        return weight.detach() * (replica + 1)


class Messages:
    """Sends a sync's rounds without their kernels, to time the transport alone."""

    def __init__(self, gradient: Gradient) -> None:
        job = self._job = gradient.job
        schedule = schedule_rounds(gradient.scheduler._plan, pack=not job.world.groups_messages)
        self._rounds = [each._replace(before=[], after=[]) for each in schedule.rounds]
        self._memory = torch.zeros(schedule.numel[WIRE], device=job.device)
        self._transport = job.world.transport(Solo(), self._rounds, self._memory)
        how = SquareSum(job.device), self._transport.streams, self._transport.carrier
        self._executor = RoundExecutor(self._rounds, [self._memory], *how, max_sms=1)

    def send(self) -> None:
        caller = stream_handle(self._job.device)
        self._transport.submit(partial(self._executor.run, 0, len(self._rounds), caller))
        self._transport.join()

    def check(self) -> None:
        """Send each rank's number, and check that every buffer ends up with its last sender's."""
        expected = self._memory.fill_(self._job.rank).clone()
        self.send()
        for peer, start, count in (row for each in self._rounds for row in each.receives.tolist()):
            expected[start : start + count] = peer
        assert (expected != self._job.rank).any(), "the plan has no message"
        assert torch.equal(self._memory, expected), "a message did not arrive"
