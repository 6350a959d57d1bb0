"""Sharing out rows of different lengths by their cost, and packing a share into passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]

CLOSE_ENOUGH = 1.001  # of the time in which all replicas would finish together
MAX_TRADES = 32


def row_costs(lengths: Ints, attention: float) -> Floats:
    """Give each row's work, in products of one token with the weights.

    Args:
        attention: A token's work in attention for each token of its row, in the same unit.
    """
    return lengths * (1 + attention * lengths.astype(np.float64))


def share_rows(costs: Floats, speeds: Sequence[float] | Floats) -> list[Ints]:
    """Choose each replica's rows so that the last to finish does so early.

    The dearest rows go first, each to where it would finish soonest. The last replica then trades
    rows with the first.
    """
    paces, loads = 1 / np.array(speeds, float), np.zeros(len(speeds))
    owners, order = np.zeros(len(costs), np.int64), np.argsort(-costs, kind="stable")
    for row, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        owners[row] = owner = ((loads + cost) * paces).argmin()
        loads[owner] += cost
    for _ in range(MAX_TRADES):
        if not _trade(costs, paces, owners):
            break
    # A replica with no row is not measured, and could never show that it has recovered.
    counts = np.bincount(owners, minlength=len(paces))
    for idle in np.flatnonzero(counts == 0):
        for row in order[counts[owners[order]] > 1][-1:]:
            counts[owners[row]], counts[idle], owners[row] = counts[owners[row]] - 1, 1, idle
    return np.split(np.argsort(owners, kind="stable"), counts.cumsum()[:-1])


def pack_rows(lengths: Ints, most: int) -> list[Ints]:
    """Put rows into few passes of about one size, each of `most` tokens at most, or one row."""
    if not len(lengths):
        return []
    most = max(most, int(lengths.max()))
    count = -(-int(lengths.sum()) // most)
    while True:
        passes = share_rows(lengths.astype(float), [1] * count)
        if all(lengths[rows].sum() <= most for rows in passes):
            return passes
        count = min(count + 1 + count // 16, len(lengths))


def _trade(costs: Floats, paces: Floats, owners: Ints) -> bool:
    """Make the best swap or move of a row between the last replica and the first, if one helps."""
    times = np.bincount(owners, costs, len(paces)) * paces
    last, first = times.argmax(), times.argmin()
    if times[last] <= CLOSE_ENOUGH * costs.sum() / (1 / paces).sum():
        return False
    given, taken = np.flatnonzero(owners == last), np.flatnonzero(owners == first)
    moved = costs[given, None] - np.append(costs[taken], 0)  # the last column takes none back
    ends = np.maximum(times[last] - moved * paces[last], times[first] + moved * paces[first])
    give, take = np.unravel_index(ends.argmin(), ends.shape)
    if ends[give, take] >= times[last] * (1 - 1e-9):
        return False
    owners[given[give]], owners[taken[take : take + 1]] = first, last
    return True
