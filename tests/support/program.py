"""A user's script. It trains in FOLDER until a file `enough` is there.

program.py FOLDER
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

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

        def batches(start):
            return DataLoader(range(start, 10**6), None, collate_fn=batch, num_workers=1)

        for _ in trainer.run(batches):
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
