"""What a killed worker costs: live recovery beside a torchrun restart from a checkpoint.

python benchmarks/recovery.py [REPEATS] [--tp LAYOUT]

Both run this file under stock torchrun. The restart gets its best case: the kill comes right after
a checkpoint, and all GPUs are there again. Every run must train as one process does. The target is
that a recovery takes no more memory than the shard's growth and two buckets.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import torch
from harness import Count, launch
from torch import Tensor, nn

import ntp_ext
from ntp_ext.plan import Layout

FATAL_STEP, STEPS, LR = 8, 14, 1e-4
HIDDEN, FFN, LAYERS, SAMPLES = 512, 2444, 4, 14  # 10.0M parameters
SMALL_BUCKET = 4 << 20  # the default is larger than a shard, so no peak could exceed two of them


class Block(nn.Module):
    def __init__(self, job: ntp_ext.Job | None) -> None:
        super().__init__()
        if job:
            self.up = ntp_ext.ColumnParallelLinear(HIDDEN, FFN, job, bias=False)
            self.down = ntp_ext.RowParallelLinear(FFN, HIDDEN, job, bias=False)
        else:
            self.up = nn.Linear(HIDDEN, FFN, bias=False)
            self.down = nn.Linear(FFN, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).relu())


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self._device, self._peak = device, 0
        if device.type == "cpu":
            threading.Thread(target=self._sample, daemon=True).start()

    def take(self) -> int:
        if self._device.type == "cuda":
            self._peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        peak, self._peak = self._peak, 0
        return peak

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self._peak = max(process.memory_info().rss, self._peak)
            time.sleep(0.001)


def model_and_data(job: ntp_ext.Job | None) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    data = list(torch.randn(STEPS, SAMPLES, HIDDEN))
    return nn.Sequential(*(Block(job) for _ in range(LAYERS))), data


@cache
def one_process() -> dict[int, list[float]]:
    """Compute each step's loss and gradient norm, from torch alone."""
    (model, data), metrics = model_and_data(None), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for step, x in enumerate(data, 1):
        (loss := model(x).square().mean()).backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm()
        metrics[step] = [loss.item(), norm.item()]
        optimizer.step()
        optimizer.zero_grad()
    return metrics


def victim_of(tp: str) -> int:
    """Return the rank to kill: the second of the second replica."""
    degrees = Layout.of(tp).degrees
    if len(degrees) != 2 or degrees[1] < 2:
        raise ValueError(f"it takes two replicas, the second with a rank to lose, not {tp}")
    return degrees[0] + 1


def worker(mode: str, tp: str, folder: str) -> None:
    with ntp_ext.init(tp, supervise=mode != "restart") as job:
        model, data = model_and_data(job)
        model.to(job.device)
        trainer = ntp_ext.Trainer(
            model,
            torch.optim.AdamW(model.parameters(), lr=LR),
            job,
            checkpoints=ntp_ext.Checkpoints(Path(folder, "checkpoints")),
            loss_fn=lambda model, batch: model(batch["x"]).square().sum(),
            count_fn=lambda batch: batch["x"].numel(),
            reshard={"bucket_bytes": SMALL_BUCKET} if mode == "memory" else {},
            on_change=lambda _: None,
        )
        memory = PeakMemory(job.device) if mode == "memory" else None
        for result in trainer.run([{"x": x} for x in data]):
            # The first save makes the staging buffer, which stays and is not the recovery's.
            if result.step in (1, FATAL_STEP - 1):
                trainer.save()
            line = {"worker": job.worker, "step": result.step, "time": time.time()}
            line |= {"pid": os.getpid(), "metrics": [result.loss, result.grad_norm]}
            line |= {"numel": sum(p.numel() for p in model.parameters())}
            line |= {"peak": memory and memory.take(), "across": trainer.membership.bytes_across}
            with Path(folder, "log").open("a") as log:
                log.write(json.dumps(line) + "\n")
            if (result.step, job.worker) == (FATAL_STEP - 1, victim_of(tp)):
                os.kill(os.getpid(), signal.SIGKILL)


def run(mode: str, tp: str) -> dict[tuple[int, int], dict[str, Any]]:
    """Run the job, and return what each worker logged after each step."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--nproc-per-node {Layout.of(tp).world_size} --max-restarts {int(mode == 'restart')}"
    flags += f" --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if mode == "memory":  # so that freed tensors leave the resident set
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
        command += [__file__, mode, tp, folder]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=600)
        if done.returncode:
            sys.exit(done.stderr.decode())
        lines = map(json.loads, Path(folder, "log").read_text().splitlines())
        log = {(line["worker"], line["step"]): line for line in lines}
    for (_, step), line in log.items():
        torch.testing.assert_close(line["metrics"], one_process()[step], rtol=1e-4, atol=0)
    restarted, replaced = log[0, 1]["pid"] != log[0, STEPS]["pid"], (victim_of(tp), STEPS) in log
    assert restarted == replaced == (mode == "restart"), f"the {mode} run recovered in another way"
    return log


def stall(mode: str, tp: str) -> float:
    """Return the seconds from the kill to the end of the next step, less a usual step's."""
    log = run(mode, tp)
    ends = [log[0, step]["time"] for step in range(FATAL_STEP, STEPS + 1)]
    usual = median(later - earlier for earlier, later in pairwise(ends))
    total = ends[0] - log[victim_of(tp), FATAL_STEP - 1]["time"]
    print(f"{mode}: kill to next step {total:.2f} s, of which a step takes {usual:.2f} s")
    return total - usual


def memory_is_bounded(tp: str) -> bool:
    log, last, victim, met = run("memory", tp), FATAL_STEP - 1, victim_of(tp), True
    held = log[victim, last]["numel"] * 3 * 4  # a weight and two moments, in fp32
    print(f"the victim held {held:,} bytes, and {log[0, STEPS]['across']:,} crossed domains")
    assert log[0, STEPS]["across"] == held, "more or less crossed than the victim held"
    for rank in sorted(set(range(Layout.of(tp).world_size)) - {victim}):
        before = max(log[rank, step]["peak"] for step in range(3, last))  # with no save in them
        extra = log[rank, FATAL_STEP]["peak"] - before
        growth = (log[rank, STEPS]["numel"] - log[rank, last]["numel"]) * 4 * 4  # and a gradient
        bound = growth + 2 * SMALL_BUCKET
        met &= extra <= bound
        print(
            f"worker {rank}: peak memory rose by {extra / 2**20:.1f} MiB; its shard's growth "
            f"and two buckets are {bound / 2**20:.1f} MiB: {'met' if extra <= bound else 'missed'}"
        )
    return met


def main(repeats: Count = 3, *, tp: Annotated[str, victim_of] = "4,4") -> bool:
    pairs = [(stall("live", tp), stall("restart", tp)) for _ in range(repeats)]
    live, restart = map(median, zip(*pairs, strict=True))
    print(f"median stall: {live:.2f} s live, {restart:.2f} s by restart: {restart / live:.0f}x")
    return memory_is_bounded(tp)


if __name__ == "__main__":
    if "RANK" in os.environ:
        worker(*sys.argv[1:])
    else:
        launch(main)
