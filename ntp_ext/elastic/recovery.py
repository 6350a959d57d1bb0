"""From an interrupted epoch to the next one that can train. `_try_epoch` has the steps."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ntp_ext.checkpoint import CheckpointManager
from ntp_ext.comm import Job
from ntp_ext.control import Event, JobStore, Status, StoreGroup
from ntp_ext.control.backlog import Backlog
from ntp_ext.control.decision import Decision, Entry
from ntp_ext.control.group import Absence
from ntp_ext.control.publisher import Publisher
from ntp_ext.control.quorum import Quorum, Report, Situation
from ntp_ext.control.store import FOREVER
from ntp_ext.elastic.admission import Admission
from ntp_ext.elastic.relocation import Relocation
from ntp_ext.elastic.settings import Settings
from ntp_ext.elastic.transaction import Asked, OutOfStep, Phase, Transaction
from ntp_ext.errors import CommunicationError, JobFailure, Refusal, RolledBack
from ntp_ext.metrics import Change, StepResult
from ntp_ext.native.nccl import sticky_error
from ntp_ext.state import TrainingState
from ntp_ext.state.codec import decode, encode

MAX_RETRIES = 4  # more interruptions of one step are likelier a bug or a bad sample than hardware


class Outcome(NamedTuple):
    """Says what a recovery leaves to its caller.

    Attributes:
        change: What to tell the user of, if anything.
        stop: If not 0, the job is to save and exit with this status.
        fault: If not empty, the job is to save and fail for this reason.
    """

    change: Change | None = None
    stop: int = 0
    fault: str = ""


class Recovery:
    """Takes this worker into the job's next epoch, with its share of the training state.

    Attributes:
        latest: The latest change, or else the start.
    """

    def __init__(
        self,
        state: TrainingState,
        transaction: Transaction,
        checkpoints: CheckpointManager | None,
        job: Job,
        settings: Settings,
        identity: Mapping[str, object],
    ) -> None:
        self.latest: Change | None = None
        self._state = state
        self._transaction = transaction
        self._checkpoints = checkpoints
        self._job, self._member = job, job.member
        self._settings = settings
        self._admission = Admission(job, identity)
        self._backlog = Backlog(job.member.log, job.member.epoch.number)
        self._quorum = Quorum(job.worker)
        self._publisher = Publisher(job.member.store)
        job.member.on_leaving("publisher", self._publisher.close)
        self._relocation = Relocation(state.tensors, checkpoints, job, settings)
        self._has_newcomers = False  # whose first step is yet to commit
        self._notes: Sequence[str] = []  # what the user knows not to train

    @property
    def is_asked(self) -> bool:
        """Tell whether a drain, a join or a stop waits for the next step's opening."""
        return self._member.changed_before > self._backlog.answered

    def start(self) -> None:
        """Begin to train at the current layout, from a checkpoint if there is one."""
        job, checkpoints = self._job, self._checkpoints
        self._quorum.report(job.control, self._report("ready"))
        decision = self._quorum.decide(job.control, self._relocation.place_as_they_are)
        job.keep(decision.placement.parts)
        self._state.tensors.begin(job.slot)
        checkpoint = checkpoints.resume() if checkpoints else None
        self._transaction.plan(decision.placement, decision.roster, verify=True)
        self._state.tensors.reserve([])
        if checkpoints and not checkpoint and self._settings.policy.on_failure == "restart":
            checkpoints.save()
        self.latest = self._describe(decision, checkpoint)
        self._backlog.note_peers(decision.placement.workers, is_active=True)
        self._admission.publish()
        self._relocation.memory.publish()
        self._publish_status(decision, self.latest)
        self._admission.answer_requests()

    def apply(self) -> None:
        """Ask for a place, as a worker that joins. `run` then waits for one."""
        self._admission.apply()
        self._backlog = Backlog(self._member.log, len(self._member.log.events) - 1)

    def note_step(self) -> None:
        """Note that a step has committed, which proves this epoch and its newcomers."""
        self._has_newcomers = False
        self._member.prove()
        self._relocation.memory.note_step()
        if self._job.rank == 0:
            self._publisher.post(
                "step", partial(_publish_step, self._transaction.result, time.time())
            )

    def survives(self, error: Exception) -> bool:
        """Tell whether `error` came from a change in the job, and if so give up the epoch."""
        if isinstance(error, OutOfStep) and self._has_newcomers:  # they are taken to be wrong
            if not self._member.is_proven:
                self._admission.withdraw(str(error))
        elif self._is_final(error) or not (isinstance(error, CommunicationError) or self._is_over):
            return False
        self._give_up(error)
        return True

    def run(self, situation: Situation, began: float) -> Outcome:
        """Try epochs until this worker has a place in one that can train, or the job has ended.

        Args:
            began: When the interrupted work did, by `time.perf_counter`.
        """
        member, fruitless = self._member, 0
        while True:
            try:
                if outcome := self._try_epoch(situation, began):
                    return outcome
                fruitless = 0
                member.await_news()  # as a spare
            except CommunicationError as error:
                member.log.refresh()
                news = member.log.events[member.epoch.number :]
                self._give_up(error, tell=not news or not member.awaits_quorum)
                fruitless = 0 if any(e.kind != "regroup" for e in news) else fruitless + 1
                if fruitless > MAX_RETRIES // 2 and not member.is_proven:
                    raise  # a newcomer gives up first, in case the fault is its own
                if fruitless > MAX_RETRIES:
                    raise JobFailure(f"the workers cannot connect to each other: {error}") from None

    def _try_epoch(self, situation: Situation, began: float) -> Outcome | None:
        """Recover once, from whatever the survivors hold. Returns None if this is a spare."""
        member, job, relocation = self._member, self._job, self._relocation

        # 1. All live workers say what they hold, and their leader places them.
        workers = member.next_epoch()
        self._transaction.halt()
        self._admission.exit_if_unwanted()
        self._form_quorum(workers, situation)
        everyone = member.group_of(workers, "everyone")
        decision = self._quorum.decide(everyone, relocation.place, stopping=bool(member.log.stop))
        placement = decision.placement

        # 2. The interrupted step is finished if any survivor saw it commit, and undone if not.
        self._catch_up(decision, everyone)
        if decision.summary.closing is not None:
            return self._end(decision)
        if not placement.replicas:
            causes = [*member.log.deaths(), *self._newly_dropped(decision)]
            raise JobFailure("no replica can go on: " + "; ".join(causes))

        # 3. Weights and optimizer state move to their new slots.
        migration = relocation.migrate(decision)
        everyone.barrier("the new layout")
        member.move_to(decision.roster[member.worker].place)
        self._backlog.note_peers(placement.workers, member.is_active)
        if not member.is_active:
            self._become_spare(decision, situation)
            return None

        # 4. The new layout connects, and goes back to a checkpoint if the state was lost.
        active = member.group_of(placement.workers, "active")
        job.take_place(active, placement.layout, placement.cuts)
        job.keep(placement.parts)
        checkpoint = None
        if not migration:
            checkpoint = relocation.roll_back(self._backlog.causes(member.epoch.number))
            self._transaction.result = None
        self._transaction.plan(placement, decision.roster, verify=False)
        relocation.check_weights(migration, placement)
        if self._checkpoints and (decision.summary.at_boundary or not self._state.objects):
            self._checkpoints.save_if_due()  # the last one may have lost a writer
        job.control.barrier("the new epoch")

        change = replace(
            self._describe(decision, checkpoint),
            seconds=time.perf_counter() - began,
            bytes_within=migration.bytes_within if migration else 0,
            bytes_across=migration.bytes_across if migration else 0,
        )
        return self._conclude(decision, change)

    def _form_quorum(self, workers: list[int], situation: Situation) -> None:
        member = self._member
        if situation == "ready" and member.is_active and self._transaction.result:
            situation = "between"  # its step has committed, and its loop has yet to come round
        patience = member.timeout if member.is_active else FOREVER  # a step may take any time
        try:
            group = member.group_of(workers, "quorum")
            self._quorum.report(group, self._report(situation), patience)
        except Absence as absence:
            for rank in absence.absent:
                cause = f"hung: it did not come to a recovery within {member.timeout:g} s"
                member.log.post(Event("died", workers[rank], cause))
            raise
        member.quorum_reached()

    def _report(self, situation: Situation) -> Report:
        member, state, backlog = self._member, self._state, self._backlog
        site, epoch, room = member.site, member.epoch.number, self._relocation.measure_room()
        process = socket.gethostname(), os.getpid(), member.local_rank
        return Report(
            Entry(member.place, *process, site.uuid, site.domain),
            *(state.tensors.holding, member.worker, room, situation, state.steps),
            leaving=backlog.leaving(member.worker, epoch),
            lost_peer=backlog.lost_peer(epoch),
            is_proven=member.is_proven,
            retries=backlog.retries(state.steps, epoch) if member.is_active else 0,
        )

    def _catch_up(self, decision: Decision, everyone: StoreGroup) -> None:
        """Bring this worker to the leader's step, and give newcomers all but the big tensors."""
        state, me, summary = self._state, self._member.worker, decision.summary
        if not state.tensors.holding or state.steps == summary.steps:
            self._transaction.undo()
        is_informed = summary.are_all_ready if state.objects else summary.are_all_ahead
        if not summary.has_state or is_informed:
            return
        workers = sorted(decision.roster)
        newcomers = {worker for worker, holding in decision.holdings.items() if not holding}
        # Any number of workers may be behind, so they get only the little that they need.
        whole = state.metadata() if me == summary.leader else {}
        brief = {key: whole.get(key) for key in ("last", "objects", "groups")}
        read_brief = everyone.offer(brief, leader := workers.index(summary.leader))
        read_whole = everyone.offer(whole if newcomers else None, leader)
        if state.tensors.holding and state.steps < summary.steps:
            assert state.steps == summary.steps - 1
            self._transaction.update(decode(read_brief()["last"]))
            self._transaction.undo()  # which now only frees the gradients
            self._member.prove()
        if state.tensors.holding and summary.at_boundary:
            state.foresee(read_brief)
        for group in decision.placement.groups.values():
            if not newcomers.isdisjoint(group):
                # Dropout on replicated activations needs one random state in a group.
                peer = next((each for each in group if each not in newcomers), summary.leader)
                own = encode(state.random, "random") if me == peer else None
                read_random = everyone.offer(own, workers.index(peer))
                if me in group and me in newcomers:
                    state.adopt(read_whole())
                    state.random = decode(read_random())

    def _become_spare(self, decision: Decision, situation: Situation) -> None:
        self._state.tensors.discard()
        self._transaction.result = None
        self._transaction.pacer.power.stop()
        self._backlog.settle(decision, self._member.epoch.number)
        # Only from within a step can its program skip ahead to a later one.
        if self._member.worker in decision.leavers or situation != "ready":
            self._admission.leave()

    def _end(self, decision: Decision) -> Outcome:
        """End the job, as some rank is closing it and there is nothing left to recover for."""
        summary = decision.summary
        if summary.at_boundary and not self._member.log.stop:
            raise JobFailure(
                f"worker {summary.closing} closed the job while others were in step "
                f"{summary.steps + 1}: all ranks must leave their loop at the same step"
            )
        self._member.leave("end", "ended the job")
        if not self._member.is_active:
            raise SystemExit(0)
        return Outcome()

    def _conclude(self, decision: Decision, change: Change) -> Outcome:
        """Note that the epoch has begun, and work out what its caller has to say and do."""
        log, epoch, summary = self._member.log, self._member.epoch.number, decision.summary
        is_same = self.latest and self.latest.workers == change.workers and not change.checkpoint
        causes = [*self._backlog.causes(epoch), *decision.notes, *self._newly_dropped(decision)]
        causes += self._missing_copies(decision)
        self.latest = change = replace(change, causes=(*causes, *self._relocation.losses))
        self._relocation.losses, self._notes = [], decision.dropped
        self._has_newcomers = decision.has_newcomers
        self._backlog.settle(decision, epoch)
        self._publish_status(decision, change)
        stop, fault = 0, ""
        if summary.at_boundary:
            stop = max([decision.stop, *(e.status for e in log.events[:epoch] if e.kind == "stop")])
            fault = (
                self._blame(summary.retries) if summary.retries > MAX_RETRIES and not stop else ""
            )
        return Outcome(None if is_same and (stop or not change.causes) else change, stop, fault)

    def _blame(self, retries: int) -> str:
        log = self._member.log
        troubles = [str(event) for event in log.events if event.kind == "regroup" and event.text]
        causes = "; ".join(log.deaths()[-retries:] or troubles[-1:])
        return (
            f"step {self._state.steps + 1} was interrupted {retries} times, which looks "
            f"like a fault of the program or of the batch: {causes}"
        )

    def _publish_status(self, decision: Decision, change: Change) -> None:
        job, store, epoch = self._job, self._member.store, self._job.epoch.number
        if job.rank == 0:
            progress = epoch, self._backlog.answered, str(job.layout), str(job.launched)
            workers = decision.workers(job.launched.has_stages)
            store.publish("steps", self._state.steps)
            if path := change.checkpoint:
                store.publish("checkpoint", [str(path), path.stat().st_mtime])
            rest = decision.dropped, change.causes, decision.placement.copies
            store.publish("status", Status(*progress, workers, *rest))
            # All live workers have come to this epoch, so none can be reading an earlier one.
            self._publisher.post("epochs", partial(JobStore.forget_epochs, current=epoch))

    def _newly_dropped(self, decision: Decision) -> list[str]:
        return [note for note in decision.dropped if note not in self._notes]

    def _missing_copies(self, decision: Decision) -> list[str]:
        placement, wanted = decision.placement, self._state.tensors.masters.copies
        if not wanted or placement.copies >= min(wanted, len(placement.replicas)):
            return []
        return [f"there is room for only {placement.copies} of the optimizer's {wanted} copies"]

    def _describe(self, decision: Decision, checkpoint: Path | None) -> Change:
        placement, state = decision.placement, self._state
        workers = tuple(placement.workers)
        pids = tuple(decision.roster[worker].pid for worker in workers)
        last = StepResult(**state.last["result"]) if state.last else None
        return Change(placement.layout, workers, pids, state.steps, last, checkpoint=checkpoint)

    def _give_up(self, error: Exception, tell: bool = True) -> None:
        cause = str(error).partition("\n")[0] or repr(error)
        notice = "" if isinstance(error, Asked) else f"gave up its connections ({cause})"
        self._member.give_up(error, notice if tell else None)
        if fault := sticky_error():  # the program's own, such as an assert, and beyond mending
            raise RuntimeError(fault) from error

    @property
    def _is_over(self) -> bool:
        """Tell whether any rank has aborted. A GPU's results can then raise any error at all."""
        member = self._member
        member.log.refresh()
        return member.epoch.aborted or member.log.interrupted_before > member.epoch.number

    def _is_final(self, error: Exception) -> bool:
        is_deliberate = isinstance(error, Refusal | JobFailure | RolledBack)
        return is_deliberate or self._job.closed or self._transaction.phase is Phase.UPDATING


def _publish_step(result: StepResult | None, when: float, store: JobStore) -> None:
    if result:
        store.publish("last step", [when, result.loss])
        store.publish("steps", result.step)
