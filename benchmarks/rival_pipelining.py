"""A Llama under PyTorch's own `pipelining` with 1F1B, and DTensor within each stage.

As in `rival_dtensor`, the clipping and the optimizer work on plain local tensors. One all-reduce
gives all ranks the loss and the norm, and no logits are gathered or kept.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rival_dtensor import local, shard, take_gradient
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

import ntp_ext


class Layers(nn.Module):
    """Runs some of a Llama's layers, with its embedding or its last norm if they are next to it."""

    def __init__(self, llama: Any, start: int, stop: int) -> None:
        super().__init__()
        if start:
            llama.embed_tokens = None
        if stop < len(llama.layers):
            llama.norm = nn.Identity()
        llama.layers = llama.layers[start:stop]
        self.llama, self._input = llama, "inputs_embeds" if start else "input_ids"

    def forward(self, input: Tensor) -> Tensor:
        return self.llama(**{self._input: input}, use_cache=False).last_hidden_state


class PipeliningTrainer:
    """Trains with AdamW and a global norm clipped to 1. It takes only its place from `job`."""

    def __init__(self, model: Any, job: ntp_ext.Job, micro_batches: int, **adamw: Any) -> None:
        shape = job.stages, job.degree
        mesh = init_device_mesh(job.device.type, shape, mesh_dim_names=("pp", "tp"))
        shard(model.to(job.device), mesh["tp"])
        layers = Layers(model.model, *job.slot.chunks[0])
        # The output layer is part of the loss, as not all releases let a stage give a DTensor.
        self._head = model.lm_head if job.is_last_stage else nn.Identity()
        self._job, self._micro_batches = job, micro_batches
        stage = PipelineStage(layers, job.stage, job.stages, job.device, group=mesh.get_group("pp"))
        self._schedule = Schedule1F1B(stage, micro_batches, self._loss, scale_grads=False)
        self._weights = {p: local(p) for p in (*layers.parameters(), *self._head.parameters())}
        self._optimizer = torch.optim.AdamW(self._weights.values(), **adamw)
        # How many ranks count each parameter's gradient.
        copies = [1 if isinstance(each, DTensor) else job.degree for each in self._weights]
        self._copies = torch.tensor(copies, device=job.device)

    def step(self, tokens: Tensor) -> tuple[float, float]:
        """Train on a global batch, and return the loss and the gradient's norm."""
        job, losses = self._job, list[Tensor]()
        tokens = tokens.to(job.device)
        inputs, targets = [tokens] * (job.stage == 0), F.pad(tokens[:, 1:], (0, 1), value=-100)
        with loss_parallel():
            self._schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        for parameter, weight in self._weights.items():
            weight.grad = take_gradient(parameter)
        gradients = [weight.grad for weight in self._weights.values()]
        squares = (torch.stack(torch._foreach_norm(gradients)).square() / self._copies).sum()
        own = sum(map(local, losses), torch.zeros_like(squares)) / job.degree
        dist.all_reduce(totals := torch.stack([own, squares]))
        loss, square = totals.tolist()
        if (norm := square**0.5) > 1:
            torch._foreach_mul_(gradients, 1 / (norm + 1e-6))
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss, norm

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._head(hidden).flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten()) / self._micro_batches
