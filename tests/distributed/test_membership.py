"""Workers that leave and join on purpose, and the policies for a replica that has lost ranks."""

import gc
import time
import weakref

import pytest
import torch
from command import wait_until
from faults import Fault, await_the_checkpoint, drain, kill, survive, train, warm_up
from oracle import batches, make_optimizer, tiny_model, train_whole

import ntp_ext
from ntp_ext import Checkpoints, Policy
from ntp_ext.comm import CommunicationError, JobFailure, Refusal
from ntp_ext.control.heartbeats import has_signed_off
from ntp_ext.control.membership import Event
from ntp_ext.layers.sharded import shards_of


@pytest.mark.parametrize(("tp", "worker", "final"), [("3", 0, "2"), ("2,1", 2, "2")])
def test_a_drain_redoes_nothing_and_needs_no_other_replica(
    ranks_on_each_backend, tp, worker, final
):
    for outcome in survive(ranks_on_each_backend, tp, final, Fault(worker, 3, "between", drain)):
        assert [step for step, _ in outcome.forwards] == [1, 2, 3, 4, 5]
        (change,) = outcome.changes
        assert (change.causes[0], change.bytes_across) == (f"worker {worker} left", 0)


def test_a_drain_that_would_leave_no_replica_is_refused(ranks):
    outcomes = survive(ranks, "2", "2", Fault(1, 2, "between", drain), policy=Policy(min_tp=2))
    assert "worker 1 cannot leave" in outcomes[0].changes[0].causes[0]


def test_a_worker_that_joins_in_the_warm_up_gets_the_rate_and_the_moments(ranks_on_each_backend):
    outcomes = survive(ranks_on_each_backend, "3,3", "3,3", Fault(4, 2), joins=[3])
    veteran, *_, newcomer = outcomes
    assert [str(change.layout) for change in veteran.changes] == ["3,2", "3,3"]
    assert (newcomer.results, newcomer.rates) == (veteran.results[3:], veteran.rates[3:])
    assert veteran.rates == pytest.approx([0.01 * (0.1 + 0.09 * step) for step in range(1, 6)])
    assert veteran.changes[1].bytes_across == 0


def test_a_hot_spare_takes_the_very_seat_of_the_dead(ranks):
    outcomes = survive(ranks, "3,3", "3,3", Fault(1, 4), joins=[1])
    change = outcomes[0].changes[-1]
    assert (change.workers, change.step) == ((0, 6, 2, 3, 4, 5), 3)
    assert [result.samples for result in outcomes[0].results] == [(4, 3)] * 5


def test_a_replica_that_started_small_grows(ranks):
    survive(ranks, "3,2", "3,3", joins=[0])


def test_a_lost_replica_comes_back(ranks):
    deaths = Fault(0, 2, "between"), Fault(1, 2, "between")
    outcomes = survive(ranks, "2,2", "2,2", *deaths, joins=[3, 3])
    assert sorted(outcomes[0].changes[-1].workers[:2]) == [4, 5]


@pytest.mark.parametrize("phase", ["quorum", "fetch", "repack", "connect", "forward"])
@pytest.mark.slow
def test_a_joining_worker_can_die_at_any_point(ranks, phase):
    step = 1 if phase == "quorum" else 3  # until it has a state, it stands before step 1
    survive(ranks, "3,2", "3,2", Fault(5, step, phase), joins=[2])


def run_out_of_memory(job):
    raise torch.OutOfMemoryError


def lose_the_link(job):
    raise CommunicationError("no route to host")


@pytest.mark.parametrize(
    "faults",
    [
        [Fault(3, 3, "repack", run_out_of_memory)],
        [Fault(3, 3, "connect", lose_the_link)] * 8,
    ],
    ids=["memory", "link"],
)
def test_a_joining_worker_that_fails_neither_stalls_nor_ends_the_job(ranks, faults):
    survive(ranks, "2,1", "2,1", *faults, joins=[2], timeout=3600)


def ask_in_vain(job):
    job.member.log.post(Event("drain"))
    time.sleep(0.2)  # so that the spare is in the roll call first


def test_a_spare_sits_out_any_number_of_requests(ranks):
    requests = [Fault(0, step, "between", ask_in_vain) for step in range(2, 9)]
    survive(ranks, "2,2", "2,2", *requests, Fault(3, 9), joins=[0], data=batches(steps=9))


def await_its_exit(job):
    wait_until(lambda: has_signed_off(job.member.log.store, 3), 60, "it did not exit")


def with_a_misfit(job, difference):
    data, shape = batches(steps=5), {}
    if job.member.joiner and difference == "model":
        shape = {"ffn": 20}
    if job.member.joiner and difference == "data":
        data.insert(0, data.pop())
    if difference == "data":
        return train(job, data, joins=[2])
    return train(job, data, [Fault(0, 3, "between", await_its_exit)], shape)


@pytest.mark.parametrize("difference", ["model", "data"])
def test_a_worker_that_does_not_fit_is_sent_away_and_the_job_goes_on(ranks, difference):
    outcomes = ranks("2,1", with_a_misfit, difference, joiners=1)
    assert (outcomes.status, outcomes.workers, outcomes.joiners) == (0, [0, 1, 2], [1])
    figures = train_whole(tiny_model(), batches(steps=5), "adamw", schedule=warm_up)
    assert [result.loss for result in outcomes[0].results] == pytest.approx(figures[::2], 1e-4)


