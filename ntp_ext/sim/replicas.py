"""The replicas that training's planner makes of a damaged cluster with stages."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np

from ntp_ext.plan.arrangement import Group, arrange
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.stages import Chain
from ntp_ext.sim.cluster import Cluster
from ntp_ext.sim.faults import Ints

AT_ONCE = 64  # replicas, as the planner's time grows with the square of those that it takes apart

Replica = tuple[tuple[int, Chunks], ...]  # each stage's degree and layers
Rows = tuple[tuple[int, ...], ...]
Idle = tuple[tuple[int, Chunks, int], ...]  # each group's degree, layers and degree before


class Replicas:
    """Asks `arrange` what becomes of the launched job, if all of a moment's damage strikes it.

    The planner takes nothing from a healthy replica, so it gets only the damaged ones. If those
    are too many, it gets them in batches, each with the groups that the one before left idle.

    Args:
        room: The bytes that a rank's state may take, if that is limited.
    """

    def __init__(self, cluster: Cluster, chain: Chain, room: int | None) -> None:
        self._cluster, self._chain, self._room = cluster, chain, room
        self._cut = chain.cut([cluster.tp] * cluster.pp) or []
        self.healthy: Replica = tuple((cluster.tp, chunks) for chunks in self._cut)
        self._arranged = lru_cache(1 << 14)(self._arrange)

    def of(self, degrees: Ints) -> Counter[Replica]:
        """Count the replicas of each kind, from every group's degree. 0 is a group that is out."""
        cluster = self._cluster
        launched, spare = np.split(degrees, [cluster.replicas * cluster.pp])
        rows = _damaged(launched.reshape(-1, cluster.pp), cluster.tp)
        found = Counter({self.healthy: cluster.replicas - len(rows)})
        idle: Idle = tuple((degree, (), 0) for degree in spare.tolist() if degree)
        for start in range(0, len(rows), AT_ONCE):
            replicas, idle = self._arranged(rows[start : start + AT_ONCE], idle)
            found.update(replicas)
        return +found

    def _arrange(self, rows: Rows, idle: Idle) -> tuple[list[Replica], Idle]:
        tp, pp, room = self._cluster.tp, self._cluster.pp, self._room
        groups = [
            Group(id * pp + stage, degree, id, self._cut[stage], tp, room)
            for id, row in enumerate(rows)
            for stage, degree in enumerate(row)
            if degree
        ]
        # These were in none of the replicas, so their ids come before all.
        for id, (degree, chunks, before) in enumerate(idle):
            groups.append(Group(~id, degree, None, chunks, before, room))
        made = arrange(groups, Layout.of([tp] * len(rows), pp), self._chain).values()
        used = {group.id for row in made for group in row}
        left = (each for each in groups if each.id not in used)
        replicas = [tuple((group.degree, group.chunks) for group in row) for row in made]
        return replicas, tuple((each.degree, each.chunks, each.before) for each in left)


def _damaged(rows: Ints, tp: int) -> Rows:
    """List the damaged replicas. Damage is gathered first if it would be split into batches."""
    rows = rows[rows.min(1) < tp]
    if len(rows) > AT_ONCE:
        rows = rows[np.lexsort([*np.sort(rows).T[::-1], (rows > 0).sum(1)])]
        for stage in rows.T:
            stage[stage > 0] = np.sort(stage[stage > 0])
    return tuple(map(tuple, rows[rows.min(1) < tp].tolist()))
