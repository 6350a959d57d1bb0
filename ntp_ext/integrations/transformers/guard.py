"""Refusing a loss that takes one rank's shard for the whole weight."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ntp_ext import Job
from ntp_ext.layers import shards_of

# PEFT counts and describes the weights when it turns an adapter off.
HARMLESS = "__len__", "dim", "ndim", "numel", "requires_grad_"
NO_VALUE = type(None), bool, torch.dtype, torch.device


class WeightGuard(TorchFunctionMode):
    """Raises if a sharded weight is used outside the model's backbone, embedding and head.

    It leaves torch's stack of modes while one of those runs, so their operations cost nothing more.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._names: dict[int, str] = {}
        self._owners: set[Any] = set()
        self._depth = 0

    def add(self, model: Any) -> None:
        shards = shards_of(model, self._job)
        self._names |= {id(each.parameter): each.name for each in shards if each.spec.axes}
        self._owners |= {model.base_model, model.get_decoder()}
        self._owners |= {model.get_input_embeddings(), model.get_output_embeddings()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for owner in self._owners:
                hooks.enter_context(owner.register_forward_pre_hook(self._pause, prepend=True))
                hooks.enter_context(owner.register_forward_hook(self._resume, always_call=True))
            yield

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self._depth += 1  # torch has paused this mode, and a backward pass may call layers again
        try:
            result = function(*args, **kwargs)
        finally:
            self._depth -= 1
        for value in () if isinstance(result, NO_VALUE) else chain(args, kwargs.values()):
            for each in value if isinstance(value, list | tuple) else [value]:
                if id(each) in self._names and _name_of(function) not in HARMLESS:
                    raise ValueError(
                        f"the loss reads {self._names[id(each)]} (in {_name_of(function)}), of "
                        "which a rank has only its shard: call the layer instead"
                    )
        return result

    def _pause(self, *_: object) -> None:
        if not self._depth:
            self.__exit__(None, None, None)
        self._depth += 1

    def _resume(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.__enter__()


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name  # of a property
