"""What the sync and a step would cost a GPU, as far as that can be counted without one.

Kernel reads come from the plans for Llama-3-8B. The rest runs on real ranks over the stand-in NCCL,
with a Llama-3-8B whose widths and buckets are scaled down alike. The hidden share is simulated: the
stand-in's log is replayed in NCCL's launch order, with a backward pass of twice the sync's time.
"""

import sys
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from harness import Count, Degrees, Row, launch, publish
from host_syncs import syncs_in_a_step
from launch_order import hidden_share, log_backward
from oracle import tiny_model
from planning import plan
from ranks import Ranks
from stand_in import NEW, OLD, build_library

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Layout, schedule_rounds
from ntp_ext.reshard.scheduler import BUCKET_BYTES

SCALE = 32  # of each width


def kernel_reads(tp: str, at_most: float | None = None, pack: bool = False) -> Row:
    """Count the kernels' reads, for the rank of the first replica that reads the most."""
    plans = [plan("8B", Layout.of(tp), rank) for rank in Layout.of(tp).ranks(0)]
    pairs = [
        (schedule_rounds(p, pack=pack).numel_read, sum(b.numel for b in p.buckets)) for p in plans
    ]
    read, held = max(pairs, key=lambda pair: pair[0] / pair[1])
    name = f"{tp}: kernels' reads{' on NCCL 2.28' * pack}, beside the gradient"
    return Row(name, [read], [held], "", at_most=at_most)


def small_llama(job: ntp_ext.Job, layers: int, **modes: bool) -> Any:
    widths = {"hidden": 4096, "ffn": 14336, "vocab": 128256, "dim": 128}
    shape = {name: width // SCALE for name, width in widths.items()}
    model = tiny_model(q=32, kv=8, layers=layers, **shape)
    return ntp_ext.parallelize(model, job, ffn_block=64 // SCALE, **modes)


def logs(job: ntp_ext.Job, path: str, layers: int, sequence_parallel: bool, paced: bool) -> Any:
    model = small_llama(job, layers, sequence_parallel=sequence_parallel)
    return log_backward(job, path, model, {"bucket_bytes": BUCKET_BYTES // SCALE**2}, paced)


def calls(job: ntp_ext.Job, layers: int) -> tuple[int, int, int]:
    """Count a step's releases, its calls into the core, and the core's calls back into Python."""
    model = small_llama(job, layers)
    scheduler = ntp_ext.ReshardScheduler(model, job, bucket_bytes=BUCKET_BYTES // SCALE**2)
    executor, tokens = scheduler._executor, torch.zeros(1, 8, dtype=torch.int64)
    core, inner = executor._native._core, []

    def run(*arguments: int) -> None:
        sys.setprofile(lambda _, event, __: inner.append(event == "call"))
        core.run(*arguments)
        sys.setprofile(None)

    executor._native._core = spy = mock.Mock(**{"run.side_effect": run})
    with mock.patch.object(executor, "release", wraps=executor.release) as release:
        model(tokens, labels=tokens).loss.backward()
        assert 0 < scheduler.finish().grad_norm < float("inf"), "the gradient is not finite"
    releases = len({call.args for call in release.call_args_list} - {(0,)})
    return releases, spy.run.call_count, sum(inner)


def rows_for(tp: str, layers: int) -> list[Row]:
    layout = Layout.of(tp)
    rows = [kernel_reads("8,8,8,7", 1.5), kernel_reads("8,8", 1)]
    rows.append(kernel_reads("8,8,8,7", pack=True))
    with TemporaryDirectory() as folder:
        path = build_library(folder)
        old, new = (Ranks(nccl_path=path, nccl_version=version) for version in (OLD, NEW))
        releases, *made = new("2,1", calls, layers)[0]
        rows.append(Row("Python calls, beside releases", [sum(made)], [releases], "", at_most=1))
        for micro_batches in 1, 4:
            syncs = max(new("2,1", syncs_in_a_step, micro_batches))
            name = f"host syncs in a step of {micro_batches} micro-batches"
            rows.append(Row(name, [syncs], [1], "", at_most=4))

        def replayed(ranks: Ranks, name: str, split: bool, paced: bool = True) -> float:
            logged = ranks(tp, logs, path, layers, split, paced, timeout=900)
            hidden, whole = hidden_share(logged, layout)
            target = 0.85 if paced else None
            rows.append(Row(f"{tp}: hidden, {name}", [hidden], [whole], "B", at_least=target))
            return whole

        grouped = replayed(new, "NCCL 2.29.7", split=False)
        replayed(new, "sequence parallel", split=True)
        replayed(new, "with no pacing", split=False, paced=False)
        apart = replayed(old, "NCCL 2.28", split=False)
        replayed(old, "NCCL 2.28, sequence parallel", split=True)
    return [*rows, Row(f"{tp}: sync on NCCL 2.28, beside 2.29.7", [apart], [grouped], "B")]


def main(tp: Degrees = "8,8,8,7", *, layers: Count = 32) -> bool:
    with fork_server(["torch", "oracle"]):
        rows = rows_for(tp, layers)
    return publish("host", "Costs on a GPU, counted and simulated on the host", rows)


if __name__ == "__main__":
    launch(main)
