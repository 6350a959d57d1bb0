"""Running a sync plan: its tables and scratch, and its rounds on a side stream."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ntp_ext.comm import Job, side_stream
from ntp_ext.native import SegmentTable, SquareSum
from ntp_ext.plan import SyncPlan
from ntp_ext.plan.sync import Chunk, Stage


class _Step(NamedTuple):
    """One stage of a chunk, bound to its slot."""

    sends: list[tuple[int, Tensor]]
    receives: list[tuple[int, Tensor]]
    add: partial[None] | None
    all_reduce: Tensor | None


class _Flight(NamedTuple):
    """All that happens to one chunk."""

    pack: partial[None]
    steps: list[_Step]
    unpack: list[partial[None]]


class Pipeline:
    """In round `t`, chunk `t - s` takes its stage `s`, and all their transfers form one group.

    A small replica mostly sends on the way in and mostly receives on the way back, so only such
    rounds keep both directions of its links busy. They run on across bucket boundaries.
    """

    def __init__(
        self,
        plan: SyncPlan,
        buckets: Sequence[Tensor],
        job: Job,
        wire_dtype: torch.dtype,
        max_sms: int,
    ) -> None:
        self._job = job
        self._table = partial(SegmentTable, device=job.device, max_sms=max_sms)
        self._squares = SquareSum(job.device)
        self._stream = side_stream(job.device)
        # NCCL runs a group's collectives before its sends, so the hub gets its own stream.
        self._hub_stream = side_stream(job.device)
        self._peers = job.connect(range(job.layout.world_size))
        hub = plan.grouping.hub_replicas if job.replica in plan.grouping.hub_replicas else ()
        self._hub = job.connect([job.layout.ranks(r)[job.shard] for r in hub] or [job.rank])

        routes = plan.routes
        self._depth = len(routes[0].stages)
        scratch = partial(torch.zeros, dtype=wire_dtype, device=job.device)
        slot_numel = max(route.numel for route in routes)
        self._slots = [scratch(slot_numel) for _ in range(min(self._depth, len(routes)))]
        self._inboxes = [
            scratch(max(route.stages[stage].inbox_offsets[-1] for route in routes))
            for stage in range(self._depth)
        ]
        self._bound: dict[tuple[int, int], list[_Step]] = {}
        self._flights: list[_Flight] = []
        for bucket, bucket_plan in zip(buckets, plan.buckets, strict=True):
            for chunk in bucket_plan.chunks:
                self._flights.append(self._flight(chunk, bucket, len(self._flights) % self._depth))
        self._chunks_before = list(accumulate((len(b.chunks) for b in plan.buckets), initial=0))
        self._next_round = 0
        self._warm_up()

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self._slots, *self._inboxes))

    def advance(self, buckets: int) -> None:
        """Start every round that needs no more than the first `buckets` buckets."""
        self._start_until(self._chunks_before[buckets])

    def drain(self) -> Tensor:
        """Run the remaining rounds. Returns this rank's term of the squared gradient norm."""
        self._start_until(len(self._flights) + self._depth - 1)
        self._stream.join()
        self._next_round = 0
        return self._squares.take()

    def close(self) -> None:
        self._job.disconnect([self._peers, self._hub])
        self._stream.close()
        self._hub_stream.close()

    def _start_until(self, end: int) -> None:
        if end > self._next_round:
            self._stream.submit(partial(self._run, range(self._next_round, end)))
            self._next_round = end

    def _run(self, rounds: range) -> None:
        for now in rounds:
            chunks = range(max(now - self._depth + 1, 0), min(now + 1, len(self._flights)))
            steps = [self._flights[chunk].steps[now - chunk] for chunk in chunks]
            if now in chunks:
                self._flights[now].pack()
            shared = [step.all_reduce for step in steps if step.all_reduce is not None]
            for tensor in shared:
                self._hub_stream.submit(partial(self._hub.all_reduce, tensor))
            self._peers.exchange(
                [message for step in steps for message in step.sends],
                [message for step in steps for message in step.receives],
            )
            for step in steps:
                if step.add:
                    step.add()
            if shared:
                self._hub_stream.join()
            if (landed := now - self._depth + 1) >= 0:
                for unpack in self._flights[landed].unpack:
                    unpack()

    def _flight(self, chunk: Chunk, bucket: Tensor, slot_index: int) -> _Flight:
        slot, route = self._slots[slot_index], chunk.route
        if (key := (id(route), slot_index)) not in self._bound:
            pairs = zip(route.stages, self._inboxes, strict=True)
            self._bound[key] = [self._step(stage, slot, inbox) for stage, inbox in pairs]
        # All copies end up identical, so the first replica's primaries count each element once.
        counted = route.primary if self._job.replica == 0 else 0
        back = [(there, here, count) for here, there, count in chunk.moves]
        groups = [
            ([move for move in back if move[1] < counted], self._squares),
            ([move for move in back if move[1] >= counted], None),
        ]
        return _Flight(
            partial(self._table(chunk.moves).copy, slot, bucket),
            self._bound[key],
            [partial(self._table(m).copy, bucket, slot, squares) for m, squares in groups if m],
        )

    def _step(self, stage: Stage, slot: Tensor, inbox: Tensor) -> _Step:
        sends = [(peer, slot.narrow(0, offset, count)) for peer, offset, count in stage.sends]
        all_reduce = slot[: stage.all_reduce] if stage.all_reduce else None
        if not (stage.adds and stage.receives):
            receives = [(peer, slot.narrow(0, at, count)) for peer, at, count in stage.receives]
            return _Step(sends, receives, None, all_reduce)
        placed = list(zip(stage.receives, stage.inbox_offsets, strict=False))
        receives = [(peer, inbox.narrow(0, place, count)) for (peer, _, count), place in placed]
        table = self._table([(offset, place, count) for (_, offset, count), place in placed])
        return _Step(sends, receives, partial(table.add, slot, inbox), all_reduce)

    def _warm_up(self) -> None:
        """NCCL connects on first use and makes the host wait, which backward must not pay for."""
        steps = [step for route in self._bound.values() for step in route]
        to = sorted({peer for step in steps for peer, _ in step.sends})
        sources = sorted({peer for step in steps for peer, _ in step.receives})
        out, *back = torch.zeros(1 + len(sources), 1, device=self._job.device)
        self._hub.all_reduce(torch.zeros(1, device=self._job.device))
        self._peers.exchange([(peer, out) for peer in to], list(zip(sources, back, strict=True)))
        self._job.wait()
