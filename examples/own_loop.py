"""A loop and a loss of your own that survive a failure. It learns to count in threes.

    torchrun --nproc-per-node 4 --master-port 29500 examples/own_loop.py 2,2 OUT 2000

While it runs, kill a worker, add one, or stop the job and start it again:

    ntp-ext status 127.0.0.1:29500
    ntp-ext join 127.0.0.1:29500 -- examples/own_loop.py 2,2 OUT 2000
    ntp-ext report OUT
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import ntp_ext

VOCABULARY, HIDDEN, FFN, GLOBAL_BATCH = 101, 32, 50, 14


def make_model(job: ntp_ext.Job) -> nn.Module:
    torch.manual_seed(0)  # the same weights on every rank
    return nn.Sequential(
        ntp_ext.VocabParallelEmbedding(VOCABULARY, HIDDEN, job),
        ntp_ext.ColumnParallelLinear(HIDDEN, FFN, job),
        nn.GELU(),
        ntp_ext.RowParallelLinear(FFN, HIDDEN, job),
        ntp_ext.ColumnParallelLinear(HIDDEN, VOCABULARY, job),
    )


def batch_at(index: int) -> tuple[Tensor, Tensor]:
    """Give a step's global batch, which is the same on every rank."""
    generator = torch.Generator().manual_seed(index)
    tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH,), generator=generator)
    return tokens, (tokens + 3) % VOCABULARY


def train(job: ntp_ext.Job, model: nn.Module, out: Path, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1))
    elastic = ntp_ext.Elastic(
        model,
        optimizer,
        job,
        max_grad_norm=1.0,
        state={"schedule": schedule},  # saved, rolled back and handed to a worker that joins
        checkpoints=ntp_ext.Checkpoints(out / "checkpoints", every=500),
        metrics=ntp_ext.Metrics(out),
    )

    def backward(attempt: ntp_ext.Attempt) -> None:
        """Run this replica's passes with a focal loss. A death makes this run again."""
        for tokens, targets in attempt.micro_batches():
            log_p = ntp_ext.vocab_parallel_log_probs(model(tokens), targets, VOCABULARY, job)
            loss = -((1 - log_p.exp()) ** 2 * log_p).sum() / attempt.count
            loss.backward()
            attempt.record(loss=loss, probability=log_p.exp().sum() / attempt.count)

    for index in elastic.loop(steps):  # starts where a resume or a join has put the job
        result = elastic.step(backward, batch_at(index))  # syncs, commits and updates
        schedule.step()
        if job.rank == 0 and result.step % 100 == 0:
            print(f"step {result.step} at {job.layout}: loss {result.loss:.4f}", flush=True)
    elastic.save()


if __name__ == "__main__":
    tp, out, steps = sys.argv[1:]
    with ntp_ext.init(tp) as job:
        train(job, make_model(job), Path(out), int(steps))
