"""All that one worker holds of a training run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.comm import Job
from ntp_ext.state.chain import name_of
from ntp_ext.state.codec import decode, dtype_name, dtype_of, encode
from ntp_ext.state.objects import LoopObjects, Snapshot
from ntp_ext.state.tensors import ShardedTensors, is_sharded

NON_FINITE = "non-finite gradient"
NON_FINITE_BEFORE = "non-finite steps before"  # in the record of a step


class TrainingState:
    """Holds the `tensors`, which are sharded, and the `metadata`, which all ranks have whole.

    Args:
        others: The models that are not trained, by name.
        objects: Whatever else has a state dict.
        copies, weight_dtype: As for `Masters`.

    Attributes:
        steps: The steps that it is the result of.
        last: The record of the last of them.
        random: torch's generators, as the last step left them.
        adopted: Whether it came from elsewhere, so that `random` is not yet this process's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        lr_scheduler: LRScheduler | None,
        job: Job,
        others: Mapping[str, nn.Module] = {},
        objects: Mapping[str, Any] = {},
        copies: int | None = None,
        weight_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model = model
        self.models = [model, *others.values()]
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.objects = LoopObjects(objects, optimizer)
        self.tensors = ShardedTensors(model, optimizer, others, job, copies, weight_dtype)
        self.device = job.device
        self.steps = 0
        self.last: dict[str, Any] = {}
        self.random = random_state(job.device)
        self.adopted = False
        self._model_buffers = _buffers_of(model)
        self._other_buffers = {owner: _buffers_of(each) for owner, each in others.items()}

    @property
    def non_finite_steps(self) -> int:
        """Count the gradients that were not finite since the last update."""
        skipped = self.last.get("result", {}).get("skipped")
        return self.last.get(NON_FINITE_BEFORE, 0) + (skipped == NON_FINITE) if skipped else 0

    def buffer_versions(self) -> dict[str, tuple[int, int]]:
        return {name: (id(each), each._version) for name, each in self._model_buffers().items()}

    def commit(self, record: dict[str, Any]) -> None:
        """Count a step whose update has been made, or skipped."""
        self.last = record | {NON_FINITE_BEFORE: self.non_finite_steps}
        self.steps, self.random = record["result"]["step"], random_state(self.device)
        self.objects.forget()

    def savepoint(self) -> Callable[[], None]:
        """Give a function that undoes what an attempt does to buffers and objects."""
        getters = [self._model_buffers, *self._other_buffers.values()]
        before = [{name: buffer.clone() for name, buffer in get().items()} for get in getters]
        snapshot = self.objects.snapshot() if self.objects else None

        def undo() -> None:
            for get, values in zip(getters, before, strict=True):
                _fill(get(), values)
            if snapshot:
                self.objects.restore(snapshot)

        return undo

    def apply_random(self) -> None:
        """Give torch the random state that came with a state from elsewhere, once."""
        if self.adopted:
            set_random_state(self.random, self.device)
        self.adopted = False

    def metadata(self) -> dict[str, Any]:
        """Give all but the tensors as JSON. Its keys are part of the checkpoint's format."""
        optimizer, names = self.optimizer, self.tensors.names
        slots: dict[str, dict[str, str]] = {}
        scalars: dict[str, dict[str, object]] = {}
        for parameter, state in optimizer.state.items():
            name = names[parameter]
            slots[name] = {k: dtype_name(v.dtype) for k, v in state.items() if is_sharded(v)}
            scalars[name] = {k: v for k, v in state.items() if not is_sharded(v)}
        objects, groups = self.objects.at_top or self.objects.snapshot()
        schedule = self.lr_scheduler.state_dict() if self.lr_scheduler else None
        return {
            "steps": self.steps,
            "last": encode(self.last, "the last step"),
            "slots": slots,
            "scalars": encode(scalars, "the optimizer"),
            "groups": encode(groups, "the optimizer"),
            "schedule": encode(schedule, "the lr_scheduler"),
            "buffers": encode(self._model_buffers(), "the model"),
            "objects": {name: encode(each, f"state[{name!r}]") for name, each in objects.items()},
            "models": {owner: encode(get(), owner) for owner, get in self._other_buffers.items()},
        }

    def adopt(self, metadata: dict[str, Any], keep: Collection[str] = ()) -> None:
        """Take another's metadata. The tensors are then empty, to be recut and filled."""
        self.tensors.discard(keep)
        optimizer, names = self.optimizer, self.tensors.names
        loaded, scalars = optimizer.state_dict(), decode(metadata["scalars"])
        order = [names[p] for group in optimizer.param_groups for p in group["params"]]
        loaded["state"] = {
            index: scalars[name]
            | {k: torch.empty(0, dtype=dtype_of(v)) for k, v in metadata["slots"][name].items()}
            for index, name in enumerate(order)
            if name in scalars
        }
        for group, options in zip(loaded["param_groups"], decode(metadata["groups"]), strict=True):
            group.update(options)
        with self.tensors.masters.as_parameters():  # torch gives the state their type
            optimizer.load_state_dict(loaded)
        if self.lr_scheduler:
            self.lr_scheduler.load_state_dict(decode(metadata["schedule"]))
        self.objects.adopt(_snapshot_in(metadata))
        _fill(self._model_buffers(), decode(metadata["buffers"]))
        for owner in self._other_buffers.keys() - keep:
            _fill(self._other_buffers[owner](), decode(metadata["models"][owner]))
        self.steps, self.last = metadata["steps"], decode(metadata["last"])
        self.adopted = True

    def foresee(self, metadata: Callable[[], dict[str, Any]]) -> None:
        """Take the objects' state from a worker whose loop has come round, for a checkpoint."""
        if self.objects and not self.objects.at_top:
            self.objects.at_top = _snapshot_in(metadata())

    def identity(self) -> dict[str, object]:
        """List what a checkpoint or a joining worker must have in common with this state."""
        optimizer, names = self.optimizer, self.tensors.names
        groups = {p: index for index, g in enumerate(optimizer.param_groups) for p in g["params"]}
        facts: dict[str, object] = {}
        for name, parameter, spec in self.tensors.shards:
            dtype = torch.float32 if parameter in self.tensors.masters.specs else parameter.dtype
            facts[f"the parameter {name}"] = f"{dtype_name(dtype)}{[*spec.plain_shape]}"
        for name, buffer in self._model_buffers().items():
            facts[f"the buffer {name}"] = f"{dtype_name(buffer.dtype)}{[*buffer.shape]}"
        facts["the optimizer"] = name_of(optimizer)
        facts["the lr_scheduler"] = self.lr_scheduler and type(self.lr_scheduler).__name__
        return facts | {f"the optimizer's group for {names[p]}": i for p, i in groups.items()}


def _buffers_of(model: nn.Module) -> Callable[[], dict[str, Tensor]]:
    """Give a function that finds the buffers of a model's state dict, which it may replace."""
    saved = model.state_dict(keep_vars=True).keys()
    names = [name for name, _ in model.named_buffers() if name in saved]
    return lambda: {name: model.get_buffer(name) for name in names}


def _fill(buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        buffers[name].data.copy_(value)


def _snapshot_in(metadata: Mapping[str, Any]) -> Snapshot:
    objects = {name: decode(each) for name, each in metadata.get("objects", {}).items()}
    return Snapshot(objects, decode(metadata["groups"]))


def random_state(device: torch.device) -> dict[str, Tensor]:
    gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **gpu}


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
