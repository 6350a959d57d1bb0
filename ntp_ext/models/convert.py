"""Applying a recipe to a transformers model."""

from __future__ import annotations

import operator
import os
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job, gather_from_shards
from ntp_ext.layers import configure_blocks
from ntp_ext.layers.dropout import replace_dropouts
from ntp_ext.layers.loss import IGNORED, vocab_parallel_cross_entropy
from ntp_ext.layers.partial import Alarm, marked
from ntp_ext.layers.sharded import declare, shard_of
from ntp_ext.models.checks import check_model, check_replaceable, specs_of
from ntp_ext.models.export import save_pretrained
from ntp_ext.models.families import RECIPES, known_recipe
from ntp_ext.models.generic.check import Verdict, check_twin
from ntp_ext.models.generic.recipe import generic_recipe
from ntp_ext.models.lora import base_of, save_adapter, shard_adapter, without_adapters
from ntp_ext.models.masks import take_over_masks
from ntp_ext.models.moe import check_balancing, take_over_balancing
from ntp_ext.models.recipe import Family, Recipe
from ntp_ext.models.rotary import depends_on_length, take_over_rotary
from ntp_ext.models.weights import SavedWeights, initial_tensor
from ntp_ext.pipeline.cutting import chain_of, cut_into_stages, list_uses
from ntp_ext.plan import TensorSpec

M = TypeVar("M", bound=nn.Module)

NO_GENERATION = (
    "a parallelized model has no KV cache and cannot generate: "
    "call save_pretrained, and load the result with transformers"
)


def parallelize(
    model: M,
    job: Job,
    *,
    ffn_block: int | None = None,
    sequence_parallel: bool = False,
    recompute: bool = False,
    compile: bool = False,
    weights: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    recipe: Family | None = None,
    whole_logits: bool = False,
    stages: bool = True,
) -> M:
    """Shard a transformers causal language model in place, and return it.

    Parameters keep their names, ties and `requires_grad`, and become fp32 on `job.device`, so
    create the optimizer afterwards. `model(input_ids, labels=...)` gives the loss as before, and
    this rank's part of the logits, which are split along `model.vocabulary`.
    `model.save_pretrained(folder)`, on all ranks, writes the plain model.

    A family that has no recipe of its own first goes through `self_check`. A `PeftModel` with a
    LoRA saves its adapter, and its `get_base_model()` the merged model.

    Args:
        ffn_block: FFN columns that stay together. By default up to 64, fewer in a small model.
        sequence_parallel, recompute, compile: As for `configure_blocks`.
        weights: For a model on the meta device, a folder of safetensors to read this rank's from.
        seed: For a model on the meta device, gives new weights, the same at every layout.
        recipe: For a family of your own: `recipe(model, job, ffn_block)` gives a `Recipe`.
        whole_logits: Give every rank all the logits, for code that expects the plain model's.
            `model.whole_logits` changes that between calls.
        stages: In a job with stages, cut it into those, as `cut_into_stages` does. False keeps all
            layers on every stage, for a teacher or a reference model.
    """
    plain = base_of(model)
    if not hasattr(getattr(plain, "config", None), "model_type"):
        kind = type(model).__name__
        raise ValueError(f"{kind} is not a transformers model: build it from ntp_ext's layers")
    if weights is not None and seed is not None:
        raise ValueError("give either weights or a seed")
    is_cut = stages and job.launched.has_stages
    with without_adapters(model) as adapters:
        known = None if recipe else known_recipe(plain)
        check_model(plain, weights is not None or seed is not None, not (recipe or known))
        packs: bool | None = plain.config.model_type in RECIPES or None
        if not (family := recipe or known):
            verdict = self_check(plain, sequence_parallel=sequence_parallel, stages=is_cut)
            family, packs = partial(generic_recipe, allows=verdict.allows), verdict.packs
        parts = _shard(plain, job, family, bool(known), ffn_block, is_cut, weights, seed)
    for layer in adapters.values():
        shard_adapter(layer, job)
    modes = {"sequence_parallel": sequence_parallel, "recompute": recompute, "compile": compile}
    _take_over(plain, job, parts, packs, is_cut, whole_logits, **modes)
    if plain is not model:
        vars(model)["save_pretrained"] = partial(save_adapter, model, job)
    return model


