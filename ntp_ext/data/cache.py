"""Samples that were tokenized once, and stay on disk.

An entry is a folder of flat arrays. It is written under another name and then renamed, so it is
either whole or absent, and a lock lets one process write it while the others wait.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from ntp_ext.data.ragged import Ints, Sample, Tokens
from ntp_ext.data.samples import Samples
from ntp_ext.data.tokenfile import TokenFile
from ntp_ext.layers.loss import IGNORED

FORMAT = 1  # of an entry, and of the code that fills it: a new one leaves old entries unused
FOLDER = "NTP_EXT_CACHE"
ARRAYS = {"tokens": "<i4", "labels": "<i4", "starts": "<i8", "targets": "<i4"}
SUMMARY = "summary.json"
HELD_ORDER = 1 << 16  # the order of more samples stays on disk


def cached(identity: object, write: Callable[[CacheWriter], None]) -> CachedSamples:
    """Open the entry that `identity` names, and first `write` it if it is absent or damaged."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ntp_ext")
    root = Path(os.environ.get(FOLDER) or home).expanduser().absolute()
    key = json.dumps([FORMAT, identity], sort_keys=True, default=str)
    folder = root / sha256(key.encode()).hexdigest()[:32]

    def build(partial: Path) -> None:
        partial.mkdir()
        with ExitStack() as stack:
            files = {name: stack.enter_context((partial / name).open("w+b")) for name in ARRAYS}
            write(writer := CacheWriter(files))
            writer.finish(stack.enter_context((partial / SUMMARY).open("wb")))

    _make_once(folder, build, CachedSamples.is_whole)
    return CachedSamples(folder)


class CacheWriter:
    """Appends samples to an entry.

    Attributes:
        summary: What `CachedSamples` needs to know beside the arrays.
    """

    def __init__(self, files: Mapping[str, IO[bytes]]) -> None:
        self.summary: dict[str, Any] = {"samples": 0, "tokens": 0, "targets": 0, "longest": 0}
        self._files = files
        self._checksums = dict.fromkeys(ARRAYS, 0)
        self._has_labels = False
        self._write("starts", np.zeros(1))

    def add(self, tokens: Tokens, labels: Tokens, lengths: Sequence[int]) -> None:
        summary, ends = self.summary, np.cumsum(lengths, dtype=np.int64)
        if len(ends):
            starts, learnt = ends - lengths, labels[: ends[-1]] != IGNORED
            targets = np.add.reduceat(learnt, starts, dtype=np.int64) - learnt[starts]
            self._write("targets", targets)
            self._write("starts", summary["tokens"] + ends)
            summary["samples"] += len(ends)
            summary["tokens"] += int(ends[-1])
            summary["targets"] += int(targets.sum())
            summary["longest"] = max(summary["longest"], *lengths)
        # Labels take no room until one differs from its token, and in plain text none does.
        if not self._has_labels and not np.array_equal(tokens, labels):
            self._files["tokens"].seek(0)
            shutil.copyfileobj(self._files["tokens"], self._files["labels"])
            self._has_labels, self._checksums["labels"] = True, self._checksums["tokens"]
        self._write("tokens", tokens)
        if self._has_labels:
            self._write("labels", labels)

    def finish(self, summary: IO[bytes]) -> None:
        names = "tokens", "labels" if self._has_labels else "tokens", "starts"
        sizes = {name: file.tell() for name, file in self._files.items()}
        facts = {"checksum": [self._checksums[name] for name in names], "bytes": sizes}
        summary.write(json.dumps(self.summary | facts).encode())
        for file in *self._files.values(), summary:
            _flush(file)

    def _write(self, name: str, values: Any) -> None:
        data = np.ascontiguousarray(values, ARRAYS[name]).data
        self._checksums[name] = zlib.crc32(data, self._checksums[name])
        self._files[name].write(data)


class CachedSamples(Samples):
    """Reads an entry's samples on demand. Sample `i` is `tokens[starts[i] : starts[i + 1]]`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._summary = folder, json.loads((folder / SUMMARY).read_bytes())
        self.cut, self.notes = self._summary["cut"], tuple(self._summary["notes"])
        self.turn_ends = frozenset(self._summary["turn_ends"])

    @staticmethod
    def is_whole(folder: Path) -> bool:
        try:
            sizes = json.loads((folder / SUMMARY).read_bytes())["bytes"]
            return all((folder / name).stat().st_size == sizes[name] for name in ARRAYS)
        except (OSError, ValueError):
            return False

    def __len__(self) -> int:
        return self._summary["samples"]

    @property
    def tokens(self) -> Tokens:
        return self._mapped("tokens")

    @property
    def labels(self) -> Tokens:
        return self._mapped("labels" if self._summary["bytes"]["labels"] else "tokens")

    @property
    def starts(self) -> Tokens:
        return self._mapped("starts")

    @property
    def token_count(self) -> int:
        return self._summary["tokens"]

    @property
    def target_count(self) -> int:
        return self._summary["targets"]

    @property
    def longest(self) -> int:
        return self._summary["longest"]

    def checksum(self) -> list[int]:
        return list(self._summary["checksum"])

    def measure(self, indices: Ints) -> tuple[Ints, Ints]:
        starts = self.starts
        return starts[indices + 1] - starts[indices], self._mapped("targets")[indices]

    def read(self, indices: Ints) -> list[Sample]:
        tokens, labels, starts = self.tokens, self.labels, self.starts
        spans = map(slice, starts[indices], starts[indices + 1])
        return [(tokens[span].copy(), labels[span].copy()) for span in spans]

    def _shuffled(self, seed: int, lap: int, places: range) -> Iterable[int]:
        """Follow NumPy's permutation, as stored runs do. It can only be drawn whole."""
        dtype = np.dtype("<u4" if len(self) < 1 << 32 else "<i8")

        def drawn() -> Tokens:
            np.random.default_rng([seed, lap]).shuffle(order := np.arange(len(self), dtype=dtype))
            return order

        def build(partial: Path) -> None:
            with partial.open("wb") as file:
                file.write(drawn().data)
                _flush(file)

        if len(self) <= HELD_ORDER:
            return drawn()[places.start : places.stop].tolist()
        _make_once(path := self._folder / f"order-{seed}-{lap}", build, Path.exists)
        return TokenFile(path, dtype, (len(self),)).mapped()[places.start : places.stop].tolist()

    def _mapped(self, name: str) -> Tokens:
        dtype = np.dtype(ARRAYS[name])
        shape = (self._summary["bytes"][name] // dtype.itemsize,)
        return TokenFile(self._folder / name, dtype, shape).mapped()


def _make_once(path: Path, build: Callable[[Path], None], is_whole: Callable[[Path], bool]) -> None:
    if is_whole(path):
        return
    partial = path.with_suffix(".partial")
    with _writing(path.parent), FileLock(path.with_suffix(".lock")):
        if is_whole(path):
            return
        for each in path, partial:  # a writer that was killed leaves the second
            _remove(each)
        try:
            build(partial)
            partial.rename(path)
        finally:
            _remove(partial)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise ValueError(
            f"cannot write the cache of tokens in {folder}: {error.strerror}. "
            f"Set {FOLDER} to a folder with room"
        ) from error


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
