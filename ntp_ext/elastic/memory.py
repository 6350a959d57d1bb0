"""How much of a GPU's memory is left for weights, gradients and optimizer state."""

from __future__ import annotations

import torch

from ntp_ext.comm import Job
from ntp_ext.plan import Policy, Slot
from ntp_ext.plan.migration import Holding
from ntp_ext.state.tensors import ShardedTensors

MARGIN = 1.25  # on what is outside torch, as an uneven layout connects more peers


class MemoryGauge:
    """Remembers what training takes beside the state.

    In a recovery that memory reads as free, as the communicators are aborted and the step is over.
    """

    def __init__(self, tensors: ShardedTensors, job: Job, policy: Policy) -> None:
        self._tensors = tensors
        self._job = job
        self._policy = policy
        self._is_measured = job.device.type == "cuda" and not policy.memory_limit
        self._outside = 0  # torch's allocator: the CUDA context and the communicators
        self._activations = 0
        self._old_peak = 0  # of torch's allocator, before this worker had its present share
        self._last_trained: int | None = None  # the epoch of this worker's latest step

    def room(self) -> int | None:
        """Give the bytes that the state may take, by rank 0's readings until a first step."""
        if not self._is_measured:
            return self._policy.memory_limit
        self._measure()
        outside, activations = self._outside, self._activations
        if self._last_trained is None and (theirs := self._job.member.store.read("memory")):
            outside, activations = max(outside, theirs[0]), max(activations, theirs[1])
        total = torch.cuda.mem_get_info(self._job.device)[1]
        return max(total - int(MARGIN * outside) - activations, 0)

    def publish(self) -> None:
        """Take a reading, and leave rank 0's in the store for workers that have yet to train."""
        if self._is_measured:
            self._measure()
            if self._job.rank == 0:
                self._job.member.store.publish("memory", [self._outside, self._activations])

    def note_step(self) -> None:
        """Measure after an epoch's first step, as NCCL connects on first use, and keep room."""
        if self._last_trained != self._job.epoch.number:
            self._last_trained = self._job.epoch.number
            self.publish()
        if not self._tensors.is_reserved:  # only now is it known what a step leaves free
            self._tensors.reserve(self._foreseen_slots())

    def note_migration(self) -> None:
        """Keep state that has left, or that passed through, from counting as activations."""
        if self._is_measured:
            self._old_peak = torch.cuda.max_memory_allocated(self._job.device)

    def _foreseen_slots(self) -> list[Slot]:
        """List this rank's slot, and those that it would take if its group lost a rank."""
        job, room = self._job, self.room()
        slot, smaller = job.slot, job.degree - 1
        least = self._policy.least_degree(max(job.launched.degrees))
        could_go_on = len(job.launched.stages) > 1 and smaller >= least
        # A recovery frees the weights of a sharded optimizer, which leaves room to reallocate.
        if not could_go_on or self._tensors.masters:
            return [slot]
        if room is not None and self._tensors.bytes_at(smaller, slot.chunks) > room:
            return [slot]
        shards = {job.shard - 1, job.shard} & set(range(smaller))
        return [slot, *(slot._replace(degree=smaller, shard=shard) for shard in shards)]

    def _measure(self) -> None:
        tensors, device, slot = self._tensors, self._job.device, self._job.member.place.slot
        free, total = torch.cuda.mem_get_info(device)
        self._outside = max(self._outside, total - free - torch.cuda.memory_reserved(device))
        peak = torch.cuda.max_memory_allocated(device)
        if slot and tensors.holding == Holding.of(slot) and peak > self._old_peak:
            # A smaller replica takes fewer samples, so a rank's activations stay about the same.
            held = tensors.bytes_at(slot.degree, slot.chunks, len(slot.parts or ()))
            self._activations = max(peak - held - tensors.headroom_bytes, 0)
