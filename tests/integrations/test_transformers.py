"""transformers' Trainer on a job, against the stock one in one process."""

import json
import random
import shutil
from dataclasses import replace

import hf_runs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from command import wait_until
from faults import Fault, kill
from hf_runs import Case, assert_same_log, assert_same_model, check_run, stock_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ntp_ext.control.membership import Event
from ntp_ext.errors import JobFailure
from ntp_ext.integrations.transformers import Trainer, attach, refusals

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
SAVES = {"save_strategy": "steps", "save_steps": 2}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "vocabulary"}  # so, the first


def accuracy(prediction):
    right = prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
    return {"accuracy": right.mean(), "vocabulary": prediction.predictions.shape[-1]}


def z_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    loss = F.cross_entropy(logits, targets, reduction="sum") + logits.logsumexp(-1).square().sum()
    return loss / num_items_in_batch


def streamed():
    return {"train_dataset": hf_runs.rows("plain", 16, 0).to_iterable_dataset()}


def impatient():
    return {"callbacks": [transformers.EarlyStoppingCallback(3, early_stopping_threshold=100)]}


class MeanOfOwnHead:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        hidden = model.model(inputs["input_ids"]).last_hidden_state
        logits = model.lm_head(hidden.to(model.lm_head.weight.dtype))[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), inputs["labels"][:, 1:].flatten())


def scalars(folder, tag):
    events = (EventAccumulator(str(file)).Reload() for file in folder.rglob("events.out.*"))
    return {e.step: e.value for each in events if each.Tags()["scalars"] for e in each.Scalars(tag)}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_all_goes_on_after_the_first_worker_has_died(ranks_on_each_device, tmp_path):
    """And then the next leader, in the evaluation that comes before a save."""
    best = BEST | {"save_total_limit": 2}
    reports = {"report_to": "tensorboard", "disable_tqdm": False, "eval_on_start": True}
    case = Case("plain", EVALUATES | SAVES | best | reports, {"compute_metrics": accuracy})
    faults = [Fault(0, 2, "backward"), Fault(1, 5, "evaluation", nth=2)]
    outcomes, _ = check_run(ranks_on_each_device, "3,2", case, tmp_path, faults)
    assert outcomes.workers == [2, 3, 4]
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    assert checkpoints(ours) == checkpoints(stock) == ["checkpoint-2", "checkpoint-6"]
    for tag in "train/loss", "eval/accuracy":
        assert scalars(ours, tag) == pytest.approx(scalars(stock, tag), rel=1e-4)
    state = json.loads((ours / "checkpoint-6/trainer_state.json").read_text())
    assert (state["global_step"], state["best_global_step"]) == (6, 2)
    for folder in ours / "checkpoint-6", ours / "final":
        transformers.AutoTokenizer.from_pretrained(folder)
        hf_runs.load(folder)


CASES = {
    "a loss on whole logits": Case("plain", EVALUATES, {"compute_loss_func": z_loss}),
    "a subclass's mean loss": Case("plain", mixin=MeanOfOwnHead),
    "a stream": Case("plain", {"max_steps": 4, "optim": "sgd"}, streamed),
    "events at epochs": Case(
        "plain",
        dict.fromkeys(["eval_strategy", "logging_strategy", "save_strategy"], "epoch")
        | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"mode": "max"}}
        | {"include_num_input_tokens_seen": "non_padding", "save_only_model": True},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_other_losses_data_and_schedules_are_the_stock_ones(ranks, name, tmp_path):
    outcomes, stock = check_run(ranks, "2,1", CASES[name], tmp_path, [Fault(1, 4, "sync")])
    assert all(each.events == stock.events for each in outcomes)


@pytest.mark.slow
def test_a_joiner_has_the_log_and_stops_early_with_the_rest(ranks, tmp_path):
    case = Case("plain", EVALUATES | {"metric_for_best_model": "loss", "eval_steps": 1}, impatient)
    options = {"joiners": 1, "joins_after": 2}
    outcomes, stock = check_run(ranks, "2,1", case, tmp_path, [Fault(1, 1)], **options)
    assert stock.log[-1]["step"] == 4
    assert (outcomes.workers, outcomes.joiners, outcomes[0].layout) == ([0, 2, 3], [0], "2,1")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [Fault(1, 4, "backward"), Fault(1, 5, "evaluation")], ids=str)
def test_the_loss_of_a_last_copy_goes_back_to_this_runs_checkpoint(ranks, fault, tmp_path):
    stale = tmp_path / "ours/checkpoint-4/step-00000004"
    stale.mkdir(parents=True)
    outcomes, _ = check_run(ranks, "3", Case("plain", EVALUATES | SAVES), tmp_path, [fault])
    assert outcomes[0].events.count(("on_step_end", 3)) == 2


