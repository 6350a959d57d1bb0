"""A Trainer's step under NVRx's ft_launcher with heartbeats, beside the same step under torchrun.

python benchmarks/nvrx_step.py [LAYOUT] [--rounds N] [--seconds S]

Both jobs train the same model on the same batch, and run in turns. The other one is suspended
whole meanwhile, so each pays for its own launcher, monitors and supervisors, and for no others.
"""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from harness import Count, Degrees, Row, launch, publish
from torch import nn

import ntp_ext
from ntp_ext.plan import Layout

# isort: split
from command import NTP_EXT, Running, agent, free_port, start, wait_until

HIDDEN, FFN, BLOCKS, SAMPLES, WARM_UP = 256, 1024, 4, 256, 3


def train(tp: str) -> None:
    with ntp_ext.init(tp) as job:
        torch.manual_seed(0)
        model = nn.Sequential()
        for _ in range(BLOCKS):
            up = ntp_ext.ColumnParallelLinear(HIDDEN, FFN, job)
            model.extend([up, nn.GELU(), ntp_ext.RowParallelLinear(FFN, HIDDEN, job)])
        trainer = ntp_ext.Trainer(
            model.to(job.device),
            torch.optim.AdamW(model.parameters(), lr=1e-5),
            job,
            balance="off",  # or the two jobs might share out the batch differently
            loss_fn=lambda model, batch: (model(batch["x"]) - batch["x"]).square().sum(),
            count_fn=lambda batch: len(batch["x"]),
        )
        batch = {"x": torch.randn(SAMPLES, HIDDEN)}
        while True:
            loss = trainer.step(batch).loss
            if job.rank == 0:
                print(f"step at {time.monotonic()} with loss {loss}\n", end="", flush=True)


def steps_of(job: Running) -> list[tuple[float, float]]:
    """List when each step ended, and its loss."""
    found = re.findall(r"step at (\S+) with loss (\S+)\n", job.output())
    return [(float(when), float(loss)) for when, loss in found]


@contextmanager
def suspended(*arguments: object) -> Iterator[Running]:
    """Start a job, and suspend it once it is warm."""
    with start(*arguments, cwd=Path(__file__).parent) as job:
        job.await_output(rf"(?s)(with loss.*?){{{WARM_UP}}}")
        for process in job.family():
            process.suspend()
        yield job


def turn(job: Running, seconds: float) -> float:
    """Let a job run, and give the mean time of the steps that it both began and ended."""
    family, began = job.family(), time.monotonic()

    def ends() -> list[float]:
        return [when for when, _ in steps_of(job) if when > began]

    for process in family:
        process.resume()
    time.sleep(seconds)
    wait_until(lambda: len(ends()) > 2, 120, f"the job has stopped:\n{job.output()[-2000:]}")
    _, *whole = ends()  # the first may have been noted late
    for process in family:
        process.suspend()
    return (whole[-1] - whole[0]) / (len(whole) - 1)


def main(tp: Degrees = "2,1", *, rounds: Count = 21, seconds: float = 2.0) -> bool:
    ranks = Layout.of(tp).world_size
    program = "-c", f"import nvrx_step; nvrx_step.train({tp!r})"
    ft_launcher = (
        Path(sys.executable).with_name("ft_launcher"),
        *f"--nproc-per-node {ranks} --rdzv-backend c10d --local-addr 127.0.0.1".split(),
        *f"--rdzv-endpoint 127.0.0.1:{free_port()} --ft-node-health-check-interval inf".split(),
    )
    with (
        suspended(*agent(0, 1, ranks, free_port()), *NTP_EXT, "run", *program) as rival,
        suspended(*ft_launcher, *NTP_EXT, "run", "--nvrx", *program) as ours,
    ):
        times = [[turn(job, seconds) for job in (ours, rival)] for _ in range(rounds)]
        assert "state=initialize" in ours.output(), "NVRx's monitor heard nothing"
        assert "no more heartbeats" not in ours.output(), "NVRx's monitor hung up"
        for (_, loss), (_, expected) in zip(steps_of(ours), steps_of(rival), strict=False):
            torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    row = Row(f"a step at {tp}", *zip(*times, strict=True), at_most=1.05)
    return publish("nvrx_step", "Under ft_launcher with heartbeats, against torchrun", [row])


if __name__ == "__main__":
    launch(main)
