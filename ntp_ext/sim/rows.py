"""Packed rows of mixed lengths, and how evenly training's planner shares them out."""

from __future__ import annotations

import numpy as np

from ntp_ext.plan.packing import row_costs, share_rows
from ntp_ext.plan.profile import Profile
from ntp_ext.sim.cluster import Cluster
from ntp_ext.sim.faults import Floats

PLANNED_ROWS = 1 << 13  # over the batches that are drawn for one question
MAX_BATCHES = 64
QUANTILES = 1024


class RowMix:
    """Describes rows whose lengths are log-uniform, as the cluster's `row_lengths` bound them.

    Attributes:
        mean: A row's tokens.
        attended: The length of the mean token's row, which sets attention's work.
        is_mixed: Rows of one length are no finer than samples.
    """

    def __init__(self, cluster: Cluster, model: Profile) -> None:
        self._bounds = low, high = cluster.row_lengths or (cluster.seq_len, cluster.seq_len)
        lengths = low * (high / low) ** ((np.arange(QUANTILES) + 0.5) / QUANTILES)
        self.mean = float(lengths.mean())
        self.attended = round(float((lengths**2).mean()) / self.mean)
        self.is_mixed = low < high
        self._attention = model.work(1, 1) / model.work(1) - 1

    def stretch(self, speeds: Floats, rows: int) -> float:
        """Give the time for the planner's shares of a batch, over that for a perfect split."""
        random, (low, high) = np.random.default_rng(0), self._bounds
        batches, stretches = int(np.clip(PLANNED_ROWS // rows, 1, MAX_BATCHES)), []
        for drawn in random.random((batches, rows)):
            costs = row_costs(np.rint(low * (high / low) ** drawn).astype(int), self._attention)
            loads = np.array([costs[own].sum() for own in share_rows(costs, speeds)])
            stretches.append((loads / speeds).max() * speeds.sum() / costs.sum())
        return float(np.mean(stretches))
