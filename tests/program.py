"""A user's script. It trains in FOLDER until a file `enough` is there.

program.py FOLDER
"""

import os
import sys
import time
from itertools import count
from pathlib import Path

import torch
from torch import nn

import ntp_ext


def batch(index):
    return {"x": torch.randn(6, 4, generator=torch.Generator().manual_seed(index))}


def loss(model, samples):
    return (model(samples["x"]) - samples["x"].flip(1)).square().sum()


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5)


def main(folder):
    with ntp_ext.init(device="cpu", heartbeat_timeout=3) as job:
        torch.manual_seed(0)
        model = nn.Sequential(
            ntp_ext.ColumnParallelLinear(4, 7, job), nn.Tanh(), ntp_ext.RowParallelLinear(7, 4, job)
        )
        trainer = ntp_ext.Trainer(
            model,
            optimizer_for(model),
            job,
            checkpoints=ntp_ext.Checkpoints(folder / "checkpoints"),
            loss_fn=loss,
            count_fn=lambda batch: len(batch["x"]),
        )

        def has_enough():
            return job.world.all_reduce(torch.tensor(int((folder / "enough").exists()))).item()

        for _ in trainer.run(lambda start: map(batch, count(start))):
            print(f"worker {job.worker} pid {os.getpid()} at {job.layout}\n", end="", flush=True)
            if job.worker == 1 and (folder / "bug").exists():
                raise KeyError("a bug of the user's")
            time.sleep(0.05)
            if job.retry(has_enough):
                break
        weights = job.retry(lambda: ntp_ext.full_state_dict(model, job))
        if job.rank == 0:
            torch.save((trainer.steps, weights), folder / "weights.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
