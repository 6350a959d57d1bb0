"""Writing a sharded model as a plain transformers model."""

from __future__ import annotations

import copy
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from ntp_ext.comm import Job
from ntp_ext.layers.sharded import shards_of
from ntp_ext.layers.state import full_tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def save_pretrained(
    model: Any,
    job: Job,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "2GB",
    safe_serialization: bool = True,
) -> None:
    """All ranks call this, and rank 0 writes. It holds one file's tensors at a time.

    If writing fails, all ranks raise, and a model that was in the folder stays as it was.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    if not safe_serialization:
        raise ValueError("a parallelized model is only saved as safetensors")
    folder = Path(save_directory)
    staging = folder / ".saving"
    shards = {shard.name: shard for shard in shards_of(model, job)}
    files = split_state_dict_into_shards_factory(
        shards,
        get_storage_size=lambda shard: shard.spec.numel * shard.parameter.element_size(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )

    def on_rank_zero(action: Callable[..., object], *arguments: object) -> None:
        with job.assembly.all_or_none("save_pretrained"):
            try:
                if job.rank == 0:
                    action(*arguments)
            except (OSError, SafetensorError) as error:
                shutil.rmtree(staging, ignore_errors=True)
                raise OSError(f"cannot save the model to {folder}: {error}") from error

    on_rank_zero(_start, model, files, staging)
    for file, names in files.filename_to_tensors.items():
        gathered = [shards[name] for name in names if job.replica == 0]
        tensors = {name: full_tensor(parameter, spec, job) for name, parameter, spec in gathered}
        on_rank_zero(save_file, tensors, staging / file, {"format": "pt"})
        del tensors
    on_rank_zero(_publish, staging, folder)


def _start(model: Any, files: Any, staging: Path) -> None:
    """Write all but the weights."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    config.tie_word_embeddings = (
        model.get_input_embeddings().weight is model.get_output_embeddings().weight
    )
    config.save_pretrained(staging)
    # Not its `save_pretrained`, which refuses settings that many published models have.
    model.generation_config.to_json_file(staging / "generation_config.json")
    if files.is_sharded:
        index = {"metadata": files.metadata, "weight_map": files.tensor_to_filename}
        (staging / INDEX).write_text(json.dumps(index, indent=2))


def _publish(staging: Path, folder: Path) -> None:
    # transformers would prefer an older single file to a new index, so old weights must go.
    old = {folder / SINGLE, folder / INDEX, *folder.glob("model-?????-of-?????.safetensors")}
    mode = (staging / "config.json").stat().st_mode
    for file in list(staging.iterdir()):
        file.chmod(mode)  # safetensors makes its files private, whatever the umask
        old.discard(file.replace(folder / file.name))
    for file in old:
        file.unlink(missing_ok=True)
    staging.rmdir()
