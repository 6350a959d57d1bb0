"""How fast a damaged cluster trains under each policy, while nothing stalls it.

These are the shares of `split_batch` and `shrink_batch`, worked out for all replicas of one degree
and all moments at once. A step's time is counted in a healthy replica's samples.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from ntp_ext.plan.profile import Profile
from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import FLOPS, Cluster, Costs
from ntp_ext.sim.damage import Damage
from ntp_ext.sim.faults import Floats, Ints

ROUNDING = 1e-9
MAX_CELLS = 1 << 22  # of a temporary table


class Pace(NamedTuple):
    """Holds a policy's pace at each moment, and the `least` degree that it trains on.

    Attributes:
        rate: Samples a second, over those with no failure.
        replicas: Those that hold the model.
        spares: The healthy domains that would make up the global batch at full speed.
    """

    rate: Floats
    replicas: Ints
    spares: Ints
    least: int


class Pacing:
    def __init__(self, cluster: Cluster, model: Profile, costs: Costs) -> None:
        layers = len(model.attention)
        if cluster.pp > layers:
            raise ValueError(f"`pp` {cluster.pp} is more than the model's {layers} layers")
        require("min_tp", costs.min_tp, 1, cluster.tp)
        require("interleave", costs.interleave or 1, 1, layers // cluster.pp)
        self._cluster, self._costs = cluster, costs
        self._work = cache(lambda degree: model.work(degree, cluster.seq_len))
        self.interleave = costs.interleave or layers // cluster.pp
        self._bubble = (cluster.pp - 1) / self.interleave  # samples that a pipeline idles for
        # Backward takes two products for each of forward, and each is a multiply and an add.
        flops = 6 * self._work(cluster.tp) / cluster.pp * cluster.seq_len * cluster.local_batch
        self.step_seconds = costs.step_seconds or flops / FLOPS

    def lag(self, degree: int, boosted: bool = False) -> float:
        """Return a group's time for a sample, over that of a full one. A boost stops at 1."""
        costs, tp = self._costs, self._cluster.tp
        power = min(costs.boost_cap, (costs.boost_budget or np.inf) * tp / degree)
        speed_up = power**costs.speed_exponent if boosted else 1
        return max(self._work(degree) / self._work(tp) / speed_up, 1.0)

    def pace(self, damage: Damage, least: int, boosted: bool = False, elastic: bool = True) -> Pace:
        cluster, usable = self._cluster, damage.degrees >= least
        lags = np.array([self.lag(degree, boosted) for degree in damage.degrees[usable].tolist()])
        order = np.argsort(-lags, kind="stable")
        lags, groups = lags[order], damage.groups[:, usable][:, order]
        replicas = pack(groups, cluster.pp)
        batch = cluster.replicas * cluster.local_batch
        full_step = cluster.local_batch + self._bubble
        rate = self._elastic(replicas, lags) if elastic else self._fixed(replicas, lags, batch)

        # Spares either take the place of the groups that lag, or make up further replicas.
        in_step = groups[:, lags <= 1 + ROUNDING].sum(1)
        replacing = (cluster.replicas * cluster.pp - in_step).clip(min=0)
        missing = batch - replicas @ self._samples(np.array([full_step]), lags)[0].astype(np.int64)
        adding = -(-missing // cluster.local_batch) * cluster.pp
        spares = -(-np.minimum(replacing, adding) // cluster.groups_per_domain)
        return Pace((rate * full_step / batch).round(12), replicas.sum(1), spares, least)

    def _samples(self, steps: Floats, lags: Floats) -> Floats:
        """Count the samples that a replica of each lag gets through in each of these step times."""
        return np.floor(steps[:, None] / lags - self._bubble + ROUNDING).clip(min=0)

    def _elastic(self, replicas: Ints, lags: Floats) -> Floats:
        """Return the best rate over steps that end once the fastest replica has done its quota."""
        quota = self._cluster.local_batch
        ends = np.outer(np.arange(1, quota + 1) + self._bubble, lags)
        steps = np.unique(ends.clip(min=ends[-1].min()))
        rates = (self._samples(steps, lags).clip(max=quota) / steps[:, None]).T

        def best(part: Ints) -> Floats:
            earliest = np.where(part > 0, ends[-1], np.inf).min(1, keepdims=True)
            return (part @ rates * (steps >= earliest)).max(1)

        parts = np.array_split(replicas, len(replicas) * len(steps) // MAX_CELLS + 1)
        return np.concatenate(list(map(best, parts)))

    def _fixed(self, replicas: Ints, lags: Floats, batch: int) -> Floats:
        """Bisect for the shortest step in which the replicas get through the whole batch."""
        running = replicas.sum(1)
        low = np.zeros(len(replicas))
        high = (batch / running.clip(min=1) + 1 + self._bubble) * lags[0]
        for _ in range(40):
            middle = (low + high) / 2
            is_enough = np.einsum("ij,ij->i", replicas, self._samples(middle, lags)) >= batch
            low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
        counts = self._samples(high, lags) * (replicas > 0)
        step = ((counts + self._bubble) * lags * (counts > 0)).max(1)
        return np.divide(batch, step, out=np.zeros_like(step), where=running > 0)


def pack(groups: Ints, pp: int) -> Ints:
    """Count replicas by the kind of their slowest group, from `groups` with the slowest first.

    The slowest groups fill as few replicas as they can, and those left over idle.
    """
    left_over = groups.sum(1, keepdims=True) % pp
    return np.diff(-(-(groups.cumsum(1) - left_over).clip(min=0) // pp), prepend=0)
