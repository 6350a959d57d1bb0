"""What `Elastic` looks after and what it refuses, in a job of one rank."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

import ntp_ext
from ntp_ext import Checkpoints, Elastic, Trainer

BATCH = torch.ones(4, 2)


@pytest.fixture
def job():
    with ntp_ext.init(device="cpu") as job:
        yield job


class Parts:
    def __init__(self, job):
        self.model = ntp_ext.ColumnParallelLinear(2, 3, job)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.all = self.model, self.optimizer, job

    def backward(self, attempt):
        self.model(BATCH).sum().backward()

    def trainer(self, **options):
        return Trainer(*self.all, loss_fn=lambda model, x: model(x).sum(), count_fn=len, **options)


@pytest.fixture
def parts(job):
    return Parts(job)


def falling(step):
    return 1 - step / 6


def rates_of_a_run(folder, steps, way):
    with ntp_ext.init(device="cpu") as job:
        parts, rates = Parts(job), []
        schedule = LambdaLR(parts.optimizer, falling)
        trainer = parts.trainer(state={"it": schedule}, checkpoints=Checkpoints(folder, every=3))
        data = [BATCH] * steps
        for result in trainer.run(data) if way == "run" else map(trainer.step, data):
            rates += [result.lr] * result.committed
            if result.committed or way == "step it always":
                schedule.step()
    return rates


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("way", ["run", "step", "step it always"])
@pytest.mark.parametrize("first", [3, 4])
def test_a_schedule_that_the_loop_steps_goes_on_after_a_resume(tmp_path, way, first):
    rates_of_a_run(tmp_path, first, way)
    assert rates_of_a_run(tmp_path, 6, way) == pytest.approx([0.01 * falling(n) for n in (3, 4, 5)])


def rates_by_epoch(folder, epochs, way):
    with ntp_ext.init(device="cpu") as job:
        parts, results = Parts(job), []
        schedule = LambdaLR(parts.optimizer, falling)
        options = {"state": {"it": schedule}, "checkpoints": Checkpoints(folder, every=2)}
        owner = parts.trainer(**options) if way == "run" else Elastic(*parts.all, **options)
        for epoch in range(epochs):
            if way == "run":
                results += owner.run([BATCH] * 2)
            else:
                results += [owner.step(parts.backward) for _ in owner.loop(2 * epoch + 2)]
            schedule.step()
    return [result.lr for result in results]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("way", ["run", "loop"])
def test_so_does_one_that_it_steps_after_each_epoch(tmp_path, way):
    rates = [rate for epochs in (1, 3, 4) for rate in rates_by_epoch(tmp_path, epochs, way)]
    assert rates == pytest.approx([0.01 * falling(step // 2) for step in range(8)])


def test_a_save_that_comes_before_the_schedules_step_is_warned_of(parts, tmp_path):
    schedule = LambdaLR(parts.optimizer, falling)
    trainer = parts.trainer(state={"it": schedule}, checkpoints=Checkpoints(tmp_path))
    with pytest.warns(UserWarning, match=r"state\['it'\] changed after save"):
        for _ in trainer.run([BATCH] * 2):
            trainer.save()
            schedule.step()


def test_a_plateau_needs_a_recorded_loss(parts):
    elastic = Elastic(*parts.all, lr_scheduler=ReduceLROnPlateau(parts.optimizer))
    with pytest.raises(ValueError, match=r"attempt\.record\(loss"):
        [elastic.step(parts.backward) for _ in elastic.loop(1)]


@pytest.mark.parametrize(
    ("given_as", "words"),
    [(None, "would start again"), ("lr_scheduler", "stepped twice"), ("state", None)],
)
def test_a_schedule_that_is_left_out_or_stepped_twice_is_warned_of_once(parts, given_as, words):
    schedule = LambdaLR(parts.optimizer, falling)
    options = {"lr_scheduler": schedule, "state": {"it": schedule}}
    trainer = parts.trainer(**{name: options[name] for name in options if name == given_as})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in trainer.run([BATCH] * 3):
            schedule.step()
    assert [words in str(each.message) for each in caught] == [True] * bool(words)


def test_a_name_that_a_checkpoint_lacks_is_warned_of(job, tmp_path, caplog):
    Elastic(*Parts(job).all, checkpoints=Checkpoints(tmp_path)).save()
    parts = Parts(job)
    state = {"new": LambdaLR(parts.optimizer, falling)}
    Elastic(*parts.all, checkpoints=Checkpoints(tmp_path), state=state)
    assert "state['new'] is not restored" in caplog.text


@pytest.mark.parametrize("is_named", [True, False])
def test_a_resume_loads_another_model_only_if_it_is_named(tmp_path, is_named):
    for value in 1, 2:
        with ntp_ext.init(device="cpu") as job:
            parts, other = Parts(job), ntp_ext.ColumnParallelLinear(1, 1, job)
            other.weight.data.fill_(value)
            state = {"other": other} if is_named else {}
            Elastic(*parts.all, state=state, checkpoints=Checkpoints(tmp_path)).save()
    assert other.weight.item() == (1 if is_named else 2)


def test_a_model_that_comes_too_late_is_warned_of(parts):
    trainer = parts.trainer()
    parts.late = copy.deepcopy(parts.model)
    with pytest.warns(UserWarning, match="made after Elastic"):
        trainer.step(BATCH)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda p, e, a: p.optimizer.step(), "leave optimizer.step to elastic.step"),
        (lambda p, e, a: e.step(p.backward), "elastic.step once in each turn"),
        (lambda p, e, a: e.save(), "elastic.save cannot be called within a step"),
        (lambda p, e, a: None, "elastic.step's function ran no backward pass"),
        (lambda p, e, a: p.model(BATCH).sum(), r"attempt.record\(loss="),
        (lambda p, e, a: a.record(all=BATCH), "attempt.record takes single numbers, and all"),
        (lambda p, e, a: a.record(**{f"m{n}": 1 for n in range(65)}), "takes 64 names"),
        (lambda p, e, a: a.share, "attempt.share needs the global batch"),
        (lambda p, e, a: a.micro_batches(), "attempt.micro_batches needs the global batch"),
        (lambda p, e, a: (p.backward(a), p.backward(a)), r"under no_sync\(\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_within_a_step_is_named(parts, tmp_path, misuse, words):
    elastic = Elastic(*parts.all, checkpoints=Checkpoints(tmp_path))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        for _ in elastic.loop(1):
            elastic.step(lambda attempt: misuse(parts, elastic, attempt))
    assert elastic.steps == 0


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ("", "each turn of elastic.loop must call elastic.step"),
        ("step step", "elastic.step once in each turn"),
        ("step update", "leave optimizer.step to elastic.step"),
        ("step edit", r"state\['other'\] was changed between steps"),
    ],
)
def test_misuse_in_the_loop_is_named(parts, calls, words):
    other = copy.deepcopy(parts.model)
    elastic = Elastic(*parts.all, state={"other": other})
    actions = {"update": parts.optimizer.step, "edit": other.weight.data.zero_}
    actions["step"] = lambda: elastic.step(parts.backward)
    with pytest.raises(RuntimeError, match=words):
        for _ in elastic.loop(2):
            for call in calls.split():
                actions[call]()


def test_a_step_needs_a_loop_and_the_optimizer_is_free_after_it(parts):
    elastic = Elastic(*parts.all)
    with pytest.raises(RuntimeError, match=r"elastic\.loop"):
        elastic.step(parts.backward)
    assert [elastic.step(parts.backward).step for _ in elastic.loop(2)] == [1, 2]
    before = parts.model.weight.clone()
    parts.optimizer.step()
    assert not torch.equal(parts.model.weight, before)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (object, "needs a state_dict"),
        (lambda: torch.optim.SGD(nn.Linear(1, 1).parameters()), "is an optimizer"),
    ],
)
def test_state_that_cannot_be_looked_after_is_refused(parts, make, words):
    with pytest.raises(ValueError, match=rf"state\['it'\] {words}"):
        Elastic(*parts.all, state={"it": make()})


def test_a_loss_fn_that_returns_something_else_is_named(parts):
    trainer = Trainer(*parts.all, loss_fn=lambda model, x: 1.0, count_fn=len)
    with pytest.raises(ValueError, match="loss_fn returned a float"):
        trainer.step(BATCH)


def test_meetings_and_saves_leave_no_keys_behind(parts, job, tmp_path):
    trainer, counts = parts.trainer(checkpoints=Checkpoints(tmp_path)), []
    for _ in trainer.run([BATCH] * 3):
        trainer.save()
        counts.append(job.member.store.backend.num_keys())
    assert len(set(counts)) == 1
