"""Which of a model's files have its weights, and reading one tensor from them."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ntp_ext.models.repository import Repository
from ntp_ext.models.writer import dtype_code

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
USUAL = SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"

Headers = dict[str, tuple[tuple[int, ...], str]]  # shapes, and types as safetensors names them


def find_weights(repository: Repository, config: Any) -> list[Path]:
    """Download the weight files that transformers would load, and return their paths."""
    if not (name := getattr(config, "transformers_weights", None) or repository.first(*USUAL)):
        raise ValueError(
            f"cannot load the weights of {repository.name}: it has none of {', '.join(USUAL)}"
        )
    file = repository.get(name)
    if not name.endswith(".index.json"):
        return [file]
    try:
        names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{file} is cut short or is not an index") from None
    return [repository.get(name) for name in names]


class SafetensorsFile:
    """Reads a safetensors file, mapped anew for each tensor so that its pages go with it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def headers(self) -> Headers:
        with _reading(self._path), safe_open(self._path, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return {key: (tuple(s.get_shape()), s.get_dtype()) for key, s in slices.items()}

    def read(self, key: str) -> Tensor:
        with _reading(self._path), safe_open(self._path, "pt") as opened:
            tensor: Tensor = opened.get_tensor(key)
        return tensor


class TorchFile:
    """Reads a `torch.save` file, mapped for each tensor, or held whole if from before torch 1.6."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._whole = None if zipfile.is_zipfile(path) else self._load(mmap=False)

    def headers(self) -> Headers:
        tensors = self._whole or self._load(mmap=True)
        with _reading(self._path):
            return {key: (tuple(t.shape), dtype_code(t.dtype)) for key, t in tensors.items()}

    def read(self, key: str) -> Tensor:
        return (self._whole or self._load(mmap=True))[key].detach()

    def _load(self, mmap: bool) -> dict[str, Tensor]:
        with _reading(self._path):
            tensors = dict(torch.load(self._path, "cpu", weights_only=True, mmap=mmap))
            for key, value in tensors.items():
                if not isinstance(value, Tensor):
                    raise ValueError(f"it is not a state dict, as {key} is no tensor")
        return tensors


def open_weights(path: Path) -> SafetensorsFile | TorchFile:
    return SafetensorsFile(path) if path.suffix == ".safetensors" else TorchFile(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # unpickling a damaged file can raise anything
        cause = str(error).partition("\n")[0] or "it is cut short"
        raise ValueError(f"cannot load the weights of {path}: {cause}") from None
