"""Loss curves in bf16: plain transformers in one process, and `4,4` with a kill on the way.

python benchmarks/curves.py PICTURE [STEPS [SAMPLES [LENGTH]]] [--model MODEL] [--tp LAYOUT]

The defaults are small, as a CPU without bf16 units takes half a minute for a step even so.
There is no target, but the losses must agree to the precision of bf16.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import matplotlib.pyplot as plt
import torch
from harness import Count, Degrees, launch, train_through_a_kill
from transformers import AutoModelForCausalLM, AutoTokenizer

from ntp_ext.cli.training import demo

MODEL, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4


def sharded(
    name: str, text: str, steps: int, samples: int, length: int, tp: str, kill: int
) -> list[float]:
    flags = f"--tp {tp} --dtype bf16 --lr {LR} --no-shuffle --inject-failure {kill}"
    flags += f" --steps {steps} --global-batch {samples} --seq-len {length} --checkpoint-every 0"
    with TemporaryDirectory() as folder:
        return [step["loss"] for step in train_through_a_kill(name, text, flags, folder)]


def unsharded(name: str, text: str, steps: int, samples: int, length: int) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=LR), []
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text)["input_ids"], device=device)
    for batch in tokens[: steps * samples * length].view(steps, samples, length):
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def in_a_folder(picture: Path) -> None:
    if not picture.parent.is_dir():
        raise ValueError(f"there is no folder {picture.parent}")


def main(
    picture: Annotated[Path, in_a_folder],
    steps: Count = 14,
    samples: Count = 4,
    length: Count = 32,
    *,
    model: str = MODEL,
    tp: Degrees = "4,4",
) -> bool:
    text, kill = demo.text()[: 8 * steps * samples * length], max(steps // 2, 1)
    ours = sharded(model, text, steps, samples, length, tp, kill)
    theirs = unsharded(model, text, steps, samples, length)
    gap = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    print(f"{ours}\n{theirs}\nthe losses are at most {gap:.2%} apart")

    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    numbers = range(1, steps + 1)
    axes.plot(numbers, theirs, color="0.7", linewidth=5, label="transformers, one process")
    axes.plot(numbers, ours, "o-", color="C0", markersize=4, label=f"ntp_ext, starting at {tp}")
    axes.axvline(kill - 0.5, color="C3", linestyle=":", label="a worker is killed")
    axes.set(xlabel="step", ylabel="loss", title=f"{Path(model).name} fine-tuned in bf16")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)
    torch.testing.assert_close(ours, theirs, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    return True


if __name__ == "__main__":
    launch(main)
