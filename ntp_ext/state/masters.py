"""The fp32 weights that a group keeps for a sharded optimizer.

They are the training state, and the model's own weights are only gathered from them. fp32 weights
contain their masters, so those exist apart only from an update until the weights are back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ntp_ext.layers.sharded import Shard
from ntp_ext.plan import Layout, Slot
from ntp_ext.plan.stripes import Stripes
from ntp_ext.state.selection import Selection


class Masters:
    """Moves the trained weights between the model and their masters.

    Args:
        copies: How many groups keep each element. With None all do, and there are no masters.
        dtype: Of the model's weights, once they have been gathered.

    Attributes:
        shards, specs: Those weights, with their stripes. A single number has none, and stays whole.
        values: The masters that exist apart.
    """

    def __init__(
        self, shards: Sequence[Shard], launched: Layout, copies: int | None, dtype: torch.dtype
    ) -> None:
        self.parts, degree = len(launched.stages), max(launched.degrees)
        is_needed = copies and (copies < self.parts or dtype != torch.float32)
        self.copies = min(copies, self.parts) if copies and is_needed else None
        self.shards = [
            Shard(name, p, replace(spec, stripes=Stripes.of(spec.numel, self.parts, degree, turn)))
            for turn, (name, p, spec) in enumerate(shards)
            if self.copies and p.requires_grad and spec.shape and spec.numel
        ]
        self.specs = {shard.parameter: shard.spec for shard in self.shards}
        self.dtype = dtype
        self.values: dict[nn.Parameter, Tensor] = {}
        self._selections: dict[Tensor, Selection] = {}
        self._versions: dict[Tensor, int] = {}

    def __bool__(self) -> bool:
        return bool(self.shards)

    def settle_in(self, slot: Slot) -> None:
        """Take the slot that the masters, or else the weights, are now cut for."""
        for _, parameter, spec in self.shards:
            assert spec.stripes
            shard = spec.plain_intervals(slot.degree, slot.shard, slot.chunks)
            self._selections[parameter] = Selection(
                spec.stripes, shard, slot.parts, parameter.device
            )
            if parameter in self.values:
                self._hollow(parameter, replace(spec, stripes=None).local_shape(*slot))

    def value(self, parameter: nn.Parameter) -> Tensor:
        master = self.values.get(parameter)
        return self.kept(parameter, parameter) if master is None else master

    def kept(self, parameter: Tensor, shard: Tensor) -> Tensor:
        """Copy what this group keeps of a tensor of the parameter's shape."""
        selection = self._selections.get(parameter)
        return selection.take(shard) if selection else shard.clone()

    def withdraw(self) -> None:
        """Free the model's weights and their gradients, and leave only the masters."""
        for parameter in self.specs:
            self.values[parameter] = self.value(parameter)
            self._hollow(parameter, parameter.shape)

    def discard(self) -> None:
        for parameter in self.specs:
            self.values[parameter] = torch.empty(0, dtype=torch.float32, device=parameter.device)
            self._hollow(parameter, (0,))

    @contextmanager
    def as_parameters(self) -> Iterator[None]:
        """Have the optimizer see each master as its parameter, with the gradient to match."""
        shapes = {parameter: parameter.shape for parameter in self.specs}
        for parameter in self.specs:
            self.values[parameter], gradient = self.value(parameter), parameter.grad
            parameter.grad, parameter.data = None, self.values[parameter]
            if gradient is not None:  # the rest of its bucket is of no use here
                kept = self.kept(parameter, gradient)
                parameter.grad = gradient.view(-1)[: len(kept)].copy_(kept)
        try:
            yield
        finally:
            for parameter, shape in shapes.items():
                self._hollow(parameter, shape)

    def offer(self, views: Mapping[nn.Parameter, Tensor]) -> None:
        """Give up the weights, and put the masters where their gather begins."""
        self.withdraw()
        for parameter, view in views.items():
            self._selections[parameter].put(self.values[parameter], view)

    def land(self, parameter: nn.Parameter, gathered: Tensor) -> None:
        with torch.inference_mode(False):
            parameter.data = gathered.clone()
        if self.dtype == torch.float32:
            del self.values[parameter]
        else:
            self._versions[parameter] = parameter._version

    def check_untouched(self) -> None:
        """Refuse a change to a bf16 weight, which the next update would silently undo."""
        for name, parameter, _ in self.shards if self._versions else ():
            if self._versions.get(parameter, parameter._version) != parameter._version:
                raise RuntimeError(
                    f"{name} was changed, and its fp32 master was not: load or edit weights "
                    "before creating Elastic or the Trainer"
                )

    def _hollow(self, parameter: nn.Parameter, shape: Sequence[int]) -> None:
        """Leave a weight with no memory. If it is ever used, that shows."""
        parameter.grad = None
        self._versions.pop(parameter, None)
        nothing = torch.full((), torch.nan, dtype=self.dtype, device=parameter.device)
        replace_data(parameter, nothing.expand(tuple(shape)))
        parameter.grad_dtype = torch.float32


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    if data.shape != parameter.shape:
        parameter.grad = None
        # While any old graph lives, autograd expects the old shape, unless the dtype changes.
        parameter.data = data.new_empty(0, dtype=torch.complex128)
    parameter.data = data
