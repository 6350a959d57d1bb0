"""Loops of one's own under `Elastic`, through deaths, joins and resumes, against one process."""

import copy
import os
from functools import partial

import own_loop
import pytest
import torch
import torch.nn.functional as F
from answers import answer
from command import events, wait_until
from faults import (
    Fault,
    Script,
    die_once_ready,
    drain,
    kill,
    miss_the_commit,
    say_ready,
)
from oracle import assert_same_update, batches, tiny_model
from own_loop import FFN, HIDDEN, VOCABULARY
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

import ntp_ext
from ntp_ext import Checkpoints, Elastic, Metrics, Policy, Trainer
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manifest import Checkpoint, checkpoints_in
from ntp_ext.comm import Refusal


def await_joiner(job):
    wait_until(lambda: job.launched.world_size in job.member._news.known, 60, "nobody joined")


def await_steps(job, steps):
    wait_until(lambda: job.member.store.wait_for("steps") >= steps, 60, "the job is stuck")


def the_example(job, out, steps, kill_at=None, join_at=None):
    model, batch_at = own_loop.make_model(job), own_loop.batch_at

    def batch_with_events(index):
        if (index, job.worker) == (kill_at, 0):
            kill(job)
        if index == join_at:
            await_joiner(job)
        return batch_at(index)

    own_loop.batch_at = batch_with_events
    if job.member.joiner:
        await_steps(job, join_at)
    own_loop.train(job, model, out, steps)
    return job.retry(lambda: ntp_ext.full_state_dict(model, job))


def test_the_example_equals_one_process_after_a_kill_a_join_and_a_resume(
    ranks_on_each_device, tmp_path
):
    ranks_on_each_device("2,2", the_example, tmp_path, 7, kill_at=2, join_at=4, joiners=1)
    weights, *_ = ranks_on_each_device("3", the_example, tmp_path, 12)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, FFN), nn.GELU()),
        *(nn.Linear(FFN, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)),
    )
    start, expected = copy.deepcopy(model.state_dict()), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for index in range(12):
        tokens, targets = own_loop.batch_at(index)
        log_p = -F.cross_entropy(model(tokens), targets, reduction="none")
        loss = -((1 - log_p.exp()) ** 2 * log_p).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.3 * min((index + 1) / 10, 1)
        optimizer.step()
        expected += [index + 1, loss.item(), log_p.exp().mean().item()]
    assert_same_update(weights, model.state_dict(), start)
    logged = [(e["step"], e["loss"], e["metrics"]["probability"]) for e in events(tmp_path, "step")]
    assert [number for step in logged for number in step] == pytest.approx(expected, 1e-4)
    assert [change["tp"] for change in events(tmp_path, "layout")] == [[2, 2], [1, 2], [2, 2], [3]]


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def next(self):
        self.count += 1
        return self.count - 1


DATA = batches(steps=6)


def rate(step):
    return 1 / (1 + step)


def with_everything(job, faults=(), stop=6, join_at=None, checkpoints=None, **options):
    """Each object advances at another point: before the step, in it, at its update and after it."""
    model = ntp_ext.parallelize(tiny_model(), job)
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1), AveragedModel(model)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    schedule, sampler, attempts = LambdaLR(optimizer, rate), Counter(), Counter()
    state = {"schedule": schedule, "sampler": sampler, "attempts": attempts, "average": average}
    script = Script(job, faults, checkpoints)

    def backward(attempt):
        attempts.next()
        for batch in attempt.micro_batches(2):
            loss = model(**batch, num_items_in_batch=attempt.count).loss
            loss.backward()
            attempt.record(loss=loss)

    with script.instrument(model, optimizer):
        elastic = script.elastic = Elastic(
            model, optimizer, job, state=state, checkpoints=checkpoints, **options
        )
        if job.member.joiner:
            await_steps(job, join_at)
        for index in elastic.loop(stop):
            if index == join_at:
                await_joiner(job)
            script.reach("between")
            batch = DATA[sampler.next()]
            elastic.step(backward, batch, count=lambda b: (b["labels"][:, 1:] != -100).sum())
            schedule.step()
    weights = job.retry(lambda: [ntp_ext.full_state_dict(m, job) for m in (model, average.module)])
    return weights, (sampler.count, attempts.count, int(average.n_averaged)), str(job.layout)


@pytest.fixture(scope="module")
def whole():
    model = tiny_model()
    optimizer, average = torch.optim.SGD(model.parameters()), AveragedModel(model)
    for step, batch in enumerate(DATA):
        optimizer.param_groups[0]["lr"] = 0.1 * rate(step)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        average.update_parameters(model)
    return model.state_dict(), average.module.state_dict()


def assert_whole(outcomes, whole, layout):
    for weights, counts, final in outcomes:
        assert (counts, final) == ((6, 6, 6), layout)
        for got, expected in zip(weights, whole, strict=True):
            assert_same_update(got, expected, tiny_model().state_dict())


