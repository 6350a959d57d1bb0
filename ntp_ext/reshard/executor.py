"""Setting a sync plan up on a job: its memory, its communicators and its native executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ntp_ext.comm import Communicator, Job
from ntp_ext.comm.communicator import SYNC, Solo
from ntp_ext.comm.tracing import traced
from ntp_ext.native import SquareSum
from ntp_ext.native.buffers import stream_handle
from ntp_ext.native.executor import RoundExecutor
from ntp_ext.plan import SyncPlan, schedule_rounds
from ntp_ext.plan.rounds import WIRE, Round, Schedule

DTYPES = torch.float32, torch.bfloat16


class Rounds:
    """Runs the rounds of a schedule on `memory`, as far as they are released.

    Attributes:
        buckets: The flat buffers that they work on.
        rounds: How many a step has.
        released: How many of them have been started.
    """

    def __init__(
        self,
        plan: SyncPlan,
        schedule: Schedule,
        memory: Sequence[Tensor],
        job: Job,
        peers: Communicator,
        hub: Communicator,
        max_sms: int,
    ) -> None:
        self.buckets = [
            memory[space].narrow(0, start, bucket.numel)
            for (space, start), bucket in zip(schedule.places, plan.buckets, strict=True)
        ]
        self.rounds, self.released = len(schedule.rounds), 0
        self._job, self._epoch = job, job.epoch
        self._squares = SquareSum(job.device)
        self._transport = transport = peers.transport(hub, schedule.rounds, memory[WIRE])
        self._native = RoundExecutor(
            schedule.rounds, memory, self._squares, transport.streams, transport.carrier, max_sms
        )
        self._warm_up(schedule.rounds, peers, hub)

    def release(self, end: int) -> None:
        """Start the rounds before `end`, behind the work that is queued so far."""
        if end > self.released:
            caller = stream_handle(self._job.device)
            with self._epoch.activity.waiting(SYNC):
                self._transport.submit(partial(self._run, self.released, end, caller))
            self.released = end

    def mark(self) -> Callable[[], None]:
        """Give a function, to be called once, that waits for the rounds released so far."""
        return self._transport.mark()

    def close(self) -> None:
        self._transport.close()

    def _run(self, begin: int, end: int, caller: int) -> None:
        with traced("sync", self._job.device):
            self._native.run(begin, end, caller)

    def _warm_up(self, rounds: Sequence[Round], peers: Communicator, hub: Communicator) -> None:
        """Connect NCCL's peers now, as a first use in backward would make the host wait."""
        to = sorted({peer for each in rounds for peer in each.sends[:, 0].tolist()})
        sources = sorted({peer for each in rounds for peer in each.receives[:, 0].tolist()})
        out, *back = torch.zeros(1 + len(sources), 1, device=self._job.device)
        hub.all_reduce(torch.zeros(1, device=self._job.device))
        peers.exchange([(peer, out) for peer in to], list(zip(sources, back, strict=True)))
        self._job.wait()


class SyncExecutor(Rounds):
    """Sums gradients of the given `dtypes`, in memory and on communicators of its own.

    Args:
        loan_bytes: What `lend` will need.

    Attributes:
        ready: For each count of buckets that backward has filled, how many rounds can start.
    """

    def __init__(
        self,
        plan: SyncPlan,
        dtypes: Sequence[torch.dtype],
        job: Job,
        wire_dtype: torch.dtype,
        max_sms: int,
        loan_bytes: int = 0,
    ) -> None:
        staged = {index for index, dtype in enumerate(dtypes) if dtype != wire_dtype}
        schedule = schedule_rounds(plan, staged, pack=not job.world.groups_messages)
        types = sorted(DTYPES, key=lambda dtype: dtype != wire_dtype)
        numels = dict(zip(types, schedule.numel, strict=True))
        numels[torch.float32] = max(numels[torch.float32], -(-loan_bytes // 4))
        memory = {t: torch.zeros(numel, dtype=t, device=job.device) for t, numel in numels.items()}
        self.scratch_bytes, self.ready = (
            schedule.scratch_numel * wire_dtype.itemsize,
            schedule.ready,
        )
        self._loan, self._world, self._max_sms = memory[torch.float32], job.world, max_sms

        # A step uses the world only before and after its sync. But the rounds of two models'
        # syncs need not come in one order on all ranks, so only the first may use it.
        self._peers = job.connect(range(job.layout.world_size)) if job.world.syncs else job.world
        hub = job.connect(plan.hub or [job.rank])
        self._own_groups = [group for group in (self._peers, hub) if group is not job.world]
        super().__init__(plan, schedule, [*memory.values()], job, self._peers, hub, max_sms)
        self._world.syncs += 1

    def lend(self, plan: SyncPlan, schedule: Schedule, dtype: torch.dtype) -> Rounds:
        """Set other rounds up in the gradients' memory, which is idle from update to backward."""
        memory, nothing = [self._loan.view(dtype)], schedule.rounds[0].sends[:0]
        # The last round makes the caller wait for all, so these end in one that is never released.
        schedule = schedule._replace(
            rounds=[*schedule.rounds, Round([], nothing, nothing, nothing, [])]
        )
        return Rounds(plan, schedule, memory, self._job, self._peers, Solo(), self._max_sms)

    def drain(self) -> Tensor:
        """Run the remaining rounds, and return this rank's term of the squared gradient norm."""
        self._world.begun += 1  # from here on, this rank waits for all the others
        self.release(self.rounds)
        with self._epoch.activity.waiting(SYNC):
            self._transport.join()
        self.released = 0
        return self._squares.take()

    def close(self) -> None:
        self._world.syncs -= 1
        try:
            if not self._epoch.aborted:
                # The world goes on, so no rank may leave a message in it unanswered.
                self._job.control.barrier("close")
                self.release(max(self._job.control.gather("close", self.released)))
        finally:
            super().close()
        if not self._epoch.aborted:
            self._job.disconnect(self._own_groups)
