"""Applying a recipe to a transformers model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers.loss import IGNORED, vocab_parallel_cross_entropy
from ntp_ext.layers.sharded import ShardedModule, declared_specs, shard_of
from ntp_ext.models.export import save_pretrained
from ntp_ext.models.llama import llama_recipe
from ntp_ext.models.recipe import Recipe
from ntp_ext.plan import Axis, TensorSpec

M = TypeVar("M", bound=nn.Module)

RECIPES: dict[str, Callable[[Any, Job, int | None], Recipe]] = {
    "llama": llama_recipe,
    "mistral": llama_recipe,
    "qwen2": llama_recipe,
    "qwen3": llama_recipe,
}


def parallelize(model: M, job: Job, *, ffn_block: int | None = None) -> M:
    """Shard a transformers causal language model in place, and return it.

    Parameters keep their names, ties and `requires_grad`, and become fp32 on `job.device`, so
    create the optimizer afterwards. `model(input_ids, labels=...)` gives the loss as before, and
    this rank's part of the logits. `model.save_pretrained(folder)`, on all ranks, writes the
    plain model.

    Args:
        ffn_block: FFN columns that stay together. By default up to 64, fewer in a small model.
    """
    plain: Any = model
    _check_model(plain)
    with torch.device("meta"):
        recipe = RECIPES[plain.config.model_type](model, job, ffn_block)
    specs = _specs(model, recipe)

    weights = dict(model.named_parameters(remove_duplicate=False))
    for path, module in recipe.sharded.items():
        model.set_submodule(path, module.train(model.training))
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in weights.items():
        if weight not in shards:
            local = shard_of(weight, specs[name], job).to(job.device, torch.float32)
            shards[weight] = nn.Parameter(local, weight.requires_grad)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, shards[weight])
    model.to(job.device)

    plain.config._attn_implementation = "sdpa"  # selects the form of the masks
    plain.base_model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    plain.loss_function = partial(_causal_lm_loss, recipe.vocabulary, job)
    plain.save_pretrained = partial(save_pretrained, model, job)
    plain.generate = _refuse_generation
    return model


def check_family(model_type: object) -> None:
    if model_type not in RECIPES:
        raise ValueError(
            f"no known sharding for the model family {model_type!r}; "
            f"the known ones are {', '.join(RECIPES)}"
        )


def _check_model(model: Any) -> None:
    kind = type(model).__name__
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise ValueError(f"{kind} is not a transformers model: build it from ntp_ext's layers")
    check_family(model.config.model_type)
    if not hasattr(model, "lm_head"):
        raise ValueError(f"no known sharding for {kind}: it is not a causal language model")
    for path, module in model.named_modules():
        if isinstance(module, ShardedModule):
            raise ValueError("this model is already parallelized")
        # Adapters and quantized layers compute something that their replacement would not.
        is_projection = path.endswith(("_proj", "lm_head", "embed_tokens"))
        if is_projection and type(module) not in (nn.Linear, nn.Embedding):
            raise ValueError(f"no known sharding for {path}, a {type(module).__name__}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device: load the weights first")


def _specs(model: nn.Module, recipe: Recipe) -> dict[str, TensorSpec]:
    """A spec for every parameter of the plain model, or an error before anything has changed."""
    specs = {
        f"{path}.{name}": spec
        for path, module in recipe.sharded.items()
        for name, spec in declared_specs(module)
    }
    for path in recipe.replicated:
        for name, parameter in model.get_submodule(path).named_parameters(prefix=path):
            specs[name] = TensorSpec(tuple(parameter.shape))
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    for name, shape in shapes.items():
        if name not in specs or specs[name].plain_shape != shape:
            raise ValueError(f"no known sharding for the parameter {name} of shape {shape}")
    for name in specs.keys() - shapes.keys():
        raise ValueError(f"the model lacks {name}, which its family should have")
    return specs


def _causal_lm_loss(
    vocabulary: Axis,
    job: Job,
    logits: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Takes the arguments of transformers' loss for causal models."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = vocab_parallel_cross_entropy(
        *(logits, shift_labels.to(logits.device), vocabulary, job),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _without_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if any(kwargs.get(name) is not None for name in ("past_key_values", "cache")):
        _refuse_generation()
    return args, kwargs | {"use_cache": False}


def _refuse_generation(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "a parallelized model has no KV cache and cannot generate: "
        "call save_pretrained, and load the result with transformers"
    )
