"""Several optimizers that act as one."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

from torch.optim import Optimizer


class ChainedOptimizer(Optimizer):
    """Joins optimizers of different parameters, such as Muon and AdamW.

    It has all their parameter groups and all their state, so one schedule serves them all.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = [member for each in optimizers for member in members_of(each)]
        super().__init__([group for each in self.optimizers for group in each.param_groups], {})
        for each in self.optimizers:
            self.state.update(each.state)
        self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for each in self.optimizers:
            each.step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is g for each in self.optimizers for g in each.param_groups):
            raise ValueError("give each optimizer all its groups before chaining them")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pass on the new groups and state that `load_state_dict` brings."""
        super().__setstate__(state)
        self._share()

    def _share(self) -> None:
        groups = iter(self.param_groups)
        for each in self.optimizers:
            each.param_groups, each.state = list(islice(groups, len(each.param_groups))), self.state


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, ChainedOptimizer) else [optimizer]


def name_of(optimizer: Optimizer) -> str:
    return " and ".join(type(each).__name__ for each in members_of(optimizer))
