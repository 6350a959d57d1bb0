"""A rank's memory and the time to resume, at ten times the data.

python benchmarks/data_size.py [--mib N] [--rounds N]

`ntp-ext train` tokenizes JSON Lines of `mib` MiB, and of a tenth of that, and trains a tiny Llama
on each, shuffled and packed. It is then resumed for one more step, in turns. The time is that of
the whole command, and the memory is the peak of its largest worker. Every step's loss must be that
of one process on the rows that come next.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from harness import MIB, Count, Row, launch, publish
from oracle import IGNORED, tiny_model, train_whole
from torch.nn.utils.rnn import pad_sequence

VOCAB, BATCH, FIRST_STEPS = 5000, 8, 2
DISTINCT = 997  # rows, which a file repeats
FLAGS = f"--model start --tp 1,1 --global-batch {BATCH} --pack --seq-len 512 --device cpu"
FLAGS += " --optimizer sgd --lr 0.1 --max-grad-norm 0.5"


def write_rows(path: Path, size: int, rows: list[list[int]]) -> int:
    """Write at least `size` bytes, and count the rows."""
    lines, count = [json.dumps({"input_ids": row}).encode() + b"\n" for row in rows], 0
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(lines[count % DISTINCT])
            count += 1
    return count


def events(out: Path, kind: str) -> list[dict[str, Any]]:
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def train(folder: Path, name: str, flags: str) -> tuple[float, float]:
    """Run the command, and give its seconds and its largest worker's peak in MiB."""
    command = [sys.executable, "-m", "ntp_ext", "train", "--out", name, *flags.split()]
    environment = os.environ | {"NTP_EXT_CACHE": str(folder / "cache")}
    began, peaks = time.perf_counter(), {}
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for child in process.children(recursive=True):
                status = Path(f"/proc/{child.pid}/status").read_text()
                peaks[child.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.05)
    seconds = time.perf_counter() - began
    assert process.returncode == 0, f"{command} failed"
    workers = (pid for group in events(folder / name, "layout")[-1]["pids"] for pid in group)
    return seconds, max(peaks.get(pid, 0) for pid in workers)


def check(out: Path, count: int, rows: list[list[int]], steps: int) -> None:
    order, data = np.random.default_rng([0, 0]).permutation(count) % DISTINCT, []
    for chosen in order[: steps * BATCH].reshape(steps, BATCH):
        labels = pad_sequence([torch.tensor(rows[row]) for row in chosen], True, IGNORED)
        data.append({"input_ids": labels.clamp(min=0), "labels": labels})
    losses = [step["loss"] for step in events(out, "step")]
    torch.testing.assert_close(
        losses, train_whole(tiny_model(vocab=VOCAB), data)[::2], rtol=1e-4, atol=0
    )


def main(*, mib: Count = 1100, rounds: Count = 3) -> bool:
    random = np.random.default_rng(0)
    rows = [random.integers(VOCAB, size=n).tolist() for n in random.integers(16, 400, DISTINCT)]
    sizes = {"large": mib * MIB, "small": mib * MIB // 10}
    with TemporaryDirectory() as scratch:
        folder, counts = Path(scratch), {}
        tiny_model(vocab=VOCAB).save_pretrained(folder / "start")
        for name, size in sizes.items():
            counts[name] = write_rows(folder / f"{name}.jsonl", size, rows)
            seconds, _ = train(folder, name, f"{FLAGS} --data {name}.jsonl --steps {FIRST_STEPS}")
            print(
                f"{size / MIB:,.0f} MiB, {counts[name]:,} rows: {seconds:.0f} s for the first run"
            )
        steps = range(FIRST_STEPS + 1, FIRST_STEPS + rounds + 1)
        resumes = [[train(folder, name, f"--resume --steps {n}") for name in sizes] for n in steps]
        for name, count in counts.items():
            check(folder / name, count, rows, steps[-1])
    seconds, peaks = np.transpose(resumes).tolist()
    return publish(
        "data_size",
        "Ten times the data, over a tenth of it",
        [
            Row("the time to resume", *seconds, at_most=1.1),
            Row("a rank's peak memory", *peaks, "MiB", at_most=1.1),
        ],
    )


if __name__ == "__main__":
    launch(main)
