"""From each `--data` to its samples: token files as they are, and all else through the cache."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn

from ntp_ext.console import time_of_day
from ntp_ext.data.cache import CachedSamples, CacheWriter, cached
from ntp_ext.data.chunks import CHUNK_ROWS, Chunk
from ntp_ext.data.encoder import Encoded, Encoder, Tally
from ntp_ext.data.files import find_files
from ntp_ext.data.formats import UNPACKERS, passages, read_chunks
from ntp_ext.data.hub import HubDataset
from ntp_ext.data.mapped import MappedSamples
from ntp_ext.data.parallel import parallel_map
from ntp_ext.data.samples import JoinedSamples, Samples
from ntp_ext.data.tables import arrow_format, arrow_records
from ntp_ext.data.tokenfile import TokenFile, find_tokens
from ntp_ext.textfile import TOKEN_RULES

BYTES_PER_PROCESS = 4 << 20  # less is tokenized sooner than a process has imported transformers
MAX_PROCESSES = 32
HASHED_BYTES = 1 << 16  # at each end of a file
QUIET_SECONDS = 30  # between lines in a log file, where there is no bar

Chunks = Iterable[tuple[Chunk, float]]  # each with the share of the data that is read by then


@dataclass(frozen=True)
class SampleReader:
    """Makes samples of up to `length` tokens.

    Attributes:
        tokenizer: None for a model that has none.
        token_dtype: The type of the tokens in a file without a header.
        rules: The version of the rules that turn files into tokens. A run keeps its own.
        columns: The user's column for any of our names.
    """

    tokenizer: Any
    vocabulary: int
    length: int
    token_dtype: str | None = None
    rules: int = TOKEN_RULES
    columns: Mapping[str, str] = field(default_factory=dict)

    def read_all(self, paths: Sequence[Path]) -> Samples:
        """Read the samples of several sources, one after the other."""
        return _joined([self.read(path) for path in (paths if self.rules > 1 else paths[-1:])])

    def read(self, path: Path) -> Samples:
        """Read a file, a folder, a glob or a dataset on the Hub."""
        if dataset := HubDataset.named(path):
            return self._from_hub(str(path), dataset)
        files, notes = find_files(path)
        tokens = {file: self._token_file(file) for file in files}
        parts: list[Samples] = [
            MappedSamples(each, self.vocabulary, self.length) for each in tokens.values() if each
        ]
        if others := [file for file in files if not tokens[file]]:
            parts.append(self._from_files(str(path), others))
        samples = _joined(parts)
        samples.notes = *(f"{path}: {note}" for note in notes), *samples.notes
        return samples

    def from_text(self, text: str, source: str) -> CachedSamples:
        """Tokenize a text as one stream, and cut it into samples."""
        chunks = ((passage, 1) for passage in passages(source, [text]))
        return self._cached(source, sha256(text.encode()).hexdigest(), len(text), chunks)

    def _token_file(self, path: Path) -> TokenFile | None:
        try:
            if path.suffix.lower() in UNPACKERS or arrow_format(path):
                return None
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        return find_tokens(path, self.token_dtype, self.vocabulary)

    def _from_files(self, source: str, files: list[Path]) -> CachedSamples:
        stamps = list(map(_stamp, files))
        sizes = [file.stat().st_size for file in files]

        def chunks() -> Chunks:
            before, total = 0, sum(sizes) or 1
            for file, size, stamp in zip(files, sizes, stamps, strict=True):
                for chunk, share in read_chunks(file, self.columns, self.rules):
                    yield chunk, (before + share * size) / total
                if file.is_file() and _stamp(file) != stamp:
                    raise ValueError(f"{file} changed while it was read")
                before += size

        return self._cached(source, stamps, sum(sizes), chunks())

    def _from_hub(self, source: str, dataset: HubDataset) -> CachedSamples:
        rows = dataset.load()
        tables = rows.with_format("arrow").iter(CHUNK_ROWS)
        records = arrow_records(source, tables, self.columns)
        chunks = ((each, each.rows[-1][0] / len(rows)) for each in records)
        stamps = [_stamp(Path(each["filename"])) for each in rows.cache_files]
        return self._cached(source, [dataset, stamps], rows.data.nbytes, chunks)

    def _cached(self, source: str, stamp: object, size: int, chunks: Chunks) -> CachedSamples:
        encoder = Encoder(self.tokenizer, self.vocabulary, self.length, self.rules, self.columns)
        processes = min(size // BYTES_PER_PROCESS, len(os.sched_getaffinity(0)), MAX_PROCESSES)

        def write(writer: CacheWriter) -> None:
            with (
                closing(_with_progress(source, chunks)) as shown,
                closing(parallel_map(encoder, shown, processes)) as encoded,
            ):
                self._write(source, encoded, writer)

        # Not by `source`, which a resume spells as an absolute path.
        samples = cached([stamp, encoder.identity()], write)
        samples.notes = tuple(f"{source}: {note}" for note in samples.notes)
        return samples

    def _write(self, source: str, chunks: Iterable[Encoded], writer: CacheWriter) -> None:
        tally, has_rows, has_text = Tally(), False, False
        rest = left_over = np.zeros(0, np.int32)  # of a text's tokens, those in no sample yet
        for chunk in chunks:
            tally.add(chunk.tally)
            if chunk.lengths is not None:
                writer.add(chunk.tokens, chunk.labels, chunk.lengths)
                has_rows |= bool(chunk.lengths or chunk.tally.cut or chunk.tally.unlearnt)
                continue
            tokens, has_text = np.concatenate([rest, chunk.tokens]), True
            whole, last = divmod(len(tokens), self.length)
            # A single token left over joins no sample, as it would have nothing to predict.
            lengths = [self.length] * whole + [last] * (chunk.ends_text and last > 1)
            tokens, rest = np.split(tokens, [sum(lengths)])
            writer.add(tokens, tokens, lengths)
            if chunk.ends_text:
                left_over, rest = rest, rest[:0]
        writer.add(left_over, left_over, [])  # the checksums of stored runs cover it
        if not (has_rows or has_text):
            raise ValueError(f"{source} has no rows")
        if not writer.summary["targets"]:
            if not has_rows:
                raise ValueError(
                    f"{source} has too little text: it takes two tokens to predict one"
                )
            cause = "".join(f"; {note}" for note in tally.notes())
            raise ValueError(
                f"{source} has no token to predict in a row's first {self.length}{cause}"
            )
        missing = sorted({*self.columns.values()} - tally.mapped) if has_rows else []
        notes = [
            *(f'no row has "{name}", which --column names' for name in missing),
            *tally.notes(),
        ]
        writer.summary |= {
            "cut": tally.cut,
            "notes": notes,
            "turn_ends": sorted(tally.turn_ends),
        }


def _joined(parts: Sequence[Samples]) -> Samples:
    return parts[0] if len(parts) == 1 else JoinedSamples(parts)


def _stamp(path: Path) -> list[object]:
    """Tell a file's versions apart without reading it all. A pipe has a new one every time."""
    try:
        status = path.stat()
        if not path.is_file():
            return [uuid.uuid4().hex]
        with path.open("rb") as file:  # times alone are too coarse for a file just written
            ends = file.read(HASHED_BYTES)
            file.seek(max(status.st_size - HASHED_BYTES, 0))
            ends += file.read(HASHED_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    times = status.st_mtime_ns, status.st_ctime_ns
    return [str(path.resolve()), path.suffixes, status.st_size, *times, sha256(ends).hexdigest()]


def _with_progress(source: str, chunks: Chunks) -> Generator[Chunk, None, None]:
    console, said = Console(stderr=True, markup=False, highlight=False), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task(f"tokenizing {source}", total=1)
        for chunk, share in chunks:
            yield chunk
            bar.update(task, completed=share)
            if bar.disable and time.monotonic() > said + QUIET_SECONDS:
                console.print(f"{time_of_day()} tokenizing {source}: {share:.0%}", soft_wrap=True)
                said = time.monotonic()
