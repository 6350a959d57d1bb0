"""Running one chunk of a model's layers, from inside the model's own `forward`.

Every stage calls the whole model, so each works out its own masks and positions. The blocks before
its chunk do nothing, its first block gets the stage before's activation, and the block after its
last ends the call.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers.blocks import BlockRunner
from ntp_ext.layers.dropout import counting_masks, skip_masks
from ntp_ext.pipeline.boundary import Boundary

UNCUTTABLE = "the model cannot be cut into stages"


class Handoff(Exception):
    """Ends a call of the model at the end of this stage's chunk. Let it pass."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__("the rest of this pass is on the next stage")
        self.hidden = hidden


@dataclass
class Visit:
    """Follows one forward pass through the chunk from layer `start` to `stop`.

    Attributes:
        receive: Gives the chunk's input, unless it is the first.
        reached: How many blocks have been called.
    """

    start: int
    stop: int
    is_last: bool
    receive: Callable[[Boundary], Tensor]
    boundary: Boundary | None = None
    reached: int = 0


@dataclass
class BlockGate:
    """Takes the place of a block's `forward`."""

    job: Job
    layer: int
    block: nn.Module
    forward: Callable[..., Tensor]

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (visit := _visit(self.job)):
            return self.forward(hidden, *args, **kwargs)
        boundary = self._enter(visit, hidden)
        if self.layer < visit.start:
            skip_masks(self.block, self.job)
            return _placeholder(boundary.shape, boundary.dtype, self.job)
        if self.layer == visit.stop:
            self._check(hidden, boundary)
            raise Handoff(hidden)
        if self.layer == visit.start > 0:
            hidden = visit.receive(boundary)
        with counting_masks(self.block, self.job):
            output = self.forward(hidden, *args, **kwargs)
        if not isinstance(output, Tensor):
            raise ValueError(f"{UNCUTTABLE}: its blocks return a {type(output).__name__}")
        return output

    def _enter(self, visit: Visit, hidden: Tensor) -> Boundary:
        if self.layer != visit.reached:
            raise ValueError(
                f"block {self.layer} is called out of turn: with stages, a loss calls one model, "
                "once, and that runs its blocks in order. Put both inputs into one batch, and make "
                "a teacher or a reference model with stages=False"
            )
        visit.reached += 1
        if not visit.boundary:
            runner = self.forward if isinstance(self.forward, BlockRunner) else None
            by_tokens = bool(runner and runner.begin(hidden))
            visit.boundary = Boundary(self.job, tuple(hidden.shape), hidden.dtype, by_tokens)
        return visit.boundary

    def _check(self, hidden: Tensor, boundary: Boundary) -> None:
        if (hidden.shape, hidden.dtype) != (boundary.local_shape, boundary.dtype):
            raise ValueError(
                f"{UNCUTTABLE}: its first block takes {boundary.dtype} of {boundary.local_shape}, "
                f"and block {self.layer} {hidden.dtype} of {tuple(hidden.shape)}"
            )


@dataclass
class EmbeddingGate:
    """Takes the place of an embedding's `forward`, which only the first chunk runs."""

    job: Job
    embedding: Any
    forward: Callable[..., Tensor]

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (visit := _visit(self.job)) and visit.start:
            shape = *input.shape, self.embedding.embedding_dim
            return _placeholder(shape, self.embedding.weight.dtype, self.job)
        return self.forward(input, *args, **kwargs)


def refuse_early_use(name: str, job: Job, *_: object) -> None:
    """Refuse, as a pre-hook, to run a module of the last stage on another."""
    if job.stage < job.stages - 1:
        raise ValueError(
            f"{name} is on the last stage, as the model has it after its blocks. To use it before "
            "them, register it before them"
        )


def _visit(job: Job) -> Visit | None:
    visit: Visit | None = job.current_pass.visit
    if job.stages > 1 and not visit:
        raise ValueError(
            "this rank has only a stage of the model: call it through attempt.forward_backward "
            "or ntp_ext.forward_backward, and leave recomputing its blocks to recompute=True"
        )
    return visit


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, job: Job) -> Tensor:
    """Stand in for what an earlier stage computes. If it is ever used, that shows."""
    nothing = torch.full((), torch.nan, dtype=dtype, device=job.device, requires_grad=True)
    nothing.register_hook(_refuse_use)
    return nothing.expand(shape)


def _refuse_use(_: Tensor) -> NoReturn:
    raise ValueError(
        f"{UNCUTTABLE}: it uses the result of an embedding or a block other than as the next "
        "block's first argument"
    )
