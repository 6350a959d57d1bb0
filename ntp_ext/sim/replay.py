"""Playing a trace's faults on a cluster of any size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import DAY, MAX_DAYS, MAX_GPUS
from ntp_ext.sim.faults import Faults
from ntp_ext.sim.traces import Outage


class Replay:
    """Replays a trace from its first fault. Names tell no topology, so each run places nodes anew.

    Args:
        nodes: Those that the trace watched, failed or not. A larger cluster gets further copies
            of it, each rotated in time, and a smaller one a sample.
        days: What it covers. By default, until its last event.
    """

    def __init__(
        self, outages: Sequence[Outage], nodes: int, node_size: int, days: float | None = None
    ) -> None:
        names = sorted({outage.node for outage in outages})
        if len(names) > nodes:
            raise ValueError(
                f"the trace names {len(names):,} nodes, which is more than {nodes:,}: "
                "pass `trace_nodes` with the number that it watched"
            )
        require("trace_nodes", nodes, 1, MAX_GPUS)
        self.faults, self.failed_nodes, self.nodes = len(outages), len(names), nodes
        self.whole_node_faults = sum(outage.gpus == node_size for outage in outages)
        self._node_size = node_size
        index = {name: i for i, name in enumerate(names)}
        # In an order of their own, so that the order of the rows changes no result.
        rows = [
            (o.start, o.end, index[o.node], o.gpus, -1 if o.gpu is None else o.gpu) for o in outages
        ]
        table = np.array(sorted(rows))
        times = ((table[:, :2] - table[0, 0]) * DAY).round(3) / DAY  # however they were written
        self.days = float(times[np.isfinite(times)].max()) if days is None else days
        if days is not None:
            require("days", days, 0.001, MAX_DAYS)
        elif not 0 < self.days <= MAX_DAYS:
            raise ValueError(
                f"the trace covers {self.days:,.6g} days, and must cover over 0 and up to "
                f"{MAX_DAYS:,}: check `unit`, or pass `days`"
            )
        kept = times[:, 0] < self.days
        self._start, self._end = times[kept].clip(max=self.days).T
        self._node, self._count, self._gpu = table[kept, 2:].astype(np.int64).T

    def expected(self, gpus: int) -> float:
        return len(self._start) * max(gpus / self._node_size / self.nodes, 1)

    def draw(self, gpus: int, random: np.random.Generator) -> Faults:
        size, own = self._node_size, -(-gpus // self._node_size)
        copies = -(-own // self.nodes)
        places = random.permutation(copies * self.nodes).reshape(copies, -1)[:, self._node]
        anywhere = random.integers(size // self._count, size=places.shape) * self._count
        first = places * size + np.where(self._gpu < 0, anywhere, self._gpu)
        shift = np.append(0, random.uniform(0, self.days, copies - 1))[:, None]
        # What is shifted past the end comes round to the start.
        start, end = (
            np.stack([t + shift, t + shift - self.days]) for t in (self._start, self._end)
        )
        kept = (first < gpus) & (start < self.days) & ((end > 0) | (start >= 0))
        first, count = (np.broadcast_to(each, kept.shape)[kept] for each in (first, self._count))
        return Faults(start[kept], end[kept], first, count)
