"""Turning tensors into the addresses and streams that the core takes."""

import torch
from torch import Tensor


def address(tensor: Tensor, device: torch.device, numel: int = 0) -> int:
    """Where `tensor` starts, given that it is dense, on `device` and at least `numel` long.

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
