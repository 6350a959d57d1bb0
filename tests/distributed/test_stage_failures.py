"""Deaths, drains and joins in jobs with stages. Each run ends as one process's would."""

from functools import partial
from unittest.mock import patch

import pytest
from faults import (
    Fault,
    assert_as_if_nothing_happened,
    await_the_checkpoint,
    die_once_ready,
    drain,
    freeze,
    kill,
    miss_the_commit,
    say_ready,
    survive,
    train,
)
from oracle import batches, make_optimizer, tiny_model
from test_families import LEAN
from test_stages import TIED

import ntp_ext
from ntp_ext import Checkpoints, Policy
from ntp_ext.state.tensors import ShardedTensors

slow = pytest.mark.slow
IN_FLIGHT = {"shape": TIED, "micro_batch": 1}


def layouts(outcome):
    return [str(change.layout) for change in outcome.changes]


def test_a_replica_that_loses_a_stage_in_mid_pipeline_cuts_anew(ranks_on_each_backend):
    fault = Fault(1, 3, "exchange", nth=4)
    survive(ranks_on_each_backend, "1/1/1,1/1", "1/1,1/1", fault, **IN_FLIGHT)


@slow
@pytest.mark.parametrize(
    ("fault", "final"),
    [
        (Fault(0, 2, "backward"), "1/1,1/1"),
        (Fault(1, 2, "exchange", nth=3), "1/1,1/1"),
        (Fault(2, 2, "forward", nth=2), "1,2/1"),
        (Fault(2, 2, "sync"), "1,2/1"),
        (Fault(3, 2, "commit"), "2/1,1"),
        (Fault(4, 2, "optimizer"), "2/1,1"),
        (Fault(4, 2, "between", drain), "2/1,1"),
        (Fault(2, 2, "exchange", freeze, nth=2), "1,2/1"),
    ],
    ids=lambda value: getattr(value, "phase", ""),
)
def test_a_loss_in_any_phase_costs_no_step(ranks, fault, final):
    options = {"heartbeat": 3} if fault.action is freeze else {}
    survive(ranks, "2/1,1/1", final, fault, interleave=2, modes=LEAN, **IN_FLIGHT, **options)


@slow
def test_a_stage_that_missed_the_commit_rolls_forward(ranks):
    faults = (
        Fault(0, 2, "committed", miss_the_commit),
        Fault(3, 2, "optimizer", partial(die_once_ready, [0])),
    )
    survive(ranks, "1/1,1/1", "1/1,1", *faults, **IN_FLIGHT)


@slow
@pytest.mark.parametrize("phase", ["quorum", "fetch", "repack", "connect"])
def test_a_second_death_while_layers_move_is_survived(ranks, phase):
    survive(ranks, "1/1/1,1/1", "1,1/1", Fault(1, 2, "exchange"), Fault(0, 2, phase), **IN_FLIGHT)


@slow
def test_damage_gathers_in_one_replica_and_moves_no_more_for_that(ranks):
    faults = Fault(0, 2, "backward"), Fault(7, 4)
    first, second = survive(ranks, "2/2,2/2", "1/1,2/2", *faults, **IN_FLIGHT)[0].changes
    assert second.workers == (1, 6, 4, 5, 2, 3)
    apart = survive(ranks, "2/2,2/2", "2/2,2/1", faults[1], **IN_FLIGHT)[0].changes[0]
    assert (second.bytes_across, second.bytes_within) == (apart.bytes_across, 0)
    assert str(first.layout) == "1/2,2/2"


@slow
def test_joiners_restore_a_stage(ranks):
    faults = Fault(2, 2, "exchange"), Fault(3, 3, "exchange")
    outcome, *_ = survive(
        ranks, "2/2,1", "2/2,2", *faults, data=batches(steps=8), joins=(3, 5, 6), **IN_FLIGHT
    )
    assert layouts(outcome) == ["2/1,1", "2,1", "2,2", "2/1,2", "2/2,2"]


