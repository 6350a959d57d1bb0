"""Attention within each of several rows that lie end to end, with no mask of all their tokens.

A GPU runs flex attention, which skips the blocks that no row covers. That has no dropout, and no
backward pass on CPU, so otherwise each row is attended to by itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntp_ext.comm.transfers import upload

BLOCK = 128  # tokens, as flex attention's kernels have it
LEAST_FLEX_DIM = 16
MAX_VARIANTS = 1024  # of the kernel. Beyond its limit, torch would keep all scores


@dataclass(frozen=True)
class Packing:
    """Takes the place of a mask: a token sees its own row up to itself, within any `window`.

    Attributes:
        lengths: Of the rows, through all samples of the batch.
        blocks: The same as flex attention's BlockMask, if that is to run.
    """

    lengths: tuple[int, ...]
    window: int | None = None
    blocks: Any = None

    @classmethod
    def of(cls, starts: Tensor, window: int | None, flex_on: torch.device | None) -> Packing:
        """Make one on the host, from `[batch, sequence]` marks where a row follows another."""
        marks = starts.numpy().copy()
        marks[:, 0] = True
        lengths = tuple(np.diff(np.flatnonzero(marks), append=marks.size).tolist())
        return cls(lengths, window, flex_on and _block_mask(lengths, window, flex_on))

    def pieces(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Cut `[1, heads, tokens, dim]` into pieces to attend to, each causal or with a mask.

        A row that is longer than the window goes a window at a time, with the one before it.
        """
        rows = (each.split(self.lengths, 2) for each in (query, key, value))
        for row in zip(*rows, strict=True):
            queries, keys, values = (
                each.split(self.window or max(self.lengths), 2) for each in row
            )
            yield queries[0], keys[0], values[0], None
            for at, own in enumerate(queries[1:], 1):
                size, window = own.shape[2], keys[0].shape[2]
                band = own.new_ones(size, window + size, dtype=torch.bool).tril(window).triu(1)
                near_keys, near_values = (torch.cat(x[at - 1 : at + 1], 2) for x in (keys, values))
                yield own, near_keys, near_values, band


def can_flex(device: torch.device, dim: int, dropout: float) -> bool:
    return device.type == "cuda" and dim >= LEAST_FLEX_DIM and not dropout


def flex(
    query: Tensor, key: Tensor, value: Tensor, blocks: Any, scale: float | None, cap: float | None
) -> Tensor:
    """Run flex attention on `[1, heads, tokens, dim]`, compiled alone or with its block."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotation leaves those in fp32
    if torch.compiler.is_compiling():
        return _flex(query, key, value, blocks, scale, cap)
    with torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS, specialize_float=True):
        return _compiled_flex()(query, key, value, blocks, scale, cap)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, blocks: Any, scale: float | None, cap: float | None
) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    def capped(score: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert cap
        return (score / cap).tanh() * cap

    grouped = query.shape[1] > key.shape[1]
    return flex_attention(query, key, value, capped if cap else None, blocks, scale, grouped)


@cache
def _compiled_flex() -> Any:
    return torch.compile(_flex, fullgraph=True)


def _block_mask(lengths: tuple[int, ...], window: int | None, device: torch.device) -> Any:
    """List each block of queries' blocks of keys. `create_block_mask` would test every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    tokens = sum(lengths)
    count = -(-tokens // BLOCK)
    earliest = np.arange(count * BLOCK)  # the first key that each query sees, which never falls
    row_starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    earliest[:tokens] = np.maximum(row_starts, earliest[:tokens] - (window or tokens) + 1)
    queries, keys = np.arange(count)[:, None], np.arange(count)
    is_seen = (keys <= queries) & (keys >= earliest[::BLOCK, None] // BLOCK)
    is_full = (keys < queries) & (keys * BLOCK >= earliest[BLOCK - 1 :: BLOCK, None])

    def uploaded(values: Any) -> Tensor:
        return upload(torch.from_numpy(values.astype(np.int32)), device)

    def listed(chosen: Any) -> tuple[Tensor, Tensor]:
        order = np.argsort(~chosen, axis=1, kind="stable")
        return uploaded(chosen.sum(1)[None, None]), uploaded(order[None, None])

    first_key = uploaded(earliest)

    def is_visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_key[query])

    return BlockMask.from_kv_blocks(
        *listed(is_seen & ~is_full), *listed(is_full), BLOCK, is_visible, (tokens, tokens)
    )
