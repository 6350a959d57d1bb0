"""Where the tokens are in a NumPy, Megatron, llm.c or headerless file, and of which type."""

from __future__ import annotations

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ntp_ext.data.ragged import Tokens
from ntp_ext.textfile import looks_like_text

TOKEN_DTYPES = ("uint16", "uint32", "int32", "int64")
TOKEN_SUFFIXES = (".bin", ".npy", ".idx")
HEAD = 1 << 14  # bytes that tell a file's format

ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")  # zip, gzip, zstd
MEGATRON_MAGIC = b"MMIDIDX\0\0" + struct.pack("<Q", 1)  # with the only version
MEGATRON_HEADER = struct.Struct("<17xBQ8x")  # the type's code and the number of sequences
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
LLMC_HEADER_BYTES = 1024


@dataclass(frozen=True)
class TokenFile:
    """Describes an array that fills its file from `offset` on."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    order: Literal["C", "F"] = "C"

    def mapped(self) -> Tokens:
        """Map the file for as long as the array lives, so that read pages do not pile up."""
        expected = self.offset + math.prod(self.shape) * self.dtype.itemsize
        try:
            if (size := self.path.stat().st_size) != expected:
                raise ValueError(
                    f"{self.path} has {size:,} bytes, but its {math.prod(self.shape):,} tokens of "
                    f"{self.dtype.name} end at byte {expected:,}: it was cut short or added to"
                )
            with self.path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ValueError(f"cannot read {self.path}: {error.strerror}") from error
        pages.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch many times a sample's size
        return np.ndarray(self.shape, self.dtype, pages, self.offset, order=self.order)


def find_tokens(path: Path, token_dtype: str | None, vocabulary: int) -> TokenFile | None:
    """Identify a token file, or return None for what may be text."""
    # `token_dtype` is for a file that does not state its own.
    path = path.absolute()
    try:
        if not path.exists() and Path(f"{path}.idx").is_file():  # Megatron names a pair by its stem
            path = Path(f"{path}.idx")
        # A pipe cannot be mapped, and would lose what is read from it here.
        return _identify(path, token_dtype, vocabulary) if path.is_file() else None
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _identify(path: Path, token_dtype: str | None, vocabulary: int) -> TokenFile | None:
    head = _head(path)
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return _megatron(path.with_suffix(".idx"))
    if head.startswith(MEGATRON_MAGIC):
        return _megatron(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy(path)
    if dtype := LLMC_DTYPES.get(head[:8]):
        count = int.from_bytes(head[8:12], "little")
        return TokenFile(path, np.dtype(dtype), (count,), LLMC_HEADER_BYTES)
    if head.startswith(ARCHIVES):
        raise ValueError(
            f"{path} is compressed, or an archive as Excel, torch.save and numpy.savez write. "
            "Unpack it, or save a sheet as CSV and tokens with numpy.save"
        )
    named_as_tokens, binary = path.suffix.lower() in TOKEN_SUFFIXES, not looks_like_text(head)
    if token_dtype and (named_as_tokens or binary):
        return _headerless(path, head, token_dtype, vocabulary)
    if named_as_tokens and binary:
        raise ValueError(
            f"{path} has no header or Megatron index that gives the type of its tokens. Pass "
            f"--token-dtype, one of {', '.join(TOKEN_DTYPES)} (nanoGPT writes uint16)"
        )
    return None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD)


def _numpy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # the header is a Python literal, whose parser raises many kinds
        raise ValueError(f"{path} is not a whole NumPy array of integers ({error})") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}. Tokens are integers, in one "
            "dimension for a stream or in two for rows"
        )
    order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
    return TokenFile(path, array.dtype, array.shape, array.offset, order)


def _megatron(index: Path) -> TokenFile:
    """Read a Megatron index. Sequences lie end to end, so the last gives the token count."""
    head = _head(index)
    if not head.startswith(MEGATRON_MAGIC) or len(head) < MEGATRON_HEADER.size:
        raise ValueError(f"{index} is not an index in Megatron's mmap format")
    code, sequences = MEGATRON_HEADER.unpack_from(head)
    if code not in MEGATRON_DTYPES:
        raise ValueError(f"{index}: type code {code} is not one of Megatron's integer types")
    # An int32 length for each sequence comes first, and then an int64 byte offset for each.
    lengths_end, offsets_end = (MEGATRON_HEADER.size + width * sequences for width in (4, 4 + 8))
    if not sequences or index.stat().st_size < offsets_end:
        raise ValueError(f"{index} is empty or cut short: it lists {sequences:,} sequences")
    length = int(np.fromfile(index, "<u4", 1, offset=lengths_end - 4)[0])
    offset = int(np.fromfile(index, "<u8", 1, offset=offsets_end - 8)[0])
    dtype = np.dtype(MEGATRON_DTYPES[code])
    return TokenFile(index.with_suffix(".bin"), dtype, (offset // dtype.itemsize + length,))


def _headerless(path: Path, head: bytes, token_dtype: str, vocabulary: int) -> TokenFile:
    if token_dtype not in TOKEN_DTYPES:
        raise ValueError(f"--token-dtype is {token_dtype}, not one of {', '.join(TOKEN_DTYPES)}")
    dtype, size = np.dtype(token_dtype).newbyteorder("<"), path.stat().st_size
    if size % dtype.itemsize:
        raise ValueError(f"{path} has {size:,} bytes, which is no whole number of {token_dtype}")
    # Too wide a type gives tokens outside the vocabulary, but too narrow a one gives valid ones.
    if (wider := 2 * dtype.itemsize) <= 8:
        pairs = np.frombuffer(head, f"<u{wider}", len(head) // wider)
        if len(pairs) > 1 and 0 < pairs.max() < vocabulary:
            raise ValueError(
                f"{path}: read as {token_dtype}, every second token is zero or close to it, "
                "so its tokens are wider. Check --token-dtype"
            )
    return TokenFile(path, dtype, (size // dtype.itemsize,))
