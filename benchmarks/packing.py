"""Rows of very mixed length: packed beside padded, and shares by cost beside the best fixed split.

python benchmarks/packing.py [--longest N] [--rounds N] [--steps N] [--token-us N]

Lengths are log-uniform from 16 tokens to `longest`. First one rank trains a 3M-parameter Llama on
the same 32 rows both ways, in micro-batches of the same room. Then two replicas of one rank train
a tiny one on 64 rows a step, and sleep for each token, one of them 30% longer, as a stand-in for a
larger model. Every run must make the update of one process.
"""

import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from harness import Count, Row, in_turns, launch, publish
from oracle import IGNORED, assert_same_update, make_optimizer, tiny_model, train_whole
from ranks import Ranks

import ntp_ext
from ntp_ext.launch.local import fork_server

MODEL = {"q": 4, "kv": 2, "dim": 64, "hidden": 256, "ffn": 704, "vocab": 512, "layers": 4}
SHORTEST, SLOWDOWN = 16, 1.3
PINNED = 1.2, 1.3, 1.4  # the fast replica's speed over the slow one's
TIMED = 5  # steps, at the end of a run


def mixed_batches(steps: int, rows: int, longest: int, vocab: int) -> list[Any]:
    generator, made = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        lengths = SHORTEST * (longest / SHORTEST) ** torch.rand(rows, 1, generator=generator)
        real = torch.arange(int(lengths.max())) < lengths.long()
        tokens = torch.randint(vocab, real.shape, generator=generator)
        made.append({"input_ids": tokens, "labels": tokens.where(real, IGNORED)})
        made[-1]["attention_mask"] = real.long()
    return made


def unmasked(batch: Any) -> Any:
    return {name: batch[name] for name in ("input_ids", "labels")}  # as the command pads


def both_ways(job: ntp_ext.Job, longest: int, rounds: int) -> list[Row]:
    (batch,), seen = mixed_batches(1, 32, longest, MODEL["vocab"]), []
    model = ntp_ext.parallelize(tiny_model(**MODEL), job)
    model.lm_head.register_forward_hook(
        lambda _, given, __: seen.append(given[0].shape[:2].numel())
    )
    dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trainer = ntp_ext.Trainer(model, optimizer, job, micro_batch=4, compute_dtype=dtype)
    results, slots, tokens = [], [], int(batch["attention_mask"].sum())
    for each in (forms := [ntp_ext.pack(batch), unmasked(batch)]):
        results.append(trainer.step(each))
        slots.append(sum(seen) - sum(slots))
    ours, rival = ([result.loss, result.grad_norm] for result in results)
    torch.testing.assert_close(ours, rival, rtol=1e-4 if dtype == torch.float32 else 2e-2, atol=0)
    seconds = in_turns([partial(trainer.step, each) for each in forms], rounds)
    rates = ([tokens / second for second in each] for each in seconds)
    return [
        Row("tokens a second, packed over padded", *rates, "/s", at_least=1.5),
        Row("tokens run, over those in the rows", slots[:1], [tokens], "tokens", at_most=1.03),
        Row("the same, padded", slots[1:], [tokens], "tokens"),
    ]


def slowed(job: ntp_ext.Job, data: list[Any], token_us: int, speed: float | None) -> Any:
    model = ntp_ext.parallelize(tiny_model(), job)
    pause = token_us / 1e6 * (SLOWDOWN if job.replica else 1)
    model.lm_head.register_forward_hook(lambda _, __, logits: time.sleep(pause * logits.shape[1]))
    optimizer, speeds = make_optimizer("sgd", model), speed and [speed, 1]
    trainer = ntp_ext.Trainer(model, optimizer, job, max_grad_norm=0.5, speeds=speeds)
    ends = [
        time.perf_counter(),
        *(time.perf_counter() for _ in trainer.run(map(ntp_ext.pack, data))),
    ]
    seconds = [after - before for before, after in pairwise(ends)]
    return seconds[1:][-TIMED:], ntp_ext.full_state_dict(model, job)


def step_seconds(data: list[Any], token_us: int, speed: float | None) -> list[float]:
    seconds, weights = Ranks()("1,1", slowed, data, token_us, speed)[0]
    train_whole(model := tiny_model(), map(unmasked, data))
    assert_same_update(weights, model.state_dict(), tiny_model().state_dict())
    return seconds


def main(
    *, longest: Count = 1024, rounds: Count = 5, steps: Count = 24, token_us: Count = 200
) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = mixed_batches(steps, 64, min(longest, 256), 23)
    with fork_server(["torch"] if device == "cuda" else ["oracle"]):
        (rows,) = Ranks(device)("1", both_ways, longest, rounds)
        ours = step_seconds(data, token_us, None)
        even, *pinned = (step_seconds(data[-TIMED - 1 :], token_us, each) for each in (1, *PINNED))
    best = min(pinned, key=sum)
    rows.append(
        Row("a step with one replica slowed, over the best split", ours, best, at_most=1.03)
    )
    rows.append(Row("the same, split evenly", even, best))
    return publish("packing", "Rows of mixed length", rows)


if __name__ == "__main__":
    launch(main)