@pytest.mark.slow
def test_a_copied_checkpoint_resumes_at_another_layout(ranks, tmp_path):
    case = Case("plain", EVALUATES | SAVES | {"logging_steps": 3})
    _, stock = check_run(ranks, "2,1", case, tmp_path)
    shutil.copytree(tmp_path / "ours/checkpoint-4", tmp_path / "copy")
    shutil.rmtree(tmp_path / "ours")
    for outcome in ranks("2", hf_runs.train, case, tmp_path, resume=str(tmp_path / "copy")):
        assert outcome.events[1:3] == [("on_epoch_begin", 4), ("on_step_begin", 4)]
        assert_same_log(outcome.log[:-1], stock.log[:-1])
    assert_same_model(tmp_path)


def _save_after_a_death(job, case, folder):
    trainer = case.trainer(folder, "ours", job)
    trainer.train()
    job.retry(lambda: None)
    if job.worker == 1:
        kill(job)
    trainer.save_model(folder / "ours/final")


@pytest.mark.slow
def test_a_rollback_after_the_end_keeps_the_best_model(ranks, tmp_path):
    case = Case("plain", EVALUATES | SAVES | BEST, {"compute_metrics": accuracy})
    stock_run(case, tmp_path)
    assert ranks("2", _save_after_a_death, case, tmp_path).workers == [0]
    assert_same_model(tmp_path)


@pytest.mark.slow
def test_a_rollback_keeps_the_figures_of_an_epoch(ranks, tmp_path):
    case = Case("plain", SAVES | {"eval_strategy": "epoch", "save_steps": 3})
    check_run(ranks, "2", case, tmp_path, [Fault(1, 5, "backward")])


def _twice(job, case, folder):
    trainer = case.trainer(folder, "ours", job)
    trainer.train()
    return trainer.train().training_loss


def test_a_trainer_trains_twice(ranks, tmp_path):
    (case := Case("plain", {"max_steps": 2})).model_in(tmp_path)
    expected = _twice(None, case, tmp_path)
    assert ranks("1,1", _twice, case, tmp_path) == pytest.approx([expected] * 2, rel=1e-4)


class Noisy:
    def compute_loss(self, model, inputs, **options):
        assert inputs.input_ids.dim() == 2  # still the collator's type
        return super().compute_loss(model, inputs, **options) * (random.random() + np.random.rand())


def stop(job):
    before = job.member.changed_before
    job.member.log.post(Event("stop", job.worker, status=143))
    wait_until(lambda: job.member.changed_before > before, 60, "the request was not seen")


@pytest.mark.slow
def test_random_draws_follow_neither_the_layout_nor_a_stop(ranks, tmp_path):
    arguments = {"train_sampling_strategy": "group_by_length", "neftune_noise_alpha": 5.0}
    shape = {"family": "gpt2", "resid_pdrop": 0.3}
    case = Case("plain", arguments | {"gradient_checkpointing": True}, shape=shape, mixin=Noisy)
    case.model_in(tmp_path)
    (whole,) = ranks("1", hf_runs.train, case, tmp_path, name="stock")
    assert ranks("2,1", hf_runs.train, case, tmp_path, [Fault(1, 5, "between", stop)]).status == 143
    assert checkpoints(tmp_path / "ours") == ["checkpoint-4"]
    for outcome in ranks("1,2", hf_runs.train, case, tmp_path, resume=True):
        assert_same_log(outcome.log[:-1], whole.log[:-1])
    assert_same_model(tmp_path)


def _predict(job, case, folder):
    trainer = case.trainer(folder, "ours", job)
    return trainer.predict(trainer.eval_dataset), trainer.evaluate({"a": trainer.eval_dataset})


def test_predictions_have_the_whole_vocabulary(ranks, tmp_path):
    (case := Case("plain")).model_in(tmp_path)
    expected, metrics = _predict(None, case, tmp_path)
    for prediction, own in ranks("2,1", _predict, case, tmp_path):
        torch.testing.assert_close(prediction.predictions, expected.predictions)
        assert_same_log([prediction.metrics, own], [expected.metrics, metrics])


def _with_gaps(job, case, folder):
    trainer = case.trainer(folder, "ours", job)
    collate = trainer.data_collator

    def unlabel_the_short_one(rows):
        batch = collate(rows)
        return batch | {"labels": batch["labels"].masked_fill(torch.tensor(len(rows) == 1), -100)}

    trainer.data_collator = lambda rows: {"input_ids": collate(rows)["input_ids"]}
    assert "eval_loss" not in trainer.evaluate()
    trainer.data_collator = unlabel_the_short_one
    rows = list(trainer.eval_dataset)  # the oracle is spared the short batch, as 5.17 has no filter
    held_out = trainer.evaluate(rows if job else rows[:-1])["eval_loss"]
    trainer.train()
    return held_out, [entry["loss"] for entry in trainer.state.log_history[:3]]


