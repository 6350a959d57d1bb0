"""The model of `ntp-ext train`: its config, tokenizer and files, from --model or the demo."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from ntp_ext.cli.training import demo
from ntp_ext.cli.training.settings import Settings
from ntp_ext.comm import Job, Member
from ntp_ext.models import from_pretrained, parallelize, pretrained, self_check
from ntp_ext.models.families import RECIPES
from ntp_ext.models.lora import new_lora
from ntp_ext.models.origin import is_tokenizers, read_side_files, side_files, write_side_files
from ntp_ext.models.pretrained import blank_model, default_kernels, meta_model
from ntp_ext.models.repository import CONFIG, GENERATION, Repository, downloading
from ntp_ext.models.weight_files import find_weights
from ntp_ext.plan import Layout
from ntp_ext.plan.stages import check_stages

PIECES = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
VOCABULARIES = "tokenizer.json", "tekken.json", "vocab.json", *PIECES, "tiktoken.model"


@dataclass(frozen=True)
class Source:
    """Holds all of a model but its weights, which each rank loads itself.

    Attributes:
        tokenizer: None if the model has none.
        folder: Where this host has its files. The demo has none.
        commit: Which one was taken, if it is from the Hub.
    """

    config: Any
    tokenizer: Any
    folder: Path | None = None
    commit: str | None = None

    def write_files(self, target: Path) -> None:
        """Write the files that go with the weights and the configs, as the source has them."""
        if self.folder:
            write_side_files(read_side_files(self.folder), target)
        else:
            self.tokenizer.save_pretrained(target)


def read_source(
    settings: Settings, layout: Layout | None = None, member: Member | None = None
) -> Source:
    """Read all but the weights, and download those if the run needs them.

    Args:
        member: If the job has already formed, in which case all its workers call this.
    """
    stages = max(layout.stages) if layout else settings.pp or 1
    if member:
        with downloading(settings.model, member):
            member.control.barrier("train")  # or a quick worker would not wait for a slow one
            return _read(settings, stages, member)
    return _read(settings, stages, None)


def _read(settings: Settings, stages: int, member: Member | None) -> Source:
    name = settings.model
    if settings.revision is not None and (name is None or Path(name).exists()):
        raise ValueError("--revision is for a --model on the Hub")
    if name is None:
        check_stages(demo.config().num_hidden_layers, stages, settings.interleave)
        return Source(demo.config(), demo.tokenizer())
    repository = _open(name, settings.revision, member)
    trusts = settings.trust_remote_code
    config, tokenizer = _read_config(repository, trusts), _read_tokenizer(repository, trusts)
    # These two come before a long download.
    if layers := getattr(config.get_text_config(), "num_hidden_layers", None):
        check_stages(layers, stages, settings.interleave)
    if config.model_type not in RECIPES and not member:  # each worker does so as it loads
        with loading("config", name):
            model = meta_model(config, trusts)
        self_check(model, sequence_parallel=settings.sequence_parallel, stages=stages > 1)
    with loading("weights", name):
        if GENERATION in repository.sizes:
            repository.get(GENERATION)
        repository.fetch(side_files(repository))
        if not settings.from_scratch:
            find_weights(repository, config)
    return Source(config, tokenizer, repository.folder, repository.commit)


def load_model(settings: Settings, source: Source, job: Job) -> Any:
    options: dict[str, Any] = {
        name: getattr(settings, name) for name in ("sequence_parallel", "recompute", "compile")
    }
    if source.folder is None:
        return parallelize(AutoModelForCausalLM.from_config(source.config), job, **options)
    if settings.from_scratch:
        model = blank_model(source.config, source.folder, settings.trust_remote_code)
        return parallelize(model, job, seed=settings.seed, **options)
    options |= {"trust_remote_code": settings.trust_remote_code, "adapter": settings.adapter}
    with loading("weights", str(settings.model)):
        if rank := settings.lora:
            targets = settings.lora_targets and settings.lora_targets.replace(" ", "").split(",")
            alpha = settings.lora_alpha or 2 * rank
            options["adapter"] = new_lora(rank, alpha, settings.lora_dropout, targets or None)
        model = from_pretrained(source.folder, job, config=source.config, **options)
    for adapter in getattr(model, "peft_config", {}).values():  # and not this host's cache
        name = settings.recorded()["model"]
        adapter.base_model_name_or_path, adapter.revision = name, source.commit
    return model


def stop_at(turn_ends: Iterable[int], model: Any, tokenizer: Any) -> str | None:
    """Make the model's exports stop at the end of a turn, and give a note if that is new.

    Only the generation config changes, since a resume compares the model's own.
    """
    generation, turn_ends = model.generation_config, set(turn_ends)
    ends = generation.eos_token_id
    if not turn_ends - set(_listed(ends)):
        return None
    kept = _listed(model.config.get_text_config().eos_token_id if ends is None else ends)
    generation.eos_token_id = kept + sorted(turn_ends - set(kept))
    generation._from_model_config = False  # or transformers 4 makes it anew from that config
    new = tokenizer.convert_ids_to_tokens(sorted(turn_ends - set(_listed(ends))))
    return (
        f"the model does not stop at {' or '.join(new)}, which ends a turn, "
        f"so the export's {GENERATION} has eos_token_id {generation.eos_token_id}"
    )


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def read_config(name: str, trust_remote_code: bool = False) -> Any:
    return _read_config(_open(name), trust_remote_code)


def _open(name: str, revision: str | None = None, member: Member | None = None) -> Repository:
    path = Path(name)
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ValueError(f"the model folder {name} does not exist")
    if not path.is_file():
        with loading("config", name):
            repository = Repository(name, revision, member)
        if (repository.folder / CONFIG).is_file():
            return repository
    raise ValueError(f"{name} is not a transformers model folder: it has no {CONFIG}")


def _read_config(repository: Repository, trust_remote_code: bool) -> Any:
    name = repository.name
    with loading("config", name):
        config = pretrained.read_config(repository, trust_remote_code)
    if not getattr(config, "is_causal", True):
        raise ValueError(f"{name} has is_causal off, so it would see the tokens it must predict")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"no known sharding for the quantized parameters of {name}")
    return default_kernels(config)


def _read_tokenizer(repository: Repository, trust_remote_code: bool) -> Any:
    """Read the tokenizer, if there is a vocabulary. Without, transformers would make one up."""
    with loading("tokenizer", repository.name):
        if not (vocabulary := repository.first(*VOCABULARIES)):
            return None
        for file in filter(is_tokenizers, side_files(repository)):
            repository.get(file)
        try:
            return AutoTokenizer.from_pretrained(
                repository.folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            if vocabulary not in PIECES:
                raise
            # transformers tries sentencepiece and then tiktoken, and reports only the second.
            if find_spec("sentencepiece") and find_spec("google") and find_spec("google.protobuf"):
                cause = f"sentencepiece cannot read its {vocabulary}, nor can tiktoken: {error}"
            else:
                cause = f"its {vocabulary} needs `pip install sentencepiece protobuf`"
            raise ValueError(cause) from error


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn any error into a refusal, as a damaged file can make transformers raise anything."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, ValueError) and str(error).startswith(
            ("the model ", "the adapter ", "cannot load")
        ):
            raise
        raise ValueError(f"cannot load the {what} of {name}: {error}") from error
