"""Copies between the host and the device that do not make the host wait."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate host memory that `device` can read and write while the host goes on."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to `device`. The result keeps its values `on_host` too."""
    if not tensor.is_cpu:
        return tensor.to(device)
    # Even if it is pinned already, as its owner may fill it again before the copy has run.
    staged = pinned(tensor.shape, tensor.dtype, device).copy_(tensor)
    return _remember(staged.to(device, non_blocking=True, copy=True), staged)


def download(tensor: Tensor) -> Tensor:
    """Queue a copy to pinned memory. Read the result only after `Job.wait`."""
    return tensor.to("cpu", non_blocking=True)


def rows_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Slice an upload, along with the host's copy of it."""
    rows, known = tensor[start:stop], _recall(tensor)
    return rows if known is None else _remember(rows, known[start:stop])


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values, waiting for the device unless it is an unchanged upload."""
    known = _recall(tensor)
    return tensor.cpu() if known is None else known


def _remember(tensor: Tensor, values: Tensor) -> Tensor:
    if not tensor.is_inference():  # which has no version to show a change by
        vars(tensor)["_on_host"] = values, tensor._version
    return tensor


def _recall(tensor: Tensor) -> Tensor | None:
    values, version = vars(tensor).get("_on_host", (None, None))
    return values if values is not None and version == tensor._version else None
