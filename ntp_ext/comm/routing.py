"""The uneven all-to-all that takes tokens to their experts' ranks, and back.

Rows are sorted by expert at both ends: `local` at their tokens' source, `routed` at the experts.
Shard `s` has experts `marks[s]` to `marks[s + 1]`. A run is the rows of one rank for one expert.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm.job import Job
from ntp_ext.comm.ordering import ordered_operator
from ntp_ext.native.rows import Rows, counting_sort, has_kernels, scatter_rows, sum_rows

# From this mean size, a message for each run costs less than a pass to bundle each peer's runs.
# On a GPU that pass is cheap, and a peer's every message is one more launch.
LONG_RUN_BYTES = {"cpu": 256 << 10, "cuda": 8 << 20}


@torch.library.custom_op("ntp_ext::sort_choices", mutates_args=())
def sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return each choice's row at the source, and the counts of the experts and of bad choices."""
    return counting_sort(choices, experts)


sort_choices.register_fake(
    lambda choices, experts: (choices.new_empty(choices.shape), choices.new_empty(experts + 1))
)


@ordered_operator(lambda counts, _, degree: counts.new_empty(degree, counts.shape[0], device="cpu"))
def routing_table(counts: Tensor, handle: int, degree: int) -> Tensor:
    """Gather how many rows each rank has for each expert, onto the host."""
    # The host sizes the messages. This is the one place where a layer waits for the GPU.
    return Job.of(handle).tp.all_gather(counts[None], [1] * degree).cpu()


class _Route:
    """Describes one rank's part of an all-to-all.

    Args:
        direct: Its runs for its own experts are left out of `local`, and used in `routed`.
    """

    def __init__(self, table: Tensor, handle: int, marks: Sequence[int], direct: bool) -> None:
        self.job, self.marks, self.direct = Job.of(handle), marks, direct
        counts = table.numpy()
        self.table, strays = counts[:, : marks[-1]], counts[:, marks[-1] :]
        if strays.any():  # which all ranks see, so none is left waiting
            raise ValueError(f"{strays.sum()} choices are not from 0 to {marks[-1] - 1}")
        self.own = slice(*marks[self.job.shard : self.job.shard + 2])
        self.at_source, self.at_experts = self.table[self.job.shard].copy(), self.table[:, self.own]
        if direct:
            self.at_source[self.own] = 0

    def rows(self, choices: Tensor, places: Tensor, local: Tensor, routed: Tensor) -> Rows:
        if not self.direct:
            return Rows(places, local)
        shard, starts = self.job.shard, _starts(self.at_source)
        starts[self.own] = (
            len(local) + _starts(self.at_experts.sum(0)) + self.at_experts[:shard].sum(0)
        )
        shifts = torch.from_numpy(starts - _starts(self.table[shard]))
        return Rows(
            places + shifts.to(places.device, non_blocking=True).take(choices), local, routed
        )

    def exchange(self, local: Tensor, routed: Tensor, back: bool) -> None:
        """Fill `routed` from `local`, or on the way `back` the reverse."""
        shard, degree = self.job.shard, self.job.degree
        peers = [peer for peer in range(degree) if peer != shard]
        runs = local.split_with_sizes(self.at_source.tolist())
        by_owner = [runs[start:stop] for start, stop in pairwise(self.marks)]
        runs = routed.split_with_sizes(self.at_experts.T.flatten().tolist())
        by_source = [runs[source::degree] for source in range(degree)]
        copies = [] if self.direct else list(zip(by_owner[shard], by_source[shard], strict=True))

        row_bytes = local.shape[1:].numel() * local.element_size()
        if self.table.sum() * row_bytes < self.table.size * LONG_RUN_BYTES[local.device.type]:
            bundles = local.split_with_sizes([sum(map(len, runs)) for runs in by_owner])
            by_owner = [(bundle,) for bundle in bundles]
            for peer in peers if self.at_experts.shape[1] > 1 else ():
                sizes = self.at_experts[peer].tolist()
                bundle = routed.new_empty(sum(sizes), *routed.shape[1:])
                copies += zip(bundle.split_with_sizes(sizes), by_source[peer], strict=True)
                by_source[peer] = (bundle,)

        ours, theirs = ([(p, run) for p in peers for run in by[p]] for by in (by_owner, by_source))
        if back:
            _copy(copies)
            self.job.tp.exchange(theirs, ours)
        else:
            self.job.tp.exchange(ours, theirs)
            _copy([pair[::-1] for pair in copies])


def _starts(sizes: Any) -> Any:
    return sizes.cumsum() - sizes


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each pair's second to its first, on a GPU in one launch for many."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)


def _fake_rows(like: Tensor, dtype: torch.dtype, size: int | None) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size() if size is None else size
    return like.new_empty(count, *like.shape[1:], dtype=dtype)


@ordered_operator(lambda rows, table, handle, marks, back, size: _fake_rows(rows, rows.dtype, size))
def all_to_all(
    rows: Tensor, table: Tensor, handle: int, marks: Sequence[int], back: bool, size: int | None
) -> Tensor:
    """Move rows that are sorted by expert already.

    Args:
        back: From the experts to where the rows came from.
        size: The rows of the result, if that is known. It tells a compiler so.
    """
    route, rows = _Route(table, handle, marks, direct=False), rows.contiguous()
    result = rows.new_empty((route.at_source if back else route.at_experts).sum(), *rows.shape[1:])
    local, routed = (result, rows) if back else (rows, result)
    route.exchange(local, routed, back)
    return result


