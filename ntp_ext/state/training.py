"""One worker's share of the weights and the optimizer's state, cut for whichever slot it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ntp_ext.comm import Job
from ntp_ext.layers.sharded import Shard, shards_of
from ntp_ext.native import repack
from ntp_ext.plan import Slot, TensorSpec
from ntp_ext.plan.migration import Holding
from ntp_ext.plan.sync import Move
from ntp_ext.state.codec import decode, dtype_name, dtype_of, encode
from ntp_ext.state.objects import LoopObjects, Snapshot

NON_FINITE = "non-finite gradient"
NON_FINITE_BEFORE = "non-finite steps before"  # in the record of a step


class Entry(NamedTuple):
    """Names a weight, or with a `moment` the optimizer's tensor of that name for it.

    Attributes:
        owner: The name of its model, unless that is the one that is trained.
    """

    name: str
    moment: str | None
    parameter: nn.Parameter
    spec: TensorSpec
    owner: str | None = None

    @property
    def key(self) -> str:
        return self.name if self.moment is None else f"{self.name}:{self.moment}"


class TrainingState:
    """Holds the `entries`, which are sharded, and the `metadata`, which all ranks have whole.

    Args:
        others: The models that are not trained, by name.
        objects: Whatever else has a state dict.

    Attributes:
        steps: The steps that it is the result of.
        last: The record of the last of them.
        random: torch's generators, as the last step left them.
        adopted: Whether it came from elsewhere, so that `random` is not yet this process's.
        holding: What the entries are cut for.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        lr_scheduler: LRScheduler | None,
        job: Job,
        others: Mapping[str, nn.Module] = {},
        objects: Mapping[str, Any] = {},
    ) -> None:
        self.model = model
        self.models = [model, *others.values()]
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.objects = LoopObjects(objects, optimizer)
        self.device = job.device
        self.steps = 0
        self.last: dict[str, Any] = {}
        self.random = random_state(job.device)
        self.adopted = False
        self.holding = Holding.of(job.slot)
        self.shards = shards_of(model, job)
        self._names: dict[Tensor, str] = {shard.parameter: shard.name for shard in self.shards}
        self.other_shards = {owner: self._claim(owner, each, job) for owner, each in others.items()}
        self._model_buffers = _buffers_of(model)
        self._other_buffers = {owner: _buffers_of(each) for owner, each in others.items()}
        self._buffers: dict[str, Tensor] = {}
        self._reserved_for: int | None = None

    @property
    def non_finite_steps(self) -> int:
        """Count the gradients that were not finite since the last update."""
        skipped = self.last.get("result", {}).get("skipped")
        return self.last.get(NON_FINITE_BEFORE, 0) + (skipped == NON_FINITE) if skipped else 0

    def commit(self, record: dict[str, Any]) -> None:
        """Count a step whose update has been made, or skipped."""
        self.last = record | {NON_FINITE_BEFORE: self.non_finite_steps}
        self.steps, self.random = record["result"]["step"], random_state(self.device)
        self.objects.at_top = None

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

    def entries(self) -> list[Entry]:
        """List the sharded tensors, in one order on all ranks. Moments come with a first update."""
        entries = []
        for name, parameter, spec in self.shards:
            entries.append(Entry(name, None, parameter, spec))
            for moment, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if _is_sharded(value):
                    entries.append(Entry(name, moment, parameter, spec))
        for owner, shards in self.other_shards.items():
            entries += [Entry(s.name, None, s.parameter, s.spec, owner) for s in shards]
        return entries

    def tensor(self, entry: Entry) -> Tensor:
        if entry.moment is None:
            return entry.parameter.detach()
        return self.optimizer.state[entry.parameter][entry.moment]

    def bytes_at(self, degree: int) -> int:
        """Give the most that a rank holds at `degree`, with its gradients."""
        copies = [(entry.spec, self.tensor(entry).element_size()) for entry in self.entries()]
        copies += [
            (s.spec, s.parameter.element_size()) for s in self.shards if s.parameter.requires_grad
        ]
        return max(
            sum(prod(spec.local_shape(degree, shard)) * width for spec, width in copies)
            for shard in range(degree)
        )

    def recut(self, entry: Entry, slot: Slot, kept: Sequence[Move] = ()) -> Tensor:
        """Give `entry` the shape for `slot`, in its own memory if that has room.

        Returns it flattened. Only what `kept` moves is valid.
        """
        shape = entry.spec.local_shape(*slot)
        buffer = self._memory(entry)
        if prod(shape) <= len(buffer):
            repack(buffer, kept)
        else:
            buffer = self._reallocate(entry, prod(shape), kept)
        self._assign(entry, buffer, shape)
        return buffer[: prod(shape)]

    @property
    def is_reserved(self) -> bool:
        """Tell whether `reserve` holds, as it does until moments are added or entries freed."""
        return self._reserved_for == len(self.optimizer.state)

    @property
    def headroom_bytes(self) -> int:
        return sum(self._memory(e).nbytes - self.tensor(e).nbytes for e in self.entries())

    def reserve(self, slots: Sequence[Slot]) -> None:
        """Make every entry contiguous, with the room to be recut for any of `slots`."""
        self._reserved_for = len(self.optimizer.state) if slots else None
        for entry in self.entries():
            tensor = self.tensor(entry)
            if tensor.shape != entry.parameter.shape:
                raise ValueError(
                    f"the optimizer's {entry.moment} for {entry.name} does not have that "
                    "parameter's shape, so it cannot be element-wise"
                )
            size = max([tensor.numel(), *(prod(entry.spec.local_shape(*p)) for p in slots)])
            if not tensor.is_contiguous() or size > len(self._memory(entry)):
                buffer = self._reallocate(entry, size, [(0, 0, tensor.numel())])
                self._assign(entry, buffer, tensor.shape)

    def discard(self, keep: Collection[str] = ()) -> None:
        """Free every entry, but for those of the other models in `keep`."""
        self.holding = Holding.of(None)
        for entry in self.entries():
            if entry.owner not in keep:
                self._assign(entry, self.tensor(entry).new_empty(0), (0,))
        self._buffers.clear()
        self._reserved_for = None

    def metadata(self) -> dict[str, Any]:
        """Give all but the entries as JSON. Its keys are part of the checkpoint's format."""
        optimizer, names = self.optimizer, self._names
        slots: dict[str, dict[str, str]] = {}
        scalars: dict[str, dict[str, object]] = {}
        for parameter, state in optimizer.state.items():
            name = names[parameter]
            slots[name] = {k: dtype_name(v.dtype) for k, v in state.items() if _is_sharded(v)}
            scalars[name] = {k: v for k, v in state.items() if not _is_sharded(v)}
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
        """Take another's metadata. The entries are then empty, to be recut and filled."""
        self.discard(keep)
        optimizer, names = self.optimizer, self._names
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
        optimizer.load_state_dict(loaded)
        if self.lr_scheduler:
            self.lr_scheduler.load_state_dict(decode(metadata["schedule"]))
        self.objects.adopt(_snapshot_in(metadata))
        _fill(self._model_buffers(), decode(metadata["buffers"]))
        for owner in self._other_buffers.keys() - keep:
            _fill(self._other_buffers[owner](), decode(metadata["models"][owner]))
        self.steps, self.last = metadata["steps"], decode(metadata["last"])
        self.adopted = True

    def foresee(self, metadata: dict[str, Any]) -> None:
        """Take the objects' state from a worker whose loop has come round, for a checkpoint."""
        if self.objects and not self.objects.at_top:
            self.objects.at_top = _snapshot_in(metadata)

    def sharding(self) -> dict[str, object]:
        """Say how every model is cut, which a joining worker must have in common with the job."""
        shards = [*self.shards, *(shard for each in self.other_shards.values() for shard in each)]
        return {f"the sharding of {n}": (spec, p.dtype, p.requires_grad) for n, p, spec in shards}

    def identity(self) -> dict[str, object]:
        """List what a checkpoint or a joining worker must have in common with this state."""
        optimizer, names = self.optimizer, self._names
        groups = {p: index for index, g in enumerate(optimizer.param_groups) for p in g["params"]}
        facts: dict[str, object] = {}
        for name, parameter, spec in self.shards:
            facts[f"the parameter {name}"] = f"{dtype_name(parameter.dtype)}{[*spec.plain_shape]}"
        for name, buffer in self._model_buffers().items():
            facts[f"the buffer {name}"] = f"{dtype_name(buffer.dtype)}{[*buffer.shape]}"
        facts["the optimizer"] = type(optimizer).__name__
        facts["the lr_scheduler"] = self.lr_scheduler and type(self.lr_scheduler).__name__
        return facts | {f"the optimizer's group for {names[p]}": i for p, i in groups.items()}

    def _claim(self, owner: str, model: nn.Module, job: Job) -> list[Shard]:
        """List another model's parameters, but for those that it shares with an earlier one."""
        shards = [
            Shard(f"{owner}/{name}", parameter, spec)
            for name, parameter, spec in shards_of(model, job)
            if parameter not in self._names
        ]
        for name, parameter, _ in shards:
            if parameter.device != job.device:
                raise ValueError(f"{name} is on {parameter.device}: move it to job.device")
            self._names[parameter] = name
        return shards

    def _memory(self, entry: Entry) -> Tensor:
        tensor, buffer = self.tensor(entry), self._buffers.get(entry.key)
        # An empty tensor has no address, so it is their storages that are compared.
        if buffer is not None and buffer.untyped_storage() is tensor.untyped_storage():
            return buffer
        return tensor.reshape(-1)

    def _reallocate(self, entry: Entry, size: int, kept: Sequence[Move]) -> Tensor:
        old = self.tensor(entry).reshape(-1)
        buffer = old.new_empty(size)
        for to, offset, numel in kept:
            buffer[to : to + numel] = old[offset : offset + numel]
        return buffer

    def _assign(self, entry: Entry, buffer: Tensor, shape: Sequence[int]) -> None:
        self._buffers[entry.key] = buffer
        view = buffer[: prod(shape)].view(tuple(shape))
        if entry.moment is not None:
            self.optimizer.state[entry.parameter][entry.moment] = view
            return
        if view.shape != entry.parameter.shape:
            entry.parameter.grad = None
            # While any old graph lives, autograd expects the old shape, unless the dtype changes.
            entry.parameter.data = view.new_empty(0, dtype=torch.complex128)
        entry.parameter.data = view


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


def _is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def random_state(device: torch.device) -> dict[str, Tensor]:
    gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **gpu}


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
