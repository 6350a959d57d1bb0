"""Between a model's tensors and those in its files, by transformers' own tables for the family."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ntp_ext.models.expert_files import as_published
from ntp_ext.models.families import RECIPES


@dataclass(eq=False)
class Conversion:
    """Makes some of a model's tensors from saved ones. `keys` has those by the pattern they fit."""

    model: Any
    name: str
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_by_expert(self) -> bool:
        """Tell whether it stacks a matrix of each expert, and so can make just some of them."""
        kinds = [type(each).__name__ for each in getattr(self.converter, "operations", ())]
        return kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])

    def run(self, read: Callable[[str], Tensor], experts: slice = slice(None)) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(*self.keys)}
        converter = deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys[experts]:
                converter.add_tensor(self.name, key, pattern, partial(read, key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def conversions_of(model: Any, keys: list[str]) -> list[Conversion]:
    """Say what becomes of each saved tensor. One that the model lacks keeps a name of its own."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, names = get_model_conversion_mapping(model), model.state_dict()
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    renamings = [each for each in rules if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, names
        )
        if name not in names:
            name, pattern = key, None
        conversion = found.setdefault(name, Conversion(model, name, by_pattern.get(pattern)))
        if conversion.keys and not (pattern and conversion.converter):
            raise ValueError(f"its files have {name} twice")
        conversion.keys.setdefault(pattern or key, []).append(key)
    return list(found.values())


class Publisher:
    """Gives a model's tensors the keys and the shapes that its family's published files have.

    Attributes:
        blanks: For each of the model's tensors, the saved ones that are counted with it.
    """

    def __init__(self, config: Mapping[str, Any], blanks: Mapping[str, Tensor]) -> None:
        self._family, self._model = config.get("model_type"), _blank_model(config)
        self._groups = {name: [name] for name in blanks}
        self._waiting: dict[str, Tensor] = {}
        if self._model:
            saved = self._convert({name: each.to("meta") for name, each in blanks.items()})
            for conversion in conversions_of(self._model, list(saved)):
                group = list(conversion.run(saved.__getitem__))
                self._groups |= dict.fromkeys(group, group)
        self.blanks = {name: self.take(name, blank.to("meta")) for name, blank in blanks.items()}

    def take(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Give the saved tensors that this one completes."""
        self._waiting[name] = tensor
        if not self._waiting.keys() >= set(group := self._groups[name]):
            return {}
        return self._convert({each: self._waiting.pop(each) for each in group})

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._model:
            ((name, tensor),) = tensors.items()
            return as_published(name, tensor, self._family)
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, tensors))


def _blank_model(config: Mapping[str, Any]) -> Any:
    """Build a config's model, unless it needs no tables or is not transformers' own."""
    if not config or config["model_type"] in RECIPES:
        return None
    import transformers

    if not (kind := getattr(transformers, config["architectures"][0], None)):
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(json.loads(json.dumps(config), object_hook=_float)))


def _float(fields: dict[str, Any]) -> Any:
    """Read an infinity as transformers writes it."""
    return float(fields["__float__"]) if "__float__" in fields else fields