def _scatter_and_send(
    tokens: Tensor, weights: Tensor | None, kept: Tensor | None, dtype: torch.dtype, *path: Any
) -> tuple[Tensor, Tensor]:
    choices, places, table, handle, marks = path
    route = _Route(table, handle, marks, has_kernels(tokens.dtype, dtype))
    routed, local = (
        tokens.new_empty(sizes.sum(), tokens.shape[-1], dtype=dtype)
        for sizes in (route.at_experts, route.at_source)
    )
    summed = None if kept is None else Rows(places, kept)
    dots = scatter_rows(tokens, route.rows(choices, places, local, routed), weights, summed)
    route.exchange(local, routed, back=False)
    return routed, dots


@ordered_operator(lambda tokens, dtype, size, *_: _fake_rows(tokens, dtype, size))
def dispatch(
    tokens: Tensor,
    dtype: torch.dtype,
    size: int | None,
    choices: Tensor,
    places: Tensor,
    table: Tensor,
    handle: int,
    marks: Sequence[int],
) -> Tensor:
    """Send each token to its experts, and return the rows for this rank's, in `dtype`.

    `size` is as for `all_to_all`.
    """
    return _scatter_and_send(tokens, None, None, dtype, choices, places, table, handle, marks)[0]


def _fake_sums(
    rows: Tensor, _: Tensor | None, dtype: torch.dtype, keep: bool, choices: Tensor, *path: Any
) -> tuple[Tensor, Tensor]:
    kept = _fake_rows(rows, rows.dtype, choices.numel() if keep else 0)
    return _fake_rows(rows, dtype, choices.shape[0]), kept


@ordered_operator(_fake_sums)
def combine(
    rows: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
    keep: bool,
    choices: Tensor,
    places: Tensor,
    table: Tensor,
    handle: int,
    marks: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Send the experts' rows back, and return each token's weighted sum of them, in `dtype`.

    Args:
        keep: Also give all rows as they are at the source, which the weights' gradient needs.
    """
    route = _Route(table, handle, marks, has_kernels(rows.dtype, dtype) and not keep)
    routed, local = rows.contiguous(), rows.new_empty(route.at_source.sum(), rows.shape[-1])
    route.exchange(local, routed, back=True)
    tokens = sum_rows(route.rows(choices, places, local, routed), weights, dtype)
    return tokens, local if keep else local.new_empty(0, local.shape[1])


def _fake_gradients(
    gradient: Tensor, weights: Tensor, kept: Tensor, dtype: torch.dtype, size: int, *path: Any
) -> tuple[Tensor, Tensor]:
    return _fake_rows(gradient, dtype, size), weights.new_empty(weights.shape)


@ordered_operator(_fake_gradients)
def combine_backward(
    gradient: Tensor,
    weights: Tensor,
    kept: Tensor | None,
    dtype: torch.dtype,
    size: int,
    choices: Tensor,
    places: Tensor,
    table: Tensor,
    handle: int,
    marks: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the rows and, from the `kept` rows, of the weights, in one pass."""
    path = choices, places, table, handle, marks
    rows, dots = _scatter_and_send(gradient, weights, kept, dtype, *path)
    return rows, weights.new_zeros(weights.shape) if kept is None else dots.to(weights.dtype)


def _keep_route(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, table, ctx.handle, ctx.marks, ctx.back, _ = inputs
    ctx.size = rows.shape[0]
    ctx.save_for_backward(table)


def _retrace(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    route = *ctx.saved_tensors, ctx.handle, ctx.marks, not ctx.back, ctx.size
    return all_to_all(gradient, *route), None, None, None, None, None


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, _, _, *tensors, ctx.handle, ctx.marks = inputs
    ctx.dtype = tokens.dtype
    ctx.save_for_backward(*tensors)


def _undo_dispatch(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    path = *ctx.saved_tensors, ctx.handle, ctx.marks
    return combine(gradient, None, ctx.dtype, False, *path)[0], *[None] * 7


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, weights, _, keep, *tensors, ctx.handle, ctx.marks = inputs
    if ctx.needs_input_grad[1] and not keep:
        raise ValueError("the weights' gradient needs `keep`")
    ctx.dtype, ctx.size = rows.dtype, rows.shape[0]
    ctx.save_for_backward(weights, output[1] if keep else None, *tensors)
    ctx.set_materialize_grads(False)  # only a second derivative reaches the kept rows


def _undo_combine(
    ctx: Any, gradient: Tensor | None, of_kept: Tensor | None
) -> tuple[Tensor | None, ...]:
    weights, kept, choices, places, table = ctx.saved_tensors
    like, route = (ctx.dtype, ctx.size), (table, ctx.handle, ctx.marks)
    of_rows = of_weights = None
    if gradient is None:
        pass
    elif weights is None:
        of_rows = dispatch(gradient, *like, choices, places, *route)
    elif not torch.is_grad_enabled():
        path = choices, places, *route
        of_rows, of_weights = combine_backward(gradient, weights, kept, *like, *path)
    else:  # the same, in steps that can be differentiated again
        terms = (gradient.unsqueeze(1) * weights.unsqueeze(2)).flatten(0, 1)
        of_rows = dispatch(terms, *like, choices.reshape(-1, 1), places.view(-1, 1), *route)
        of_weights = None if kept is None else (gradient.unsqueeze(1) * kept[places]).sum(2)
    if of_kept is not None and kept is not None:
        moved = all_to_all(of_kept, *route, False, ctx.size)
        of_rows = moved if of_rows is None else of_rows + moved
    return of_rows, of_weights if ctx.needs_input_grad[1] else None, *[None] * 7


all_to_all.register_autograd(_retrace, setup_context=_keep_route)
dispatch.register_autograd(_undo_dispatch, setup_context=_keep_dispatch)
combine.register_autograd(_undo_combine, setup_context=_keep_combine)
