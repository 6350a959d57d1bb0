"""Weights for a model that was built on the meta device, one tensor at a time."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ntp_ext.models.conversions import Conversion, conversions_of
from ntp_ext.models.expert_files import MIXTRAL_MLP, MLP, find_expert
from ntp_ext.models.families import RECIPES
from ntp_ext.models.repository import Repository
from ntp_ext.models.weight_files import SafetensorsFile, TorchFile, find_weights, open_weights

# Buffers that older releases of transformers saved, and that a model now computes.
OBSOLETE = r"rotary_emb\.inv_freq$", r"\.masked_bias$", r"\.(attn|attention)\.bias$"
UNQUANTIZED = "F16", "BF16", "F32", "F64"


class _Place(NamedTuple):
    file: SafetensorsFile | TorchFile | _Converted
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        return self.file.read(self.key)


class _Converted:
    """Reads one of the tensors that a conversion makes, as if it were a file's."""

    def __init__(self, conversion: Conversion, places: Mapping[str, _Place]) -> None:
        self.conversion, self._places = conversion, places

    def read(self, key: str, experts: slice = slice(None)) -> Tensor:
        return self.conversion.run(lambda saved: self._places[saved].read(), experts)[key]


class SavedWeights:
    """Reads a transformers folder's weights. Tensors are mapped, so only what is used is read."""

    def __init__(self, folder: Path, model: Any) -> None:
        if not folder.is_dir():
            raise ValueError(f"cannot load the weights of {folder}: it is not a folder")
        self._folder = folder
        self._places: dict[str, _Place] = {}  # by the model's name for it
        self._experts: dict[str, dict[tuple[int, int], _Place]] = {}  # then by expert and part
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        files = map(open_weights, find_weights(Repository(str(folder)), model.config))
        places = [
            _Place(file, key, *header) for file in files for key, header in file.headers().items()
        ]
        if model.config.model_type not in RECIPES:
            self._convert({place.key: place for place in places}, model)
        else:
            for place in places:
                self._add(place, model.base_model_prefix)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def is_by_expert(self, name: str) -> bool:
        file = self._places[name].file if name in self._places else None
        return name in self._experts or (
            isinstance(file, _Converted) and file.conversion.is_by_expert
        )

    def check(self, model: Any) -> None:
        """Refuse missing, extra, misshapen or quantized weights, where transformers only warns."""
        tensors, model_has = model.state_dict(keep_vars=True), f"the model {self._folder} has"
        saved = {tensors[name] for name in (*self._places, *self._experts) if name in tensors}
        for name, tensor in tensors.items():
            if tensor not in saved:
                raise ValueError(f"the model {self._folder} lacks the parameter {name}")
            for place, shape in self._expected(name):
                if place.shape != shape:
                    raise ValueError(
                        f"{model_has} another shape than its config says for {place.key}"
                    )
                if tensor.is_floating_point() and place.dtype not in UNQUANTIZED:
                    raise ValueError(f"{model_has} {place.key} as {place.dtype}")
        ignored = [*OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        for name in sorted(self._places.keys() - tensors.keys()):
            if not any(re.search(pattern, name) for pattern in ignored):
                raise ValueError(f"{model_has} a parameter with no known sharding: {name}")

    def alike(self, names: list[str]) -> list[list[str]]:
        """Group tied `names` as one, or each on its own if all are saved and they differ."""
        saved = [name for name in names if name in self._places]
        is_one = all(self._digest(saved[0]) == self._digest(name) for name in saved[1:])
        return [names] if is_one or saved != names else [[name] for name in names]

    def read(self, names: list[str]) -> Tensor:
        """Read a tied weight under whichever of its `names` it is saved."""
        return next(self._places[name] for name in names if name in self._places).read()

    def read_experts(self, name: str, experts: range) -> Tensor:
        local = torch.empty(
            len(experts), *self._shapes[name][1:], dtype=torch.float32, device="cpu"
        )
        if name in self._places and isinstance(file := self._places[name].file, _Converted):
            return (
                local.copy_(file.read(name, slice(experts.start, experts.stop)))
                if experts
                else local
            )
        for (expert, part), place in self._experts[name].items():
            if expert in experts:
                local[expert - experts.start].split(place.shape[0])[part].copy_(place.read())
        return local

    def _convert(self, places: Mapping[str, _Place], model: Any) -> None:
        for conversion in conversions_of(model, list(places)):
            first = places[next(iter(conversion.keys.values()))[0]]
            if not conversion.converter:
                self._places[conversion.name] = first
                continue
            try:
                blanks = conversion.run(lambda key: torch.empty(places[key].shape, device="meta"))
            except (RuntimeError, ValueError, LookupError):
                raise ValueError(
                    f"the model {self._folder} lacks a part of {conversion.name}"
                ) from None
            for name, blank in blanks.items():
                self._places[name] = _Place(
                    _Converted(conversion, places), name, blank.shape, first.dtype
                )

    def _add(self, place: _Place, prefix: str) -> None:
        def known(name: str) -> str | None:
            names = name, f"{prefix}.{name}"
            return next((each for each in names if each in self._shapes), None)

        key = place.key if known(place.key) else place.key.replace(MIXTRAL_MLP, MLP)
        if (expert := find_expert(key)) and (name := known(expert[0])):
            part, parts = expert[1:], self._experts.setdefault(name, {})
            is_twice, parts[part] = part in parts or name in self._places, place
        else:
            name = known(key) or key
            is_twice, self._places[name] = name in self._places or name in self._experts, place
        if is_twice:
            raise ValueError(f"the model {self._folder} has {name} twice")

    def _expected(self, name: str) -> list[tuple[_Place, tuple[int, ...]]]:
        """List where a tensor is saved, and the shape that each such place must have."""
        if name not in self._experts:
            return [(self._places[name], tuple(self._shapes[name]))] if name in self._places else []
        (experts, rows, columns), places = self._shapes[name], self._experts[name]
        parts = 2 if name.endswith("gate_up_proj") else 1
        for expert, _ in sorted(places.keys() ^ set(product(range(experts), range(parts)))):
            fault = "lacks a part of" if expert < experts else "has, unlike its config, an"
            raise ValueError(f"the model {self._folder} {fault} expert {expert} in {name}")
        return [(place, (rows // parts, columns)) for place in places.values()]

    def _digest(self, name: str) -> int:
        return zlib.crc32(self.read([name]).reshape(-1).view(torch.uint8).numpy().data)


def initial_tensor(model: Any, modules: Mapping[str, nn.Module], name: str, seed: int) -> Tensor:
    """Initialize a parameter or a buffer by the model's own rules, from a seed of its own.

    Args:
        modules: The plain model's, by path.
    """
    path, _, attribute = name.rpartition(".")
    owner = modules[path]
    blank = getattr(owner, attribute)
    if blank.is_floating_point():
        tensor = torch.full(blank.shape, torch.nan, dtype=torch.float32, device="cpu")
    else:  # such as positions, which transformers too leaves to these rules
        tensor = torch.zeros_like(blank, device="cpu")
    is_parameter = isinstance(blank, nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor) if is_parameter else tensor)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            # The rules do nothing to all else, on the meta device. A parent's have the last word.
            steps = path.split(".") if path else []
            for depth in reversed(range(len(steps) + 1)):
                model._init_weights(modules[".".join(steps[:depth])])
    finally:
        setattr(owner, attribute, blank)
    if tensor.isnan().any():
        raise ValueError(f"{type(model).__name__} has no rule to initialize {name} by")
    return tensor
