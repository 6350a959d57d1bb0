"""Balancing in real jobs. Time on a slow replica is added to its clock, so no test is timed."""

import json
from unittest.mock import patch

import pytest
import torch
from command import events, run
from faults import Fault, assert_as_if_nothing_happened, train
from oracle import IGNORED, assert_same_update, batches, tiny_model, train_whole
from small_run import SHAPE, ragged_batches
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.comm import Refusal
from ntp_ext.elastic import timing
from ntp_ext.metrics import Change, StepResult
from ntp_ext.metrics.log import MetricsLog
from ntp_ext.train.objective import causal_lm_loss

pytestmark = pytest.mark.slow

SAMPLE_SECONDS = 100


class Clock:
    def __init__(self, job, slow_workers, factor):
        self.now, self._job, self._slow, self._factor = 0, job, slow_workers, factor

    def perf_counter(self):
        return self.now

    def loss(self, model, batch):
        factor = self._factor if self._job.worker in self._slow else 1
        self.now += len(batch["input_ids"]) * SAMPLE_SECONDS * factor
        return causal_lm_loss(model, batch)


def train_slowed(job, data, slow_workers, factor, faults=(), **options):
    clock = Clock(job, slow_workers, factor)
    options |= {"loss_fn": clock.loss, "count_fn": lambda b: (b["labels"][:, 1:] != IGNORED).sum()}
    with patch.object(timing, "time", clock), patch("logging.Logger.warning") as warning:
        outcome = train(job, data, faults, **options)
    outcome.said = [text % tuple(values) for (text, *values), _ in warning.call_args_list]
    return outcome


def recut(data, sizes):
    """The same samples in the same order, padded alike, in batches of these sizes."""
    width = max(batch["labels"].shape[1] for batch in data)
    rows = {
        name: torch.cat(
            [
                torch.nn.functional.pad(b[name], (0, width - b[name].shape[1]), value=fill)
                for b in data
            ]
        )
        for name, fill in (("input_ids", 0), ("labels", IGNORED))
    }
    parts = (rows[name][: sum(sizes)].split(sizes) for name in rows)
    return [dict(zip(rows, each, strict=True)) for each in zip(*parts, strict=True)]


def test_a_slow_replica_gets_fewer_samples_and_the_weights_stay_the_same(ranks):
    data = batches(steps=14, samples=64)
    outcomes = ranks(
        "2,2,1", train_slowed, data, {2, 3}, 1.3, [Fault(4, 12)], speeds=[1] * 3, balance="fixed"
    )
    results = outcomes[0].results
    assert [results[step].samples for step in (0, 10)] == [(22, 21, 21), (23, 18, 23)]
    assert results[11].samples == (36, 28)  # what it had learnt outlives the epoch
    fast, slow = results[-1].replicas
    assert (fast.compute, fast.wait, slow.compute, slow.wait) == pytest.approx((3600, 40, 3640, 0))
    assert (fast.samples, fast.power_limit, fast.energy) == (36, None, None)
    assert_as_if_nothing_happened(outcomes, data)


def test_the_user_hears_once_that_elastic_would_be_faster(ranks):
    outcomes = ranks("1,1,1,1", train_slowed, batches(steps=30, samples=8), {1}, 2)
    assert [outcome.said for outcome in outcomes[1:]] == [[]] * 3
    assert outcomes[0].said == [
        "at 1,1,1,1, balance=elastic would train about 31% more samples a second, "
        "in smaller batches"
    ]


def uneven_batches():
    return [batch for n in range(5) for batch in batches(steps=3, samples=8, length=7 + n % 2)]


def test_elastic_skips_no_sample_through_a_death_and_a_join(ranks):
    data = [*uneven_batches(), *batches(steps=1, samples=3)]
    outcomes = ranks(
        *("2,2", train_slowed, data, {0, 1}, 2, [Fault(3, 12)]),
        **{"balance": "elastic", "joins": [12], "joiners": 1},
    )
    shares = [result.samples for result in outcomes[0].results]
    assert (2, 4) in shares and sum(map(sum, shares)) == 15 * 8 + 3
    assert outcomes.workers == [0, 1, 2, 4]
    assert_as_if_nothing_happened(outcomes, recut(data, list(map(sum, shares))))


