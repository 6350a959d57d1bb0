"""A whole step at a uniform layout: beside DTensor, and with failure handling on and off.

python benchmarks/steps.py [LAYOUT [MODEL...]] [--most-rounds N]

All three train the same Llama with AdamW on the same batch, in turns in the same processes. "Off"
is a plain loop on the scheduler: no Trainer, no all-reduce that opens the step, no word to the
store, and no second all-reduce in the commit. Heartbeats run in all three.
"""

import sys
from collections.abc import Sequence
from copy import copy
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

import torch
import torch.distributed as dist
from harness import Action, Count, Row, in_turns, launch, one_of, publish
from oracle import tiny_model
from ranks import Ranks
from rival_dtensor import DTensorTrainer

import ntp_ext
from ntp_ext.comm.gloo import stop_preempting
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Layout

ADAMW = {"lr": 1e-4, "eps": 1e-4}
MODELS = {  # the shape, the tokens in a sample, and the rounds
    "3M": (
        {"hidden": 192, "ffn": 512, "q": 4, "kv": 4, "dim": 48, "vocab": 4096, "layers": 4},
        64,
        61,
    ),
    "21M": (
        {"hidden": 512, "ffn": 1408, "q": 8, "kv": 8, "dim": 64, "vocab": 8192, "layers": 4},
        256,
        21,
    ),
}


def plain_loop(model: Any, job: ntp_ext.Job, tokens: torch.Tensor) -> Any:
    job = copy(job)
    job.confirm = lambda *_, **__: job.wait()
    scheduler = ntp_ext.ReshardScheduler(model, job)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step() -> tuple[float, float]:
        own = tokens[job.share(len(tokens))].to(job.device)
        loss = model(own, labels=own).loss * len(own) / len(tokens)
        loss.backward()
        result = scheduler.finish(loss, max_grad_norm=1)
        optimizer.step()
        model.zero_grad()
        return result.loss, result.grad_norm

    return step


def record(step: Action, metrics: list[object]) -> None:
    metrics.append(step())


def start_torch_distributed(job: ntp_ext.Job, file: str) -> None:
    backend, size = "nccl" if job.device.type == "cuda" else "gloo", job.layout.world_size
    stop_preempting()  # so that the rival's gloo runs as ours does
    dist.init_process_group(backend, store=dist.FileStore(file, -1), rank=job.rank, world_size=size)


def time_same_steps(steps: Sequence[Action], rounds: int, job: ntp_ext.Job) -> list[list[float]]:
    """Time training steps in turns, and check that all give the same losses and norms."""
    metrics: list[list[object]] = [[] for _ in steps]
    actions = [partial(record, *pair) for pair in zip(steps, metrics, strict=True)]
    for action in actions * 3:  # to warm up
        action()
    seconds = in_turns(actions, rounds, job)
    for action in actions:  # a step's metrics say nothing of its own update
        action()
    torch.testing.assert_close(metrics[1:], metrics[:1] * len(steps[1:]), rtol=1e-3, atol=0)
    return seconds


def measure(job: ntp_ext.Job, file: str, names: list[str], most_rounds: int) -> list[Row]:
    start_torch_distributed(job, file)

    def compare(name: str, shape: dict[str, int], length: int, rounds: int) -> list[Row]:
        model, plain = (ntp_ext.parallelize(tiny_model(**shape), job) for _ in range(2))
        tokens = torch.randint(shape["vocab"], (2 * len(job.layout.degrees), length))
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        trainer = ntp_ext.Trainer(model, optimizer, job, max_grad_norm=1, balance="off")
        rival = DTensorTrainer(tiny_model(**shape), job.layout, job.device, **ADAMW)

        def ours() -> tuple[float, float]:
            result = trainer.step({"input_ids": tokens})
            return result.loss, result.grad_norm

        steps = ours, plain_loop(plain, job, tokens), lambda: rival.step(tokens)
        on, off, theirs = time_same_steps(steps, min(rounds, most_rounds), job)
        return [
            Row(f"{name}: beside DTensor", on, theirs, at_most=0.9),
            Row(f"{name}: failure handling on, beside off", on, off, at_most=1.01),
        ]

    rows = [row for name in names for row in compare(name, *MODELS[name])]
    dist.destroy_process_group()
    return rows


def uniform(tp: str) -> None:
    if len(set(Layout.of(tp).degrees)) > 1:
        raise ValueError(f"DTensor needs replicas of one degree, not {tp}")


def main(
    tp: Annotated[str, uniform] = "2,2",
    *models: Annotated[str, one_of(MODELS)],
    most_rounds: Count = 61,
) -> bool:
    names = list(models or MODELS)
    for name in names:
        if (heads := MODELS[name][0]["kv"]) % Layout.of(tp).degrees[0]:
            sys.exit(f"error: DTensor cannot split the {heads} heads of {name} at {tp}")
    with fork_server(["torch"]), NamedTemporaryFile() as file:
        rows = Ranks("auto")(tp, measure, file.name, names, most_rounds)[0]
    return publish("steps", f"Time of a step at {tp}", rows)


if __name__ == "__main__":
    launch(main)
