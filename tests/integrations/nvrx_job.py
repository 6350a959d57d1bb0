"""A user's script that knows nothing of NVRx. Files in FOLDER tell it what to do.

nvrx_job.py FOLDER
"""

import os
import sys
import time
from pathlib import Path

FOREVER = 3600


def say(text):
    print(f"{text} in pid {os.getpid()}\n", end="", flush=True)


def main(folder):
    if (folder / "bad flag").exists():
        sys.exit(2)  # as argparse does
    if (folder / "stuck early").exists():
        say("stuck before init")
        time.sleep(FOREVER)

    import program
    import torch

    import ntp_ext

    def is_asked(name):
        return job.world.all_reduce(torch.tensor(int((folder / name).exists()))).item()

    def evaluate():
        while is_asked("evaluate"):
            say("evaluating")
            time.sleep(0.5)

    with ntp_ext.init(device="cpu") as job:
        torch.manual_seed(0)
        first, last = ntp_ext.ColumnParallelLinear(4, 7, job), ntp_ext.RowParallelLinear(7, 4, job)
        model = torch.nn.Sequential(first, torch.nn.Tanh(), last)
        saved = ntp_ext.Checkpoints(folder / "checkpoints", every=5)
        elastic = ntp_ext.Elastic(model, program.optimizer_for(model), job, checkpoints=saved)
        say(f"begins after step {elastic.steps}")

        def backward(attempt):
            attempt.forward_backward(lambda samples: program.loss(model, samples) / attempt.count)

        for index in elastic.loop():
            elastic.step(backward, program.batch(index))
            say(f"worker {job.worker} at {job.layout}")
            time.sleep(FOREVER if (folder / "stuck").exists() else 0.5)
            job.retry(evaluate)
            if job.retry(lambda: is_asked("enough")):
                break
        weights = job.retry(lambda: ntp_ext.full_state_dict(model, job))
        if job.rank == 0:
            torch.save((elastic.steps, weights), folder / "weights.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
