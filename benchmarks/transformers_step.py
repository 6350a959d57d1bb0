"""A step through transformers' Trainer and TRL's, beside one of our own Trainer on the same work.

python benchmarks/transformers_step.py [LAYOUT [MODEL...]] [--most-rounds N]

Both take the same micro-batches, and for TRL both compute its metrics of the logits. Their steps
take turns: a callback runs the rival's, outside our time.
"""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import transformers
from datasets import Dataset
from harness import Count, Degrees, Row, launch, now, one_of, publish
from hf_runs import KINDS, tokenizer
from oracle import tiny_model
from ranks import Ranks
from steps import MODELS
from torch import Tensor

import ntp_ext
from ntp_ext.integrations.transformers import attach
from ntp_ext.launch.local import fork_server

MICRO_BATCH, RATE, EPSILON = 2, 1e-4, 1e-4
WARM_UP = 2


class Turns(transformers.TrainerCallback):
    """Times the whole loop from one step's end to the next, and the rival's step in between."""

    def __init__(self, rival: Iterator[float]) -> None:
        self.times: tuple[list[float], list[float]] = [], []
        self.losses: list[float] = []
        self._rival, self._resumed = rival, 0.0

    def on_step_end(self, *_: object, **__: object) -> None:
        paused = now()
        self.losses.append(next(self._rival))
        self.times[0].append(paused - self._resumed)
        self._resumed = now()
        self.times[1].append(self._resumed - paused)


def integrated(job: ntp_ext.Job, kind: str, plain: Any, tokens: Tensor, folder: str) -> Any:
    config, _, trainer_class = KINDS[kind]
    first, second = tokens.flatten(0, 1).transpose(0, 1).tolist()
    columns, more, options = {"input_ids": first, "labels": first}, {}, {}
    if kind != "plain":
        more = {"pad_to_multiple_of": None, "max_length": None}
    if kind == "dpo":
        columns = {"prompt_ids": [row[:1] for row in first]}
        columns |= {"chosen_ids": [r[1:] for r in first], "rejected_ids": [r[1:] for r in second]}
        options = {"ref_model": deepcopy(plain)}
        tokenized = {"_prepare_dataset": lambda self, dataset, *_: dataset}
        trainer_class = type("Tokenized", (trainer_class,), tokenized)
    args = config(
        folder,
        **more,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    args.activation_checkpointing = args.gradient_checkpointing = False  # TRL's default is on
    data = {"train_dataset": Dataset.from_dict(columns), "processing_class": tokenizer()}
    trainer = trainer_class(deepcopy(plain), args=args, **data, **options, job=job)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def scores(model: Any, tokens: Tensor, job: ntp_ext.Job, *metrics: Callable[..., Tensor]) -> Any:
    """Give each row's log-probability, and the sums of some functions of the logits."""
    logits, targets = model(tokens).logits, F.pad(tokens[:, 1:], (0, 1), value=-100)
    sums = {f.__name__: f(logits.detach(), model.vocabulary, job).sum() for f in metrics}
    return ntp_ext.vocab_parallel_log_probs(logits, targets, model.vocabulary, job).sum(-1), sums


def own(job: ntp_ext.Job, kind: str, plain: Any, tokens: Tensor) -> Iterator[float]:
    model, options = ntp_ext.parallelize(deepcopy(plain), job), {}
    metrics = ntp_ext.vocab_parallel_entropy, ntp_ext.vocab_parallel_argmax

    def sft(model: Any, batch: Any) -> Any:
        log_probs, sums = scores(model, batch["input_ids"], job, *metrics)
        return -log_probs.sum(), sums

    def dpo(model: Any, batch: Any) -> Any:
        rows = batch["input_ids"].flatten(0, 1)
        log_probs, sums = scores(model, rows, job, *metrics, ntp_ext.vocab_parallel_sum)
        with torch.no_grad():
            reference_log_probs, _ = scores(reference, rows, job)
        chosen, rejected = (log_probs - reference_log_probs).view(-1, 2).unbind(-1)
        return -F.logsigmoid(0.1 * (chosen - rejected)).sum(), sums

    if kind == "dpo":
        reference = deepcopy(model).requires_grad_(False)
        options = {"loss_fn": dpo, "count_fn": lambda batch: len(batch["input_ids"])}
    elif kind == "sft":
        options = {"loss_fn": sft, "count_fn": lambda batch: batch["input_ids"][:, 1:].numel()}
    fused = job.device.type == "cuda"
    optimizer = torch.optim.AdamW(
        model.parameters(), RATE, eps=EPSILON, weight_decay=0, fused=fused
    )
    trainer = ntp_ext.Trainer(
        model, optimizer, job, max_grad_norm=1, micro_batch=MICRO_BATCH, **options
    )
    batches = tokens if kind == "dpo" else tokens[:, :, 0]
    return (trainer.step({"input_ids": batch}).loss for batch in batches)


def measure(job: ntp_ext.Job, kind: str, name: str, most_rounds: int, folder: str) -> Row:
    attach(job)
    shape, length, rounds = MODELS[name]
    plain, samples = tiny_model(**shape), 2 * MICRO_BATCH * len(job.layout.degrees)
    steps = WARM_UP + min(rounds, most_rounds)
    tokens = torch.randint(2, shape["vocab"], (steps, samples, 2, length))
    tokens[:, :, 1, 0] = tokens[:, :, 0, 0]  # a pair's prompt
    trainer = integrated(job, kind, plain, tokens, folder)
    trainer.add_callback(turns := Turns(own(job, kind, plain, tokens)))
    warnings.filterwarnings("ignore", "a sharded model was changed")  # by the other trainer
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    torch.testing.assert_close(losses, turns.losses, rtol=1e-3, atol=0)
    ours, rival = (each[WARM_UP:] for each in turns.times)
    return Row(f"{KINDS[kind][1].__name__}, {name}", ours, rival, at_most=1.05)


def main(
    tp: Degrees = "2", *models: Annotated[str, one_of(MODELS)], most_rounds: Count = 61
) -> bool:
    with fork_server(["steps", "hf_runs"]), TemporaryDirectory() as folder:
        rows = [
            Ranks("auto")(tp, measure, kind, name, most_rounds, folder)[0]
            for name in models or MODELS
            for kind in KINDS
        ]
    return publish("transformers_step", f"Time of a step at {tp}, over our own Trainer's", rows)


if __name__ == "__main__":
    launch(main)
