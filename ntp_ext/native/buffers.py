"""Turning tensors and arrays into the addresses and streams that the core takes."""

import sys
from typing import Any

import torch
from torch import Tensor

Array = Any  # a tensor, or whatever speaks DLPack, as CuPy's and NumPy's arrays do


def borrow(array: Array, written: bool) -> Tensor:
    """View an array as a tensor. On a GPU, torch's current stream waits for its library's."""
    if isinstance(array, Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise ValueError(f"expected a tensor or a DLPack array, not a {type(array).__name__}")
    flags = getattr(array, "flags", None)
    if not getattr(flags, "c_contiguous", True):  # a negative stride makes torch end the process
        raise ValueError(f"expected a contiguous array, not one with strides {array.strides}")
    if written and not getattr(flags, "writeable", True):  # which torch would overlook
        raise ValueError("the destination is read-only")
    return torch.from_dlpack(array)


def give_back(array: Array, tensor: Tensor) -> None:
    """Make the library's stream wait in turn, before it reads the memory or uses it again."""
    if tensor is array or not tensor.is_cuda:
        return
    library = sys.modules[type(array).__module__.partition(".")[0]]
    if hasattr(library, "from_dlpack"):
        library.from_dlpack(tensor)
    else:
        torch.cuda.current_stream(tensor.device).synchronize()


def address(tensor: Tensor, device: torch.device, numel: int = 0) -> int:
    """Return where `tensor` starts, once it proves dense, on `device` and at least `numel` long.

    On a GPU, its memory is also kept from reuse until the current stream is done with it.
    """
    if tensor.device != device:
        raise ValueError(f"expected a tensor on {device}, not on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor, not one with strides {tensor.stride()}")
    if tensor.numel() < numel:
        raise ValueError(f"expected at least {numel} elements, not {tensor.numel()}")
    if tensor.is_cuda and tensor.numel():
        tensor.record_stream(torch.cuda.current_stream(device))
    return tensor.data_ptr()


def stream_handle(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