class MeanOrNan:
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = F.cross_entropy(
            outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        )
        return (loss, outputs) if return_outputs else loss


def test_a_loss_that_is_not_finite_is_left_out_of_the_means(ranks, tmp_path):
    (case := Case("plain", {"max_steps": 3}, mixin=MeanOrNan)).model_in(tmp_path)
    expected, stock = _with_gaps(None, case, tmp_path)
    for held_out, losses in ranks("2,1", _with_gaps, case, tmp_path):
        assert held_out == pytest.approx(expected, rel=1e-5)
        # Of the last step's three, the stock loop counts the first two twice, and we their mean.
        assert losses == pytest.approx([*stock[:2], stock[2] / 2 * 3 / 2], rel=1e-4)


class ReadsTheHead:
    def compute_loss(self, model, inputs, **_):
        return F.linear(model.model(inputs["input_ids"])[0], model.lm_head.weight).mean()


class Penalizes:
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss + sum(each.norm() for each in model.parameters())


REFUSED = {
    "fp16": True,
    "bf16_full_eval": True,
    "torch_compile": True,
    "auto_find_batch_size": True,
    "ignore_data_skip": True,
    "average_tokens_across_devices": False,
    "save_on_each_node": True,
    "ddp_timeout": 60,
    "batch_eval_metrics": True,
}


def _refusals(job, folder):
    case = Case("plain", SAVES | {"max_steps": 1})
    for name, value in REFUSED.items():
        with pytest.raises(ValueError, match=f"cannot honour {name}={value}"):
            Case("plain", {name: value}).trainer(folder, "ours", job)
    for name, value in {"deepspeed": "zero3.json", "fsdp": True, "n_gpu": 8}.items():
        args = transformers.TrainingArguments(folder)
        setattr(args, name.replace("n_gpu", "_n_gpu"), value)  # as they need packages or GPUs
        with pytest.raises(ValueError, match=f"cannot honour {name}|their own devices"):
            Trainer(hf_runs.tiny_model(), args, job=job)
    with pytest.raises(ValueError, match="cannot honour model_init"):
        Trainer(model_init=hf_runs.tiny_model, job=job)
    for mixin in ReadsTheHead, Penalizes:
        trainer = replace(case, mixin=mixin).trainer(folder, "ours", job)
        with pytest.raises(ValueError, match=r"the loss reads \S+\.weight"):
            trainer.evaluate()
    with pytest.raises(ValueError, match="Adafactor is not known to be element-wise"):
        Case("plain", {"optim": "adafactor"}).trainer(folder, "ours", job).train()
    with pytest.raises(ValueError, match="has no checkpoint of an ntp_ext job"):
        case.trainer(folder, "ours", job).train(str(folder / "stock/checkpoint-1"))
    case.trainer(folder, "ours", job).train()
    with pytest.raises(ValueError, match="steps of 4 micro-batches of 2, and would go on with 8"):
        case.trainer(folder, "ours", job, data_parallel_size=2).train(True)


def test_what_cannot_be_honoured_is_refused_by_name(ranks, tmp_path):
    stock_run(Case("plain", SAVES | {"max_steps": 1}), tmp_path)
    assert len(ranks("2", _refusals, tmp_path)) == 2


class PenalizesInTheStep:
    def training_step(self, model, *arguments):
        return super().training_step(model, *arguments) + model.lm_head.weight.norm().detach()


def test_a_step_that_reads_a_shard_ends_the_job(ranks, tmp_path):
    (case := Case("plain", mixin=PenalizesInTheStep)).model_in(tmp_path)
    with pytest.raises(JobFailure, match=r"the loss reads lm_head\.weight"):
        ranks("2", hf_runs.train, case, tmp_path)


def _with_stages(job, folder):
    attach(job)
    with pytest.raises(ValueError, match="no pipeline stages"):
        Trainer(hf_runs.tiny_model(), transformers.TrainingArguments(folder), job=job)


def test_stages_are_refused(ranks, tmp_path):
    assert len(ranks("1/1", _with_stages, tmp_path)) == 2


def test_a_release_that_cannot_work_is_named(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_finalize_training")
    with pytest.raises(ImportError, match=f"transformers {transformers.__version__}, whose"):
        refusals.check_version()


def test_every_limit_is_of_a_real_argument(tmp_path):
    args = transformers.TrainingArguments(tmp_path)
    assert [name for name in refusals.LIMITS if not hasattr(args, name.partition(".")[0])] == []
