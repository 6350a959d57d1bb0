"""A parameter whose values are on their way, and that waits for them when it is first used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_FACTS = "shape dtype device ndim is_cpu is_cuda is_meta requires_grad grad grad_dtype _version"
_METHODS = "dim size numel element_size is_floating_point __len__"
VALUELESS = frozenset(
    [getattr(Tensor, name).__get__ for name in _FACTS.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [Tensor.grad.__set__]  # type: ignore[union-attr]
)


class Arriving(nn.Parameter):
    """Stands in as a parameter's class, as torch's lazy parameters do.

    Unlike a module's hook, this sees every use, so no code can read a weight that is not there.
    """

    @staticmethod
    def expect(parameter: nn.Parameter, fetch: Callable[[], None]) -> None:
        """Have the first use of `parameter` call `fetch`, which must `admit` it or raise."""
        vars(parameter)["_arriving"] = type(parameter), fetch
        parameter.__class__ = Arriving

    @staticmethod
    def admit(parameter: nn.Parameter) -> None:
        parameter.__class__, _ = vars(parameter).pop("_arriving")

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in VALUELESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        for each in tree_leaves((args, kwargs)):
            if type(each) is Arriving:
                vars(each)["_arriving"][1]()
        return func(*args, **kwargs or {})
