"""torch's Muon on shards.

Its direction needs a whole matrix, so that is worked out before the commit, by one rank for the
whole job. The update that follows is element-wise and local, like any other.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

from ntp_ext.comm import Job
from ntp_ext.comm.tracing import traced
from ntp_ext.plan.matrices import Message, Wave, plan_waves
from ntp_ext.state import TrainingState
from ntp_ext.state.chain import members_of
from ntp_ext.state.selection import Selection

MOMENTUM = "momentum_buffer"


class ShardedMuon:
    """Makes the updates of any `torch.optim.Muon` in the optimizer, for one epoch."""

    def __init__(self, state: TrainingState, job: Job) -> None:
        self._optimizer, self._masters, self._job = state.optimizer, state.tensors.masters, job
        matrices = dict(self._groups())
        shards = [shard for shard in state.tensors.shards if shard.parameter in matrices]
        self._parameters = [shard.parameter for shard in shards]
        self._specs = [self._masters.specs.get(p, spec) for _, p, spec in shards]
        self._waves = plan_waves(self._specs, job.layout, job.groups, job.rank)
        self._selections = {
            wave.own: Selection(stripes, [range(stripes.numel)], None, job.device)
            for wave in self._waves
            if wave.own is not None and (stripes := self._specs[wave.own].stripes)
        }
        self._directions: dict[int, Tensor] = {}  # this rank's shards, in bf16

    def __bool__(self) -> bool:
        return bool(self._parameters)

    @torch.no_grad()
    def prepare(self, gradients: Mapping[Tensor, Tensor], clipping: float) -> None:
        """Find the step's directions, and change no state. If it returns, all ranks have them."""
        groups = dict(self._groups())
        with traced("orthogonalization", self._job.device):
            self._directions = {
                index: self._look_ahead(
                    parameter, gradients[parameter], clipping, groups[parameter]
                )
                for index, parameter in enumerate(self._parameters)
                if parameter in gradients
            }
            for wave in self._waves:
                self._run(wave, groups)
        self._job.confirm(self._job.world)

    @torch.no_grad()
    def update(self) -> None:
        """Update the matrices, and drop their gradients so that Muon's own step passes them by."""
        groups, state = dict(self._groups()), self._optimizer.state
        while self._directions:
            index, direction = self._directions.popitem()
            parameter = self._parameters[index]
            group, shape = groups[parameter], torch.Size(self._specs[index].plain_shape)
            if MOMENTUM not in state[parameter]:
                state[parameter][MOMENTUM] = torch.zeros_like(parameter)
            state[parameter][MOMENTUM].lerp_(parameter.grad, 1 - group["momentum"])
            rate, parameter.grad = float(group["lr"]), None
            parameter.mul_(1 - rate * group["weight_decay"])
            scale = _adjust_lr(rate, group["adjust_lr_fn"], shape)
            parameter.add_(direction.view_as(parameter), alpha=-scale)

    def _groups(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for member in members_of(self._optimizer):
            for group in member.param_groups if type(member) is Muon else ():
                yield from ((parameter, group) for parameter in group["params"])

    def _look_ahead(
        self, parameter: Tensor, gradient: Tensor, clipping: float, group: Mapping[str, Any]
    ) -> Tensor:
        """Give what is to be orthogonalised, from the momentum as the update will leave it."""
        gradient, momentum = (
            self._masters.kept(parameter, gradient).mul_(clipping),
            group["momentum"],
        )
        before = self._optimizer.state.get(parameter, {}).get(MOMENTUM)
        after = (torch.zeros_like(gradient) if before is None else before).lerp(
            gradient, 1 - momentum
        )
        return (gradient.lerp_(after, momentum) if group["nesterov"] else after).bfloat16().view(-1)

    def _run(self, wave: Wave, groups: Mapping[Tensor, Mapping[str, Any]]) -> None:
        own, whole = wave.own, {}
        if own in self._directions:
            whole[own] = self._directions[own].new_empty(self._specs[own].numel)
        self._exchange(_pieces(wave.gives, self._directions), _pieces(wave.collects, whole))
        if own in whole:
            whole[own] = self._orthogonalize(own, whole[own], groups[self._parameters[own]])
        self._exchange(_pieces(wave.returns, whole), _pieces(wave.gets, self._directions))

    def _orthogonalize(self, index: int, flat: Tensor, group: Mapping[str, Any]) -> Tensor:
        """Run torch's own iteration, on the matrix as the plain model stores it."""
        spec, selection = self._specs[index], self._selections.get(index)
        if selection:
            selection.put(flat, flat := torch.empty_like(flat))
        matrix = flat.view(spec.shape)
        options = group["ns_coefficients"], group["ns_steps"], group["eps"]
        with torch.autocast(flat.device.type, enabled=False):
            if spec.transposed:
                matrix = _zeropower_via_newtonschulz(matrix.T.contiguous(), *options).T
            else:
                matrix = _zeropower_via_newtonschulz(matrix, *options)
        return selection.take(matrix) if selection else matrix.reshape(-1)

    def _exchange(
        self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
    ) -> None:
        me = self._job.rank
        own = ([piece for peer, piece in each if peer == me] for each in (receives, sends))
        for to, piece in zip(*own, strict=True):
            to.copy_(piece)
        self._job.world.exchange(*([m for m in each if m[0] != me] for each in (sends, receives)))


def _pieces(messages: Sequence[Message], buffers: Mapping[int, Tensor]) -> list[tuple[int, Tensor]]:
    """Find the messages' memory. A matrix that no rank has used has none, and is left out."""
    return [
        (peer, buffers[matrix].narrow(0, offset, numel))
        for matrix, peer, offset, numel in messages
        if matrix in buffers and numel
    ]
