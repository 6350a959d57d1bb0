"""Megatron Core's GPT model at any degrees, through a failure. It learns to count in threes.

    torchrun --nproc-per-node 5 examples/megatron_gpt.py 3,2 OUT 200

OUT/model.pt is for a stock GPTModel.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

import ntp_ext
from ntp_ext.integrations.megatron import NonuniformGPTModel

VOCABULARY, LENGTH, GLOBAL_BATCH = 101, 16, 10
CONFIG = TransformerConfig(
    num_layers=2,
    hidden_size=64,
    ffn_hidden_size=100,
    num_attention_heads=8,
    num_query_groups=2,
    normalization="RMSNorm",
    gated_linear_unit=True,
    activation_func=F.silu,
    add_bias_linear=False,
)


def batch_at(index: int) -> dict[str, Tensor]:
    """Give a step's global batch, as Megatron's datasets do: the labels are shifted already."""
    generator = torch.Generator().manual_seed(index)
    starts = torch.randint(VOCABULARY, (GLOBAL_BATCH, 1), generator=generator)
    text = (starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY
    return {
        "tokens": text[:, :-1],
        "labels": text[:, 1:],
        "position_ids": torch.arange(LENGTH).repeat(GLOBAL_BATCH, 1),
        "loss_mask": torch.ones(GLOBAL_BATCH, LENGTH),
    }


def summed_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return (losses * batch["loss_mask"]).sum()


def count_targets(batch: dict[str, Tensor]) -> int:
    return int(batch["loss_mask"].sum())


def train(job: ntp_ext.Job, out: Path, steps: int) -> None:
    torch.manual_seed(0)  # the same weights on every rank
    # Megatron keeps its rotary tables on a GPU.
    positions = "rope" if job.device.type == "cuda" else "learned_absolute"
    model = NonuniformGPTModel(CONFIG, job, VOCABULARY, LENGTH, position_embedding_type=positions)
    trainer = ntp_ext.Trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        job,
        max_grad_norm=1.0,
        loss_fn=summed_loss,
        count_fn=count_targets,
        checkpoints=ntp_ext.Checkpoints(out / "checkpoints", every=100),
    )
    for result in trainer.run(lambda start: map(batch_at, range(start, steps))):
        if job.rank == 0 and result.step % 10 == 0:
            print(f"step {result.step} at {job.layout}: loss {result.loss:.4f}", flush=True)
    weights = job.retry(model.stock_state_dict)
    if job.rank == 0:
        torch.save(weights, out / "model.pt")


if __name__ == "__main__":
    tp, out, steps = sys.argv[1:]
    with ntp_ext.init(tp) as job:
        train(job, Path(out), int(steps))
