"""One matrix product for all of a rank's experts, at any sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm.transfers import upload

MAX_GROUPS = 1024


@torch.library.custom_op("ntp_ext::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    """Multiply the next `sizes[g]` rows by `weights[g]`, for each `g`. `sizes` is on the host."""
    rows = rows.contiguous()
    if _suits_kernel(rows, *weights.shape):
        return torch._grouped_mm(rows, weights, _ends(sizes, rows.device)).contiguous()
    result, counts = rows.new_empty(len(rows), weights.shape[2]), sizes.tolist()
    for part, weight, out in zip(
        _split(rows, counts), weights, _split(result, counts), strict=True
    ):
        torch.mm(part, weight, out=out)
    return result


@torch.library.custom_op("ntp_ext::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, sizes: Tensor) -> Tensor:
    """Multiply each group's rows of `left`, transposed, by its rows of `right`."""
    left, right, counts = left.contiguous(), right.contiguous(), sizes.tolist()
    if _suits_kernel(left, len(counts), left.shape[1], right.shape[1]):
        result = torch._grouped_mm(left.T, right, _ends(sizes, left.device)).contiguous()
    else:
        result = left.new_empty(len(counts), left.shape[1], right.shape[1])
        for one, other, out in zip(
            _split(left, counts), _split(right, counts), result, strict=True
        ):
            torch.mm(one.T, other, out=out)
    for group in (group for group, count in enumerate(counts) if not count):
        result[group].zero_()  # a kernel need not write a product over nothing
    return result


def _suits_kernel(rows: Tensor, groups: int, *widths: int) -> bool:
    """Tell whether torch's grouped kernel suits these operands.

    It wants strides of whole 16 bytes. On a GPU it is made for bf16 on Hopper and Blackwell, and
    elsewhere waits for the GPU to learn the sizes. A single row is left out, as it counts as
    contiguous whatever its stride.
    """
    if len(rows) < 2 or any(width * rows.element_size() % 16 for width in widths):
        return False
    if rows.is_cpu:
        return rows.dtype != torch.float64
    generation, _ = torch.cuda.get_device_capability(rows.device)
    return rows.dtype == torch.bfloat16 and generation in (9, 10) and groups < MAX_GROUPS


def _ends(sizes: Tensor, device: torch.device) -> Tensor:
    return upload(sizes.cumsum(0, dtype=torch.int32), device)


def _split(rows: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
    return tuple(rows.split(counts)) if counts else ()


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, sizes = ctx.saved_tensors
    for_rows, for_weights, _ = ctx.needs_input_grad
    return (
        grouped_product(gradient, weights.mT, sizes) if for_rows else None,
        # This way round it is laid out as the parameter is, of which `weights` is the transpose.
        grouped_outer(gradient, rows, sizes).mT if for_weights else None,
        None,
    )


grouped_product.register_fake(
    lambda rows, weights, sizes: rows.new_empty(rows.shape[0], weights.shape[2])
)
grouped_outer.register_fake(
    lambda left, right, sizes: left.new_empty(sizes.shape[0], left.shape[1], right.shape[1])
)
grouped_product.register_autograd(_backward, setup_context=_keep_inputs)