def self_check(
    model: Any,
    recipe: Family | None = None,
    *,
    sequence_parallel: bool = False,
    stages: bool = False,
) -> Verdict:
    """Refuse a plain model if its small twin, when sharded, gives other outputs or gradients.

    It takes seconds, in this process and on CPU, and `model` may be on the meta device.

    Args:
        recipe: As for `parallelize`. By default, the one that the model would get.
        sequence_parallel, stages: Check these too.
    """
    recipe = recipe or known_recipe(model)

    def shard(twin: Any, job: Job, verdict: Verdict, **modes: bool) -> Any:
        family, is_cut = recipe or partial(generic_recipe, allows=verdict.allows), job.stages > 1
        parts = _shard(twin, job, family, False, None, is_cut, None, None)
        _take_over(twin, job, parts, verdict.packs, is_cut, False, **modes)
        return twin

    return check_twin(model, shard, sequence_parallel, stages)


def _shard(
    model: Any,
    job: Job,
    family: Family,
    must_be_stock: bool,
    ffn_block: int | None,
    is_cut: bool,
    weights: str | os.PathLike[str] | None,
    seed: int | None,
) -> Recipe:
    """Put a recipe's modules in, with this rank's weights. Any refusal comes before that."""
    with torch.device("meta"):
        parts = family(model, job, ffn_block)
    specs = specs_of(model, parts)
    check_replaceable(model, parts, must_be_stock)
    check_balancing(model, parts)
    blocks = list(model.get_submodule(parts.blocks).children())
    if is_cut:
        uses = list_uses(model, blocks, parts.sharded)
        job.cut(chain_of(uses, len(blocks), job.interleave))
        specs |= {use.name: replace(specs[use.name], layers=use.spec.layers) for use in uses}

    saved = None if weights is None else SavedWeights(Path(weights), model)
    if saved:
        saved.check(model)
    parameters, buffers = _tensors(model, specs, job, saved, seed or 0)
    for path, module in parts.sharded.items():
        old = vars(model.get_submodule(path))
        vars(module).update({name: old[name] for name in old if name.startswith("_forward_")})
        model.set_submodule(path, module.train(model.training))
    kept = dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in (parameters | {k: v for k, v in buffers.items() if k in kept}).items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensor)
        if is_cut and name in specs:  # as an empty parameter does not show its shape
            declare(model.get_submodule(path), attribute, specs[name])
    return parts


def _take_over(
    model: Any,
    job: Job,
    parts: Recipe,
    packs: bool | None,
    is_cut: bool,
    whole_logits: bool,
    **modes: bool,
) -> None:
    """Adapt all of a model that surrounds its sharded modules."""
    blocks = list(model.get_submodule(parts.blocks).children())
    _freeze_all_but_text(model)
    replace_dropouts(model, job)
    model.to(job.device)
    configure_blocks(blocks, job, **modes)

    _own_config(model)
    is_split = modes.get("sequence_parallel", False) or is_cut
    model.base_model.register_forward_pre_hook(partial(_check_call, is_split), with_kwargs=True)
    take_over_rotary(model, blocks)
    take_over_masks(model, blocks, packs)
    if hasattr(model.config, "output_router_logits"):
        take_over_balancing(model)
    if is_cut:
        cut_into_stages(model, blocks, job)
        model.base_model.register_forward_pre_hook(partial(_keep_recomputation, blocks))
    model.vocabulary, model.whole_logits = parts.vocabulary, whole_logits
    model.get_output_embeddings().register_forward_hook(partial(_hand_out, model, job, Alarm()))
    model.loss_function = partial(_causal_lm_loss, model, job)
    model.save_pretrained = partial(save_pretrained, model, job)
    model.generate = partial(_refuse, NO_GENERATION)
    model.resize_token_embeddings = partial(_refuse, "resize the embeddings before parallelize")


