"""One worker's share of the weights and the optimizer's state, cut for whichever slot it has."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers.sharded import Shard, shards_of
from ntp_ext.native import repack
from ntp_ext.plan import Slot, TensorSpec
from ntp_ext.plan.intervals import Move
from ntp_ext.plan.migration import Holding
from ntp_ext.plan.place import Chunks
from ntp_ext.state.masters import Masters, replace_data


class Entry(NamedTuple):
    """Names a weight, or with a `moment` the optimizer's tensor of that name for it.

    With a sharded optimizer, `spec` has stripes, and the weight stands for its master.

    Attributes:
        owner: The name of its model, unless that is the one that is trained.
    """

    name: str
    moment: str | None
    parameter: nn.Parameter
    spec: TensorSpec
    owner: str | None = None

    @property
    def is_master(self) -> bool:
        return self.moment is None and self.spec.stripes is not None

    @property
    def key(self) -> str:
        return self.name if self.moment is None else f"{self.name}:{self.moment}"


class ShardedTensors:
    """Finds the tensors that are cut by slot, and cuts them anew in their own memory.

    Args:
        copies, weight_dtype: As for `Masters`.

    Attributes:
        shards, other_shards: The trained model's parameters, and each other model's by its name.
        holding: What the entries are cut for.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Mapping[str, nn.Module],
        job: Job,
        copies: int | None = None,
        weight_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.optimizer = optimizer
        self.holding = Holding.of(job.slot)
        self.shards = shards_of(model, job)
        self.names: dict[Tensor, str] = {shard.parameter: shard.name for shard in self.shards}
        self.other_shards = {owner: self._claim(owner, each, job) for owner, each in others.items()}
        self.masters = Masters(self.shards, job.launched, copies, weight_dtype)
        self._buffers: dict[str, Tensor] = {}
        self._reserved_for: int | None = None

    def begin(self, slot: Slot) -> None:
        """Take the first slot, and of any moments that the optimizer has already, its parts."""
        self.holding = Holding.of(slot)
        self.masters.settle_in(slot)
        for entry in self.entries():
            if entry.moment and self.tensor(entry).shape != entry.parameter.shape:
                raise _not_elementwise(entry)
            if entry.moment and entry.spec.stripes:
                kept = self.masters.kept(entry.parameter, self.tensor(entry))
                self._assign(entry, kept, kept.shape)

    def entries(self) -> list[Entry]:
        """List the sharded tensors, in one order on all ranks. Moments come with a first update."""
        entries = []
        for name, parameter, spec in self.shards:
            spec = self.masters.specs.get(parameter, spec)
            entries.append(Entry(name, None, parameter, spec))
            for moment, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if is_sharded(value):
                    entries.append(Entry(name, moment, parameter, spec))
        for owner, shards in self.other_shards.items():
            entries += [Entry(s.name, None, s.parameter, s.spec, owner) for s in shards]
        return entries

    def tensor(self, entry: Entry) -> Tensor:
        """Give an entry's values. A master that lies within its weight comes as a copy."""
        if entry.is_master:
            return self.masters.value(entry.parameter)
        if entry.moment is None:
            return entry.parameter.detach()
        return self.optimizer.state[entry.parameter][entry.moment]

    def dtype(self, entry: Entry) -> torch.dtype:
        return torch.float32 if entry.is_master else self.tensor(entry).dtype

    def widths(self, parts: int | None = None) -> list[tuple[TensorSpec, float]]:
        """List all that a group holds, gradients too, with the bytes for an element of each.

        Args:
            parts: How many it keeps of a sharded optimizer's. By default, its own at launch.
        """
        masters, plain = self.masters, {shard.parameter: shard.spec for shard in self.shards}
        share = (parts or masters.copies or 0) / masters.parts
        widths: list[tuple[TensorSpec, float]] = []
        for entry in self.entries():
            width = self.dtype(entry).itemsize * (share if entry.spec.stripes else 1)
            if entry.is_master:
                width = masters.dtype.itemsize + width * (masters.dtype != torch.float32)
            widths.append((plain.get(entry.parameter, entry.spec), width))
        return widths + [(spec, 4) for parameter, spec in plain.items() if parameter.requires_grad]

    def bytes_at(self, degree: int, chunks: Chunks | None = None, parts: int | None = None) -> int:
        """Give the most that a rank holds at `degree`, with its gradients."""
        widths = self.widths(parts)
        return max(
            ceil(sum(prod(spec.local_shape(degree, shard, chunks)) * w for spec, w in widths))
            for shard in range(degree)
        )

    def recut(self, entry: Entry, slot: Slot, kept: Sequence[Move] = ()) -> Tensor:
        """Give `entry` the shape for `slot`, in its own memory if it stays and that has room.

        Returns it flattened. Only what `kept` moves is valid.
        """
        shape = entry.spec.local_shape(*slot)
        buffer = self._memory(entry)
        if prod(shape) <= len(buffer) and entry.spec.is_in(slot.chunks):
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
        return sum(self._memory(e).nbytes - self.tensor(e).nbytes for e in self._lasting())

    def reserve(self, slots: Sequence[Slot]) -> None:
        """Make every entry contiguous, with the room to be recut for any of `slots`."""
        self._reserved_for = len(self.optimizer.state) if slots else None
        own = self.holding.slot(0)
        for entry in self._lasting():
            tensor = self.tensor(entry)
            if own and tensor.shape != entry.spec.local_shape(*own):
                raise _not_elementwise(entry)
            size = max([tensor.numel(), *(prod(entry.spec.local_shape(*p)) for p in slots)])
            if not tensor.is_contiguous() or size > len(self._memory(entry)):
                buffer = self._reallocate(entry, size, [(0, 0, tensor.numel())])
                self._assign(entry, buffer, tensor.shape)

    def discard(self, keep: Collection[str] = ()) -> None:
        """Free every entry, but for those of the other models in `keep`."""
        self.holding = Holding.of(None)
        self.masters.discard()
        for entry in self._lasting():
            if entry.owner not in keep:
                self._assign(entry, self.tensor(entry).new_empty(0), (0,))
        self._buffers.clear()
        self._reserved_for = None

    def sharding(self) -> dict[str, object]:
        """Say how every model is cut, which a joining worker must have in common with the job."""
        shards = [*self.shards, *(shard for each in self.other_shards.values() for shard in each)]
        return {f"the sharding of {n}": (spec, p.dtype, p.requires_grad) for n, p, spec in shards}

    def _lasting(self) -> list[Entry]:
        """List the entries but the masters, which come and go."""
        return [entry for entry in self.entries() if not entry.is_master]

    def _claim(self, owner: str, model: nn.Module, job: Job) -> list[Shard]:
        """List another model's parameters, but for those that it shares with an earlier one."""
        shards = [
            Shard(f"{owner}/{name}", parameter, spec)
            for name, parameter, spec in shards_of(model, job)
            if parameter not in self.names
        ]
        for name, parameter, _ in shards:
            if parameter.device != job.device:
                raise ValueError(f"{name} is on {parameter.device}: move it to job.device")
            self.names[parameter] = name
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
        view = buffer[: prod(shape)].view(tuple(shape))
        if entry.is_master:
            self.masters.values[entry.parameter] = view
            return
        self._buffers[entry.key] = buffer
        if entry.moment is not None:
            self.optimizer.state[entry.parameter][entry.moment] = view
        else:
            replace_data(entry.parameter, view)


def _not_elementwise(entry: Entry) -> ValueError:
    return ValueError(
        f"the optimizer's {entry.moment} for {entry.name} does not have that parameter's shape, "
        "so it cannot be element-wise"
    )


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
