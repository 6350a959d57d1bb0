"""Taking a replica's micro-batches through its stages, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ntp_ext.comm import Job
from ntp_ext.comm.tracing import traced
from ntp_ext.comm.transfers import upload
from ntp_ext.layers.dropout import seeded_pass
from ntp_ext.pipeline.boundary import Boundary
from ntp_ext.pipeline.gates import UNCUTTABLE, Handoff, Visit
from ntp_ext.plan.schedule import Pass, Turn, plan_turns

B = TypeVar("B")
T = TypeVar("T")
Context = AbstractContextManager[object]


class Scheduler(Protocol):
    def no_sync(self) -> Context: ...
    def pass_layer(self, layer: int) -> None: ...


def forward_backward(
    loss_fn: Callable[[B], T],
    micro_batches: Iterable[B],
    job: Job,
    scheduler: Scheduler | None = None,
) -> list[T]:
    """Call `loss_fn` on each micro-batch, and `backward` on its result, through all stages.

    All ranks of a replica call this with the same micro-batches, which may be none. `loss_fn` calls
    the model once. It returns only on the last stage, and so the other stages get an empty list.
    Under `torch.no_grad()` there is no backward pass, and it may return anything.

    Args:
        scheduler: The model's `ReshardScheduler`, whose sync starts in the last micro-batch.
    """
    batches = list(micro_batches)
    seed = _shared_seed(job) if job.stages > 1 else None

    @contextmanager
    def around(index: int) -> Iterator[None]:
        with (
            seeded_pass(job, hash((seed, job.replica, index)), 0) if seed else nullcontext(),
            scheduler.no_sync() if scheduler and index < len(batches) - 1 else nullcontext(),
        ):
            yield

    return Passes(job, len(batches), lambda index: loss_fn(batches[index]), around, scheduler).run()


def _shared_seed(job: Job) -> int:
    """Agree on a seed, as each stage calls the loss and must draw the same noise for it."""
    own = upload(torch.randint(1, 2**60, (), device="cpu"), job.device)
    return int(job.pipeline.all_reduce(own, "max"))


@dataclass
class Passes:
    """Runs this stage's turns for one step.

    Args:
        forward: Gives a micro-batch's loss, by its index.
        around: Wraps each pass of a micro-batch.
        scheduler: Told how far each backward pass has got.
        side_loss: Called after each forward pass, on any stage, for a further term to train on.
        waiting: Wraps each exchange with other stages.
    """

    job: Job
    count: int
    forward: Callable[[int], Any]
    around: Callable[[int], Context]
    scheduler: Scheduler | None = None
    side_loss: Callable[[int], Tensor | None] = lambda _: None
    waiting: Callable[[], Context] = nullcontext

    _results: list[Any] = field(default_factory=list)
    _boundaries: dict[int, Boundary] = field(default_factory=dict)
    _inputs: dict[Pass, Tensor] = field(default_factory=dict)  # of the pass named, here or not
    _graphs: dict[Pass, tuple[Any, Tensor | None]] = field(default_factory=dict)

    def run(self) -> list[Any]:
        job, trains = self.job, torch.is_grad_enabled()
        interleave = job.interleave if job.stages > 1 else 1
        if job.stages > 1 and not job.chain:
            raise ValueError("the job has stages, and no model is cut: call cut_into_stages")
        for turn in plan_turns(job.stage, job.stages, self.count, interleave, trains):
            # An activation's shape is known only once the model has got to its first block.
            if all(each.is_backward for each in turn.receives):
                self._exchange(turn)
            for each in turn.runs:
                with self.around(each.micro_batch):
                    self._backward(each) if each.is_backward else self._forward(each, turn, trains)
        return self._results

    def _forward(self, each: Pass, turn: Turn, trains: bool) -> None:
        job, visit = self.job, self._visit(each, turn)
        job.current_pass.visit = visit
        try:
            output, is_handed_off = self.forward(each.micro_batch), False
        except Handoff as handoff:
            output, is_handed_off = handoff.hidden, True
        finally:
            job.current_pass.visit = None
        if visit and (not visit.boundary or is_handed_off == visit.is_last):
            raise ValueError("with stages, a loss must call the model, and let its exceptions pass")
        if visit and visit.boundary:
            self._boundaries[each.micro_batch] = visit.boundary
        if is_handed_off:
            self._inputs[each._replace(chunk=each.chunk + 1)] = output.detach()
            # Backward needs only the graph, so the activation is freed once it is sent.
            output = get_gradient_edge(output) if output.requires_grad else None
        elif trains and not isinstance(output, Tensor):
            raise ValueError(f"the loss must be a tensor, not a {type(output).__name__}")
        else:
            self._results.append(output.detach() if trains else output)
        side = self.side_loss(each.micro_batch)
        if trains:
            self._graphs[each._replace(is_backward=True)] = output, side

    def _visit(self, each: Pass, turn: Turn) -> Visit | None:
        job = self.job
        if not (layers := self._layers(each)):
            return None
        is_last = each.chunk == job.stages * job.interleave - 1
        return Visit(*layers, is_last, partial(self._receive, each, turn))

    def _layers(self, each: Pass) -> tuple[int, int] | None:
        job, chunks = self.job, self.job.slot.chunks
        return chunks[each.chunk // job.stages] if chunks and job.stages > 1 else None

    def _receive(self, each: Pass, turn: Turn, boundary: Boundary) -> Tensor:
        self._boundaries[each.micro_batch] = boundary
        self._exchange(turn)
        back = Pass(each.micro_batch, each.chunk - 1, is_backward=True)
        anchor = torch.empty(0, device=self.job.device, requires_grad=True)
        return _Arrival.apply(anchor, self._inputs, each, back)

    def _backward(self, each: Pass) -> None:
        (output, side), gradient = self._graphs.pop(each), self._inputs.pop(each, None)
        scheduler, layers = self.scheduler, self._layers(each)
        if scheduler and layers:
            scheduler.pass_layer(layers[1])
        with traced("backward", self.job.device):
            if gradient is None:
                (output if side is None else output + side).backward()
            else:
                _backward_from(output, gradient, side)
        if scheduler and layers:
            scheduler.pass_layer(layers[0])

    def _exchange(self, turn: Turn) -> None:
        if not (turn.sends or turn.receives):
            return
        job, sends, receives = self.job, list[tuple[int, Tensor]](), list[tuple[int, Tensor]]()
        for each in turn.sends:
            boundary = self._boundaries[each.micro_batch]
            if each not in self._inputs:
                raise ValueError(f"{UNCUTTABLE}: the loss does not depend on its earlier blocks")
            own = boundary.slice_of(self._inputs.pop(each))
            sends += boundary.messages(own, each.chunk % job.stages)
        slices = {each: self._boundaries[each.micro_batch].empty_slice() for each in turn.receives}
        for each, own in slices.items():
            boundary = self._boundaries[each.micro_batch]
            receives += boundary.messages(own, each.source.chunk % job.stages)
        with self.waiting(), traced("exchange", job.device):
            job.pipeline.exchange(sends, receives)
            for each, own in slices.items():
                self._inputs[each] = self._boundaries[each.micro_batch].assemble(own)


def _backward_from(edge: GradientEdge | None, gradient: Tensor, side: Tensor | None) -> None:
    roots = {edge: gradient} if edge else {}  # a first stage that is frozen has no graph
    if side is not None and side.requires_grad:
        roots[get_gradient_edge(side)] = torch.ones_like(side)
    if roots:
        torch.autograd.backward(list(roots), list(roots.values()))


class _Arrival(torch.autograd.Function):
    """Starts a graph at a pass's input, and leaves its gradient as the input of another pass."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, inputs: dict[Pass, Tensor], each: Pass, back: Pass) -> Tensor:
        ctx.inputs, ctx.back = inputs, back
        return inputs.pop(each).detach()  # no view, so a block may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.inputs[ctx.back] = gradient
        return (None,) * 4
