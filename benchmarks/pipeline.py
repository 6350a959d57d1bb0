"""Pipeline stages: a step beside torch's `pipelining`, the bubble, and the activations held.

python benchmarks/pipeline.py [step] [bubble] [--model NAME] [--sleep-ms T] [--cases N]

step: both train the same Llama at 2/2 with AdamW and 1F1B, on the same batch, cut and
micro-batches, in turns in the same processes.

bubble: a Trainer's whole step on CPU, with chunks that sleep for t forward and 2t backward. With p
stages of v chunks and m micro-batches, a stage is busy for 3tvm, and the ideal step has 3t(p - 1)
more. The target is on the share of the step that is not busy, which is stricter than one on its
time. All that a step does besides sleeping counts as bubble, so a shorter t makes it worse. Weak
references show for how many micro-batches a stage holds any activation.
"""

import time
import weakref
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

import torch
import torch.distributed as dist
from harness import Count, Row, in_turns, launch, one_of, publish
from oracle import tiny_model
from ranks import Ranks
from rival_pipelining import PipeliningTrainer
from steps import ADAMW, MODELS, start_torch_distributed, time_same_steps
from torch import Tensor, nn

import ntp_ext
from ntp_ext.launch.local import fork_server

PARTS = "step", "bubble"
MICRO_BATCHES = 4  # of one sample each, beside the rival
BUBBLES = [  # the layout, the micro-batches, and the chunks in a stage
    ("2/1", 5, 1),
    ("2/1", 5, 2),
    ("1/1/1/1", 8, 1),
    ("1/1/1/1", 8, 2),
    ("2/3/1", 7, 1),
    ("2/3/1", 7, 3),
]
BUBBLE_ROUNDS = 3
LENGTH, HIDDEN = 64, 256


def beside_pipelining(job: ntp_ext.Job, file: str, name: str, most_rounds: int) -> Row:
    start_torch_distributed(job, file)
    shape, length, rounds = MODELS[name]
    model = ntp_ext.parallelize(tiny_model(**shape), job)
    tokens = torch.randint(shape["vocab"], (MICRO_BATCHES, length))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    trainer = ntp_ext.Trainer(model, optimizer, job, max_grad_norm=1, micro_batch=1)
    rival = PipeliningTrainer(tiny_model(**shape), job, MICRO_BATCHES, **ADAMW)

    def ours() -> tuple[float, float]:
        result = trainer.step({"input_ids": tokens})
        return result.loss, result.grad_norm

    seconds = time_same_steps([ours, lambda: rival.step(tokens)], min(rounds, most_rounds), job)
    dist.destroy_process_group()
    return Row(f"{name}: beside pipelining with DTensor", *seconds, at_most=1)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, seconds: float) -> Tensor:
        ctx.save_for_backward(hidden)  # as a layer would
        ctx.seconds = seconds
        time.sleep(seconds)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(2 * ctx.seconds)
        return gradient, None


class Sleeper(nn.Module):
    """Sleeps as a block, and counts the passes of which the input or the output is still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(HIDDEN))
        self.seconds, self.most_held = 0.0, 0
        self._held: list[list[weakref.ref[torch.UntypedStorage]]] = []

    def forward(self, hidden: Tensor) -> Tensor:
        output = Sleep.apply(hidden, self.seconds) + self.bias
        # Storages, as a view or a detached tensor keeps the memory too.
        self._held.append([weakref.ref(each.untyped_storage()) for each in (hidden, output)])
        self._held = [refs for refs in self._held if any(ref() is not None for ref in refs)]
        self.most_held = max(self.most_held, len(self._held))
        return output


def sleep_through_steps(
    job: ntp_ext.Job, micro_batches: int, sleep: float, rounds: int
) -> tuple[list[float], int]:
    """Return the steps' times, and the most passes that a block of this rank has held."""
    blocks = [Sleeper() for _ in range(job.stages * job.interleave)]
    model = nn.Sequential(nn.Embedding(1, HIDDEN), *blocks)
    ntp_ext.cut_into_stages(model, blocks, job)
    trainer = ntp_ext.Trainer(
        model,
        torch.optim.AdamW(model.parameters(), **ADAMW),
        job,
        micro_batch=1,
        loss_fn=lambda model, tokens: model(tokens).mean(),
        count_fn=len,
    )
    tokens = torch.zeros(micro_batches, LENGTH, dtype=torch.long)

    def step() -> None:
        for block in blocks:
            block.seconds = sleep if trainer.steps else 0  # the first step only warms up
        trainer.step(tokens)

    (seconds,) = in_turns([step], rounds, job)
    return seconds, max(block.most_held for block in blocks)


def bubble(tp: str, micro_batches: int, chunks: int, sleep: float, rounds: int) -> list[Row]:
    outcomes = Ranks()(tp, sleep_through_steps, micro_batches, sleep, rounds, interleave=chunks)
    (seconds, *_), held = zip(*outcomes, strict=True)
    stages, busy = tp.count("/") + 1, 3 * sleep * chunks * micro_batches
    ideal = [busy + 3 * sleep * (stages - 1)] * rounds
    assert min(seconds) >= ideal[0], "a step was faster than its sleeps allow"
    shares = [[100 * (1 - busy / step) for step in steps] for steps in (seconds, ideal)]
    name = f"{tp}, m={micro_batches}, v={chunks}"
    rows = [
        Row(f"{name}: step", seconds, ideal),
        Row(f"{name}: bubble", *shares, "%", at_most=1.05),
    ]
    if chunks == 1:
        rows.append(Row(f"{name}: micro-batches held, beside p", [max(held)], [stages], "", 1))
    return rows


def main(
    *parts: Annotated[str, one_of(PARTS)],
    model: Annotated[str, one_of([*MODELS, "all"])] = "all",
    most_rounds: Count = 61,
    sleep_ms: Count = 300,
    cases: Count = 6,
) -> bool:
    met = True
    with fork_server(["torch", "steps", "rival_pipelining"]):
        if "step" in (parts or PARTS):
            rows = []
            names = MODELS if model == "all" else [model]
            for name in names:  # each in a job of its own, as a job's first model decides its cut
                with NamedTemporaryFile() as file:
                    row, *_ = Ranks("auto")("2/2", beside_pipelining, file.name, name, most_rounds)
                rows.append(row)
            met &= publish("pipeline", "Time of a step at 2/2", rows)
        if "bubble" in (parts or PARTS):
            timing = sleep_ms / 1000, min(BUBBLE_ROUNDS, most_rounds)
            rows = [row for case in BUBBLES[:cases] for row in bubble(*case, *timing)]
            met &= publish("bubble", f"Beside the ideal schedule, with t = {sleep_ms} ms", rows)
    return met


if __name__ == "__main__":
    launch(main)
