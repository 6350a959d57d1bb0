"""What a step does for a model with experts: the balancing loss, and counting each rank's load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.data.batch import Batch
from ntp_ext.elastic import Attempt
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
        self._is_summed = False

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

    @contextmanager
    def step(self, attempt: Attempt) -> Iterator[None]:
        self._is_summed = False
        if self._balanced:
            self._picks = torch.zeros(self._balanced[0].experts.axis.size, device=self._job.device)
        with self.deferred():
            yield
        if self._balanced:
            self._sum_picks(attempt)  # for a replica that had no sample

    def look_ahead(self, batch: Batch) -> None:
        """Count the choices of a forward pass without gradients. All but the first need one."""
        self._picks += take_routing(self._balanced, _mask(batch)).picks

    def with_balancing(self, loss: Tensor, batch: Batch, attempt: Attempt) -> Tensor:
        """Add the balancing loss of a forward pass that is trained on, and count its load."""
        attempt.expert_load += sum(int(experts.load) for experts in self._experts)
        if not self._balanced:
            return loss
        routing = take_routing(self._balanced, _mask(batch))
        if not self._is_summed:
            self._picks += routing.picks
        term = loss_term(routing.probability, self._sum_picks(attempt), self._balanced[0].top_k)
        attempt.record(balancing_loss=term)
        return loss + self._balanced[0].balancing * term

    def _sum_picks(self, attempt: Attempt) -> Tensor:
        if not self._is_summed:
            with attempt.untimed():
                self._job.world.all_reduce(self._picks.zero_() if self._job.shard else self._picks)
            self._is_summed = True
        return self._picks


def _mask(batch: Batch) -> Tensor | None:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else None