def _tensors(
    model: nn.Module, specs: dict[str, TensorSpec], job: Job, saved: SavedWeights | None, seed: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Build this rank's parameters, and the buffers that are on the meta device, by name."""
    modules = dict(model.named_modules(remove_duplicate=False))

    def whole(names: list[str], tensor: Tensor) -> Tensor:
        if saved and any(name in saved for name in names):
            return saved.read(names)
        return initial_tensor(model, modules, names[0], seed) if tensor.is_meta else tensor

    ties: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        ties.setdefault(weight, []).append(name)
    parameters: dict[str, Tensor] = {}
    for tied, names in ties.items():
        # As in transformers, weights that the config ties but the files do not stay apart.
        for group in saved.alike(names) if saved else [names]:
            held = (specs[name] for name in group if specs[name].is_in(job.slot.chunks))
            if not (spec := next(held, None)):
                local = torch.empty(specs[group[0]].local_shape(*job.slot), dtype=torch.float32)
            elif saved and spec.axes and saved.is_by_expert(group[0]):
                (own,) = spec.rows(job.degree, job.shard)
                local = saved.read_experts(group[0], own)
            else:
                local = shard_of(whole(group, tied), spec, job, torch.float32)
            parameters |= dict.fromkeys(
                group, nn.Parameter(local.to(job.device), tied.requires_grad)
            )
    persistent = model.state_dict().keys()
    buffers = {
        name: whole([name], buffer).to(buffer.dtype, copy=True)
        if name in persistent
        else initial_tensor(model, modules, name, seed)
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if buffer.is_meta
    }
    return parameters, buffers


def _own_config(model: Any) -> None:
    """Give the model a copy of its config, which the caller's other models may share."""
    copies: dict[int, Any] = {}
    deepcopy(model.config, copies)  # with any configs within it
    for module in model.modules():
        if own := copies.get(id(vars(module).get("config"))):
            module.config = own


def _freeze_all_but_text(model: Any) -> None:
    """Freeze a vision tower and the like, which text does not train and an export has to keep."""
    if model.config.get_text_config() is not model.config:
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for parameter in {*model.parameters()} - text:
            parameter.requires_grad_(False)


def needs_mask(config: Any) -> bool:
    """Tell whether padding on the right changes this model's results unless a mask marks it."""
    config = config.get_text_config()
    is_balanced = bool(getattr(config, "output_router_logits", False))
    return is_balanced or depends_on_length(getattr(config, "rope_parameters", None))


def _keep_recomputation(blocks: list[Any], *_: object) -> None:
    """Leave checkpointing to the blocks. Some releases would wrap their gates in it too."""
    for block in blocks:
        if getattr(block, "gradient_checkpointing", False):
            block._gradient_checkpointing_func = operator.call


def _hand_out(model: Any, job: Job, alarm: Alarm, _: Any, __: Any, logits: Tensor) -> Tensor:
    """Gather the logits, or else mark them as one rank's part."""
    if model.whole_logits:
        widths = [stop - start for start, stop in model.vocabulary.bounds(job.degree)]
        return gather_from_shards(logits, widths, job)
    return logits if job.is_alone else marked(logits, alarm)


def _causal_lm_loss(
    model: Any,
    job: Job,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Compute the causal loss on sharded logits, with the arguments of transformers' own."""
    vocabulary = model.vocabulary
    if model.whole_logits:  # each rank still works on its own part only
        start, stop = vocabulary.bounds(job.degree)[job.shard]
        logits = logits[..., start:stop]
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = vocab_parallel_cross_entropy(
        *(logits, shift_labels.to(logits.device), vocabulary, job),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _check_call(
    is_split: bool, module: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if any(kwargs.get(name) is not None for name in ("past_key_values", "cache")):
        _refuse(NO_GENERATION)
    if kwargs.get("is_causal") not in (None, getattr(module.config, "is_causal", True)):
        _refuse("set is_causal in the config, before parallelize")
    if kwargs.get("output_attentions"):
        _refuse("a parallelized model does not keep its attention weights")
    if is_split and kwargs.get("output_hidden_states", module.config.output_hidden_states):
        _refuse("with sequence parallelism or stages, a rank has only part of the hidden states")
    return args, kwargs | {"use_cache": False}


def _refuse(message: str, /, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(message)
