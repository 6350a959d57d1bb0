"""Each rank's peak memory while it loads, trains and exports, beside its fair share.

python benchmarks/memory.py [LAYOUT [SIZE...]] [--copies K] [--weight-dtype bf16]

Two Llamas ten times apart are saved in bf16 shards and trained with AdamW on a few tokens, so that
activations hardly count. On CPU the value is the kernel's peak of resident memory, mapped files
included, above that of a worker that has just trained and exported a tiny model. The target is
that loading takes no more than the share and one full tensor. With a sharded optimizer, what a
rank holds between steps, but for the sync's scratch, is to be within 10% of its share too.
"""

import gc
import os
import re
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
from harness import Count, Degrees, launch, one_of
from oracle import assert_same_update, make_optimizer, train_whole
from ranks import Ranks
from transformers import AutoConfig, AutoModelForCausalLM

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Layout
from ntp_ext.plan.profile import state_width

SIZES = {"tiny": (96, 1, 96), "small": (576, 5, 16_000), "large": (1536, 9, 32_000)}
PHASES = "load", "train", "export", "state"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOKENS = torch.arange(32).view(4, 8)
DATA, LR, MAX_NORM = [{"input_ids": TOKENS, "labels": TOKENS}] * 2, 1e-3, 1.0


def save(folder: Path, hidden: int, layers: int, vocabulary: int) -> tuple[int, int]:
    """Save a Llama, and return its parameter count and that of its largest tensor."""
    config = AutoConfig.for_model(
        "llama", hidden_size=hidden, intermediate_size=8 * hidden // 3, num_hidden_layers=layers,
        num_attention_heads=12, vocab_size=vocabulary,
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="100MB")
    return model.num_parameters(), max(parameter.numel() for parameter in model.parameters())


def peak(device: torch.device) -> int:
    """Return the peak memory since the last call."""
    if device.type == "cuda":
        highest = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return highest
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(match[1])


def held() -> int:
    """Count the bytes of all tensors that are alive."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def work(job: ntp_ext.Job, folder: Path, size: str, copies: int, dtype: torch.dtype) -> list[int]:
    options = {"optimizer_copies": copies or None, "weight_dtype": dtype, "compute_dtype": dtype}
    for name in "tiny", size:
        peak(job.device)
        before, peaks = peak(job.device), []
        model = ntp_ext.from_pretrained(folder / name, job)
        peaks.append(peak(job.device))
        optimizer = make_optimizer("adamw", model, LR)
        trainer = ntp_ext.Trainer(model, optimizer, job, max_grad_norm=MAX_NORM, **options)
        for batch in DATA:
            trainer.step(batch)
        peaks.append(peak(job.device))
        model.save_pretrained(folder / "out")
        peaks.append(peak(job.device))
    scratch = vars(model)["_reshard_scheduler"].scratch_bytes
    return [*(each - before for each in peaks), held() - scratch]


def check_export(source: Path, export: Path) -> None:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    train_whole(model := load(source), DATA, "adamw", MAX_NORM, lr=LR)
    assert_same_update(load(export).state_dict(), model.state_dict(), load(source).state_dict())


def main(
    tp: Degrees = "4,3",
    *sizes: Annotated[str, one_of(SIZES)],
    copies: Count = 0,
    weight_dtype: Annotated[str, one_of(DTYPES)] = "fp32",
) -> bool:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors go back to the kernel
    layout, ranks, met = Layout.of(tp), Ranks("auto"), True
    width = state_width("adamw", len(layout.stages), copies, weight_dtype)
    with TemporaryDirectory() as name, fork_server(["torch"]):
        folder, sizes = Path(name), sizes or ("small", "large")
        counts = {size: save(folder / size, *SIZES[size]) for size in {"tiny", *sizes}}
        for size in sizes:
            total, largest = counts[size]
            peaks = ranks(tp, work, folder, size, copies, DTYPES[weight_dtype], timeout=600)
            if weight_dtype == "fp32":  # two steps' update is below bf16's resolution
                check_export(folder / size, folder / "out")
            print(f"{total / 1e6:.0f}M parameters; the largest tensor has {4 * largest >> 20} MiB")
            for replica, degree in enumerate(layout.degrees):
                for index, phase in enumerate(PHASES):
                    most = max(peaks[rank][index] for rank in layout.ranks(replica))
                    fair = int((4 if phase == "load" else width) * total / degree)
                    print(
                        f"  degree {degree}, {phase}: {most >> 20} MiB; share {fair >> 20} MiB, "
                        f"{most / fair:.2f}x; with one tensor {most / (fair + 4 * largest):.2f}x"
                    )
                    if phase == "load":
                        met &= most <= fair + 4 * largest
                    elif phase == "state" and copies:
                        met &= most <= 1.1 * fair
    print(f"the targets are {'met' if met else 'missed'}")
    return met


if __name__ == "__main__":
    launch(main)
