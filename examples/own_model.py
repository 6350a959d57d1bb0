"""A model built from the layers and trained in a plain loop. It learns to count in threes.

torchrun --nproc-per-node 7 examples/own_model.py 4,3    # or with stages, 2/2,2/1
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ntp_ext
from ntp_ext import Axis, ColumnParallelLinear, Heads, Job, RowParallelLinear

VOCABULARY, HIDDEN, LENGTH, GLOBAL_BATCH = 101, 48, 16, 14


class Block(nn.Module):
    def __init__(self, index: int, job: Job) -> None:
        super().__init__()
        ffn = Axis(100, rotation=index)  # nothing has to divide by the degree
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.attention = ntp_ext.ParallelAttention(HIDDEN, Heads(6, 2, 8, rotation=index), job)
        self.gate_up = ColumnParallelLinear(HIDDEN, [ffn, ffn], job)
        self.down = RowParallelLinear(ffn, HIDDEN, job)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        gate, up = self.gate_up.split(self.gate_up(self.mlp_norm(x)))
        return x + self.down(F.silu(gate) * up)


with ntp_ext.init(sys.argv[1]) as job:
    torch.manual_seed(0)  # the same weights and batches on every rank
    blocks = [Block(index, job) for index in range(2)]
    model = nn.Sequential(
        ntp_ext.VocabParallelEmbedding(VOCABULARY, HIDDEN, job),
        *blocks,
        ColumnParallelLinear(HIDDEN, VOCABULARY, job),
    ).to(job.device)
    ntp_ext.cut_into_stages(model, blocks, job)  # if the layout has any
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = ntp_ext.ReshardScheduler(model, job)

    def loss_of(rows: Tensor) -> Tensor:
        logits = model(rows[:, :-1])
        loss = ntp_ext.vocab_parallel_cross_entropy(
            logits, rows[:, 1:], VOCABULARY, job, reduction="sum"
        )
        return loss / (GLOBAL_BATCH * LENGTH)

    for step in range(1, 41):
        batch = (
            torch.randint(VOCABULARY, (GLOBAL_BATCH, 1)) + 3 * torch.arange(LENGTH + 1)
        ) % VOCABULARY
        mine = batch[job.share(GLOBAL_BATCH)].to(job.device)
        losses = ntp_ext.forward_backward(loss_of, mine.split(4), job, scheduler)
        result = scheduler.finish(sum(losses), max_grad_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            print(f"step {step} loss {result.loss:.4f} grad_norm {result.grad_norm:.4f}")
