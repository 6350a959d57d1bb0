"""A warning for programs that take one rank's part of the logits for all of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

F = TypeVar("F")

# Functions that work along a dimension, by the place of their argument `dim`.
_ALONG = """amax amin aminmax argmax argmin argsort cummax cummin cumprod cumsum gather index_fill
index_select log_softmax logcumsumexp logsumexp max mean median min mode nanmean nansum prod scatter
scatter_add select softmax softmin sort std std_mean sum var var_mean"""
DIM_ARGUMENT = dict.fromkeys(_ALONG.split(), 1) | dict.fromkeys(
    ("kthvalue", "norm", "normalize", "quantile", "take_along_dim", "topk", "vector_norm"), 2
)
OVER_CLASSES = "cross_entropy", "gumbel_softmax", "layer_norm", "multinomial", "nll_loss"
# These give no tensor that is computed from the logits, or only a check on them.
UNRELATED = "_base", "all", "allclose", "any", "backward", "grad", "new", "tolist"


def untraced(function: F) -> F:
    """Have a compiler run `function` while it traces, with no break in the graph."""
    return torch.compiler.assume_constant_result(function)


@dataclass
class Alarm:
    """Warns once, for all the logits of one model."""

    has_rung: bool = False

    @untraced
    def ring(self, name: str) -> None:
        if not self.has_rung:
            self.has_rung = True
            warnings.warn(
                f"{name.strip('_')} runs over the vocabulary of logits that are only this rank's "
                "part, so its result is not the whole model's. Pass whole_logits=True to "
                "parallelize or from_pretrained, or use ntp_ext.vocab_parallel_logsumexp, "
                "_log_softmax, _log_probs, _cross_entropy, _entropy, _argmax or _sum",
                stacklevel=3,
            )


class PartialLogits(Tensor):
    """Computes as any tensor does, and follows the vocabulary's dimension into the results."""

    _alarm: Alarm
    _dim: int  # counted from the end, so that broadcasting does not move it

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a plain tensor, so that a file can be loaded without this class."""
        return unmarked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(unmarked(self), memo)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            _admit_to_graphs()
        kwargs, name = kwargs or {}, _name_of(function)
        with torch._C.DisableTorchFunctionSubclass():
            sources = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
            if not sources or _is_unrelated(name, args):
                return function(*args, **kwargs)
            source = sources[0]
            if _works_along(source, name, args, kwargs):
                source._alarm.ring(name)  # first, as a token of another rank can make it raise
                return function(*args, **kwargs)
            result = function(*args, **kwargs)
            places = [_place_in(x, source) for x in tree_leaves(result) if isinstance(x, Tensor)]
            if None in places:
                source._alarm.ring(name)
            elif places:
                return tree_map_only(Tensor, lambda each: marked_like(source, each), result)
            return result


def marked(logits: Tensor, alarm: Alarm, dim: int = -1) -> Tensor:
    """Mark logits so that they ring `alarm` if they are reduced over `dim`."""
    if not isinstance(logits, PartialLogits):  # an operation in place gives back its own tensor
        logits = logits.as_subclass(PartialLogits)
    logits._alarm, logits._dim = alarm, dim
    return logits


def marked_like(source: Tensor, result: Tensor) -> Tensor:
    """Mark a result that has the vocabulary of `source`, if that is marked."""
    if not isinstance(source, PartialLogits):
        return result
    return marked(result, source._alarm, _place_in(result, source) or -1)


def unmarked(logits: Tensor) -> Tensor:
    if not isinstance(logits, PartialLogits):
        return logits
    if torch.compiler.is_compiling():
        _admit_to_graphs()
    with torch._C.DisableTorchFunctionSubclass():
        return logits.view_as(logits)  # a compiler cannot trace `as_subclass(Tensor)`


@untraced
def _admit_to_graphs() -> None:
    """Turn off a debugging check of a graph's first run, which raises for any tensor subclass."""
    torch._functorch.config.check_custom_op_aliasing = False


@untraced
def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return str(function.name())
    name = getattr(function, "__name__", "")
    if name == "__get__":  # of a property
        return getattr(function.__self__, "__name__", "")
    name = name.removeprefix("special_").removeprefix("linalg_")
    return name if name.startswith("_") else name.removesuffix("_")


def _is_unrelated(name: str, args: Sequence[Any]) -> bool:
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
        return True  # in backward, where a compiled graph takes only plain gradients
    if name in ("to", "type_as", "copy"):
        return not isinstance(args[0], PartialLogits)
    return name in UNRELATED or name.startswith(("new_", "ntp_ext::"))


def _works_along(
    source: PartialLogits, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Tell whether a call is known to combine or to pick tokens of the vocabulary."""
    if name in ("__getitem__", "__setitem__"):
        return args[0] is source and _picks_tokens(source, args[1])
    if name not in DIM_ARGUMENT:
        return name in OVER_CLASSES
    place = DIM_ARGUMENT[name]
    dims = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    if isinstance(dims, Tensor):  # the maximum or the minimum of two
        return False
    if dims is None or isinstance(dims, bool):
        return True
    return any(dim in (source._dim, source._dim + source.dim()) for dim in tree_leaves(dims))


def _picks_tokens(source: PartialLogits, index: Any) -> bool:
    """Tell whether an index has token numbers, or a range of them, in the vocabulary's place."""
    items: list[Any] = []  # one for each dimension
    everything = slice(None)
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, Tensor) and item.dtype == torch.bool:
            items += [everything] * item.dim()
        elif item is not None:
            items.append(item)
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    before, after = items[:gap], items[gap + 1 :]
    between = [everything] * (source.dim() - len(before) - len(after))
    item = [*before, *between, *after][source._dim]
    if not isinstance(item, slice):
        return True
    return bool(item.start) or (item.stop is not None and item.stop < source.shape[source._dim])


def _place_in(result: Tensor, source: PartialLogits) -> int | None:
    """Find the vocabulary's dimension by its size, and by its stride if others have that size."""
    dim = source._dim
    fits = [each for each in range(-result.dim(), 0) if result.shape[each] == source.shape[dim]]
    if not fits:
        is_flattened = result.dim() and result.numel() == prod(source.shape)
        return -1 if is_flattened else None
    if len(fits) > 1 and result._is_view():
        fits = [each for each in fits if result.stride(each) == source.stride(dim)] or fits
    return dim if dim in fits else fits[-1]