@pytest.mark.parametrize("phase", ["between", "backward", "commit", "optimizer"])
def test_objects_and_other_models_come_through_a_death_and_a_join(ranks, whole, phase):
    outcomes = ranks("2,2", with_everything, [Fault(0, 2, phase)], join_at=4, joiners=1)
    assert outcomes.workers == [1, 2, 3, 4]
    assert_whole(outcomes, whole, "2,2")


def test_on_each_backend(ranks_on_each_backend, whole):
    faults = Fault(3, 2, "backward"), Fault(0, 4, "between", drain)
    assert_whole(ranks_on_each_backend("2,2", with_everything, faults), whole, "1,1")


def test_a_spare_gets_the_objects_of_a_loop_that_has_come_round(ranks, whole):
    """Worker 0 has yet to step its schedule when the spare comes in, and worker 1 has done so."""
    faults = [
        Fault(0, 3, "committed", miss_the_commit),
        Fault(1, 4, "between", say_ready),
        Fault(2, 3, "optimizer", partial(die_once_ready, [0, 1])),
    ]
    outcomes = ranks("1,1,1", with_everything, faults, join_at=1, joiners=1)
    assert outcomes.workers == [0, 1, 3]
    assert_whole(outcomes, whole, "1,1,1")


def test_a_dropped_replica_skips_ahead_when_it_returns(ranks, whole):
    options = {"policy": Policy("drop"), "join_at": 4, "joiners": 1}
    assert_whole(ranks("2,2", with_everything, [Fault(1, 2)], **options), whole, "2,2")


def await_step_2(job):
    wait_until(lambda: checkpoints_in(job.script.folder), 60, "it was not written")


@pytest.mark.parametrize("step", [3, 4])
def test_a_rollback_takes_the_loop_back(ranks, whole, tmp_path, step):
    faults = Fault(1, 3, "forward", await_step_2), Fault(1, step, "backward")
    outcomes = ranks("3", with_everything, faults, checkpoints=Checkpoints(tmp_path, every=2))
    assert_whole(outcomes, whole, "2")


def test_a_checkpoint_waits_for_the_loop_to_step_its_schedule(ranks, whole, tmp_path):
    checkpoints = Checkpoints(tmp_path, every=3)
    ranks("2,1", with_everything, stop=3, checkpoints=checkpoints)
    assert_whole(ranks("2", with_everything, checkpoints=checkpoints), whole, "2")
    export_model(Checkpoint(checkpoints_in(tmp_path)[0]), tmp_path / "model")
    exported = type(tiny_model()).from_pretrained(tmp_path / "model").state_dict()
    assert_same_update(exported, whole[0], tiny_model().state_dict())


def stop_the_job(job):
    before = job.member.changed_before
    job.member.post("stop", "asked to stop", 143)
    wait_until(lambda: job.member.changed_before > before, 60, "the request was not seen")


def test_a_signal_saves_the_sampler_from_before_its_batch(ranks, whole, tmp_path):
    faults, checkpoints = [Fault(1, 3, "between", stop_the_job)], Checkpoints(tmp_path)
    assert ranks("1,1", with_everything, faults, checkpoints=checkpoints).status == 143
    assert_whole(ranks("2", with_everything, checkpoints=checkpoints), whole, "2")


def test_a_death_in_that_save_still_stops_the_job(ranks, tmp_path):
    faults = [Fault(0, 3, "forward", await_step_2), Fault(1, 4, "between", stop_the_job)]
    faults, checkpoints = [*faults, Fault(1, 4, "save")], Checkpoints(tmp_path, every=2)
    assert ranks("2", with_everything, faults, checkpoints=checkpoints).status == 143


PAIRS = [{k: v.view(4, 2, -1) for k, v in batch.items()} for batch in batches(steps=4, samples=8)]


def dpo(log_probs, reference, model, batch):
    def scores(model):
        tokens, labels = (batch[name].flatten(0, 1) for name in ("input_ids", "labels"))
        return log_probs(model(tokens).logits[:, :-1], labels[:, 1:]).sum(-1).view(-1, 2)

    with torch.no_grad():
        base = scores(reference)
    chosen, rejected = (scores(model) - base).unbind(-1)
    return -F.logsigmoid(0.5 * (chosen - rejected)).sum(), {"margin": (chosen - rejected).sum()}


def train_dpo(job, folder, join_at=None):
    model, reference = (ntp_ext.parallelize(tiny_model(), job) for _ in range(2))
    log_probs = partial(ntp_ext.vocab_parallel_log_probs, vocabulary=model.vocabulary, job=job)
    trainer = Trainer(
        *(model, torch.optim.SGD(model.parameters(), lr=0.1), job),
        loss_fn=partial(dpo, log_probs, reference.requires_grad_(False)),
        count_fn=lambda batch: len(batch["labels"]),
        checkpoints=Checkpoints(folder),
        metrics=Metrics(folder),
    )
    if job.member.joiner:
        await_steps(job, join_at)
    for result in trainer.run(PAIRS):
        if result.step == 1 and not job.member.joiner and str(job.layout) == str(job.launched):
            trainer.save()
        if (result.step, job.worker) == (2, 0):
            kill(job)
        if result.step == join_at:
            await_joiner(job)
    return job.retry(lambda: ntp_ext.full_state_dict(model, job))


