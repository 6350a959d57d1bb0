"""Which samples of a step each replica takes, and the micro-batches that it makes of them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.transfers import rows_of, upload
from ntp_ext.data.batch import Batch, MicroBatches, Window, map_tensors, size_of
from ntp_ext.data.ragged import packed
from ntp_ext.layers.attention import AttentionCore
from ntp_ext.layers.dropout import Places
from ntp_ext.plan import split_batch
from ntp_ext.plan.batch import PASSES_PER_STAGE, micro_batch_size
from ntp_ext.plan.packing import pack_rows, row_costs, share_rows

GRAINS = 256  # that a replica's packed share counts as, for a balancer that thinks in samples
SLACK = 1.125  # a share's tokens vary with its rows' lengths, which is no reason to split it


class Shares(NamedTuple):
    """Says what each replica takes of a window.

    Attributes:
        counts: How many samples.
        loads: How much work, of a whole batch's `size`.
        own: This replica's samples.
        digest: Of every replica's.
    """

    counts: tuple[int, ...] = ()
    loads: Sequence[float] = ()
    size: int = 0
    own: Sequence[int] = ()
    digest: int = 0


class Sharer:
    """Shares out padded samples by their number, and packed rows by their cost.

    Args:
        weights: A token's multiplications with the model's weights.
        speeds: The replicas' at launch, if the user gave them.
    """

    def __init__(
        self, model: nn.Module, job: Job, weights: float, speeds: Sequence[float] | None
    ) -> None:
        self._job, self._speeds = job, speeds
        heads = (each.heads for each in model.modules() if isinstance(each, AttentionCore))
        # A causal query meets half its row, once for the scores and once for the values.
        self._attention = sum(each.query_axis.size for each in heads) / (weights or 1)
        self._plan = lru_cache(4)(self._by_cost)  # a step is first planned as it is read ahead

    def shares(self, window: Window, counts: Sequence[int], speeds: Sequence[float]) -> Shares:
        """Share out as many samples as `counts` has, which is how padded ones are shared."""
        if window.is_packed:
            lengths = tuple(window.lengths[: sum(counts)].tolist())
            shares = self._plan(lengths, tuple(speeds), self._job.replica)
            return shares._replace(size=shares.size * window.size // len(lengths))
        first = sum(counts[: self._job.replica])
        own = range(first, first + counts[self._job.replica])
        return Shares(tuple(counts), counts, window.size, own, hash(tuple(counts)) >> 1)

    def split(
        self, window: Window | None, own: Sequence[int], size: int | None
    ) -> dict[Places, Batch]:
        """Give this replica's micro-batches on its device, by their places in the window."""
        assert window
        if size is not None and size < 1:
            raise ValueError(f"the size of micro-batches must be positive or None, not {size}")
        if not own:
            return {}
        if isinstance(batch := window.batches[0], MicroBatches):
            if size not in (None, 1) or len(window.batches) > 1:
                raise ValueError(
                    "MicroBatches are taken as they are, one at a time and in one step"
                )
            return {Places(batch.places[i]): map_tensors(self._upload, batch[i]) for i in own}
        return (self._packed if window.is_packed else self._padded)(window, own, size)

    def _upload(self, value: object) -> object:
        return upload(value, self._job.device) if isinstance(value, Tensor) else value

    def _by_cost(self, lengths: tuple[int, ...], speeds: tuple[float, ...], replica: int) -> Shares:
        costs, size = row_costs(np.array(lengths), self._attention), GRAINS * len(speeds)
        rows = share_rows(costs, speeds)
        loads = [float(costs[each].sum() / costs.sum() * size) for each in rows]
        counts = tuple(map(len, rows))
        digest = zlib.crc32(np.concatenate([counts, *rows]).data)
        return Shares(counts, loads, size, rows[replica].tolist(), digest)

    def _padded(self, window: Window, own: Sequence[int], size: int | None) -> dict[Places, Batch]:
        first, pieces = own[0], {}
        at_launch = len(split_batch(window.size, self._launch_speeds)[self._replica_id])
        for part in window.tensors(first, first + len(own)):
            rows = size_of(part)
            most = size or micro_batch_size(rows, self._usual(at_launch), self._launch_stages)
            share = map_tensors(self._upload, part)
            for start in range(0, rows, most):
                cut = partial(rows_of, start=start, stop=start + most)
                pieces[Places(first + start)] = map_tensors(cut, share)
            first += rows
        return pieces

    def _packed(self, window: Window, own: Sequence[int], size: int | None) -> dict[Places, Batch]:
        speeds, stages = self._launch_speeds, self._launch_stages
        at_launch = window.lengths.sum() * speeds[self._replica_id] / sum(speeds)
        usual = self._usual(SLACK * at_launch) // (1 if stages == 1 else PASSES_PER_STAGE * stages)
        places, lengths, pieces = np.array(own), window.lengths[own], {}
        for rows in pack_rows(lengths, size * window.batches[0].width if size else usual):
            chosen = places[rows].tolist()
            where = Places(chosen[0], tuple(zip(chosen, lengths[rows].tolist(), strict=True)))
            pieces[where] = map_tensors(self._upload, packed(window.read(chosen)))
        return pieces

    def _usual(self, at_launch: float) -> int:
        """Scale the share at launch to the ranks that are left, so that activations still fit."""
        job = self._job
        return math.ceil(
            at_launch * job.pipeline.size / sum(job.launched.replicas[self._replica_id])
        )

    @property
    def _replica_id(self) -> int:
        return self._job.member.place.replica_id or 0

    @property
    def _launch_speeds(self) -> Sequence[float]:
        return self._speeds or list(map(sum, self._job.launched.replicas))

    @property
    def _launch_stages(self) -> int:
        return self._job.launched.stages[self._replica_id]
