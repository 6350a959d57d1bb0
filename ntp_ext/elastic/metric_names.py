"""Numbering the metrics that attempts record, so that one all-reduce can sum them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ntp_ext.control import JobStore
from ntp_ext.reshard.commit import Sums, Terms

MAX_METRICS = 64


class MetricNames:
    """Numbers each name once for the whole job, as a replica with no sample records none."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._names: list[str] = []

    def terms(self, metrics: Mapping[str, Tensor | float]) -> Terms:
        for name in metrics:
            while name not in self._names:
                self._learn(name)
        own = [metrics.get(name) for name in self._names]
        own += [None] * (MAX_METRICS - len(own))
        return {
            "metrics": [0 if value is None else value for value in own],
            "recorded": [value is not None for value in own],
        }

    def read(self, sums: Sums) -> dict[str, float]:
        recorded = [index for index, ranks in enumerate(sums["recorded"]) if ranks]
        while recorded and len(self._names) <= recorded[-1]:
            self._learn("")  # another rank has decided it
        return {self._names[index]: sums["metrics"][index] for index in recorded}

    def _learn(self, proposal: str) -> None:
        if len(self._names) == MAX_METRICS:
            raise ValueError(
                f"attempt.record takes {MAX_METRICS} names in a job: {proposal} is more"
            )
        self._names.append(self._store.decide(f"metric {len(self._names)}", proposal))
