"""Writing a safetensors file a tensor at a time. Its library needs all of them in memory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

PIECE_BYTES = 4 << 20


class TensorWriter:
    """Writes a safetensors file: a length, a JSON header of that length, and the tensors' bytes."""

    def __init__(self, path: Path, blanks: Mapping[str, Tensor]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        # Wide types first, which keeps every tensor aligned.
        for name, blank in sorted(blanks.items(), key=lambda item: -item[1].element_size()):
            offsets[name], end = end, end + blank.nbytes
            kind = dtype_code(blank.dtype)
            header[name] = {
                "dtype": kind,
                "shape": blank.shape,
                "data_offsets": [offsets[name], end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._path = path
        self._dtypes = {name: blank.dtype for name, blank in blanks.items()}
        self._starts = {name: 8 + len(text) + offset for name, offset in offsets.items()}

    def write(self, name: str, tensor: Tensor) -> None:
        """Write a tensor in its blank's type, in pieces, so that it is never copied whole."""
        rows = torch.atleast_1d(tensor.detach())
        with self._path.open("r+b") as file:
            file.seek(self._starts[name])
            for piece in rows.split(max(PIECE_BYTES * len(rows) // max(rows.nbytes, 1), 1)):
                cast = piece.to(self._dtypes[name])
                if cast is not piece and (cast.isinf() & piece.isfinite()).any():
                    raise ValueError(f"{name} has values that are too large for {cast.dtype}")
                file.write(cast.contiguous().cpu().view(-1).view(torch.uint8).numpy().data)


@cache
def dtype_code(dtype: torch.dtype) -> str:
    """Return the name that safetensors has for a type."""
    name: str = json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]
    return name