def test_elastic_goes_back_to_the_very_sample_of_a_checkpoint(ranks, tmp_path):
    data, saved = uneven_batches()[:6], ntp_ext.Checkpoints(tmp_path, every=3)
    options = {"balance": "elastic", "speeds": [2, 1], "checkpoints": saved}
    policy = ntp_ext.Policy("restart")
    outcomes = ranks("2,2", train_slowed, data, {2, 3}, 2, [Fault(1, 6)], policy=policy, **options)
    sizes = {result.step: sum(result.samples) for result in outcomes[0].results}
    assert len(sizes) < len(outcomes[0].results) and sizes[1] == 6 and sum(sizes.values()) == 48
    for outcome in outcomes:  # a step that is done again may take other samples
        outcome.results = list({result.step: result for result in outcome.results}.values())
    assert_as_if_nothing_happened(outcomes, recut(data, list(sizes.values())))


def test_elastic_leaves_the_batches_of_a_healthy_job_as_they_are(ranks):
    data = [*batches(steps=1, samples=16), *batches(steps=3, samples=3)]
    outcome, _ = ranks("1,1", train_slowed, data, (), 1, balance="elastic")
    assert [sum(result.samples) for result in outcome.results] == [16, 3, 3, 3]


def two_passes(job, folder, stop, balance, data):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = ntp_ext.Trainer(
        *(model, torch.optim.SGD(model.parameters(), lr=0.1), job),
        **{"max_grad_norm": 0.5, "speeds": [2, 1], "balance": balance},
        checkpoints=ntp_ext.Checkpoints(folder),
    )
    sizes = []
    for result in (result for _ in range(2) for result in trainer.run(data)):
        sizes.append(sum(result.samples))
        if result.step == stop:
            trainer.save()
            break
    with pytest.raises(ValueError, match=r"loop over trainer\.run"):
        trainer.step(data[0])
    return sizes, ntp_ext.full_state_dict(model, job)


def test_an_elastic_run_resumes_in_its_second_pass_under_another_policy(ranks, tmp_path):
    data = batches(steps=2, samples=8)
    (before, _), _ = ranks("1,1", two_passes, tmp_path, 4, "elastic", data)
    with pytest.raises(Refusal, match="batch 3 is not the one"):
        ranks("1,1", two_passes, tmp_path, 0, "fixed", data[::-1])
    (after, weights), _ = ranks("1,1", two_passes, tmp_path, 0, "fixed", data)
    assert (before, after) == ([6, 6, 4, 6], [8, 2])
    train_whole(model := tiny_model(), recut(data * 2, before + after))
    assert_same_update(weights, model.state_dict(), tiny_model().state_dict())


@pytest.mark.parametrize(("more", "samples"), [([], 21), (["--steps", 4], None)])
def test_the_command_trains_elastically_and_accounts_for_each_step(flags, tmp_path, more, samples):
    out = tmp_path / "out"
    status, output = run(
        *flags, "--tp", "2,2", "--balance", "elastic", "--inject-failure", 2, *more
    )
    assert status == 0, output
    steps, (_, change) = events(out, "step"), events(out, "layout")
    sizes = [sum(step["samples"]) for step in steps]
    assert sizes[1] < sizes[0] == 7 and (sum(sizes) == samples if samples else len(sizes) == 4)
    assert [step["lost"] for step in steps[:2]] == [0, change["seconds"]]
    for step in steps:
        assert [replica["samples"] for replica in step["replicas"]] == step["samples"]
        assert min(replica["wait"] for replica in step["replicas"]) == 0
        assert all(
            r["compute"] + r["wait"] + r["sync"] <= step["seconds"] for r in step["replicas"]
        )
    train_whole(model := tiny_model(**SHAPE), recut(ragged_batches() * 2, sizes))
    exported = AutoModelForCausalLM.from_pretrained(out / "model").state_dict()
    assert_same_update(exported, model.state_dict(), tiny_model(**SHAPE).state_dict())


def test_lost_time_counts_stalls_and_redone_steps_once_whoever_writes(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(json.dumps({"event": "step", "step": 2, "seconds": 1.0}) + "\n")  # an old one
    change = Change(ntp_ext.plan.Layout((1,)), (0,), (9,), 0, causes=(', "lost": 7}',), seconds=5)
    (log := MetricsLog(path)).layout(change)
    for step, seconds in (1, 6.0), (2, 1.5), (3, 1.0):
        log.step(StepResult(step, 1, 1, 1, (1,)), seconds)
    MetricsLog(path).layout(change)
    assert [json.loads(line)["lost"] for line in path.read_text().splitlines()[1:]] == [
        *(5, 6, 7.5, 7.5, 12.5)
    ]
