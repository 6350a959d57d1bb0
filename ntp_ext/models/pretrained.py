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
from ntp_ext.models.convert import check_family, parallelize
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
    **options: Any,
) -> Any:
    """Build a transformers causal language model on the meta device, and read this rank's shards.

    Args:
        config: In place of the model's own.
        revision: A branch, tag or commit on the Hub. All workers of the job get the same commit.
        token, cache_dir, local_files_only: As in transformers.
        options: For `parallelize`.
    """
    inspect.signature(parallelize).bind(None, job, **options)  # before any download
    name = os.fspath(name)
    access = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    with downloading(name, job.member):
        from transformers import AutoConfig

        repository = Repository(name, revision, job.member, **access)
        if not config:
            config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
            config.name_or_path = name
        if not options.get("recipe"):
            check_family(config.model_type)
        if getattr(config, "quantization_config", None):
            raise ValueError(f"no known sharding for the quantized parameters of {name}")
        if GENERATION in repository.sizes:
            repository.get(GENERATION)
        # The weights come last, so a cache that has them has the rest too.
        repository.fetch(side_files(repository))
        find_weights(repository, config)
        model = blank_model(config, repository.folder).eval()
        return parallelize(model, job, weights=repository.folder, **options)


def blank_model(config: Any, folder: Path) -> Any:
    """Build a model on the meta device, with the generation settings and side files of `folder`."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(default_kernels(config), dtype=torch.float32)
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
