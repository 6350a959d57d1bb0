"""State dicts as strict JSON, so that nothing ever has to be unpickled."""

from __future__ import annotations

import base64
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor


def encode(value: object, where: str) -> Any:
    """Give `value` as JSON. A type that JSON lacks becomes an object whose one key names it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        data = base64.b64encode(bytes_of(value.cpu()).tobytes()).decode()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), data]}
    if isinstance(value, list | tuple):
        items = [encode(item, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        pairs = [[encode(k, where), encode(v, f"{k} of {where}")] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise ValueError(
        f"{where} is a {type(value).__name__}, which cannot be saved or sent to a new worker: "
        "a state dict may hold numbers, strings, tensors, lists, tuples and dicts"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "float":
        return float(content)
    if kind == "tuple":
        return tuple(decode(content))
    if kind == "tensor":
        tensor = torch.empty(content[1], dtype=dtype_of(content[0]), device="cpu")
        bytes_of(tensor)[:] = np.frombuffer(base64.b64decode(content[2]), np.uint8)
        return tensor
    mapping = dict(decode(content))
    return Counter(mapping) if kind == "counter" else mapping


def bytes_of(tensor: Tensor) -> Any:
    """Give a tensor's bytes, as a view if it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype of torch")
    return dtype
