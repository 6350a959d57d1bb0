"""Giving each of a model's parameters its layers, and keeping only those of this rank's stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers import ParallelExperts, VocabParallelEmbedding
from ntp_ext.layers.dropout import replace_dropouts
from ntp_ext.layers.sharded import declare, spec_of
from ntp_ext.pipeline.gates import UNCUTTABLE, BlockGate, EmbeddingGate, refuse_early_use
from ntp_ext.plan import TensorSpec
from ntp_ext.plan.stages import Chain

Embedding = nn.Embedding | VocabParallelEmbedding


class Use(NamedTuple):
    """Describes a module's use of a parameter. Its spec has the one layer that it is in, if any."""

    name: str
    module: nn.Module
    parameter: Tensor
    spec: TensorSpec


def cut_into_stages(model: nn.Module, blocks: Iterable[nn.Module], job: Job) -> None:
    """Keep only the layers of this rank's stage, in place. Without stages, this does nothing.

    Other stages' parameters stay in the model, empty. Embeddings go with the first block, and
    modules that the model registers after its blocks with the last. All stages keep any others.

    Args:
        blocks: As for `configure_blocks`, which comes first. They run once each, in this order.
    """
    if not job.launched.has_stages:
        return
    blocks = list(blocks)
    uses = list_uses(model, blocks)
    job.cut(chain_of(uses, len(blocks), job.interleave))
    layers = layers_by_parameter(uses)
    for name, module, parameter, spec in uses:
        spec = replace(spec, layers=layers[parameter])
        declare(module, name.rpartition(".")[2], spec)
        if not spec.is_in(job.slot.chunks):
            parameter.data = parameter.new_empty(spec.local_shape(*job.slot))
    replace_dropouts(model, job)  # torch's would give every stage the same masks
    for layer, block in enumerate(blocks):
        vars(block)["forward"] = BlockGate(job, layer, block, block.forward)
    inside = {module for block in blocks for module in block.modules()}
    ends = {use.module: use.name for use in uses if use.spec.layers and use.module not in inside}
    for module, name in ends.items():
        if isinstance(module, Embedding):
            vars(module)["forward"] = EmbeddingGate(job, module, module.forward)
        else:
            module.register_forward_pre_hook(partial(refuse_early_use, name, job))


def list_uses(
    model: nn.Module, blocks: Sequence[nn.Module], replacements: Mapping[str, nn.Module] = {}
) -> list[Use]:
    """List the uses of the model's parameters, as if it had `replacements` at their paths."""
    layers = {block: layer for layer, block in enumerate(blocks)}
    if not layers or len(layers) < len(blocks) or not layers.keys() <= set(model.modules()):
        raise ValueError(f"{UNCUTTABLE}: it needs blocks of its own, each of which runs once")
    if any(isinstance(block.forward, BlockGate) for block in blocks):
        raise ValueError("this model is already cut into stages")
    uses, has_passed = [], False
    for path, module, layer in _walk(model, "", None, layers, replacements):
        has_passed |= layer == len(blocks) - 1
        if layer is None and isinstance(module, Embedding):
            layer = 0
        elif layer is None and has_passed:
            layer = len(blocks) - 1
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            # A single number has no empty form.
            own = (layer,) if layer is not None and parameter.dim() else ()
            spec = replace(spec_of(module, name), layers=own)
            uses.append(Use(path + name, module, parameter, spec))
    return uses


def layers_by_parameter(uses: Iterable[Use]) -> dict[Tensor, tuple[int, ...]]:
    """Join the layers of tied uses. If one is on all stages, so is the parameter."""
    tied = defaultdict(list)
    for use in uses:
        tied[use.parameter].append(use.spec.layers)
    return {
        parameter: tuple(sorted({layer for (layer,) in each})) if all(each) else ()
        for parameter, each in tied.items()
    }


def chain_of(uses: Sequence[Use], layers: int, interleave: int) -> Chain:
    matrices = [(use.spec, usage) for use in uses if (usage := usage_of(use.module, use.spec))]
    # Without any matrix, layers count alike.
    matrices = matrices or [(TensorSpec((1,), layers=(layer,)), 1) for layer in range(layers)]
    return Chain(layers, matrices, [use.spec for use in uses], interleave)


def usage_of(module: nn.Module, spec: TensorSpec) -> float:
    """Give the share of all tokens that are multiplied by a weight."""
    if len(spec.shape) < 2 or isinstance(module, Embedding):
        return 0
    return module.usage if isinstance(module, ParallelExperts) else 1


def _walk(
    module: nn.Module,
    path: str,
    layer: int | None,
    layers: Mapping[nn.Module, int],
    replacements: Mapping[str, nn.Module],
) -> Iterator[tuple[str, nn.Module, int | None]]:
    """List the modules in the order of registration, each with the block that it is in."""
    layer = layers.get(module, layer)
    module = replacements.get(path[:-1], module)
    yield path, module, layer
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{path}{name}.", layer, layers, replacements)
