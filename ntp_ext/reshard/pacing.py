"""Spreading a sync's rounds over the tensor-parallel collectives of a backward pass.

NCCL starts kernels in the order issued, across communicators, and rounds share a stream. So a
collective that is issued after several rounds waits until all but the last of them are done. Rounds
go after all-reduces and all-gathers, which arithmetic follows. A reduce-scatter is followed at once
by the next all-gather.
"""

from __future__ import annotations

import math

from torch.autograd import Variable

from ntp_ext.comm import Job
from ntp_ext.reshard.executor import SyncExecutor

FIRST_BURST = 2  # before it is known how many collectives a backward pass has


class RoundPacer:
    """Holds back rounds that are ready, and releases a few after each collective.

    All ranks of a replica make the same collectives, so they keep one launch order.
    """

    def __init__(self, executor: SyncExecutor, job: Job) -> None:
        self._executor = executor
        self._tp, self._world = job.tp, job.world
        self._burst = 0 if job.is_alone else FIRST_BURST  # 0 holds nothing back
        self._ready = 0
        self._collectives: int | None = None  # in this step's backward, once that has begun
        self._in_backward = False

    def offer(self, ready: int) -> None:
        """Note, from a gradient hook, that the first `ready` rounds may start."""
        self._ready = ready
        # Two models' rounds keep one order on all replicas only if neither holds any back.
        if not self._burst or self._world.syncs > 1:
            self._executor.release(ready)
        if not self._in_backward and self._world.syncs == 1:
            self._in_backward, self._collectives = True, self._collectives or 0
            self._tp.after_collective = self._after_collective
            Variable._execution_engine.queue_callback(self._after_backward)

    def end_step(self) -> None:
        """Fit the burst to the step's backward pass, if it had one."""
        self.stop()
        if self._collectives is not None:
            rounds = self._executor.rounds
            self._burst = self._collectives and math.ceil(rounds / self._collectives)
        self._ready, self._collectives = 0, None

    def stop(self) -> None:
        if self._in_backward:
            self._in_backward, self._tp.after_collective = False, None

    def _after_collective(self) -> None:
        self._collectives = (self._collectives or 0) + 1
        self._executor.release(min(self._ready, self._executor.released + self._burst))

    def _after_backward(self) -> None:
        """Release all ready rounds, as replicas must be level before the program uses the world."""
        self.stop()
        self._executor.release(self._ready)
