"""What a step does for a model with experts: the balancing loss, and counting each rank's load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.data.batch import Batch
from ntp_ext.layers import ParallelExperts
from ntp_ext.layers.balancing import balanced_layers, loss_term, take_routing


class ExpertTally:
    """Makes the balancing loss that of the global batch, as in the unsharded model.

    That depends on all of the batch's choices, so they are summed over the job before the first
    backward pass.
    """

    def __init__(self, model: nn.Module, job: Job) -> None:
        self._job = job
        self._experts = [m for m in model.modules() if isinstance(m, ParallelExperts)]
        self._balanced = balanced_layers(model)
        self._picks = torch.zeros(0)
        self._is_summed = True

    @property
    def is_balanced(self) -> bool:
        return bool(self._balanced)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Keep the model from adding the balancing loss by itself."""
        for layer in self._balanced:
            layer.defers_balancing = True
        try:
            yield
        finally:
            for layer in self._balanced:
                layer.defers_balancing = False
            self.clear()

    def clear(self) -> None:
        """Forget the last forward pass."""
        for layer in self._balanced:
            layer.forget()
        for experts in self._experts:
            experts.load = torch.zeros_like(experts.load)

    @property
    def load(self) -> int:
        """Count the rows that this rank's experts have taken in the last forward pass."""
        return sum(int(experts.load) for experts in self._experts)

    def begin(self) -> None:
        if self._balanced:
            self._picks = torch.zeros(self._balanced[0].experts.axis.size, device=self._job.device)
            self._is_summed = False

    def take(self, batch: Batch) -> Tensor | None:
        """Give the last forward pass's summed probabilities, and until the sum, count its picks."""
        layers = [each for each in self._balanced if each.routing or self._job.stages == 1]
        if not layers:
            return None
        routing = take_routing(layers, _mask(batch))
        if not self._is_summed:
            self._picks += routing.picks
        return routing.probability

    def sum_picks(self) -> None:
        """Sum the picks over the job, unless that is done. All ranks call this."""
        if not self._is_summed:
            self._job.world.all_reduce(self._picks.zero_() if self._job.shard else self._picks)
            self._is_summed = True

    def term(self, probability: Tensor) -> tuple[Tensor, float]:
        """Give a pass's term of the balancing loss, and that loss's coefficient."""
        layer = self._balanced[0]
        return loss_term(probability, self._picks, layer.top_k), layer.balancing


def _mask(batch: Batch) -> Tensor | None:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else None
