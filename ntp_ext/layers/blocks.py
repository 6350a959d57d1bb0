"""How a model's blocks run: sequence-parallel, recomputed, compiled, or any mix of those."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ntp_ext.comm import Job
from ntp_ext.comm.ops import SEQUENCE, gather_from_shards, sequence_parts, split_to_shards
from ntp_ext.layers.dropout import replace_dropouts
from ntp_ext.layers.experts import MixtureOfExperts
from ntp_ext.layers.linear import ColumnParallelLinear
from ntp_ext.layers.packing import Packing
from ntp_ext.layers.sharded import mark_partial
from ntp_ext.layers.vocabulary import VocabParallelEmbedding

# Blocks differ in their shards, and each degree that a replica passes through makes new ones.
MAX_VARIANTS = 1024


def configure_blocks(
    blocks: Iterable[nn.Module],
    job: Job,
    *,
    sequence_parallel: bool = False,
    recompute: bool = False,
    compile: bool = False,
) -> None:
    """Change how blocks run, in place. Call it before making a Trainer or a scheduler.

    A block's first argument and its result are `[batch, sequence, hidden]`, and each block's
    result is the next one's argument.

    Args:
        sequence_parallel: Between the sharded layers, each rank keeps only a part of the sequence.
            All else that a block does must treat each token alone.
        recompute: Keep only a block's input, and run it again in backward.
        compile: Block by block, so that gradients are still synced while backward runs.
    """
    blocks = list(blocks)
    for block in blocks:
        if "forward" in vars(block):
            raise ValueError(f"a {type(block).__name__}'s forward has been replaced already")
        for name, part in block.named_modules() if sequence_parallel else ():
            gathers = isinstance(part, ColumnParallelLinear) and part.gather_output
            if gathers or isinstance(part, VocabParallelEmbedding):
                raise ValueError(f"{name} gives all tokens, so its block is not sequence-parallel")
    # Experts and stages must know of a recomputation, which transformers can turn on at any time.
    must_know = job.launched.has_stages or any(map(_mixtures, blocks))
    if not (sequence_parallel or recompute or compile or must_know):
        return
    stack = _Stack(job, sequence_parallel, recompute)
    for block in blocks:
        if sequence_parallel:
            mark_partial(block)
            replace_dropouts(block, job)  # torch's would give every part the same mask
        forward = type(block).forward
        if compile:
            forward = torch.compile(forward, fullgraph=True)
        ends = block is blocks[0], block is blocks[-1]
        vars(block)["forward"] = BlockRunner(stack, block, forward, compile, *ends)


@dataclass
class _Stack:
    """Holds what the blocks share. `length` is of the sequence that the first one last split."""

    job: Job
    sequence_parallel: bool
    recompute: bool
    length: int = 0


@dataclass
class BlockRunner:
    """Takes the place of a block's `forward`."""

    stack: _Stack
    block: nn.Module
    forward: Callable[..., Tensor]
    is_compiled: bool
    is_first: bool
    is_last: bool

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stack, job = self.stack, self.stack.job
        is_split = stack.sequence_parallel and not job.is_alone
        if self.is_first:
            self.begin(hidden)
        length = stack.length if is_split else None
        parts = sequence_parts(job, stack.length)
        if is_split and self.is_first:
            with torch.autocast(hidden.device.type, enabled=False):  # the residual is not rounded
                hidden = split_to_shards(hidden, parts, job, SEQUENCE)
        recompute = stack.recompute or getattr(self.block, "gradient_checkpointing", False)
        if recompute and torch.is_grad_enabled():
            calls = count()

            def run(hidden: Tensor) -> Tensor:
                output = self._run(hidden, length, args, kwargs)
                for mixture in _mixtures(self.block) if next(calls) else ():
                    mixture.forget()
                return output

            # To its end, or ranks with different graphs could stop at different collectives.
            with set_checkpoint_early_stop(False):
                hidden = checkpoint(run, hidden, use_reentrant=False)
        else:
            hidden = self._run(hidden, length, args, kwargs)
        if is_split and self.is_last:
            hidden = gather_from_shards(hidden, parts, job, SEQUENCE)
        return hidden

    def begin(self, hidden: Tensor) -> bool:
        """Note the first block's input, and tell whether the blocks are sequence-parallel."""
        if self.stack.sequence_parallel:
            self.stack.length = hidden.shape[SEQUENCE]
        return self.stack.sequence_parallel

    def _run(self, hidden: Tensor, length: int | None, args: Any, kwargs: Any) -> Tensor:
        block: Any = self.block
        # transformers' own recomputation would run outside this call, and lose what it sets up.
        if recomputes := getattr(block, "gradient_checkpointing", False):
            block.gradient_checkpointing = False
        try:
            with _sequence_of(length, self.stack.job):
                if not self.is_compiled or _goes_row_by_row(*args, *kwargs.values()):
                    return type(block).forward(block, hidden, *args, **kwargs)
                for parameter in block.parameters():
                    parameter.detach()  # a first use waits for a gather, which cannot be traced
                for tensor in tree_leaves((hidden, args, kwargs)):
                    if isinstance(tensor, Tensor) and tensor.shape[:1] == hidden.shape[:1]:
                        torch._dynamo.maybe_mark_dynamic(tensor, 0)  # shares change
                limits = {"recompile_limit": MAX_VARIANTS, "accumulated_recompile_limit": 2**30}
                with torch._dynamo.config.patch(limits):
                    return self.forward(block, hidden, *args, **kwargs)
        finally:
            if recomputes:
                block.gradient_checkpointing = True


def _goes_row_by_row(*arguments: object) -> bool:
    """Tell whether attention loops over packed rows, which every pass would compile anew."""
    found = any(isinstance(each, Packing) and each.blocks is None for each in arguments)
    if found:
        warnings.warn("packed rows are compiled only with flex attention", stacklevel=1)
    return found


def _mixtures(block: nn.Module) -> list[MixtureOfExperts]:
    return [module for module in block.modules() if isinstance(module, MixtureOfExperts)]


@contextmanager
def _sequence_of(length: int | None, job: Job) -> Iterator[None]:
    before = job.current_pass.sequence
    job.current_pass.sequence = None if length is None else torch.empty(length, 0, device="cpu")
    try:
        yield
    finally:
        job.current_pass.sequence = before
