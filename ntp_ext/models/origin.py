"""What an export keeps of the folder that its model came from.

transformers rewrites the files that it saves, in ways that its older releases and other programs
misread. So an export has the source's own, with only the keys that really changed set anew.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ntp_ext.models.repository import CONFIG, GENERATION, Repository

Fields = dict[str, Any]

TOKENIZER = r"tokenizer|vocab|merges|tekken|special_tokens|added_tokens|chat_template|\.model$"
# Weights in any format, and what a trainer left beside them.
STALE = (
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|npz|gguf|onnx(_data)?|tflite|mlmodel|nemo|distcp)"
    r"(\.index.*\.json)?$|^trainer_state\.json$|\.tfevents\."
)
LARGEST_FILE = 16 << 20  # but for a tokenizer's


def side_files(repository: Repository) -> list[str]:
    return [
        name
        for name, size in sorted(repository.sizes.items())
        if re.fullmatch(r"(additional_chat_templates/)?[^./][^/]*", name)
        and not re.search(STALE, name)
        and (size <= LARGEST_FILE or is_tokenizers(name))
    ]


def is_tokenizers(name: str) -> bool:
    return bool(re.search(TOKENIZER, name))


def read_side_files(folder: Path) -> dict[str, bytes]:
    names = [
        name for name in side_files(Repository(str(folder))) if os.access(folder / name, os.R_OK)
    ]
    return {name: (folder / name).read_bytes() for name in names}


def write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write all side files but the two configs, which describe the model as it now is."""
    for name in files.keys() - {CONFIG, GENERATION}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files[name])


def origin_of(model: Any) -> dict[str, bytes]:
    """Return the side files of a model's source, read once as the folder may go or change."""
    if "_origin" not in vars(model):
        model._origin = {}
        with suppress(OSError, ValueError):  # `name_or_path` can be anything
            model._origin = _find(model.config.name_or_path) if model.config.name_or_path else {}
    origin: dict[str, bytes] = model._origin
    return origin


def _find(name: str) -> dict[str, bytes]:
    """Find the side files of a model that transformers loaded, whose commit is not known."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if Path(name).is_dir():
        return read_side_files(Path(name)) if Path(name, CONFIG).exists() else {}
    snapshots = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").iterdir()
    versions = [read_side_files(snapshot) for snapshot in snapshots]
    files = {file: content for version in versions for file, content in version.items()}
    disputed = {file for version in versions for file in version if version[file] != files[file]}
    if any(map(is_tokenizers, disputed)):  # its files are of no use one by one
        disputed |= set(filter(is_tokenizers, files))
    return {file: files[file] for file in files.keys() - disputed}


def to_carry(origin: Mapping[str, bytes], target: Path) -> dict[str, bytes]:
    """Pick the files that will not spoil a tokenizer that the program saves in `target` itself."""
    left_out = {name for name in origin if (target / name).exists()}
    if (target / "tokenizer_config.json").exists():
        left_out |= set(filter(is_tokenizers, origin))
    if b'"added_tokens_decoder"' in origin.get("tokenizer_config.json", b""):
        # Nothing reads these now, but they would override a tokenizer that is saved over this one.
        left_out |= {"special_tokens_map.json", "added_tokens.json"}
    return {name: origin[name] for name in origin.keys() - left_out}


def carry_over(source: bytes | None, config: Any) -> str:
    """Return the text of a config or a generation config, as near to its `source` as is true."""

    def standard(fields: Fields) -> Fields:
        return _fields(type(config).from_dict(json.loads(json.dumps(fields))))

    try:
        text = (source or b"").decode()
        return _merge(text, _fields(config), standard) or config.to_json_string()
    except Exception:  # there is none, or it is damaged, and transformers may raise anything
        return str(config.to_json_string())


def _fields(config: Any) -> Fields:
    fields: Fields = json.loads(config.to_json_string(use_diff=False))
    ignored = "transformers_version", "_name_or_path", "_commit_hash"
    return {key: value for key, value in fields.items() if key not in ignored}


def _merge(text: str, now: Fields, standard: Callable[[Fields], Fields]) -> str | None:
    """Edit a config's `text` to say `now`, or return None if it would not read back so."""
    source = json.loads(text)
    before = standard(source)
    changed = {key: now[key] for key in now if key not in before or before[key] != now[key]}
    fields = {key: source[key] for key in source if key in now or key not in before}
    if "dtype" in changed:
        fields = with_dtype(fields, changed.pop("dtype"))
    if changed.get("rope_parameters") and fields.keys() & {"rope_theta", "rope_scaling"}:
        scaling = dict(changed.pop("rope_parameters"))
        changed["rope_theta"] = scaling.pop("rope_theta")
        changed["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
        fields.pop("rope_parameters", None)
    fields |= changed
    if standard(fields) != now:
        return None
    return text if fields == source else json.dumps(fields, indent=2) + "\n"


def with_dtype(config: Fields, dtype: str) -> Fields:
    """Set a config's dtype, under whichever names the config has for it."""
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    return config | dict.fromkeys(keys or ["dtype"], dtype)
