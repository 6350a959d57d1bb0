"""Which optimizers do the same on shards as on whole tensors."""

from __future__ import annotations

import torch
from torch import nn, optim

from ntp_ext.state.chain import members_of, name_of

ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
SHARDED = "_has_sharded_state"


def check_optimizer(optimizer: optim.Optimizer, model: nn.Module, assume_elementwise: bool) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise ValueError(
            f"expected an optimizer, not a {type(optimizer).__name__}: join several in a "
            "ChainedOptimizer"
        )
    for member in members_of(optimizer):
        if type(member) not in (*ELEMENTWISE, optim.Muon) and not assume_elementwise:
            raise ValueError(
                f"{type(member).__name__} is not known to be element-wise. An optimizer that looks "
                "at rows, columns or norms would compute something else on shards. If this one "
                "treats each element alone, pass assume_elementwise=True"
            )
        if vars(member).get(SHARDED) and member.state:
            raise ValueError(
                "this optimizer has only the parts of its state that an earlier Elastic or Trainer "
                "kept here: make a new one, and resume from a checkpoint"
            )
    names = {parameter: name for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in names:
                raise ValueError(
                    "the optimizer has a parameter that is not the model's: "
                    "create it after parallelize, and pass several models as one nn.ModuleList"
                )
            # In both cases torch's rounding depends on where an element lies in its shard.
            if parameter.requires_grad and parameter.dtype != torch.float32:
                raise ValueError(
                    f"{names[parameter]} is {parameter.dtype}: keep weights in float32, and "
                    "use autocast, the Trainer's compute_dtype or weight_dtype"
                )
            if group.get("fused") and parameter.is_cpu:
                raise ValueError(
                    "a fused optimizer on CPU rounds differently on shards of different sizes, "
                    "so replicas would drift apart: pass fused=False"
                )


def mark_sharded(optimizer: optim.Optimizer) -> None:
    for member in members_of(optimizer):
        vars(member)[SHARDED] = True


def settings_of(optimizer: optim.Optimizer, model: nn.Module) -> dict[str, object]:
    """List what all ranks' optimizers must have in common."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    settings: dict[str, object] = {"the optimizer": name_of(optimizer)}
    for index, group in enumerate(optimizer.param_groups):
        for key, value in (group | {"params": [names[p] for p in group["params"]]}).items():
            plain = value.tolist() if isinstance(value, torch.Tensor) else value
            settings[f"{key} in the optimizer's group {index}"] = plain
    return settings
