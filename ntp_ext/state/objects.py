"""The objects that a training loop advances by itself, such as a schedule or a sampler."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ntp_ext.state.codec import encode

LOCAL_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable"}  # of an optimizer


class Snapshot(NamedTuple):
    """Holds the objects' state dicts, and the optimizer's options, which a schedule changes."""

    objects: dict[str, Any]
    groups: list[dict[str, Any]]


class LoopObjects:
    """Takes the objects' state at the top of the loop, and brings it back at that same point.

    Anywhere else, a schedule may be a step behind the weights, or a sampler a batch ahead.

    Attributes:
        at_top: The snapshot that goes with the current weights, once the loop has come round.
    """

    def __init__(self, state: Mapping[str, Any], optimizer: Optimizer) -> None:
        self.objects = {k: each for k, each in state.items() if not isinstance(each, nn.Module)}
        self.at_top: Snapshot | None = None
        self._optimizer = optimizer
        self._is_adopted = False
        for name, each in self.objects.items():
            if isinstance(each, Optimizer):
                raise ValueError(f"state[{name!r}] is an optimizer: pass the only one as optimizer")
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise ValueError(f"state[{name!r}] needs a state_dict and a load_state_dict")

    @property
    def checked(self) -> list[str]:
        """Name the objects that must be alike on all ranks, and stay as they were saved."""
        return [
            k for k, each in self.objects.items() if not getattr(each, "differs_by_rank", False)
        ]

    def __bool__(self) -> bool:
        return bool(self.objects)

    def snapshot(self) -> Snapshot:
        groups = [
            {key: value for key, value in group.items() if key not in LOCAL_OPTIONS}
            for group in self._optimizer.param_groups
        ]
        return deepcopy(Snapshot({k: v.state_dict() for k, v in self.objects.items()}, groups))

    def restore(self, snapshot: Snapshot) -> None:
        """Load a snapshot into the objects that differ from it, and leave the others alone."""
        objects, groups = deepcopy(snapshot)
        for name in self.differing(snapshot):
            self.objects[name].load_state_dict(objects[name])
        for group, options in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(options)

    def adopt(self, snapshot: Snapshot) -> None:
        """Load a snapshot from elsewhere now, and again at the top of the loop until a step."""
        if self.objects:
            self.restore(snapshot)
            self.at_top, self._is_adopted = snapshot, True

    def take(self) -> None:
        """Take the snapshot for the current weights, unless one came with them."""
        if self.objects and not self._is_adopted:
            self.at_top = self.snapshot()

    def reach_top(self) -> None:
        if self._is_adopted and self.at_top:
            self.restore(self.at_top)
        self.take()

    def forget(self) -> None:
        """Drop the snapshot, as a step has moved the weights on."""
        self.at_top, self._is_adopted = None, False

    def differing(self, snapshot: Snapshot) -> list[str]:
        """Name the objects whose state is not that in `snapshot`."""
        return [
            name
            for name, each in self.objects.items()
            if name in snapshot.objects
            and encode(snapshot.objects[name], name) != encode(each.state_dict(), name)
        ]
