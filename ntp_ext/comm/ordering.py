"""Operators that a compiler must neither drop nor reorder.

Ranks compile different graphs, as their shapes differ. Two collectives that were swapped on one
rank alone would hang, or add up tensors that have nothing to do with each other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

Kernel = Callable[..., Tensor | tuple[Tensor, ...]]


def ordered_operator(fake: Kernel) -> Callable[[Kernel], Any]:
    """Make a decorator for an ordered operator. `fake` gives an empty tensor like its result."""

    def define(kernel: Kernel) -> Any:
        operator = torch.library.custom_op(f"ntp_ext::{kernel.__name__}", kernel, mutates_args=())
        operator.register_effect(EffectType.ORDERED)

        def trace(*arguments: Any) -> Any:
            _order_in_inductor(kernel.__name__)  # only now, as inductor is slow to import
            return fake(*arguments)

        operator.register_fake(trace)
        return operator

    return define


@cache
def _order_in_inductor(name: str) -> None:
    """Make inductor keep an operator's effects in order.

    It notes an effect's predecessor under a buffer's name, but looks for it under the operation's.
    This notes it under the name that is read.
    """
    from torch._inductor.lowering import fallback_handler, register_lowering
    from torch._inductor.virtualized import V

    overload = getattr(torch.ops.ntp_ext, name).default
    call = fallback_handler(overload, add_to_fallback_set=False)

    def lower(*arguments: Any) -> Any:
        graph: Any = V.graph
        previous, first = graph.effectful_ops.get(EffectType.ORDERED), len(graph.operations)
        result = call(*arguments)
        for operation in graph.operations[first:] if previous else ():
            graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
        return result

    register_lowering(overload, type_promotion_kind=None)(lower)
