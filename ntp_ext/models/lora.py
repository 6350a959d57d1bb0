"""PEFT's LoRA on shards. Its layers stay, around ours, with their matrices split to match."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job, copy_to_shards
from ntp_ext.layers import ColumnParallelLinear, Dropout, RowParallelLinear
from ntp_ext.layers.sharded import mark_partial, shard_of, shards_of, spec_of
from ntp_ext.layers.state import full_tensor
from ntp_ext.models.generic.recipe import blocks_path

PREFIX = "base_model.model."  # of a PeftModel's names
SAFE_STARTS = True, False, "gaussian"  # the others read or change the base weights
Scalings = Mapping[str, tuple[float, bool]]  # by layer, and whether its weight is [in, out]


def base_of(model: Any) -> Any:
    """Give the transformers model within a PeftModel, or else the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def new_lora(rank: int, alpha: float, dropout: float, targets: list[str] | None) -> Any:
    import peft

    options: dict[str, Any] = {
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "task_type": "CAUSAL_LM",
    }
    return peft.LoraConfig(r=rank, target_modules=targets, **options)


def with_adapter(model: Any, adapter: Any) -> Any:
    """Wrap a model, which may be on the meta device, in a new LoRA or in one from a folder.

    Args:
        adapter: A `peft.LoraConfig`, or the folder. One that names no `target_modules` takes the
            linear layers of the text model's blocks.
    """
    import peft

    is_saved = not isinstance(adapter, peft.PeftConfig)
    if is_saved and not Path(adapter, peft.utils.CONFIG_NAME).is_file():
        raise ValueError(f"{adapter} is not a PEFT adapter: it has no {peft.utils.CONFIG_NAME}")
    config = peft.PeftConfig.from_pretrained(os.fspath(adapter)) if is_saved else adapter
    _check_config(config)
    if config.init_lora_weights not in SAFE_STARTS:
        raise ValueError(f"init_lora_weights={config.init_lora_weights!r} needs the whole model")
    config = copy(config)
    config.inference_mode, config.target_modules = False, config.target_modules or _linears(model)
    model = peft.get_peft_model(model, config)
    for layer in _layers(model).values():
        for matrices in layer.lora_A, layer.lora_B:
            for linear in matrices.values():
                linear.to_empty(device="cpu").reset_parameters()
        layer.reset_lora_parameters(model.active_adapter, config.init_lora_weights)
    if is_saved:
        weights = peft.load_peft_weights(os.fspath(adapter), "cpu")
        result: Any = peft.set_peft_model_state_dict(model, weights)
        missing = [name for name in result.missing_keys if ".lora_" in name]
        for name in *missing, *result.unexpected_keys, *(k for k in weights if ".lora_" not in k):
            raise ValueError(f"the adapter {adapter} does not fit the model in {name}")
    return model


@contextmanager
def without_adapters(model: Any) -> Iterator[dict[str, Any]]:
    """Take the LoRA layers out of a model, and afterwards put them around whatever is there."""
    for config in getattr(model, "peft_config", {}).values():
        _check_config(config)
    base = base_of(model)
    layers = _layers(base) if hasattr(model, "peft_config") else {}
    for path, layer in layers.items():
        base.set_submodule(path, layer.base_layer)
    try:
        yield layers
    finally:
        for path, layer in layers.items():
            layer.base_layer = base.get_submodule(path)
            base.set_submodule(path, layer)


def shard_adapter(layer: Any, job: Job) -> None:
    """Split a LoRA layer's matrices as its base layer is split."""
    base, (name,) = layer.base_layer, layer.lora_A
    first, second, rate = (
        layer.lora_A[name],
        layer.lora_B[name],
        getattr(layer.lora_dropout[name], "p", 0),
    )
    layer.lora_A.float()
    layer.lora_B.float()
    if isinstance(base, ColumnParallelLinear):
        with torch.device("meta"):
            split = ColumnParallelLinear(
                second.in_features, base.axes, job, bias=False, copy_input=False
            )
        layer.lora_B[name], layer.split = _filled(split, second, job), base.split
        layer.lora_dropout[name] = _WholeSequenceDropout(rate, job).train(layer.training)
        mark_partial(first)
        if base.copy_input:  # once, for both paths
            base.copy_input = False
            layer.register_forward_pre_hook(partial(_copy_input, job))
    elif isinstance(base, RowParallelLinear):
        with torch.device("meta"):
            row = RowParallelLinear(base.axis, first.out_features, job, bias=False)
        layer.lora_A[name] = _filled(row, first, job)
        layer.lora_dropout[name] = Dropout(rate, job, sharded=True).train(layer.training)
    elif spec_of(base, "weight").partial:
        mark_partial(layer)


