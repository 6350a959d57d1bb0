"""From a folder or a hub id to a parallelized model, without ever holding all of it."""

from __future__ import annotations

import inspect
import logging
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from ntp_ext.comm import Job
from ntp_ext.models.convert import parallelize
from ntp_ext.models.lora import with_adapter
from ntp_ext.models.origin import read_side_files, side_files
from ntp_ext.models.repository import CONFIG, GENERATION, Repository, downloading
from ntp_ext.models.weight_files import find_weights


def from_pretrained(
    name: str | os.PathLike[str],
    job: Job,
    *,
    config: Any = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    adapter: Any = None,
    **options: Any,
) -> Any:
    """Build a transformers causal language model on the meta device, and read this rank's shards.

    Args:
        config: In place of the model's own.
        revision: A branch, tag or commit on the Hub. All workers of the job get the same commit.
        token, cache_dir, local_files_only, trust_remote_code: As in transformers.
        adapter: A `peft.LoraConfig`, or a folder with a LoRA. The result is then a `PeftModel`.
        options: For `parallelize`.
    """
    inspect.signature(parallelize).bind(None, job, **options)  # before any download
    name = os.fspath(name)
    access = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    with downloading(name, job.member):
        repository = Repository(name, revision, job.member, **access)
        if not config:
            config = read_config(repository, trust_remote_code)
            config.name_or_path = name
        if getattr(config, "quantization_config", None):
            raise ValueError(f"no known sharding for the quantized parameters of {name}")
        if GENERATION in repository.sizes:
            repository.get(GENERATION)
        # The weights come last, so a cache that has them has the rest too.
        repository.fetch(side_files(repository))
        find_weights(repository, config)
        model = blank_model(config, repository.folder, trust_remote_code)
        model = (with_adapter(model, adapter) if adapter else model).eval()
        return parallelize(model, job, weights=repository.folder, **options)


def read_config(repository: Repository, trust_remote_code: bool) -> Any:
    """Read a config, and refuse one whose model is code that is not trusted."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    fields, _ = PreTrainedConfig.get_config_dict(repository.folder)
    if (kind := fields.get("model_type")) not in CONFIG_MAPPING and not trust_remote_code:
        remedy = "it brings code of its own, which runs only with trust_remote_code"
        raise ValueError(
            f"the model {repository.name} is of the family {kind!r}, which transformers does not "
            f"know: {remedy if 'auto_map' in fields else 'a later release may'}"
        )
    if trust_remote_code:
        repository.fetch(side_files(repository))
    return AutoConfig.from_pretrained(repository.folder, trust_remote_code=trust_remote_code)


def meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    """Build a model with no weights. One of text and images keeps all its parts."""
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs:
        auto = transformers.AutoModelForImageTextToText
    elif type(config) not in auto._model_mapping and not hasattr(config, "auto_map"):
        raise ValueError(f"the model family {config.model_type!r} has no causal language model")
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        # Some tensors are made in ways that ignore the default device.
        return auto.from_config(default_kernels(config), **options).to("meta")


def blank_model(config: Any, folder: Path, trust_remote_code: bool = False) -> Any:
    """Build a model on the meta device, with the generation settings and side files of `folder`."""
    from transformers import GenerationConfig

    config = deepcopy(config)
    name, config.name_or_path = config.name_or_path, os.fspath(folder)  # where its code is
    model = meta_model(config, trust_remote_code)
    model.name_or_path = model.config.name_or_path = name
    model._origin = read_side_files(folder)
    for file in filter(model._origin.__contains__, (GENERATION, CONFIG)):
        try:
            legacy = {"_from_model_config": True} if file == CONFIG else {}
            model.generation_config = GenerationConfig.from_pretrained(folder, file, **legacy)
            break
        except OSError as error:
            logging.getLogger("ntp_ext").warning("%s It is ignored", error)
    return model


def default_kernels(config: Any) -> Any:
    """Copy a config without its kernels, which may not be installed and are replaced anyway."""
    config = deepcopy(config)
    config._attn_implementation = config._experts_implementation = None
    return config