def state_bytes(**shape):
    return 16 * sum(parameter.numel() for parameter in tiny_model(**shape).parameters())


@slow
def test_a_replica_that_does_not_fit_is_taken_apart_and_fills_a_later_gap(ranks):
    shape = {"layers": 4}
    policy = Policy(memory_limit=int(0.6 * state_bytes(**shape)))
    faults = Fault(1, 2), Fault(4, 4, "backward")
    outcomes = survive(ranks, "1/1x3", "1/1,1/1", *faults, shape=shape, policy=policy)
    first, second = outcomes[1].changes
    assert (first.workers, second.workers) == ((2, 3, 4, 5), (2, 3, 0, 5))
    assert "replica 0 is dropped, as its layers fit on no groups that are left" in first.causes


def train_and_note_the_peak(job, *arguments, **options):
    recut, sizes = ShardedTensors.recut, [0]

    def noting(tensors, *arguments):
        flat = recut(tensors, *arguments)
        sizes.append(sum(tensors.tensor(entry).nbytes for entry in tensors.entries()))
        return flat

    with patch.object(ShardedTensors, "recut", noting):
        outcome = train(job, *arguments, **options)
    outcome.peak = max(sizes)
    return outcome


@slow
def test_a_group_that_takes_other_layers_stays_within_its_memory(ranks):
    shape, data = {"layers": 4}, batches(steps=4)
    policy = Policy(memory_limit=int(0.6 * state_bytes(**shape)))
    faults = Fault(0, 2, "commit", partial(die_once_ready, [2])), Fault(2, 2, "commit", say_and_die)
    outcomes = ranks("1/1x3", train_and_note_the_peak, data, faults, shape, policy=policy)
    assert layouts(outcomes[-1])[-1] == "1/1,1/1"
    assert 0 < max(each.peak for each in outcomes) <= policy.memory_limit
    assert_as_if_nothing_happened(outcomes, data, shape)


def say_and_die(job):
    say_ready(job)
    kill(job)


@slow
def test_the_only_replica_goes_back_to_a_checkpoint_with_fewer_stages(ranks, tmp_path):
    faults = Fault(1, 3, "exchange", await_the_checkpoint), Fault(1, 4, "exchange")
    checkpoints = Checkpoints(tmp_path, every=2)
    outcome, _ = survive(ranks, "1/1/1", "1/1", *faults, checkpoints=checkpoints, **IN_FLIGHT)
    assert outcome.changes[0].checkpoint.name == "step-00000002"


@slow
def test_a_checkpoint_resumes_with_other_stages_or_none(ranks_on_each_device, tmp_path):
    data, options = batches(steps=4), {"shape": TIED, "checkpoints": Checkpoints(tmp_path, every=1)}
    for steps, (tp, interleave) in enumerate(
        [("2/1,1/1/1", 1), ("3", 1), ("1/2", 2), ("1,1/1", 1)]
    ):
        outcomes = ranks_on_each_device(
            tp, train, data[: steps + 1], interleave=interleave, **options
        )
        assert [result.step for result in outcomes[0].results] == [steps + 1]
    assert_as_if_nothing_happened(outcomes, data, TIED)


def layers_given_away(job):
    model = ntp_ext.parallelize(tiny_model(layers=6), job)
    trainer = ntp_ext.Trainer(model, optimizer := make_optimizer("adamw", model), job)
    held = [each for each in model.parameters() if each.numel()]
    for step, batch in enumerate(batches()):
        if (job.worker, step) == (0, 1):
            drain(job)
        trainer.step(batch)
    gone = [each for each in held if not each.numel()]
    gone += [optimizer.state[each]["exp_avg"] for each in gone]
    return [each.untyped_storage().nbytes() for each in gone]


@slow
def test_a_stage_frees_the_layers_that_it_gives_away(ranks):
    second, _ = ranks("1/1/1", layers_given_away)
    assert set(second) == {0}