def save_adapter(model: Any, job: Job, save_directory: str | os.PathLike[str]) -> None:
    """Write the adapter from rank 0, as PEFT does. All ranks call this."""

    def attempt() -> None:
        shards = [
            s for s in shards_of(model, job) if s.parameter.requires_grad or ".lora_" in s.name
        ]
        state = {name: full_tensor(own, spec, job) for name, own, spec in shards if not job.replica}
        with job.control.all_or_none("save_pretrained"):
            if job.rank == 0:
                options = {"state_dict": state, "save_embedding_layers": False}
                type(model).save_pretrained(model, os.fspath(save_directory), **options)

    job.retry(attempt)


def scalings_of(model: Any) -> Scalings:
    layers = _layers(base_of(model)) if hasattr(base_of(model), "peft_config") else {}
    return {path: (*each.scaling.values(), each.fan_in_fan_out) for path, each in layers.items()}


def merged_names(names: Iterable[str]) -> dict[str, list[str]]:
    """List, for each tensor of the plain model, itself and then the A and B of any adapter."""
    parts: dict[str, list[str]] = {}
    for name in names:
        plain = re.sub(r"\.(base_layer|lora_[AB]\.[^.]+)\.", ".", name.removeprefix(PREFIX))
        parts.setdefault(plain, []).append(name)
    return {plain: sorted(each) for plain, each in parts.items()}


def merged(
    name: str, parts: list[str], read: Callable[[str], Tensor], scalings: Scalings
) -> Tensor:
    """Read a tensor of the plain model, with its adapter added in."""
    base, *adapter = map(read, parts)
    if not adapter:
        return base
    scaling, is_transposed = scalings[name.removesuffix(".weight")]
    change = adapter[1].float() @ adapter[0].float() * scaling
    return base + (change.T if is_transposed else change)


class _WholeSequenceDropout(Dropout):
    """Drops from a column-parallel layer's input, which has all tokens in any mode."""

    def forward(self, input: Tensor) -> Tensor:
        state = self.job.current_pass
        sequence, state.sequence = state.sequence, None
        try:
            return super().forward(input)
        finally:
            state.sequence = sequence


def _linears(model: Any) -> str:
    """Give a pattern for the blocks' linear layers. PEFT's "all-linear" would take experts too."""
    path = blocks_path(model)
    modules = (each for block in model.get_submodule(path) for each in block.named_modules())
    names = {name for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")}
    return rf"{re.escape(path)}\.[0-9]+\.({'|'.join(map(re.escape, sorted(names)))})"


def _check_config(config: Any) -> None:
    if (method := config.peft_type.value) != "LORA":
        raise ValueError(f"no known sharding for the PEFT method {method}, but only for LoRA")
    options = "use_dora", "modules_to_save", "target_parameters", "trainable_token_indices"
    for option in *options, "lora_bias", "alora_invocation_tokens", "layer_replication":
        if getattr(config, option, None):
            raise ValueError(f"no known sharding for LoRA with {option}")


def _layers(model: Any) -> dict[str, Any]:
    from peft.tuners.lora import Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = {path: m for path, m in model.named_modules() if isinstance(m, BaseTunerLayer)}
    for path, layer in layers.items():
        own: Any = layer
        if type(layer) is not Linear or own.lora_variant or layer is model.get_output_embeddings():
            raise ValueError(
                f"no known sharding for the adapter on {path}, a {type(layer).__name__}"
            )
        if len(own.lora_A) != 1 or own.merged:
            raise ValueError(f"{path} must have exactly one adapter, and not merged")
    return layers


def _filled(layer: Any, plain: nn.Module, job: Job) -> Any:
    weight: Any = plain.weight
    local = shard_of(weight, layer.tensor_specs["weight"], job)
    layer.weight = nn.Parameter(local, weight.requires_grad)
    return layer


def _copy_input(job: Job, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return copy_to_shards(inputs[0], job), *inputs[1:]
