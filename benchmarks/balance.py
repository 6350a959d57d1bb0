"""A replica that is 30% slower: the balancer's step time beside that of fixed splits near the best.

python benchmarks/balance.py [--steps N] [--sample-ms N]

Two replicas of one rank train a small Llama on 64 samples a step. After each forward pass, a rank
sleeps for a time that is proportional to its samples, as a stand-in for a larger model.
There is no target, but every run must make the update of one process.
"""

import time
from statistics import median
from typing import Any

from harness import Count, launch
from oracle import assert_same_update, batches, make_optimizer, tiny_model, train_whole
from ranks import Ranks

import ntp_ext
from ntp_ext.launch.local import fork_server

SAMPLES, SLOWDOWN = 64, 1.3
SPLITS = 27, 28, 29, 32  # the slow replica's samples


def train(job: ntp_ext.Job, data: list[Any], sample_ms: int, speeds: list[int] | None) -> Any:
    model = ntp_ext.parallelize(tiny_model(), job)
    pause = sample_ms / 1000 * (SLOWDOWN if job.replica else 1)
    model.lm_head.register_forward_hook(lambda _, __, logits: time.sleep(pause * len(logits)))
    trainer = ntp_ext.Trainer(
        model, make_optimizer("sgd", model), job, max_grad_norm=0.5, speeds=speeds
    )
    seconds, began = [], time.perf_counter()
    for result in trainer.run(data):
        seconds.append(time.perf_counter() - began)
        shares, began = result.samples, time.perf_counter()
    return median(seconds[-10:]), shares, ntp_ext.full_state_dict(model, job)


def run(data: list[Any], sample_ms: int, speeds: list[int] | None) -> tuple[float, Any, float]:
    """Return a step's seconds, the last shares, and the worst update error against one process."""
    seconds, shares, weights = Ranks()("1,1", train, data, sample_ms, speeds)[0]
    train_whole(model := tiny_model(), data)
    whole, start = model.state_dict(), tiny_model().state_dict()
    assert_same_update(weights, whole, start)
    assert speeds in (None, list(shares)), f"pinned to {speeds}, the replicas took {shares}"
    error = max((weights[k] - v).norm() / (v - start[k]).norm() for k, v in whole.items())
    return seconds, shares, error


def main(*, steps: Count = 30, sample_ms: Count = 20) -> bool:
    data = batches(steps=steps, samples=SAMPLES)
    with fork_server(["oracle"]):
        seconds, shares, error = run(data, sample_ms, None)
        pinned = {n: run(data[:12], sample_ms, [SAMPLES - n, n])[0] for n in SPLITS}
    best = min(pinned, key=pinned.__getitem__)
    print(f"balanced to {shares}: {seconds:.3f} s, or {seconds / pinned[best]:.3f}x the best split")
    print(f"the best split gives the slow replica {best}; an even one takes {pinned[32]:.3f} s")
    print(f"the worst tensor's update is off one process's by {error:.1e} of it")
    return True


if __name__ == "__main__":
    launch(main)
