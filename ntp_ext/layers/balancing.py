"""The loss that evens out experts' loads, as transformers defines it over all layers together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ntp_ext.comm.operators import all_reduce
from ntp_ext.comm.ops import sequence_parts
from ntp_ext.layers.experts import MixtureOfExperts


class Routing(NamedTuple):
    """Holds each expert's picks and probability, summed over a replica's tokens and all layers."""

    picks: Tensor
    probability: Tensor


def balancing_loss(model: nn.Module, attention_mask: Tensor | None = None) -> Tensor:
    """Return the last forward pass's balancing loss, without its coefficient.

    All ranks of a replica call this.
    """
    layers = balanced_layers(model)
    routing = take_routing(layers, attention_mask)
    return loss_term(routing.probability, routing.picks, layers[0].top_k)


def balanced_layers(model: nn.Module) -> list[MixtureOfExperts]:
    layers = [m for m in model.modules() if isinstance(m, MixtureOfExperts) and m.balancing]
    if len({(m.balancing, m.top_k, m.experts.axis.size) for m in layers}) > 1:
        raise ValueError("layers with a balancing loss must agree on it, top_k and their experts")
    return layers


def take_routing(layers: Sequence[MixtureOfExperts], mask: Tensor | None) -> Routing:
    if not layers or not all(layer.routing for layer in layers):
        raise ValueError("a balancing loss needs a forward pass through all layers that have one")
    if mask is not None and mask.dim() != 2:
        raise ValueError("a balancing loss needs an attention_mask of [samples, length], or none")
    job, sums = layers[0].job, []
    for layer in layers:
        assert layer.routing
        (probabilities, choices), layer.routing = layer.routing, None
        if (
            torch.is_grad_enabled()
            and layer.gate.weight.requires_grad > probabilities.requires_grad
        ):
            raise ValueError("reentrant checkpointing hides a balancing loss: use recompute=True")
        both = torch.stack([torch.zeros_like(probabilities).scatter(-1, choices, 1), probabilities])
        if mask is not None:
            own = mask.split(sequence_parts(job, mask.shape[1]), dim=1)[job.shard]
            both = both * own.to(both).unsqueeze(-1)
        sums.append(both.sum((1, 2)))
    picks, probability = all_reduce(torch.stack(sums).sum(0), job.handle, "sum")
    return Routing(picks.detach(), probability)


def loss_term(probability: Tensor, picks: Tensor, top_k: int) -> Tensor:
    """Compute the loss, linear in `probability`: given a batch's `picks`, its parts add up."""
    rows = (picks.sum() / top_k).clamp(min=1)
    return len(picks) * (picks / rows * probability / rows).sum()
