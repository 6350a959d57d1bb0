"""How far `ntp-ext train` ends from plain transformers in one process, on real weights and text.

python benchmarks/parity.py [MODEL [LAYOUT]]

A worker is killed in the second step. There is no target, but losses, norms and updates must agree
as closely as in the tests.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import Degrees, launch, train_through_a_kill
from oracle import assert_same_update
from transformers import AutoModelForCausalLM, AutoTokenizer

from ntp_ext.cli.training import demo

STEPS, BATCH, LENGTH, LR = 3, 7, 64, 0.05


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tp: Degrees = "4,4") -> bool:
    text = demo.text()[:20_000]
    flags = f"--steps {STEPS} --global-batch {BATCH} --seq-len {LENGTH} --lr {LR} --tp {tp}"
    flags += " --optimizer sgd --max-grad-norm 1 --dtype fp32 --no-shuffle --inject-failure 2"
    with TemporaryDirectory() as folder:
        logged = train_through_a_kill(name, text, flags, folder)
        sharded = AutoModelForCausalLM.from_pretrained(Path(folder, "run/model")).state_dict()

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    start = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    for batch, ours in zip(
        tokens[: STEPS * BATCH * LENGTH].view(STEPS, BATCH, -1), logged, strict=True
    ):
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {ours['step']}: loss {ours['loss']:.6f} against {loss.item():.6f}, "
            f"gradient norm {ours['grad_norm']:.6f} against {norm.item():.6f}"
        )
        metrics = [ours["loss"], ours["grad_norm"]], [loss.item(), norm.item()]
        torch.testing.assert_close(*metrics, rtol=1e-4, atol=0)
    errors = {
        key: ((sharded[key] - whole).norm() / (whole - start[key]).norm()).item()
        for key, whole in model.state_dict().items()
    }
    worst = max(errors, key=errors.__getitem__)
    print(f"largest error of a tensor's update: {errors[worst]:.1e} of it, in {worst}")
    assert_same_update(sharded, model.state_dict(), start)
    return True


if __name__ == "__main__":
    launch(main)
