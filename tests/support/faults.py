"""Training on real processes while faults strike at scripted points."""

import os
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch
from command import wait_until
from oracle import (
    assert_copies_identical,
    assert_same_update,
    batches,
    held_by,
    make_optimizer,
    tiny_model,
    train_whole,
)
from ranks import FIRED, SCRIPTED, note

import ntp_ext
from ntp_ext.checkpoint import saving
from ntp_ext.comm import CommunicationError, Job
from ntp_ext.comm.communicator import Communicator
from ntp_ext.control.membership import Event
from ntp_ext.elastic import recovery, relocation
from ntp_ext.elastic.muon import ShardedMuon
from ntp_ext.native.executor import RoundExecutor
from ntp_ext.reshard.gather import WeightGather
from ntp_ext.state.masters import Masters
from ntp_ext.state.tensors import ShardedTensors

LARGE = {"hidden": 512, "ffn": 6001, "layers": 1}  # a rank's share of a matrix takes megabytes


def kill(job):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(job):
    os.kill(os.getpid(), signal.SIGSTOP)


def leave_abruptly(job):
    os._exit(0)


def drain(job):
    """Returns once this worker's own watcher knows, so that the very next step answers."""
    before = job.member.changed_before
    job.member.log.post(Event("drain", job.worker))
    wait_until(lambda: job.member.changed_before > before, 60, "the request was not seen")


def soon(action):
    """So that it comes in the middle of the transfer that is about to begin."""
    return partial(_after_a_moment, action)


def _after_a_moment(action, job):
    threading.Timer(0.003, action, [job]).start()


def await_the_checkpoint(job):
    """That of step 2."""
    job.handler.flush()
    wait_until(lambda: any(job.script.folder.glob("step-*2")), 60, "it was not written")


def say_ready(job):
    job.member.store.backend.set(f"worker {job.worker} is ready", "")


def die_once_ready(workers, job):
    job.member.store.backend.wait([f"worker {worker} is ready" for worker in workers])
    kill(job)


def miss_the_commit(job):
    say_ready(job)
    wait_until(lambda: job.member.epoch.aborted, 60, "nobody died")
    raise CommunicationError("the abort came first")


class Fault(NamedTuple):
    """`worker` calls `action` the `nth` time that it reaches `phase` with `step` to do next.

    The test fails if that never comes about, unless the fault is `optional`.
    """

    worker: int
    step: int
    phase: str = "forward"
    action: object = kill
    nth: int = 1
    optional: bool = False

    def __str__(self):
        return f"worker {self.worker}, step {self.step}, {self.phase!r}, visit {self.nth}"


@dataclass
class Outcome:
    results: list
    changes: list
    forwards: list  # the step and the samples of each forward pass
    rates: list
    weights: dict
    held: list
    pid: int


class Script:
    def __init__(self, job, faults, checkpoints=None):
        self.job, job.script = job, self
        self.folder = checkpoints and checkpoints.folder
        self.elastic = None
        self.migrating = False
        self._faults = [(fault, count(1)) for fault in faults if fault.worker == job.worker]
        for fault in faults:
            if not fault.optional:
                note(job, SCRIPTED, fault)

    def reach(self, phase):
        step = self.elastic.steps + 1 if self.elastic else 0
        for fault, visits in self._faults:
            if (fault.phase, fault.step) == (phase, step) and next(visits) == fault.nth:
                note(self.job, FIRED, fault)
                fault.action(self.job)

    def before(self, owner, name, phase):
        original = getattr(owner, name)

        def wrapped(*arguments, **options):
            self.reach(phase() if callable(phase) else phase)
            return original(*arguments, **options)

        return patch.object(owner, name, wrapped)

    def instrument(self, model, optimizer):
        model.lm_head.register_forward_pre_hook(lambda *_: self.reach("forward"))
        model.lm_head.register_forward_pre_hook(
            lambda *_: self.reach("shrunken" * (self.job.layout != self.job.launched))
        )
        in_first_block = next(
            p for name, p in model.named_parameters() if ".0.mlp." in name and p.requires_grad
        )
        in_first_block.register_hook(lambda _: self.reach("backward"))
        optimizer.register_step_pre_hook(lambda *_: self.reach("optimizer"))
        commit, migrate = ntp_ext.ReshardScheduler.commit, relocation.migrate

        def commit_and_reach(*arguments, **options):
            self.reach("commit")
            result = commit(*arguments, **options)
            self.reach("committed")
            return result

        def note_migration(*arguments):
            self.migrating = True
            try:
                migrate(*arguments)
            finally:
                self.migrating = False

        stack = ExitStack()
        for each in (
            patch.object(ntp_ext.ReshardScheduler, "commit", commit_and_reach),
            patch.object(relocation, "migrate", note_migration),
            self.before(
                Communicator, "exchange", lambda: "fetch" if self.migrating else "exchange"
            ),
            self.before(RoundExecutor, "run", "sync"),
            self.before(ShardedMuon, "_exchange", "orthogonalize"),
            self.before(Masters, "offer", "updated"),
            self.before(WeightGather, "_release", "gather"),
            self.before(Masters, "land", "land"),
            self.before(ShardedTensors, "recut", "repack"),
            self.before(recovery.Recovery, "_report", "quorum"),
            self.before(Job, "take_place", "connect"),
            self.before(saving, "checksum", "save"),
        ):
            stack.enter_context(each)
        return stack


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)


