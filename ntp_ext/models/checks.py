"""Refusing, before anything has changed, a model that its recipe would not reproduce."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ntp_ext.layers.sharded import ShardedModule, declared_specs
from ntp_ext.models.recipe import Recipe
from ntp_ext.plan import TensorSpec

PLAIN_LAYERS = "Linear", "Conv1D", "Embedding"
OUTPUT_HOOKS = "transformers.utils.output_capturing"  # which a plain call can leave on a router


def check_model(model: Any, is_blank: bool, is_generic: bool) -> None:
    kind = type(model).__name__
    if model.get_output_embeddings() is None:
        raise ValueError(f"no known sharding for {kind}: it is not a causal language model")
    for path, module in model.named_modules():
        if isinstance(module, ShardedModule):
            raise ValueError("this model is already parallelized")
        # Adapters and quantized layers compute something that their replacement would not.
        is_projection = path.endswith(("_proj", "c_attn", "c_fc", "lm_head", "embed_tokens", "wte"))
        if is_projection and not _is_plain(module) and not is_generic:
            raise ValueError(f"no known sharding for {path}, a {type(module).__name__}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta and not is_blank:
            raise ValueError(f"{name} is on the meta device: pass weights or a seed")
        if is_blank and not parameter.is_meta:
            raise ValueError(f"{name} has values: weights and seed are for the meta device")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise ValueError(f"{name} has a hook, which would be lost: add it after parallelize")


def _is_plain(layer: nn.Module) -> bool:
    kind = type(layer).__name__
    is_scaled = kind.endswith("ScaledWordEmbedding") and hasattr(layer, "scalar_embed_scale")
    return (kind in PLAIN_LAYERS or is_scaled) and _is_stock(layer)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.", "transformers."))


def check_replaceable(model: Any, recipe: Recipe, must_be_stock: bool) -> None:
    """Refuse to replace modules that have a forward of their own, or hooks that would be lost."""
    # Only forward hooks on a module whose input and output stay whole are kept.
    for root in recipe.sharded:
        for path, module in model.get_submodule(root).named_modules(prefix=root):
            if (must_be_stock and not _is_stock(module)) or "forward" in vars(module):
                raise ValueError(
                    f"no known sharding for {path}, whose forward is not the usual one"
                )
            keeps_hooks = path == root and module is not model.get_output_embeddings()
            hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
            forward_hooks = [h for h in hooks if getattr(h, "__module__", None) != OUTPUT_HOOKS]
            backward_hooks = module._backward_hooks or module._backward_pre_hooks
            if backward_hooks or (forward_hooks and not keeps_hooks):
                raise ValueError(
                    f"{path} has a hook, which would be lost: add it after parallelize"
                )


def specs_of(model: nn.Module, recipe: Recipe) -> dict[str, TensorSpec]:
    """Return a spec for every parameter of the plain model."""
    specs = {
        f"{path}.{name}": spec
        for path, module in recipe.sharded.items()
        for name, spec in declared_specs(module)
    }
    for path in recipe.replicated:
        for name, parameter in model.get_submodule(path).named_parameters(path, True, False):
            specs.setdefault(name, TensorSpec(tuple(parameter.shape)))
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    for name, shape in shapes.items():
        if name not in specs or specs[name].plain_shape != shape:
            raise ValueError(f"no known sharding for the parameter {name} of shape {shape}")
    first_names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if specs[first := first_names.setdefault(parameter, name)] != specs[name]:
            raise ValueError(f"no known sharding for {name}, which is tied to {first}")
    for name in specs.keys() - shapes.keys():
        raise ValueError(f"the model lacks {name}, which its family should have")
    return specs
