"""Mixtral, Qwen2-MoE and Qwen3-MoE: Llamas with experts in place of some or all MLPs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.ops import autocast
from ntp_ext.layers import MixtureOfExperts
from ntp_ext.layers.balancing import balanced_layers, balancing_loss
from ntp_ext.models.llama import GatedMlp, llama_recipe
from ntp_ext.models.recipe import Recipe
from ntp_ext.plan import Axis


def moe_recipe(model: Any, job: Job, ffn_block: int | None) -> Recipe:
    recipe = llama_recipe(model, job, ffn_block, mlp=partial(_mlp, _balancing_of(model)))
    for path, module in recipe.sharded.items():
        if hasattr(module, "shared_expert_gate"):
            recipe.replicated.append(f"{path}.shared_expert_gate")
    return recipe


def _balancing_of(model: Any) -> float:
    is_asked = getattr(model.config, "output_router_logits", False)
    return getattr(model, "router_aux_loss_coef", 1.0) if is_asked else 0.0


def check_balancing(model: Any, recipe: Recipe) -> None:
    if _balancing_of(model) and not any(map(balanced_layers, recipe.sharded.values())):
        raise ValueError(
            "the config has output_router_logits, and the balancing loss would be lost: "
            "the recipe must replace the experts by a MixtureOfExperts with balancing"
        )


def _mlp(balancing: float, plain: Any, index: int, job: Job, ffn_block: int | None) -> nn.Module:
    if hasattr(plain, "experts"):
        return SparseMlp(plain, index, job, ffn_block, balancing)
    return GatedMlp(plain, index, job, ffn_block)


class SparseMlp(MixtureOfExperts):
    """Adds any shared expert, which sees every token and so is split like a dense MLP."""

    def __init__(
        self, plain: Any, index: int, job: Job, ffn_block: int | None, balancing: float
    ) -> None:
        if not isinstance(getattr(plain.experts, "down_proj", None), nn.Parameter):
            raise ValueError(f"no known sharding for experts of {type(plain.experts).__name__}")
        experts, hidden, ffn = plain.experts.down_proj.shape
        super().__init__(
            *(hidden, ffn, Axis(experts, rotation=index), job),
            top_k=plain.gate.top_k,
            normalize=getattr(plain.gate, "norm_topk_prob", True),
            activation=plain.experts.act_fn,
            jitter=getattr(plain, "jitter_noise", 0.0),
            balancing=balancing,
        )
        self.has_shared = hasattr(plain, "shared_expert")
        if self.has_shared:
            if not plain.shared_expert.down_proj.in_features:
                raise ValueError("no known sharding for a shared_expert_intermediate_size of 0")
            self.shared_expert = GatedMlp(plain.shared_expert, index, job, ffn_block)
            self.shared_expert_gate = plain.shared_expert_gate

    def forward(self, input: Tensor) -> Tensor:
        output = autocast(super().forward(input))  # also where no collective has rounded it
        if not self.has_shared:
            return output
        return output + self.shared_expert_gate(input).sigmoid() * self.shared_expert(input)


def take_over_balancing(model: Any) -> None:
    """Compute the balancing loss in place of transformers, which needs all the router's logits."""
    is_asked = model.config.output_router_logits
    model.register_forward_pre_hook(partial(_without_logits, is_asked), with_kwargs=True)
    if balanced_layers(model):
        model.register_forward_hook(_with_loss, with_kwargs=True)


def _without_logits(
    is_asked: bool, model: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if {model.config.output_router_logits, kwargs.get("output_router_logits")} - {is_asked, None}:
        raise ValueError("set output_router_logits in the config, before parallelize")
    return args, kwargs | {"output_router_logits": False}


def _with_loss(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    layer, *_ = balanced_layers(model)
    if isinstance(output, tuple):
        raise ValueError("a model with a balancing loss does not return tuples")
    if layer.defers_balancing:
        return output
    if layer.job.stages > 1:  # no stage sees all layers' choices
        if torch.is_grad_enabled():
            raise ValueError("with stages, only attempt.forward_backward adds a balancing loss")
        return output
    extra = balancing_loss(model, args[1] if len(args) > 1 else kwargs.get("attention_mask"))
    loss = None if output.loss is None else output.loss + layer.balancing * extra
    return replace(output, loss=loss, aux_loss=extra)