def train(
    job, data, faults=(), shape=(), joins=(), optimizer="adamw", pause=0, modes=(), **options
):
    """The n-th joining worker asks for its place once `joins[n]` steps are done."""
    model = ntp_ext.parallelize(tiny_model(**dict(shape)), job, **dict(modes))
    optimizer = make_optimizer(optimizer, model)
    script = Script(job, faults, options.get("checkpoints"))
    outcome = Outcome([], [], [], [], {}, [], os.getpid())
    log = job.member.log

    def note_forward(_, arguments, named):
        outcome.forwards.append((trainer.steps + 1, named["input_ids"].cpu()))

    def source(start):
        for index in range(start, len(data)):
            due = {log.launched + n for n, steps in enumerate(joins) if steps <= index}
            wait_until(lambda due=due: due <= job.member._news.known, 60, "a worker did not join")
            script.reach("between")
            yield data[index]

    model.register_forward_pre_hook(note_forward, with_kwargs=True)
    with script.instrument(model, optimizer):
        trainer = ntp_ext.Trainer(
            model,
            optimizer,
            job,
            max_grad_norm=0.5,
            lr_scheduler=warm_up(optimizer),
            on_change=outcome.changes.append,
            **{"reshard": {"bucket_bytes": 2048}, "micro_batch": 64} | options,
        )
        script.elastic = trainer._elastic
        if 0 <= (turn := job.worker - log.launched) < len(joins):
            wait_until(lambda: log.store.wait_for("steps") >= joins[turn], 60, "the job is stuck")
        for result in trainer.run(source):
            outcome.results.append(result)
            outcome.rates.append(optimizer.param_groups[0]["lr"])
            time.sleep(pause)
        script.reach("end")
        outcome.weights = job.retry(lambda: ntp_ext.full_state_dict(model, job))
    outcome.held = held_by(model, job)
    return outcome


def assert_as_if_nothing_happened(outcomes, data, shape=(), optimizer="adamw"):
    """Every step's figures and the final weights are those of one process."""
    model = tiny_model(**dict(shape))
    figures = train_whole(model, data, optimizer, schedule=warm_up)
    for outcome in outcomes:
        assert outcome.results[-1].step == len(data)
        for result in outcome.results:
            expected = figures[2 * result.step - 2 : 2 * result.step]
            torch.testing.assert_close([result.loss, result.grad_norm], expected, rtol=1e-4, atol=0)
    weights = next(outcome.weights for outcome in outcomes if outcome.weights)
    assert_same_update(weights, model.state_dict(), tiny_model(**dict(shape)).state_dict())
    assert_copies_identical([(each.results[-1], weights, each.held) for each in outcomes])


def survive(
    ranks, tp, final, *faults, data=None, heartbeat=30, timeout=90, interleave=1, **options
):
    """Train through `faults`, check the result and the `final` layout, and return the outcomes."""
    data, joiners = data or batches(steps=5), len(options.get("joins", ()))
    outcomes = ranks(
        tp,
        train,
        data,
        faults,
        heartbeat=heartbeat,
        timeout=timeout,
        joiners=joiners,
        interleave=interleave,
        **options,
    )
    assert outcomes.status == 0
    for outcome in outcomes:
        change = outcome.changes[-1]
        assert str(change.layout) == final
        assert sorted(change.workers) == outcomes.workers
        assert sorted(change.pids) == sorted(each.pid for each in outcomes)
    shape, optimizer = options.get("shape", ()), options.get("optimizer", "adamw")
    assert_as_if_nothing_happened(outcomes, data, shape, optimizer)
    return outcomes
