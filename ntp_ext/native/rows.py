"""The kernels that take tokens to their experts and back. No index makes them leave a buffer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntp_ext.native.buffers import address, stream_handle
from ntp_ext.native.build import core
from ntp_ext.native.kernels import _require_kernels, element_type

MAX_GRID = 2**31 - 1  # a block for each token, as nothing else needs the GPU meanwhile


class Rows(NamedTuple):
    """Locates a row for each choice of each token.

    `places` is `[tokens, top_k]`, and counts on from the rows of `first` into those of `second`.
    """

    places: Tensor
    first: Tensor
    second: Tensor | None = None


def has_kernels(*dtypes: torch.dtype) -> bool:
    """Say whether these types run on the kernels. Others run in torch, and on one buffer only."""
    return all(dtype in (torch.float32, torch.bfloat16) for dtype in dtypes)


def counting_sort(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return each choice's place in a stable sort, and how often each expert was chosen.

    Choices that name no expert are placed last, and have one more count.
    """
    if experts < 0:
        raise ValueError(f"there cannot be {experts} experts")
    choices, device = choices.contiguous(), choices.device
    places, counts = choices.new_empty(choices.shape), choices.new_empty(experts + 1)
    results = address(places, device), address(counts, device)
    source = _checked(choices, device, torch.int64, choices.shape)
    _launch("sort_choices", core.SortArgs(source, choices.numel(), experts, *results), device)
    return places, counts


def scatter_rows(
    tokens: Tensor, rows: Rows, weights: Tensor | None = None, summed: Rows | None = None
) -> Tensor:
    """Write each token to its rows, times their weights. A place outside the buffers is skipped.

    Returns:
        Each token's dot products with its `summed` rows, or else nothing. If `tokens` is the
        gradient of `sum_rows`, these are that of its weights.
    """
    tokens, device = tokens.contiguous(), tokens.device
    _check_rows(tokens, rows, weights, summed)
    if not has_kernels(tokens.dtype, rows.first.dtype):
        terms = _widened(tokens).unsqueeze(1)
        weighted = terms if weights is None else terms * weights.unsqueeze(2)
        rows.first[rows.places] = weighted.to(rows.first.dtype)
        return (terms * summed.first[summed.places]).sum(2) if summed else terms.new_empty(0)
    weights = None if weights is None else weights.float().contiguous()
    dots = tokens.new_empty(rows.places.shape if summed else 0, dtype=torch.float32)
    extras = _addresses(summed or rows), address(dots, device) if summed else 0
    _launch("scatter_rows", core.ScatterArgs(_row_args(tokens, rows, weights), *extras), device)
    return dots


def sum_rows(rows: Rows, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Add up each token's rows, times their weights, in fp32 and in order, and round once.

    A place outside the buffers makes its token NaN.
    """
    tokens = rows.first.new_empty(len(rows.places), rows.first.shape[-1], dtype=dtype)
    _check_rows(tokens, rows, weights)
    if not has_kernels(dtype, rows.first.dtype):
        terms = _widened(rows.first[rows.places])
        return tokens.copy_((terms if weights is None else terms * weights.unsqueeze(2)).sum(1))
    weights = None if weights is None else weights.float().contiguous()
    _launch("sum_rows", _row_args(tokens, rows, weights), tokens.device)
    return tokens


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_rows(
    tokens: Tensor, rows: Rows, weights: Tensor | None, summed: Rows | None = None
) -> None:
    shape, device, dtype = rows.places.shape, tokens.device, rows.first.dtype
    if tokens.dim() != 2 or len(shape) != 2 or len(tokens) != shape[0]:
        raise ValueError(
            "expected tokens of [count, hidden] and choices of [count, k], "
            f"not {list(tokens.shape)} and {list(shape)}"
        )
    if weights is not None and weights.shape != shape:
        raise ValueError(f"expected weights of {list(shape)}, not {list(weights.shape)}")
    for places, first, second in filter(None, (rows, summed)):
        if second is not None and not has_kernels(tokens.dtype, dtype):
            raise ValueError("only rows of float32 or bfloat16 can be in two buffers")
        _checked(places, device, torch.int64, shape)
        for buffer in [first] if second is None else [first, second]:
            _checked(buffer, device, dtype, torch.Size([len(buffer), tokens.shape[1]]))


def _checked(tensor: Tensor, device: torch.device, dtype: torch.dtype, shape: torch.Size) -> int:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(
            f"expected {dtype} of {list(shape)}, not {tensor.dtype} of {list(tensor.shape)}"
        )
    return address(tensor, device)


def _addresses(rows: Rows) -> Any:
    places, first, second = rows
    rest = (0, 0) if second is None else (second.data_ptr(), len(second))
    return core.Rows(places.data_ptr(), first.data_ptr(), len(first), *rest)


def _row_args(tokens: Tensor, rows: Rows, weights: Tensor | None) -> Any:
    return core.RowArgs(
        *(*rows.places.shape, tokens.shape[1]),
        *(address(tokens, tokens.device), element_type(tokens)),
        *(_addresses(rows), element_type(rows.first)),
        0 if weights is None else address(weights, tokens.device),
    )


def _launch(kernel: str, args: Any, device: torch.device) -> None:
    _require_kernels(device)
    run = getattr(core, f"{kernel}_{device.type}")
    if device.type == "cpu":
        run(args)
        return
    with torch.cuda.device(device):
        run(args, core.CudaLaunch(device.index, stream_handle(device), MAX_GRID))