def with_a_list_out_of_order(job):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer, data = ntp_ext.Trainer(model, make_optimizer("sgd", model), job), batches(steps=5)
    if job.member.joiner:
        wait_until(lambda: job.member.store.wait_for("steps") >= 2, 60, "the job is stuck")
    for result in trainer.run(data[1:] + data[:1] if job.member.joiner else data):
        if (result.step, job.worker) == (1, 1):
            drain(job)
        if result.step == 2:
            wait_until(lambda: 2 in job.member._news.known, 60, "nobody joined")
    return trainer.steps


def test_a_misfit_hands_back_the_only_copy_of_its_shards(ranks):
    outcomes = ranks("2", with_a_list_out_of_order, joiners=1)
    assert (outcomes, outcomes.workers, outcomes.joiners) == ([5], [0], [1])


def buckets_at_a_change(job):
    model, alive = ntp_ext.parallelize(tiny_model(), job), []
    trainer = ntp_ext.Trainer(
        model, make_optimizer("sgd", model), job, on_change=lambda _: alive.append(old())
    )
    old = weakref.ref(model._reshard_scheduler._buckets)
    if job.worker == 3:
        model.lm_head.register_forward_hook(lambda *_: kill(job))
    gc.disable()
    trainer.step(batches()[0])
    return [each is not None for each in alive]


def test_the_old_gradients_are_freed_in_a_recovery(ranks):
    assert ranks("2,2", buckets_at_a_change) == [[False]] * 3


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Policy("drop"), "it has 2 of its workers, and the policy is to drop"),
        (Policy(min_tp=3), "its degree of 2 is below min_tp of 3"),
        (Policy(memory_limit=30_000), "at degree 2 a rank needs"),
    ],
    ids=["drop", "min_tp", "memory"],
)
@pytest.mark.slow
def test_a_dropped_replica_says_why_and_returns_when_it_is_whole(ranks, policy, reason):
    outcomes = survive(ranks, "3,3", "3,3", Fault(1, 2), joins=[3], policy=policy)
    dropped, whole = outcomes[2].changes
    assert (str(dropped.layout), dropped.workers) == ("3", (3, 4, 5))
    assert f"replica 0 is dropped, as {reason}" in dropped.causes[1]
    assert whole.workers == (0, 2, 6, 3, 4, 5)


def test_the_workers_of_a_dropped_replica_end_with_the_job(ranks):
    assert survive(ranks, "2,2", "2", Fault(3, 2), policy=Policy("drop")).workers == [0, 1]


def test_a_job_with_no_replica_left_says_why(ranks):
    faults = [Fault(0, 2), Fault(3, 3)]
    with pytest.raises(JobFailure, match=r"no replica can go on.*below min_tp of 2"):
        ranks("2,2", train, batches(), faults, policy=Policy(min_tp=2))


@pytest.mark.parametrize(("every", "back_to"), [(2, 2), (None, 0)])
def test_the_policy_to_restart_goes_back_to_a_checkpoint(ranks, tmp_path, every, back_to):
    options = {"policy": Policy("restart"), "checkpoints": Checkpoints(tmp_path, every)}
    saved = [Fault(3, 3, "between", await_the_checkpoint)] if every else []
    outcomes = survive(ranks, "2,2", "2,1", *saved, Fault(3, 4), **options)
    assert [result.step for result in outcomes[0].results] == [1, 2, 3, *range(back_to + 1, 6)]


def start_with(job, policy):
    train(job, [], policy=policy)


@pytest.mark.parametrize(
    ("policy", "message"),
    [(Policy("restart"), "needs checkpoints"), (Policy(min_tp=2), "starts below min_tp")],
)
def test_a_policy_that_cannot_work_is_refused_at_the_start(ranks, policy, message):
    with pytest.raises(Refusal, match=message):
        ranks("2,1", start_with, policy)


def addresses_across_a_death(job):
    model = ntp_ext.parallelize(tiny_model(), job)
    optimizer = make_optimizer("adamw", model)
    trainer, seen = ntp_ext.Trainer(model, optimizer, job), []
    for result in trainer.run(batches()):
        tensors = [
            tensor
            for _, weight, _ in shards_of(model, job)
            for tensor in (weight, *optimizer.state[weight].values())
        ]
        seen.append([(tensor.untyped_storage().data_ptr(), tensor.numel()) for tensor in tensors])
        if (result.step, job.worker) == (2, 4):
            kill(job)
    return job.replica, seen[0], seen[-1], trainer.membership.bytes_across


def test_shards_grow_in_place_and_only_lost_bytes_cross(ranks):
    outcomes = ranks("3,3", addresses_across_a_death)
    for replica, before, after, _ in outcomes:
        assert [address for address, _ in before] == [address for address, _ in after]
        assert (before == after) == (replica == 0)
    lost = 0
    for _, _, spec in shards_of(*alone()):
        held = [{i for part in spec.intervals(3, shard) for i in part} for shard in range(3)]
        lost += len(held[1] - held[0] - held[2])
    assert outcomes[0][3] == lost * 3 * torch.float32.itemsize


def headroom(job, policy):
    model = ntp_ext.parallelize(tiny_model(), job)
    ntp_ext.Trainer(model, make_optimizer("sgd", model), job, policy=policy).step(batches()[0])
    return sum(weight.untyped_storage().nbytes() - weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("policy", [Policy("drop"), Policy(min_tp=2), Policy(memory_limit=30_000)])
def test_no_room_is_kept_for_a_degree_that_the_policy_rules_out(ranks, policy):
    assert ranks("2,2", headroom, policy) == [0] * 4


def alone():
    job = ntp_ext.init(device="cpu")
    return ntp_ext.parallelize(tiny_model(), job), job
