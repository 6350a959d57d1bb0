"""Which optimizers do the same on shards as on whole tensors."""

from __future__ import annotations

import torch
from torch import nn, optim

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


def check_optimizer(optimizer: optim.Optimizer, model: nn.Module, assume_elementwise: bool) -> None:
    kind = type(optimizer)
    if kind not in ELEMENTWISE and not assume_elementwise:
        raise ValueError(
            f"{kind.__name__} is not known to be element-wise. An optimizer that looks at rows, "
            "columns or norms would compute something else on shards. If this one treats each "
            "element alone, pass assume_elementwise=True"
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
                    "use autocast, or the Trainer's compute_dtype=torch.bfloat16"
                )
            if group.get("fused") and parameter.is_cpu:
                raise ValueError(
                    "a fused optimizer on CPU rounds differently on shards of different sizes, "
                    "so replicas would drift apart: pass fused=False"
                )


def settings_of(optimizer: optim.Optimizer, model: nn.Module) -> dict[str, object]:
    """List what all ranks' optimizers must have in common."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    settings: dict[str, object] = {"the optimizer": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        for key, value in (group | {"params": [names[p] for p in group["params"]]}).items():
            plain = value.tolist() if isinstance(value, torch.Tensor) else value
            settings[f"{key} in the optimizer's group {index}"] = plain
    return settings
