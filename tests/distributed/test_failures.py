"""Deaths in every phase of a step and of a recovery. `survive` holds each run to one process's."""

import os
import sys
import time
from functools import partial

import pytest
import torch
from command import wait_until
from faults import (
    LARGE,
    Fault,
    die_once_ready,
    freeze,
    kill,
    leave_abruptly,
    miss_the_commit,
    say_ready,
    soon,
    survive,
    train,
)
from oracle import batches

from ntp_ext import Trainer
from ntp_ext.comm import CommunicationError, JobFailure
from ntp_ext.control.membership import Event, MembershipLog


def steps_run(outcome):
    return [step for step, _ in outcome.forwards]


@pytest.mark.parametrize("phase", ["between", "forward", "backward", "sync", "commit"])
def test_a_step_that_did_not_commit_is_redone(ranks_on_each_backend, phase):
    outcomes = survive(ranks_on_each_backend, "3,3", "3,2", Fault(4, 3, phase))
    for outcome in outcomes:
        assert [result.step for result in outcome.results] == [1, 2, 3, 4, 5]
        assert [result.samples for result in outcome.results[2:]] == [(4, 3)] * 3
        (change,) = outcome.changes
        assert (change.step, change.checkpoint) == (2, None)
        assert "worker 4 (pid" in change.causes[0]


@pytest.mark.parametrize("fault", [Fault(1, 2, "froward"), Fault(1, 9), Fault(2, 1)], ids=str)
def test_a_scripted_fault_that_never_fires_fails_its_test(ranks, fault):
    with pytest.raises(AssertionError, match=f"never fired: .*{fault}"):
        ranks("1,1", train, batches(steps=2), [fault])


def test_an_exit_in_backward_is_a_death(ranks):
    outcomes = survive(ranks, "3,3", "3,2", Fault(5, 2, "backward", leave_abruptly))
    assert "exited with status 0" in outcomes[0].changes[0].causes[0]


@pytest.mark.parametrize("behind", [[], [0], [0, 1, 2, 3]], ids=str)
def test_a_step_that_any_survivor_saw_commit_is_not_redone(ranks_on_each_backend, behind):
    death = Fault(4, 3, "optimizer", partial(die_once_ready, [5, *behind]))
    misses = [Fault(worker, 3, "committed", miss_the_commit) for worker in behind]
    seen = Fault(5, 4, "between", say_ready)
    for outcome in survive(ranks_on_each_backend, "3,3", "3,2", death, seen, *misses):
        assert [result.step for result in outcome.results] == [1, 2, 3, 4, 5]
        assert steps_run(outcome).count(3) == 1


def test_a_step_that_only_the_dead_saw_commit_is_redone(ranks):
    misses = [Fault(worker, 3, "committed", miss_the_commit) for worker in (0, 1, 2)]
    death = Fault(3, 4, "between", partial(die_once_ready, [0, 1, 2]))
    for outcome in survive(ranks, "2,2", "2,1", death, *misses):
        assert steps_run(outcome) == [1, 2, 3, 3, 4, 5]


def receive_garbage(job):
    """As the peers of an aborted NCCL kernel do, with no error."""
    job.world._all_reduce = lambda tensor, _: tensor.fill_(1)


def test_garbage_from_an_aborted_peer_does_not_commit(ranks_on_each_backend):
    outcomes = survive(ranks_on_each_backend, "2,1", "2,1", Fault(1, 2, "commit", receive_garbage))
    assert "another rank aborted a collective" in outcomes[0].changes[0].causes[0]


def count_passes(job):
    model = torch.nn.BatchNorm1d(9, momentum=None).to(job.device)

    def loss(model, samples):
        total = model(samples["input_ids"].float()).square().sum()
        if (job.worker, trainer.steps) == (1, 1):
            die_once_ready([0], job)
        if trainer.steps == 1:
            say_ready(job)
        return total

    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(model, optimizer, job, loss_fn=loss, count_fn=len, micro_batch=64)
    assert len(list(trainer.run(batches()))) == model.num_batches_tracked == 3


def test_an_interrupted_step_leaves_no_trace_in_buffers(ranks):
    assert ranks("1,1", count_passes).workers == [0]


def test_a_share_that_grows_is_split_so_that_activations_do_not(ranks):
    outcome, _ = survive(ranks, "2,2", "2", Fault(2, 3), Fault(3, 3), micro_batch=None)
    assert [len(samples) for step, samples in outcome.forwards if step in (1, 5)] == [4, 4, 3]


