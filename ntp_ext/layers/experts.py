"""A mixture of experts, each of them whole on one rank of the replica."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.ops import SEQUENCE, autocast, gather_from_shards, sequence_parts, split_to_shards
from ntp_ext.comm.routing import combine, dispatch, routing_table, sort_choices
from ntp_ext.layers.dropout import uniform_noise
from ntp_ext.layers.grouped import grouped_product
from ntp_ext.layers.sharded import ShardedModule, axes_of, mark_partial
from ntp_ext.plan import Axis, TensorSpec

Activation = Callable[[Tensor], Tensor]


class ParallelExperts(ShardedModule):
    """Runs gated MLPs on tokens that a router has assigned. Each rank brings its own tokens.

    Its weights are `[experts, out, in]`, with the gate before the up projection.

    Attributes:
        load: The rows that this rank's experts have taken, on the host. A Trainer resets it.
        usage: The share of all tokens that one expert gets, for the plan of the batch shares.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        experts: int | Axis,
        job: Job,
        *,
        activation: Activation = F.silu,
    ) -> None:
        super().__init__(job)
        (self.axis,) = axes_of(experts)
        if self.axis.block > 1 or self.axis.readers > 1:
            raise ValueError(f"experts are shared out one by one, and not as in {self.axis}")
        self.activation = activation
        self.load = torch.zeros((), dtype=torch.int64, device="cpu")
        self.usage = 1 / self.axis.size
        for name, (outputs, inputs) in {
            "gate_up_proj": (2 * ffn_size, hidden_size),
            "down_proj": (hidden_size, ffn_size),
        }.items():
            shape, bound = (self.axis.size, outputs, inputs), inputs**-0.5  # as nn.Linear's
            self._take(
                name, torch.empty(shape).uniform_(-bound, bound), TensorSpec(shape, (self.axis,))
            )
        self.reshard()

    def reshard(self) -> None:
        self._marks = self.axis.marks(self.job.degree)

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Run `tokens`, `[count, hidden]`, through their `choices` with `weights`, `[count, k]`."""
        job, marks, choices = self.job, self._marks, choices.long()
        places, counts = sort_choices(choices, marks[-1])
        table = routing_table(counts, job.handle, job.degree)
        sizes = table[:, marks[job.shard] : marks[job.shard + 1]].sum(0)
        self.load = self.load + sizes.sum()

        kind = tokens.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tokens.dtype
        route = choices, places, table, job.handle, marks
        rows = self.transform(dispatch(tokens, dtype, None, *route), sizes)
        keep = torch.is_grad_enabled() and weights.requires_grad
        return combine(rows, weights.expand_as(choices), tokens.dtype, keep, *route)[0]

    def transform(self, rows: Tensor, sizes: Tensor) -> Tensor:
        """Run this rank's experts on their rows, of which each has the next `sizes[expert]`."""
        dtype = rows.dtype
        gate, up = grouped_product(rows, self.gate_up_proj.to(dtype).mT, sizes).chunk(2, dim=-1)
        inner = (self.activation(gate) * up).to(dtype)
        return grouped_product(inner, self.down_proj.to(dtype).mT, sizes)

    def extra_repr(self) -> str:
        return f"{len(self.down_proj)} of {self.axis.size} experts"


class MixtureOfExperts(nn.Module):
    """Routes each token of `[batch, sequence, hidden]` through its `top_k` experts.

    The ranks of a replica share out the sequence. No token is dropped.

    Args:
        normalize: Scale a token's weights to add up to 1.
        jitter: In training, multiply the input by noise of up to this much.
        balancing: The coefficient of the loss that evens out the experts' loads. A Trainer adds
            that loss; in a loop of your own, see `balancing_loss`.

    Attributes:
        routing: With `balancing`, the last call's probabilities and choices for this rank's tokens.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        experts: int | Axis,
        job: Job,
        *,
        top_k: int = 2,
        normalize: bool = True,
        activation: Activation = F.silu,
        jitter: float = 0.0,
        balancing: float = 0.0,
    ) -> None:
        super().__init__()
        (axis,) = axes_of(experts)
        if not 1 <= top_k <= axis.size:
            raise ValueError(f"top_k must be from 1 to the {axis.size} experts, not {top_k}")
        self.job = job
        self.top_k = top_k
        self.normalize = normalize
        self.jitter = jitter
        self.balancing = balancing
        self.defers_balancing = False  # while a Trainer adds that loss, so the model must not
        self.routing: tuple[Tensor, Tensor] | None = None
        self.gate = mark_partial(nn.Linear(hidden_size, axis.size, bias=False))
        self.experts = ParallelExperts(hidden_size, ffn_size, axis, job, activation=activation)
        self.experts.usage *= top_k

    def forward(self, input: Tensor) -> Tensor:
        job, is_whole = self.job, self.job.current_pass.sequence is None
        if self.defers_balancing and self.routing is not None:
            raise ValueError("a layer with a balancing loss must run only once in a Trainer's pass")
        if self.jitter and self.training:
            input = input * (1 + self.jitter * (2 * uniform_noise(input.detach(), job.handle) - 1))
        input = autocast(input)
        if is_whole:
            parts = sequence_parts(job, input.shape[SEQUENCE])
            input = split_to_shards(input, parts, job, SEQUENCE)
        probabilities = self.gate(input).float().softmax(-1)
        weights, choices = probabilities.topk(self.top_k, dim=-1)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if self.balancing:
            self.routing = probabilities, choices
        output = self.experts(*(each.flatten(0, 1) for each in (input, choices, weights)))
        output = output.view(input.shape)
        return gather_from_shards(output, parts, job, SEQUENCE) if is_whole else output

    def masks_drawn(self) -> int:
        return bool(self.jitter)

    def forget(self) -> None:
        """Drop the routing of a recomputation or a failed pass, which keeps activations alive."""
        self.routing = None
