"""What a killed worker costs: live recovery beside a torchrun restart from a checkpoint.

python benchmarks/recovery.py [REPEATS]

Both run this file under stock torchrun. The restart gets its best case: the kill comes right after
a checkpoint, and all GPUs are there again.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import ntp_ext

DEGREES, VICTIM, FATAL_STEP, STEPS = (4, 4), 5, 8, 14
HIDDEN, FFN, LAYERS, SAMPLES = 512, 2444, 4, 14  # 10.0M parameters
SMALL_BUCKET = 4 << 20  # the default is larger than a shard, so no peak could exceed two of them


class Block(nn.Module):
    def __init__(self, job: ntp_ext.Job) -> None:
        super().__init__()
        self.up = ntp_ext.ColumnParallelLinear(HIDDEN, FFN, job, bias=False)
        self.down = ntp_ext.RowParallelLinear(FFN, HIDDEN, job, bias=False)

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


def worker(mode: str, folder: Path) -> None:
    with ntp_ext.init(DEGREES, supervise=mode != "restart") as job:
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(job) for _ in range(LAYERS))).to(job.device)
        trainer = ntp_ext.Trainer(
            model,
            torch.optim.AdamW(model.parameters(), lr=1e-4),
            job,
            checkpoints=ntp_ext.Checkpoints(folder / "checkpoints"),
            loss_fn=lambda model, batch: model(batch["x"]).square().sum(),
            count_fn=lambda batch: batch["x"].numel(),
            reshard={"bucket_bytes": SMALL_BUCKET} if mode == "memory" else {},
            on_change=lambda _: None,
        )
        memory = PeakMemory(job.device) if mode == "memory" else None
        for result in trainer.run([{"x": torch.randn(SAMPLES, HIDDEN)} for _ in range(STEPS)]):
            if result.step == FATAL_STEP - 1:
                trainer.save()
            line = {"worker": job.worker, "step": result.step, "time": time.time()}
            line |= {"numel": sum(p.numel() for p in model.parameters())}
            line |= {"peak": memory and memory.take(), "across": trainer.membership.bytes_across}
            with (folder / "log").open("a") as log:
                log.write(json.dumps(line) + "\n")
            if (result.step, job.worker) == (FATAL_STEP - 1, VICTIM):
                os.kill(os.getpid(), signal.SIGKILL)


def run(mode: str) -> dict[tuple[int, int], dict[str, Any]]:
    """What each worker logged after each step."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--nproc-per-node {sum(DEGREES)} --max-restarts {int(mode == 'restart')}"
    flags += f" --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if mode == "memory":  # so that freed tensors leave the resident set
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
        command += [__file__, mode, folder]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=600)
        if done.returncode:
            sys.exit(done.stderr.decode())
        lines = map(json.loads, Path(folder, "log").read_text().splitlines())
        return {(line["worker"], line["step"]): line for line in lines}


def stall(mode: str) -> float:
    """From the kill to the end of the next step, less what a step then takes anyway."""
    log = run(mode)
    ends = [log[0, step]["time"] for step in range(FATAL_STEP, STEPS + 1)]
    usual = median(later - earlier for earlier, later in pairwise(ends))
    total = ends[0] - log[VICTIM, FATAL_STEP - 1]["time"]
    print(f"{mode}: kill to next step {total:.2f} s, of which a step takes {usual:.2f} s")
    return total - usual


def report_memory() -> None:
    log, last = run("memory"), FATAL_STEP - 1
    held = log[VICTIM, last]["numel"] * 3 * 4  # a weight and two moments, in fp32
    print(f"the victim held {held:,} bytes, and {log[0, STEPS]['across']:,} crossed domains")
    for rank in sorted(set(range(sum(DEGREES))) - {VICTIM}):
        before = max(log[rank, step]["peak"] for step in range(3, last))  # with no save in them
        extra = log[rank, FATAL_STEP]["peak"] - before
        growth = (log[rank, STEPS]["numel"] - log[rank, last]["numel"]) * 4 * 4  # and a gradient
        print(
            f"worker {rank}: peak memory rose by {extra / 2**20:.1f} MiB; its shard's growth "
            f"and two buckets are {(growth + 2 * SMALL_BUCKET) / 2**20:.1f} MiB"
        )


def main(repeats: int = 3) -> None:
    pairs = [(stall("live"), stall("restart")) for _ in range(repeats)]
    live, restart = map(median, zip(*pairs, strict=True))
    print(f"median stall: {live:.2f} s live, {restart:.2f} s by restart: {restart / live:.0f}x")
    report_memory()


if __name__ == "__main__":
    if "RANK" in os.environ:
        worker(sys.argv[1], Path(sys.argv[2]))
    else:
        main(*map(int, sys.argv[1:]))
