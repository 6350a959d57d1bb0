"""The checkpoint format, and reading any interval of any tensor from it."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ntp_ext.plan import Slot, TensorSpec
from ntp_ext.plan.intervals import Offer, cover
from ntp_ext.plan.stripes import Stripes
from ntp_ext.state.codec import bytes_of
from ntp_ext.state.selection import Selection

FORMAT = 2  # adds tensors with stripes. A checkpoint that has none is still of format 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(ValueError):
    """Signals a damaged checkpoint. Another of the same run may be sound."""


class Piece(NamedTuple):
    """Locates elements `start` to `stop` of a flattened tensor, in `file` under `piece_name`."""

    file: str
    start: int
    stop: int
    crc32: int


def piece_name(key: str, start: int) -> str:
    return f"{key}@{start}"


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints_in(folder: Path) -> list[Path]:
    """List the checkpoints, newest first. One gets its name only once it is complete."""
    paths = folder.iterdir() if folder.is_dir() else []
    found = [path for path in paths if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor))


def sealed(content: Mapping[str, Any]) -> str:
    """Return the text of a manifest, with its format and checksum."""
    version = FORMAT if any("stripes" in each for each in content["tensors"].values()) else 1
    return json.dumps({"format": version, "sha256": _digest(content), **content}, allow_nan=False)


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """Reads a checkpoint whose manifest is sound. The rest is verified as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads((path / MANIFEST).read_bytes())
            version, digest = content.pop("format"), content.pop("sha256", None)
        except OSError as error:
            raise self._damaged(f"cannot read its {MANIFEST} ({error.strerror})") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._damaged(f"its {MANIFEST} is cut short or is not a manifest") from None
        if type(version) is int and version > FORMAT:
            raise ValueError(
                f"the checkpoint {path} has format {version}, and this release reads up to "
                f"{FORMAT}: upgrade ntp_ext"
            )
        if version not in (1, FORMAT) or digest != _digest(content):
            raise self._damaged(f"its {MANIFEST} does not match its checksum")
        self.content: dict[str, Any] = content
        self.tensors: dict[str, Any] = content["tensors"]

    def read_shard(self, key: str, spec: TensorSpec, slot: Slot, into: Tensor) -> None:
        """Fill a flat tensor with a slot's shard of `key`, whatever stripes either has."""
        if spec.stripes == self._stripes(key):
            self._read_stored(key, spec.intervals(*slot), into)
            return
        shard = spec.plain_intervals(slot.degree, slot.shard, slot.chunks)
        if not spec.stripes:
            self.read(key, shard, into)
            return
        self.read(key, shard, whole := into.new_empty(sum(map(len, shard)), device="cpu"))
        into.copy_(Selection(spec.stripes, shard, slot.parts, whole.device).take(whole))

    def read(self, key: str, wanted: Sequence[range], into: Tensor) -> None:
        """Fill a flat tensor with the `wanted` intervals of `key`, one after another."""
        if not (stripes := self._stripes(key)):
            self._read_stored(key, wanted, into)
            return
        self._read_stored(key, stripes.intervals(wanted, None), stored := torch.empty_like(into))
        Selection(stripes, wanted, None, into.device).put(stored, into)

    def _stripes(self, key: str) -> Stripes | None:
        fields = self.tensors[key].get("stripes")
        return Stripes(**fields) if fields else None

    def _read_stored(self, key: str, wanted: Sequence[range], into: Tensor) -> None:
        pieces = [Piece(*piece) for piece in self.tensors[key]["pieces"]]
        offers = (Offer(piece, range(piece.start, piece.stop), 0) for piece in pieces)
        fetches, gaps = cover(wanted, offers)
        for gap in gaps:
            raise self._damaged(f"it lacks {self._describe(key, gap)}")
        for piece, to, offset, numel in fetches:
            into[to : to + numel] = self.load(key, piece)[offset : offset + numel]

    def load(self, key: str, piece: Piece) -> Tensor:
        content = self._describe(key, range(piece.start, piece.stop))
        file = self.path / Path(piece.file).name
        if not file.is_file():
            raise self._damaged(f"{piece.file} is missing, which holds {content}")
        try:
            with safe_open(file, "pt") as opened:
                tensor: Tensor = opened.get_tensor(piece_name(key, piece.start))
        except (OSError, SafetensorError) as error:
            raise self._damaged(
                f"{piece.file}, which holds {content}, is cut short or unreadable ({error})"
            ) from None
        if tensor.shape != (piece.stop - piece.start,) or checksum(tensor) != piece.crc32:
            raise self._damaged(f"in {piece.file}, the checksum fails for {content}")
        return tensor

    def _describe(self, key: str, interval: range) -> str:
        if not (tensor := self.tensors.get(key)):
            return key
        shape, stripes = tuple(tensor["shape"]), self._stripes(key)
        spec = TensorSpec(shape, transposed=tensor["transposed"], stripes=stripes)
        return f"{spec.describe(interval)} of {key}"

    def _damaged(self, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"the checkpoint {self.path} is damaged: {cause}")
