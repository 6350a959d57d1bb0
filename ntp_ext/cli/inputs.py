"""The model and the data of `ntp-ext train`, from the user's files or the demo's."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils.hub import cached_file

from ntp_ext.cli import demo
from ntp_ext.cli.settings import Settings
from ntp_ext.models.convert import check_family
from ntp_ext.runtime.data import SampleReader, Samples

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class Inputs:
    """All but the weights, which each rank loads itself."""

    config: Any
    tokenizer: Any
    samples: Samples

    def checksum(self) -> list[int]:
        arrays = self.samples.tokens, self.samples.labels, self.samples.starts
        return [zlib.crc32(array.data) for array in arrays]

    def shared(self) -> dict[str, object]:
        """What all ranks must have in common."""
        config = self.config.to_dict()
        return {"the data's checksum": self.checksum()} | {
            f"the model's {key}": config[key] for key in config if key != "_name_or_path"
        }


def read_inputs(settings: Settings) -> Inputs:
    if settings.model is None:
        config, tokenizer = demo.config(), demo.tokenizer()
    else:
        config, tokenizer = _read_config(settings.model), _read_tokenizer(settings.model)
    reader = SampleReader(tokenizer, config.vocab_size, settings.seq_len)
    if settings.data is None:
        return Inputs(config, tokenizer, reader.from_text(demo.text(), "the demo's text"))
    return Inputs(config, tokenizer, reader.read(settings.data))


def load_model(name: str | None, config: Any) -> Any:
    if name is None:
        return AutoModelForCausalLM.from_config(config)
    with _loading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True,
            ignore_mismatched_sizes=True,
        )  # fmt: skip
    # transformers only warns of these, and goes on with random weights or without some.
    for kind, fault in (
        ("missing_keys", "lacks the parameter"),
        ("mismatched_keys", "has another shape than its config says for"),
        ("unexpected_keys", "has a parameter with no known sharding:"),
    ):
        for key in sorted(report[kind]):
            raise ValueError(f"the model {name} {fault} {key if isinstance(key, str) else key[0]}")
    return model


def _read_config(name: str) -> Any:
    if Path(name).exists() and not Path(name, "config.json").is_file():
        raise ValueError(f"{name} is not a transformers model folder: it has no config.json")
    if not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ValueError(f"the model folder {name} does not exist")
    with _loading("config", name):
        fields, _ = PreTrainedConfig.get_config_dict(name)
    check_family(fields.get("model_type"))
    if not fields.get("is_causal", True):
        raise ValueError(f"{name} has is_causal off, so it would see the tokens it must predict")
    if fields.get("quantization_config"):
        raise ValueError(f"no known sharding for the quantized parameters of {name}")
    with _loading("config", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _read_tokenizer(name: str) -> Any:
    """None if there is no vocabulary file, where transformers would make up an empty tokenizer."""
    with _loading("tokenizer", name):
        found = (
            cached_file(name, file, _raise_exceptions_for_missing_entries=False)
            for file in TOKENIZER_FILES
        )
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False) if any(found) else None


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    """A damaged file can raise nearly anything from inside transformers."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load the {what} of {name}: {error}") from error
