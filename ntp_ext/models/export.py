"""Writing a plain transformers model."""

from __future__ import annotations

import copy
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ntp_ext.comm import Job
from ntp_ext.layers.sharded import shards_of
from ntp_ext.layers.state import joined
from ntp_ext.models.conversions import Publisher
from ntp_ext.models.lora import base_of, merged, merged_names, scalings_of
from ntp_ext.models.origin import carry_over, origin_of, to_carry, with_dtype, write_side_files
from ntp_ext.models.repository import CONFIG, GENERATION
from ntp_ext.models.weight_files import INDEX, SINGLE
from ntp_ext.models.writer import TensorWriter

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EXPORTED_CONFIG = "export/config.json"  # in the source's own terms
SCALINGS = "export/lora.json"


def save_pretrained(
    model: Any,
    job: Job,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "2GB",
    safe_serialization: bool = True,
    dtype: torch.dtype | str | None = None,
) -> None:
    """Write the plain model from rank 0, one tensor at a time. All ranks call this.

    If writing fails, all ranks raise, and a model that was in the folder stays as it was.

    Args:
        dtype: fp32, bf16 or fp16, for the saved weights. The model's own stay as they are.
    """
    if not safe_serialization:
        raise ValueError("a parallelized model is only saved as safetensors")
    shards = {shard.name: shard for shard in shards_of(model, job)}
    blanks = {
        name: torch.empty(spec.plain_shape, dtype=parameter.dtype, device="meta")
        for name, parameter, spec in shards.values()
    }
    saved = job.retry(lambda: model.state_dict().keys())  # which reads the weights
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    path, texts = Path(save_directory), describe(model)
    folder = ModelFolder(path, blanks | buffers, texts, max_shard_size, dtype)

    def read(name: str) -> Tensor:
        return buffers[name] if name in buffers else joined(*shards[name][1:], job)

    def on_rank_zero(action: Callable[..., object], *arguments: object) -> None:
        with job.control.all_or_none("save_pretrained"), folder.tidy():
            if job.rank == 0:
                action(*arguments)

    def attempt() -> None:
        on_rank_zero(lambda: folder.start(to_carry(origin_of(model), path)))
        for names in folder.files.values():
            problem = None
            for name in names if job.replica == 0 else ():
                tensor = folder.compose(name, read)
                # Its peers are told at the end of the file, as they have tensors to send till then.
                try:
                    if job.rank == 0 and not problem:
                        folder.write(name, tensor)
                except (OSError, ValueError) as error:
                    problem = error
                del tensor
            on_rank_zero(_raise, problem)
        on_rank_zero(folder.publish)

    job.retry(attempt)


def _raise(problem: Exception | None) -> None:
    if problem:
        raise problem


def describe(model: Any) -> dict[str, str]:
    """Return the configs of a model from `parallelize`, by file name. Other models have none.

    config.json is as transformers writes it, so that those of two runs can be compared.
    """
    if "save_pretrained" not in vars(model := base_of(model)):
        return {}
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = (
        model.get_input_embeddings().weight is model.get_output_embeddings().weight
    )
    origin = origin_of(model)
    # Not their `save_pretrained`, which refuses settings that many published models have.
    return {
        CONFIG: config.to_json_string(),
        EXPORTED_CONFIG: carry_over(origin.get(CONFIG), config),
        GENERATION: carry_over(origin.get(GENERATION), model.generation_config),
    } | ({SCALINGS: json.dumps(scalings)} if (scalings := scalings_of(model)) else {})


def export_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """Parse a dtype that a user named, such as "bf16" or "bfloat16"."""
    for name, known in DTYPES.items():
        if dtype in (name, known, _name_of(known)):
            return known
    raise ValueError(f"the dtype of an export must be {' or '.join(DTYPES)}, not {dtype!r}")


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ModelFolder:
    """Writes a model's files aside, and replaces the folder's model only once all are there.

    Attributes:
        files: The names of the tensors that go into each file.
    """

    def __init__(
        self,
        path: Path,
        blanks: Mapping[str, Tensor],
        texts: Mapping[str, str],
        max_shard_size: int | str,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        """Plan the files. `blanks` have each shape and dtype, and `texts` are from `describe`."""
        from huggingface_hub import split_state_dict_into_shards_factory

        self._path = path
        self._texts = dict(texts)
        self._scalings = json.loads(self._texts.pop(SCALINGS, "{}"))
        self._parts = merged_names(blanks) if self._scalings else {name: [name] for name in blanks}
        blanks = {name: blanks[parts[0]] for name, parts in self._parts.items()}
        own_config = json.loads(texts.get(CONFIG, "{}"))
        if EXPORTED_CONFIG in texts:  # older checkpoints have none
            self._texts[CONFIG] = self._texts.pop(EXPORTED_CONFIG)
        given = json.loads(self._texts.get(CONFIG, "{}"))
        config = {key: given[key] for key in given if key != "transformers_weights"}  # the source's
        if dtype is not None:
            dtype = export_dtype(dtype)
            blanks = {
                name: blank.to("meta", dtype) if blank.is_floating_point() else blank
                for name, blank in blanks.items()
            }
            config = config and with_dtype(config, _name_of(dtype))
        if config != given:
            self._texts[CONFIG] = json.dumps(config, indent=2) + "\n"
        self._publisher = Publisher(own_config, blanks)
        self._writers: dict[str, TensorWriter] = {}
        self._is_new = not path.exists()
        self._staging = path / ".saving"
        self._split = split_state_dict_into_shards_factory(
            {name: blank.nbytes for name, blank in blanks.items()},
            get_storage_size=int,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
        self.files: dict[str, list[str]] = self._split.filename_to_tensors

    @contextmanager
    def tidy(self) -> Iterator[None]:
        """Remove whatever is new if the block fails."""
        try:
            yield
        except (OSError, ValueError) as error:
            shutil.rmtree(self._staging, ignore_errors=True)
            if self._is_new:
                with suppress(OSError):
                    self._path.rmdir()
            if isinstance(error, ValueError):
                raise
            raise OSError(f"cannot save the model to {self._path}: {error}") from error

    def start(self, side_files: Mapping[str, bytes]) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        write_side_files(side_files, self._staging)
        texts = dict(self._texts)
        places: dict[str, str] = {}
        for file, names in self.files.items():
            blanks = {k: v for name in names for k, v in self._publisher.blanks[name].items()}
            self._writers |= dict.fromkeys(blanks, TensorWriter(self._staging / file, blanks))
            places |= dict.fromkeys(blanks, file)
        if self._split.is_sharded:
            index = {"metadata": self._split.metadata, "weight_map": places}
            texts[INDEX] = json.dumps(index, indent=2)
        for name, text in texts.items():
            (self._staging / Path(name).name).write_text(text, "utf-8")

    def compose(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Make one of the tensors that `files` names from the model's own, with any adapter."""
        return merged(name, self._parts[name], read, self._scalings)

    def write(self, name: str, tensor: Tensor) -> None:
        for key, part in self._publisher.take(name, tensor).items():
            self._writers[key].write(key, part)

    def publish(self) -> None:
        path, staging = self._path, self._staging
        # transformers would prefer an older single file to a new index, so old weights must go.
        old = {path / SINGLE, path / INDEX, *path.glob("model-?????-of-?????.safetensors")}
        for file in [file for file in staging.rglob("*") if file.is_file()]:
            target = path / file.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            old.discard(file.replace(target))
        for file in old:
            file.unlink(missing_ok=True)
        shutil.rmtree(staging)
