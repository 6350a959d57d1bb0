"""What a killed worker costs: live recovery beside a restart from a checkpoint, and beside torchft.

python benchmarks/recovery.py [restart] [torchft] [memory] [--repeats N] [--tp LAYOUT]

All run this file under stock torchrun, on as many processes, and must train as one process does.

restart: torchrun's own, in its best case: the kill comes right after a checkpoint, and all GPUs are
there again.
torchft: tuned, and both sides on the CPU. It goes on without the victim's replica, so it moves no
state, and the other replica takes the whole batch. We keep the replica, less one rank. The target
is that the next step ends no later for us. A busy machine needs a longer --heartbeat-ms.
memory: the target is that a recovery takes no more than the shard's growth and two buckets.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import psutil
import rival_torchft
import torch
from harness import Count, Row, launch, one_of, publish
from torch import Tensor, nn

import ntp_ext
from ntp_ext.plan import Layout

PARTS = "restart", "torchft", "memory"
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


def record(folder: str, tp: str, worker: int, step: int, **facts: object) -> None:
    """Log the end of a step. The victim dies right after its last."""
    line = {"worker": worker, "step": step, "time": time.time(), "pid": os.getpid(), **facts}
    with Path(folder, "log").open("a") as log:
        log.write(json.dumps(line) + "\n")
    if (step, worker) == (FATAL_STEP - 1, victim_of(tp)):
        os.kill(os.getpid(), signal.SIGKILL)


def torchft_worker(replica: int, tp: str, folder: str) -> None:
    worker = replica * int(os.environ["WORLD_SIZE"]) + int(os.environ["RANK"])
    for facts in rival_torchft.train(*model_and_data(None), LR, replica, folder):
        expected = 2 if facts["step"] < FATAL_STEP else 1
        assert facts["replicas"] == expected, "torchft dropped a live replica: raise --heartbeat-ms"
        record(folder, tp, worker, **facts)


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
            facts = {"numel": sum(p.numel() for p in model.parameters())}
            facts |= {"peak": memory and memory.take(), "across": trainer.membership.bytes_across}
            metrics = [result.loss, result.grad_norm]
            record(folder, tp, job.worker, result.step, metrics=metrics, **facts)


def torchrun(size: int, flags: str, mode: str, tp: str, folder: str) -> subprocess.Popen[bytes]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += f" --nproc-per-node {size} --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if mode == "memory":  # so that freed tensors leave the resident set
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    command += [__file__, mode, tp, folder]
    with Path(folder, "output").open("a") as output:
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output)


def run(mode: str, tp: str) -> dict[tuple[int, int], dict[str, Any]]:
    """Run the job, and return what each worker logged after each step."""
    degrees = Layout.of(tp).degrees
    launches = [(sum(degrees), f"--max-restarts {int(mode == 'restart')}", mode)]
    if mode == "torchft":  # one for each replica, and only the first lives to the end
        launches = [(size, rival_torchft.TORCHRUN, str(i)) for i, size in enumerate(degrees)]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = [stack.enter_context(torchrun(*each, tp, folder)) for each in launches]
        for job in jobs:
            stack.callback(job.terminate)
        if jobs[0].wait(timeout=600):
            sys.exit(Path(folder, "output").read_text())
        lines = map(json.loads, Path(folder, "log").read_text().splitlines())
        log = {(line["worker"], line["step"]): line for line in lines}
    for (_, step), line in log.items():
        torch.testing.assert_close(line["metrics"], one_process()[step], rtol=1e-4, atol=0)
    restarted, left = log[0, 1]["pid"] != log[0, STEPS]["pid"], sum(n == STEPS for _, n in log)
    lost = {"restart": 0, "torchft": degrees[1]}.get(mode, 1)
    expected = mode == "restart", sum(degrees) - lost
    assert (restarted, left) == expected, f"the {mode} run recovered in another way"
    return log


def kill_to_next_step(mode: str, tp: str) -> tuple[float, float]:
    """Return the seconds from the kill until all have ended the next step, and a usual step's."""
    log, steps = run(mode, tp), range(FATAL_STEP, STEPS + 1)
    ends = [max(line["time"] for line in log.values() if line["step"] == step) for step in steps]
    usual = median(later - earlier for earlier, later in pairwise(ends))
    total = ends[0] - log[victim_of(tp), FATAL_STEP - 1]["time"]
    print(f"{mode}: kill to next step {total:.2f} s, of which a step takes {usual:.2f} s")
    return total, usual


def beside(rival: str, tp: str, repeats: int) -> np.ndarray:
    """Run ours and the rival in turns, and return the times by kind, then by side, then by turn."""
    turns = [[kill_to_next_step(mode, tp) for mode in ("live", rival)] for _ in range(repeats)]
    return np.transpose(turns)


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


def main(
    *parts: Annotated[str, one_of(PARTS)],
    repeats: Count = 3,
    tp: Annotated[str, victim_of] = "4,4",
    heartbeat_ms: Count = rival_torchft.HEARTBEAT_TIMEOUT_MS,
) -> bool:
    parts, met = parts or PARTS, True
    if "torchft" in parts and not find_spec("torchft"):
        sys.exit("error: the torchft part needs `pip install '.[benchmarks]'`")
    if "torchft" in parts and len(set(Layout.of(tp).degrees)) > 1:
        sys.exit(f"error: the torchft part needs replicas of one size, not {tp}")
    if "restart" in parts:
        totals, usual = beside("restart", tp, repeats)
        live, restart = map(median, totals - usual)
        print(f"median stall: {live:.2f} s live, {restart:.2f} s by restart: {restart / live:.0f}x")
    if "torchft" in parts:
        with rival_torchft.lighthouse(heartbeat_ms):
            totals, _ = beside("torchft", tp, repeats)
        title = f"At {tp} on CPU, beside torchft with a heartbeat timeout of {heartbeat_ms} ms"
        row = Row("kill to next step; only we keep the replica", *totals.tolist(), at_most=1)
        met &= publish("recovery", title, [row])
    if "memory" in parts:
        met &= memory_is_bounded(tp)
    return met


if __name__ == "__main__":
    if "RANK" not in os.environ:
        launch(main)
    elif sys.argv[1].isdigit():
        torchft_worker(int(sys.argv[1]), *sys.argv[2:])
    else:
        worker(*sys.argv[1:])
