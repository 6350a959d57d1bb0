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
from ntp_ext.layers.sharded import shard_of
from ntp_ext.models.checks import check_model, check_replaceable, specs_of
from ntp_ext.models.export import save_pretrained
from ntp_ext.models.llama import llama_recipe
from ntp_ext.models.recipe import Recipe
from ntp_ext.plan import Axis

M = TypeVar("M", bound=nn.Module)

RECIPES: dict[str, Callable[[Any, Job, int | None], Recipe]] = {
    "llama": llama_recipe,
    "mistral": llama_recipe,
    "qwen2": llama_recipe,
    "qwen3": llama_recipe,
}
NO_GENERATION = (
    "a parallelized model has no KV cache and cannot generate: "
    "call save_pretrained, and load the result with transformers"
)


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
    if not hasattr(getattr(model, "config", None), "model_type"):
        kind = type(model).__name__
        raise ValueError(f"{kind} is not a transformers model: build it from ntp_ext's layers")
    check_family(plain.config.model_type)
    check_model(model)
    with torch.device("meta"):
        recipe = RECIPES[plain.config.model_type](model, job, ffn_block)
    specs = specs_of(model, recipe)
    check_replaceable(model, recipe)

    weights = dict(model.named_parameters(remove_duplicate=False))
    for path, module in recipe.sharded.items():
        old = vars(model.get_submodule(path))
        vars(module).update({name: old[name] for name in old if name.startswith("_forward_")})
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
    plain.generate = partial(_refuse, NO_GENERATION)
    plain.resize_token_embeddings = partial(_refuse, "resize the embeddings before parallelize")
    return model


def check_family(model_type: object) -> None:
    if model_type not in RECIPES:
        raise ValueError(
            f"no known sharding for the model family {model_type!r}; "
            f"the known ones are {', '.join(RECIPES)}"
        )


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
        _refuse(NO_GENERATION)
    if kwargs.get("output_attentions"):
        _refuse("a parallelized model does not keep its attention weights")
    return args, kwargs | {"use_cache": False}


def _refuse(message: str, /, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(message)