@pytest.mark.parametrize(
    ("tp", "victims", "final"),
    [
        ("3,3", [0], "2,3"),
        ("4,3", [0, 1, 3], "1,3"),
        ("3,3", [0, 5], "2,2"),
        ("2,2,2", [0, 1], "2,2"),
        ("3,1", [3], "3"),
        ("4,3,2", [0, 6, 7], "3,2,1"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_workers_can_die_at_once(ranks, tp, victims, final):
    survive(ranks, tp, final, *(Fault(victim, 2, "between") for victim in victims))


@pytest.mark.parametrize("step", [1, 5])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.slow
def test_a_death_in_the_first_or_the_last_step(ranks, step, optimizer):
    survive(ranks, "2,3", "2,2", Fault(2, step, "backward"), optimizer=optimizer)


def test_a_death_after_the_last_step_spares_the_export(ranks):
    survive(ranks, "2,2", "1,2", Fault(0, 6, "end"))


@pytest.mark.parametrize(
    ("second", "final"),
    [
        (Fault(5, 3, "quorum"), "3,1,3"),
        (Fault(5, 3, "fetch", nth=4), "3,1,3"),
        (Fault(5, 3, "repack", nth=20), "3,1,3"),
        (Fault(1, 3, "fetch", nth=4), "2,2,3"),
        (Fault(8, 3, "connect"), "3,2,2"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.phase,
)
@pytest.mark.slow
def test_a_second_death_during_recovery(ranks_on_each_backend, second, final):
    survive(ranks_on_each_backend, "3,3,3", final, Fault(4, 3), second)


@pytest.mark.parametrize(
    ("faults", "final"),
    [
        ([Fault(4, 2, "sync", soon(kill))], "3,2"),
        ([Fault(4, 2, "sync", soon(freeze))], "3,2"),
        ([Fault(4, 2), Fault(5, 2, "fetch", soon(kill))], "3,1"),
    ],
    ids=["sync", "frozen in the sync", "migration"],
)
@pytest.mark.slow
def test_a_death_amid_messages_of_many_megabytes(ranks, faults, final):
    options = {"shape": LARGE, "reshard": {"bucket_bytes": 64 << 20}, "heartbeat": 4}
    survive(ranks, "3,3", final, *faults, data=batches(steps=3), timeout=3600, **options)


@pytest.mark.slow
def test_a_freeze_does_not_wait_for_the_collectives_timeout(ranks_on_each_backend):
    fault = Fault(2, 2, "backward", freeze)  # a wait of an hour would time the test out
    outcomes = survive(ranks_on_each_backend, "2,2", "2,1", fault, heartbeat=2, timeout=3600)
    assert "froze: it gave no sign of life for 2 s" in outcomes[0].changes[0].causes[0]


def hold_the_interpreter(job):
    """As a compile or a long call into C does."""
    sys.setswitchinterval(60)
    until = time.monotonic() + 4
    while time.monotonic() < until:
        pass
    sys.setswitchinterval(0.005)


def test_a_slow_step_is_not_a_failure(ranks):
    faults = [Fault(1, 2, "forward", hold_the_interpreter)]
    outcomes = ranks("2,1", train, batches(), faults, heartbeat=2)
    assert [outcome.changes for outcome in outcomes] == [[]] * 3


def hang(job):
    time.sleep(3600)


@pytest.mark.slow
def test_a_worker_that_is_alive_but_never_comes_is_excluded_after_the_timeout(ranks):
    outcomes = survive(ranks, "2,2", "2,1", Fault(3, 2, "backward", hang), timeout=5)
    assert "worker 3 hung" in outcomes[0].changes[0].causes[0]


def wake_after_exclusion(job):
    """What a worker that its supervisor could not kill might do, tried from a healthy one."""
    log = MembershipLog(job.member.log.store)
    kinds = "regroup", "failed", "end", "drain", "exit"
    assert not any(log.post(Event(kind, 3, epoch=10**6)) for kind in kinds)
    for old in job.old_groups:
        with pytest.raises(CommunicationError):
            old.all_reduce(torch.ones(1))


def remember_groups(job):
    job.old_groups = job.tp, job.world


def test_an_excluded_worker_can_affect_nothing(ranks):
    faults = [
        Fault(3, 2, "forward", freeze),
        Fault(2, 2, "between", remember_groups),
        Fault(2, 4, "between", wake_after_exclusion),
    ]
    outcomes = survive(ranks, "2,2", "2,1", *faults, heartbeat=2)
    assert len(outcomes[0].changes) == 1


def test_each_sample_is_used_once(ranks):
    data = batches(steps=4, samples=6)
    outcomes = survive(ranks, "2,2", "2,1", Fault(3, 2, "backward"), data=data)
    first, second = (dict(outcomes[index].forwards) for index in (0, 2))  # a step's last try
    used = torch.cat([share[step] for step in (1, 2, 3, 4) for share in (first, second)])
    assert torch.equal(used, torch.cat([batch["input_ids"] for batch in data]))


@pytest.mark.parametrize(("heads", "shares"), [(12, (8, 6)), (4, (9, 5))])
def test_shares_follow_the_busiest_rank(ranks, heads, shares):
    """Of 4 heads on 3 ranks, one has half."""
    outcomes = survive(
        ranks, "4,4", "4,3", Fault(7, 2), data=batches(samples=14), shape={"q": heads, "hidden": 24}
    )
    assert [result.samples for result in outcomes[0].results] == [(7, 7), shares, shares]


def die_together(job):
    job.member.group_of([1, 3], "victims").barrier("test")
    kill(job)


def test_the_loss_of_the_last_copy_is_named(ranks):
    faults = [Fault(worker, 2, "between", die_together) for worker in (1, 3)]
    with pytest.raises(JobFailure, match=r"no worker holds rows .* of model\..*no checkpoint"):
        ranks("2,2", train, batches(), faults)


def test_the_death_of_all_is_a_failure(ranks):
    with pytest.raises(JobFailure, match="killed by signal 9"):
        ranks("1,1", train, batches(), [Fault(worker, 2, "between") for worker in (0, 1)])


def divide_by_zero(job):
    return 1 / 0


def assert_on_the_device(job):
    raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def exit_with_an_error(job):
    sys.exit(3)


@pytest.mark.parametrize(
    ("phase", "action", "message"),
    [
        ("forward", divide_by_zero, "in divide_by_zero.*ZeroDivisionError"),
        ("backward", divide_by_zero, "in divide_by_zero.*ZeroDivisionError"),
        ("optimizer", divide_by_zero, "in divide_by_zero.*ZeroDivisionError"),
        ("between", exit_with_an_error, "SystemExit: 3"),
        ("forward", assert_on_the_device, "device-side assert"),
    ],
)
def test_an_error_of_the_program_ends_the_job_with_its_traceback(ranks, phase, action, message):
    with pytest.raises(JobFailure, match=f"(?s)^worker 1 failed:\nTraceback.*{message}"):
        ranks("2,2", train, batches(), [Fault(1, 2, phase, action)])


def exit_cleanly(job, after):
    time.sleep(after)
    sys.exit(0)


@pytest.mark.parametrize("early", [True, False])
def test_a_rank_that_leaves_its_loop_alone_is_neither_a_success_nor_a_hang(ranks, early):
    faults = [Fault(1, 2, "between", partial(exit_cleanly, after=0 if early else 1))]
    with pytest.raises(JobFailure, match="worker 1 closed the job while others were in step 2"):
        ranks("1,1", train, batches(), faults, timeout=3600, pause=0.5 * early)


def crash_the_last_rank(job):
    if job.rank == job.layout.world_size - 1:
        os._exit(139)


def test_a_step_that_keeps_killing_does_not_eat_the_job(ranks):
    faults = [
        Fault(w, 2, "forward", crash_the_last_rank, n, optional=True)
        for w in range(8)
        for n in range(1, 9)
    ]
    with pytest.raises(JobFailure, match="step 2 was interrupted 5 times"):
        ranks("2,6", train, batches(), faults)


def lose_the_gpu(job):
    raise torch.AcceleratorError("CUDA error: uncorrectable NVLink error detected")


def await_the_new_process(job):
    wait_until(lambda: 4 in job.member._news.known, 60, "no new process came")


def test_a_sticky_cuda_error_is_a_death_and_a_new_process_takes_the_seat(ranks):
    faults = Fault(3, 2, "backward", lose_the_gpu), Fault(0, 4, "between", await_the_new_process)
    outcomes = survive(ranks, "2,2", "2,2", *faults)
    assert outcomes.workers == [0, 1, 2, 4]
    assert "worker 3 lost its GPU (CUDA error: uncorrectable" in outcomes[0].changes[0].causes[0]
