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
from ntp_ext.layers.sharded import Shard, shards_of
from ntp_ext.layers.state import full_tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def save_pretrained(
    model: Any, job: Job, save_directory: str | os.PathLike[str], *, max_file_bytes: int = 2 << 30
) -> None:
    """All ranks call this, and rank 0 writes. It holds one file's tensors at a time.

    If writing fails, all ranks raise, and a model that was in the folder stays as it was.
    """
    folder = Path(save_directory)
    staging = folder / ".saving"
    files = _files(shards_of(model, job), max_file_bytes)

    def on_rank_zero(action: Callable[..., object], *arguments: object) -> None:
        with job.assembly.all_or_none():
            try:
                if job.rank == 0:
                    action(*arguments)
            except (OSError, SafetensorError) as error:
                shutil.rmtree(staging, ignore_errors=True)
                raise OSError(f"cannot save the model to {folder}: {error}") from error

    on_rank_zero(_start, model, files, staging)
    for name, shards in files.items():
        gathered = shards if job.replica == 0 else []
        tensors = {s.name: full_tensor(s.parameter, s.spec, job) for s in gathered}
        on_rank_zero(save_file, tensors, staging / name, {"format": "pt"})
        del tensors
    on_rank_zero(_publish, staging, folder)


def _files(shards: list[Shard], max_bytes: int) -> dict[str, list[Shard]]:
    groups: list[list[Shard]] = []
    room = -1
    for shard in shards:
        if _size(shard) > room:
            groups.append([])
            room = max_bytes
        groups[-1].append(shard)
        room -= _size(shard)
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": g for i, g in enumerate(groups, 1)}


def _start(model: Any, files: dict[str, list[Shard]], staging: Path) -> None:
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
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(_size(s) for shards in files.values() for s in shards)},
            "weight_map": {s.name: name for name, shards in files.items() for s in shards},
        }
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


def _size(shard: Shard) -> int:
    return shard.spec.numel * shard.parameter.element_size()
