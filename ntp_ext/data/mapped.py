"""Samples that stay in their token file, which may be far larger than memory."""

from __future__ import annotations

import math
import zlib

import numpy as np

from ntp_ext.data.ragged import Ints, Sample, Tokens
from ntp_ext.data.samples import Samples, outside_vocabulary
from ntp_ext.data.tokenfile import TokenFile

# All that is read at the start: so many blocks, spread evenly from one end to the other.
BLOCKS, BLOCK_TOKENS = 64, 4096


class MappedSamples(Samples):
    """Reads samples on demand: a stream cut into pieces of `length`, or one for each row."""

    def __init__(self, file: TokenFile, vocabulary: int, length: int) -> None:
        self._file, self._vocabulary = file, vocabulary
        *rows, width = file.shape
        if width < 2 or rows == [0]:
            raise ValueError(
                f"{file.path} has too few tokens, in the shape {file.shape}: "
                "it takes two to predict one"
            )
        self._length = min(length, width)
        # A single token left over joins no sample, as it would have nothing to predict.
        self._count = rows[0] if rows else -(-(width - 1) // length)
        self.cut = self._count if rows and width > length else 0
        self._blocks_checksum = self._check_blocks()

    def __len__(self) -> int:
        return self._count

    @property
    def token_count(self) -> int:
        return min(self._count * self._length, math.prod(self._file.shape))

    @property
    def target_count(self) -> int:
        return self.token_count - self._count

    def checksum(self) -> list[int]:
        return [self._blocks_checksum, self.token_count, self._count]

    @property
    def longest(self) -> int:
        return self._length

    def measure(self, indices: Ints) -> tuple[Ints, Ints]:
        lengths = np.minimum(self._length, self.token_count - indices * self._length)
        return lengths, lengths - 1

    def read(self, indices: Ints) -> list[Sample]:
        array = self._file.mapped()
        stride = array.shape[1] if array.ndim == 2 else self._length
        rows = (self._read(array, index * stride, self._length) for index in indices.tolist())
        return [(tokens, tokens) for tokens in rows]

    def check(self) -> None:
        for first in range(0, len(self), BLOCKS):
            self.read(np.arange(first, min(first + BLOCKS, len(self))))

    def _check_blocks(self) -> int:
        """Checksum some blocks, which also catches most files of another tokenizer or type."""
        array, checksum = self._file.mapped(), 0
        last = max(array.size - BLOCK_TOKENS, 0)
        for block in range(BLOCKS):
            tokens = self._read(array, last * block // (BLOCKS - 1), BLOCK_TOKENS)
            checksum = zlib.crc32(tokens.astype("<i8").data, checksum)
        return checksum

    def _read(self, array: Tokens, start: int, count: int) -> Tokens:
        tokens = array.flat[start : start + count]
        for stray in np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))[:1]:
            index = ", ".join(map(str, np.unravel_index(start + stray, array.shape)))
            where = f"{self._file.path}, index [{index}] of {array.dtype.name}"
            raise outside_vocabulary(tokens[stray], self._vocabulary, where)
        return tokens
