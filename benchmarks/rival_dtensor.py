"""A Llama under PyTorch's own tensor parallelism, with a bucketed all-reduce behind backward.

Only forward and backward go through DTensor. The sync, the clipping and the optimizer work on plain
local tensors, which spares them its dispatch.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from ntp_ext.plan import Layout

BUCKET_BYTES = 25 << 20  # as DistributedDataParallel's
PLAN = {
    "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
    "lm_head": ColwiseParallel(use_local_output=False),
    **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}


def shard(model: Any, mesh: DeviceMesh) -> Any:
    def replicate(_: object, __: object, output: Tensor) -> DTensor:
        return DTensor.from_local(output, mesh, [Replicate()], run_check=False)

    for layer in model.model.layers:
        # As in torchtitan: one all-reduce of an input's gradient, not one for each projection.
        for norm in layer.input_layernorm, layer.post_attention_layernorm:
            norm.register_forward_hook(replicate)
    return parallelize_module(model, mesh, PLAN)


class DTensorTrainer:
    """Trains with AdamW and a global norm clipped to 1, on torch.distributed's default group."""

    def __init__(self, model: Any, layout: Layout, device: torch.device, **adamw: Any) -> None:
        shape = len(layout.degrees), layout.degrees[0]
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        self._dp, self._tp, self._device = mesh["dp"], mesh["tp"], device
        self._model = shard(model.to(device), self._tp)

        groups: list[list[Tensor]] = [[]]
        for parameter in reversed(list(model.parameters())):
            if sum(local(each).nbytes for each in groups[-1]) >= BUCKET_BYTES:
                groups.append([])
            groups[-1].append(parameter)
        self._buckets, self._missing, self._works = [], [], []
        self._sizes, self._sharded, self._whole, weights = list(map(len, groups)), [], [], []
        for index, group in enumerate(groups):
            counts = [local(parameter).numel() for parameter in group]
            self._buckets.append(torch.empty(sum(counts), device=device))
            for parameter, view in zip(group, self._buckets[-1].split(counts), strict=True):
                weights.append(weight := local(parameter))
                weight.grad = view.view_as(weight)
                (self._sharded if isinstance(parameter, DTensor) else self._whole).append(view)
                parameter.register_post_accumulate_grad_hook(partial(self._ready, index, weight))
        self._optimizer = torch.optim.AdamW(weights, **adamw)

    def step(self, tokens: Tensor) -> tuple[float, float]:
        """Train on a global batch, and return the loss and the gradient's norm."""
        own = tokens.chunk(self._dp.size())[self._dp.get_local_rank()].to(self._device)
        self._missing = list(self._sizes)
        with loss_parallel():
            logits = self._model(own, use_cache=False).logits
            targets = F.pad(own[:, 1:], (0, 1), value=-100).flatten()
            loss = F.cross_entropy(logits.flatten(0, 1), targets) / self._dp.size()
            loss.backward()
        total = local(loss).clone()
        dist.all_reduce(total, group=self._dp.get_group())
        while self._works:
            self._works.pop().wait()
        squares, whole = (
            torch.stack(torch._foreach_norm(views)).square().sum()
            for views in (self._sharded, self._whole)
        )
        dist.all_reduce(squares, group=self._tp.get_group())
        if (norm := (squares + whole).sqrt().item()) > 1:
            torch._foreach_mul_(self._buckets, 1 / (norm + 1e-6))
        self._optimizer.step()
        return total.item(), norm

    def _ready(self, bucket: int, weight: Tensor, parameter: Tensor) -> None:
        weight.grad.copy_(take_gradient(parameter))
        self._missing[bucket] -= 1
        if not self._missing[bucket]:
            group = self._dp.get_group()
            self._works.append(dist.all_reduce(self._buckets[bucket], group=group, async_op=True))


def take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    if isinstance(gradient, DTensor):  # the embedding's comes whole
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)


def local(tensor: Tensor) -> Tensor:
    return (tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor).detach()
