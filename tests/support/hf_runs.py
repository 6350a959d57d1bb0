"""Small runs of transformers' and TRL's trainers: the stock ones, and ours through faults."""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
import trl
from command import wait_until
from datasets import Dataset
from faults import Script
from huggingface_hub import constants
from oracle import assert_same_update, tiny_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ntp_ext.integrations import transformers as our_transformers
from ntp_ext.integrations import trl as our_trl

constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL would report each trainer to the Hub

WORDS = [f"w{number}" for number in range(21)]
KINDS = {
    "plain": (transformers.TrainingArguments, transformers.Trainer, our_transformers.Trainer),
    "sft": (trl.SFTConfig, trl.SFTTrainer, our_trl.SFTTrainer),
    "dpo": (trl.DPOConfig, trl.DPOTrainer, our_trl.DPOTrainer),
}
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,  # see oracle.make_optimizer
    "weight_decay": 0.1,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
PER_STEP = 4  # micro-batches


def tokenizer():
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<e>", "<p>", *WORDS])}, "<p>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<e>", pad_token="<p>"
    )


def rows(kind, count, seed):
    """Have different lengths, and leave an epoch's last step and micro-batch short."""
    draw = random.Random(seed)

    def text():
        return " " + " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))

    if kind == "plain":
        encode = tokenizer().encode
        return Dataset.from_list([{"input_ids": encode(text() + text())} for _ in range(count)])
    keys = ("prompt", "completion") if kind == "sft" else ("prompt", "chosen", "rejected")
    return Dataset.from_list([{key: text() for key in keys} for _ in range(count)])


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if not name.startswith("on_") or name in ("on_substep_end", "on_prediction_step"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.seen.append((name, state.global_step))


@dataclass
class Case:
    kind: str
    arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # for the trainer; a function is called for them
    shape: dict = field(default_factory=dict)
    mixin: type | None = None

    def model_in(self, folder):
        tiny_model(**self.shape).save_pretrained(folder / "start")
        tokenizer().save_pretrained(folder / "start")

    def trainer(self, folder, name, job=None, model=None, **more):
        """Make the stock trainer, or with a job ours, for the same global batch."""
        config, stock, ours = KINDS[self.kind]
        replicas = len(job.launched.degrees) if job else 1
        if job:
            our_transformers.attach(job)
        arguments = ARGUMENTS | {"gradient_accumulation_steps": PER_STEP // replicas}
        arguments["use_cpu"] = not job or job.device.type == "cpu"
        if self.kind != "plain":
            arguments["pad_to_multiple_of"] = None
        options = dict(self.options() if callable(self.options) else self.options)
        if self.kind == "plain":
            collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
            options.setdefault("data_collator", collator)
        options.setdefault("train_dataset", rows(self.kind, 21, 0))
        kind = ours if job else stock
        if self.mixin:
            kind = type("Own", (self.mixin, kind), {})
        return kind(
            model=model or load(folder / "start"),
            args=config(str(folder / name), **arguments | self.arguments),
            eval_dataset=rows(self.kind, 7, 1),
            processing_class=tokenizer(),
            **options | more | ({"job": job} if job else {}),
        )


def load(folder):
    options = {"experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@dataclass
class Outcome:
    log: list
    events: list
    layout: str = ""


def finish(trainer, resume=None):
    trainer.add_callback(events := Events())
    trainer.train(resume)
    trainer.save_model(Path(trainer.args.output_dir, "final"))
    return Outcome(trainer.state.log_history, events.seen)


class Strikes(transformers.TrainerCallback):
    """Lets a fault come at any of the Trainer's events too, and a worker join after a step."""

    def __init__(self, script, trainer, joins_after):
        self._script, self._trainer, self._joins_after = script, trainer, joins_after

    def on_train_begin(self, *_, **__):
        self._script.elastic = self._trainer._run.elastic

    def on_step_begin(self, args, state, *_, **__):
        member = self._script.job.member
        if state.global_step == self._joins_after:
            member.store.backend.set("it is time to join", "")
            wait_until(lambda: member.log.launched in member._news.known, 60, "nobody joined")

    def on_prediction_step(self, *_, **__):
        self._script.reach("evaluation")

    def on_step_end(self, *_, **__):
        self._script.reach("between")


def train(job, case, folder, faults=(), resume=None, joins_after=None, name="ours", **more):
    os.environ["LOCAL_RANK"] = "0"  # as under a launcher
    trainer, script = case.trainer(folder, name, job, **more), Script(job, faults)
    trainer.add_callback(Strikes(script, trainer, joins_after))
    if job.is_joining:
        job.member.store.backend.wait(["it is time to join"])
    with script.instrument(trainer.model, trainer.create_optimizer()):
        outcome = finish(trainer, resume)
    outcome.layout = str(job.layout)
    return outcome


def assert_same_log(ours, stock, tolerance=1e-4):
    def numbers(log):
        timeless = "runtime", "_per_second", "_preparation_time"
        return [{k: v for k, v in entry.items() if not k.endswith(timeless)} for entry in log]

    assert len(ours) == len(stock)
    for own, expected in zip(numbers(ours), numbers(stock), strict=True):
        # DPO's rewards are small differences of log-probabilities of about 10.
        assert own == pytest.approx(expected, rel=tolerance, abs=tolerance / 10), (own, expected)


def assert_same_model(folder, name="ours", file="model.safetensors"):
    ours, stock = (load_file(folder / each / "final" / file) for each in (name, "stock"))
    if file == "model.safetensors":
        start = load_file(folder / "start" / file)
        assert not any(torch.equal(stock[key], start[key]) for key in stock)
    else:
        start = {key: torch.zeros_like(weight) for key, weight in stock.items()}
    assert_same_update(ours, stock, start)


def stock_run(case, folder):
    case.model_in(folder)
    return finish(case.trainer(folder, "stock"))


def check_run(ranks, tp, case, folder, faults=(), file="model.safetensors", **options):
    """Train both ways, compare all that was logged and the saved model, and return both."""
    stock = stock_run(case, folder)
    outcomes = ranks(tp, train, case, folder, faults, **options)
    assert outcomes.status == 0
    for outcome in outcomes:
        assert_same_log(outcome.log[:-1], stock.log[:-1])
    assert_same_log(outcomes[0].log, stock.log)
    assert_same_model(folder, file=file)
    return outcomes, stock
