"""The part of a recovery that deals with tensors: where they fit, and getting them there."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ntp_ext.checkpoint import CheckpointManager
from ntp_ext.comm import Job
from ntp_ext.control.decision import Decision
from ntp_ext.elastic.memory import MemoryGauge
from ntp_ext.elastic.settings import Settings
from ntp_ext.errors import JobFailure, Refusal
from ntp_ext.plan import choose_placement, plan_migration
from ntp_ext.plan.migration import Migration
from ntp_ext.plan.placement import Candidate, Placement, with_keepers
from ntp_ext.reshard.checks import check_copies
from ntp_ext.reshard.scheduler import BUCKET_BYTES
from ntp_ext.state.migration import describe_loss, make_room, migrate
from ntp_ext.state.tensors import ShardedTensors


class Relocation:
    """Fills this worker's new slot, from other workers or else from a checkpoint.

    Attributes:
        losses: What the state lacked, until the user is told.
    """

    def __init__(
        self,
        tensors: ShardedTensors,
        checkpoints: CheckpointManager | None,
        job: Job,
        settings: Settings,
    ) -> None:
        self.memory = MemoryGauge(tensors, job, settings.policy)
        self.losses: list[str] = []
        self._tensors = tensors
        self._checkpoints = checkpoints
        self._job = job
        self._settings = settings
        self._room: int | None = None  # as last reported

    def measure_room(self) -> int | None:
        self._room = self.memory.room()
        return self._room

    def place(self, candidates: Sequence[Candidate]) -> Placement:
        job, tensors, policy = self._job, self._tensors, self._settings.policy
        chain = job.chain and job.chain.with_state(tensors.widths())
        placement = choose_placement(candidates, job.launched, policy, tensors.bytes_at, chain)
        return self._with_keepers(placement, candidates)

    def place_as_they_are(self, candidates: Sequence[Candidate]) -> Placement:
        placement = Placement.of({each.worker: each.place for each in candidates})
        return self._with_keepers(placement, candidates)

    def migrate(self, decision: Decision) -> Migration | None:
        """Move the state, or return None if it has to come from a checkpoint."""
        tensors, member, parties = self._tensors, self._job.member, decision.parties
        target = parties[member.worker].target
        if not (target or tensors.holding):
            return None
        tensors.masters.withdraw()  # an interrupted gather may have left garbage in the weights
        entries = tensors.entries()
        widths = [tensors.dtype(entry).itemsize for entry in entries]
        plan = plan_migration([entry.spec for entry in entries], widths, parties)
        if plan.lost and decision.summary.has_state:
            self.losses = [describe_loss(plan, entries)]
        lost_peer = decision.summary.lost_peer
        if plan.lost or (lost_peer and self._settings.policy.on_failure == "restart"):
            tensors.discard()
            return None
        if target and self._room is not None:
            make_room(tensors, plan, target, member.worker, self._room)
        limit = self._settings.reshard.get("bucket_bytes", BUCKET_BYTES)
        try:
            migrate(tensors, plan, target, member, self._job.backend, limit)
        finally:
            self.memory.note_migration()
        return plan

    def roll_back(self, causes: Sequence[str]) -> Path:
        causes = [*causes, *(self.losses or ["no worker holds the model"])]
        try:
            checkpoint = self._checkpoints and self._checkpoints.roll_back()
        except Refusal as refusal:
            raise JobFailure("; ".join([*causes, str(refusal)])) from None
        if not checkpoint:
            raise JobFailure("; ".join([*causes, "there is no checkpoint to go back to"]))
        return checkpoint

    def check_weights(self, migration: Migration | None, placement: Placement) -> None:
        """Compare the groups that took part with the first replicas. The rest read no weight."""
        involved = {*(migration.participants if migration else placement.workers)}
        if involved:
            group = placement.stages[self._job.group].workers
            abstains = self._job.replica > 1 and involved.isdisjoint(group)
            check_copies(self._tensors.shards, self._job, abstains)

    def _with_keepers(self, placement: Placement, candidates: Sequence[Candidate]) -> Placement:
        tensors = self._tensors
        return with_keepers(
            placement, candidates, self._job.launched, tensors.masters.copies, tensors.bytes_at
        )