@pytest.mark.parametrize(("tp", "join_at"), [("2,2", 3), ("3", None)], ids=["live", "rollback"])
def test_dpo_with_a_sharded_reference_equals_one_process(
    ranks_on_each_device, tmp_path, tp, join_at
):
    outcomes = ranks_on_each_device(tp, train_dpo, tmp_path, join_at, joiners=bool(join_at))
    model, reference, expected = tiny_model(), tiny_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in PAIRS:
        loss, sums = dpo(
            lambda x, y: -F.cross_entropy(x.mT, y, reduction="none"), reference, model, batch
        )
        optimizer.zero_grad()
        (loss / 4).backward()
        optimizer.step()
        expected += [loss.item() / 4, sums["margin"].item() / 4]
    for weights in outcomes:
        assert_same_update(weights, model.state_dict(), reference.state_dict())
    logged = [n for e in events(tmp_path, "step") for n in (e["loss"], e["metrics"]["margin"])]
    assert logged == pytest.approx(expected, rel=1e-4, abs=1e-5)


def charted(job, folder):
    model = ntp_ext.parallelize(tiny_model(), job)
    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(model, optimizer, job, metrics=Metrics(folder, tensorboard=True))
    # The first writer dies with a step that it has yet to log, and the second just after one.
    optimizer.register_step_pre_hook(
        lambda *_: die_once_ready([1], job) if (job.worker, trainer.steps) == (0, 1) else None
    )
    for result in trainer.run(DATA):
        if result.step == 2:
            say_ready(job)
        if (result.step, job.worker) == (4, 1):
            kill(job)
    return trainer.evaluate(DATA)


def test_metrics_and_charts_have_every_step_whichever_writer_dies(ranks, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (held_out,) = ranks("1,1,1", charted, tmp_path)
    steps = events(tmp_path, "step")
    assert [(e["step"], bool(e["seconds"])) for e in steps] == [(n, n != 2) for n in range(1, 7)]
    assert answer("report", tmp_path)["evaluations"] == [{"step": 6, "loss": held_out}]
    charts = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    points = {point.step: point.value for point in charts.Scalars("train/loss")}
    assert points == pytest.approx({e["step"]: e["loss"] for e in steps})


def record_unevenly(job):
    model = nn.Linear(1, 1)
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), job)

    def backward(attempt):
        for x in attempt.micro_batches():
            model(x).sum().backward()
            attempt.record(loss=1, **{f"of {job.replica}": x.sum()})

    return [elastic.step(backward, torch.tensor([[2.0], [3]])) for _ in elastic.loop(1)]


def test_replicas_may_record_different_metrics_or_none(ranks):
    for (result,) in ranks("2,2,1", record_unevenly):
        assert (result.samples, result.loss) == ((1, 1, 0), 2)
        assert result.metrics == {"of 0": 2, "of 1": 3}


def without_a_global_batch(job):
    model = nn.ParameterList([torch.zeros(())])
    elastic = Elastic(model, torch.optim.SGD(model.parameters(), lr=1), job)

    def backward(attempt):
        if (index, job.worker) == (1, 2):
            kill(job)
        with attempt.no_sync():
            (model[0] * torch.arange(5.0)[job.share(5)].sum()).backward()
        (model[0] * 0).backward()

    for index in elastic.loop(3):  # noqa: B007
        elastic.step(backward)
    return model[0].item()


def test_a_loop_may_share_out_its_data_by_itself(ranks):
    assert ranks("2,1", without_a_global_batch) == [-30, -30]


def on_a_plateau(job):
    model = nn.ParameterList([torch.zeros(())])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = Trainer(
        *(model, optimizer, job),
        lr_scheduler=ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
        loss_fn=lambda model, batch: (0 * model[0] + batch[0] * batch[1]).sum(),
        count_fn=lambda batch: len(batch[0]),
    )
    results = []
    for result in trainer.run([[torch.ones(4), torch.full((4,), 2.0)]] * 6):
        results.append((result.loss, result.lr))
        if (result.step, job.worker) == (2, 1):
            kill(job)
    return results


def test_a_plateau_follows_the_steps_loss_and_batches_may_be_sequences(ranks):
    assert ranks("1,1", on_a_plateau) == [[(2, lr) for lr in (1, 1, 1, 0.5, 0.5, 0.25)]]


def with_own_object(job):
    model, counter = nn.Linear(1, 1), Counter()
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), job, state={"pid": counter})
    for _ in elastic.loop(3):
        counter.count = os.getpid()
        elastic.step(lambda _: model(torch.ones(1)).backward())


def test_an_object_that_differs_between_ranks_is_refused(ranks):
    with pytest.raises(Refusal, match=r"ranks disagree on state\['pid'\].*same on all ranks"):
        ranks("1,1", with_own_object)
