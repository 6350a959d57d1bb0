"""How fast a damaged cluster trains under each policy, while nothing stalls it.

These are the shares of `split_batch` and `shrink_batch`, worked out for all replicas of one kind
and all moments at once. A step's time is counted in a healthy replica's samples. Packed rows of
mixed lengths are first taken to divide finely, and then `share_rows` says what they do not.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntp_ext.plan.profile import Profile
from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import FLOPS, Cluster, Costs
from ntp_ext.sim.damage import Damage
from ntp_ext.sim.faults import Floats, Ints
from ntp_ext.sim.replicas import Replica, Replicas
from ntp_ext.sim.rows import RowMix

ROUNDING = 1e-9
LEVEL = 0.005  # of goodput, within which moments share one answer of the planner of rows
MAX_CELLS = 1 << 22  # of a temporary table


class Pace(NamedTuple):
    """Holds a policy's pace at each moment, and the `least` degree that it trains on.

    Attributes:
        rate: Samples a second, over those with no failure.
        replicas: Those that hold the model.
        spares: The healthy domains that would make up the global batch at full speed.
        changed: Whether each moment after the first has a new layout. By default, if a new rate.
    """

    rate: Floats
    replicas: Ints
    spares: Ints
    least: int
    changed: NDArray[np.bool_] | None = None


class Arranged(NamedTuple):
    """Holds the replicas of some moments, and for every moment which of those stands for it."""

    replicas: Sequence[Counter[Replica]]
    of_moment: Ints


class _Kinds(NamedTuple):
    """Holds each kind of replica's time for a sample, and the samples that it idles for."""

    lags: Floats
    bubbles: Floats
    are_whole: bool

    def samples(self, steps: Floats) -> Floats:
        """Count the samples that each kind gets through in each of these step times."""
        samples = (steps[:, None] / self.lags - self.bubbles + ROUNDING).clip(min=0)
        return np.floor(samples) if self.are_whole else samples


class Pacing:
    """Works out paces for a job whose ranks have `room` bytes for their state, or any number.

    Attributes:
        least: A group below this degree idles.
        planner: With stages, unless even healthy replicas have too little room.
    """

    def __init__(
        self, cluster: Cluster, model: Profile, costs: Costs, room: int | None = None
    ) -> None:
        layers, tp, pp, width = model.layers, cluster.tp, cluster.pp, cluster.state_width
        if pp > layers:
            raise ValueError(f"`pp` {pp} is more than the model's {layers} layers")
        require("min_tp", costs.min_tp, 1, tp)
        require("interleave", costs.interleave or 1, 1, layers // pp)
        self._cluster, self._costs = cluster, costs
        self._rows = rows = RowMix(cluster, model)
        self._stretches: dict[tuple[object, ...], float] = {}
        self._work = cache(lambda degree: model.work(degree, rows.attended))
        self.interleave = costs.interleave or layers // pp
        # A packed micro-batch has the tokens of one sample of the full length.
        self._pass = min(cluster.seq_len / rows.mean, cluster.local_batch)
        self._bubble = (pp - 1) / self.interleave * self._pass  # samples that a pipeline idles for
        # Backward takes two products for each of forward, and each is a multiply and an add.
        flops = 6 * self._work(tp) / pp * rows.mean * cluster.local_batch
        self.step_seconds = costs.step_seconds or flops / FLOPS

        self.least, self.planner = costs.min_tp, None
        if pp > 1:
            chain = model.chain(costs.interleave or 1)
            planner = Replicas(cluster, chain.with_state([(s, width) for s in model.tensors]), room)
            state = width * max(max(model.held(*stage)) for stage in planner.healthy)
            has_room = room is None or state <= room
            self.least, self.planner = (self.least, planner) if has_room else (tp, None)
            self._stage_work = cache(model.chain(seq_len=rows.attended).work)
        elif room is not None:
            self.least = max(self.least, min(model.lowest_degree(room / width) or tp, tp))

    def lag(self, degree: int, boosted: bool = False) -> float:
        """Return a group's time for a sample, over that of a full one. A boost stops at 1."""
        work, full = self._work(degree), self._work(self._cluster.tp)
        return max(work / full / self._speed_up(degree, boosted), 1.0)

    def pace(
        self,
        damage: Damage,
        least: int,
        boosted: bool = False,
        elastic: bool = True,
        arranged: Arranged | None = None,
    ) -> Pace:
        """Give the pace of the `arranged` replicas, or else of groups that can take any stage."""
        cluster, usable = self._cluster, damage.degrees >= least
        lags = np.array([self.lag(degree, boosted) for degree in damage.degrees[usable].tolist()])
        order = np.argsort(-lags, kind="stable")
        lags, groups = lags[order], damage.groups[:, usable][:, order]
        if arranged:
            replicas, kinds = self._by_kind(arranged.replicas, boosted)
            index = arranged.of_moment
        else:
            replicas, index = pack(groups, cluster.pp), np.arange(len(groups))
            kinds = _Kinds(lags, np.full_like(lags, self._bubble), not self._rows.is_mixed)
        batch = cluster.replicas * cluster.local_batch
        full_step = cluster.local_batch + self._bubble
        rate = self._elastic(replicas, kinds) if elastic else self._fixed(replicas, kinds, batch)
        if self._rows.is_mixed:
            rate = self._as_planned(rate, replicas, kinds, elastic, (least, boosted))

        # Spares either take the place of the groups that lag, or make up further replicas.
        in_step = groups[:, lags <= 1 + ROUNDING].sum(1)
        replacing = (cluster.replicas * cluster.pp - in_step).clip(min=0)
        done = kinds.samples(np.array([full_step]))[0].clip(max=cluster.local_batch)
        missing = batch - (replicas @ done.astype(np.int64))[index]
        adding = -(-missing // cluster.local_batch) * cluster.pp
        spares = -(-np.minimum(replacing, adding) // cluster.groups_per_domain)
        changed = np.abs(np.diff(groups, axis=0)).sum(1) > 0 if arranged else None
        rate = (rate * full_step / batch).round(12)
        return Pace(rate[index], replicas.sum(1)[index], spares, least, changed)

    def _speed_up(self, degree: int, boosted: bool) -> float:
        costs = self._costs
        power = min(costs.boost_cap, (costs.boost_budget or np.inf) * self._cluster.tp / degree)
        return power**costs.speed_exponent if boosted else 1

    def _by_kind(self, moments: Sequence[Counter[Replica]], boosted: bool) -> tuple[Ints, _Kinds]:
        """Count each moment's replicas by their lag and their bubble."""
        assert self.planner
        full = max(self._stage_work(*stage) for stage in self.planner.healthy)
        columns = {(1.0, self._bubble): 0}

        @cache
        def column(replica: Replica) -> int:
            work = max(self._stage_work(d, own) / self._speed_up(d, boosted) for d, own in replica)
            kind = max(work / full, 1.0), (len(replica) - 1) / self.interleave * self._pass
            return columns.setdefault(kind, len(columns))

        cells = [(at, column(r), n) for at, each in enumerate(moments) for r, n in each.items()]
        at, kind, count = np.array(cells, np.int64).reshape(-1, 3).T
        table = np.zeros((len(moments), len(columns)), np.int64)
        np.add.at(table, (at, kind), count)
        lags, bubbles = np.array(list(columns)).T
        return table, _Kinds(lags, bubbles, not self._rows.is_mixed)

    def _as_planned(
        self, rates: Floats, replicas: Ints, kinds: _Kinds, elastic: bool, policy: object
    ) -> Floats:
        """Slow a perfect split down to the planner's, as far as damage makes that less even.

        The planner is too slow for every moment, so it is asked once for each level of goodput.
        """
        quota = self._cluster.local_batch
        batch, full_step = self._cluster.replicas * quota, quota + self._bubble

        def stretch(key: tuple[object, ...], speeds: Floats, rows: int, step: float) -> float:
            if key not in self._stretches:  # the bubble stays as it is
                late = self._rows.stretch(speeds, rows) - 1
                self._stretches[key] = 1 + late * (1 - self._bubble / step)
            return self._stretches[key]

        healthy = stretch((), np.ones(self._cluster.replicas), batch, full_step)
        goodputs = rates * full_step / batch
        levels, moments, index = np.unique(
            np.ceil((1 - goodputs).round(9) / LEVEL), return_index=True, return_inverse=True
        )
        factors = np.ones(len(levels))
        for at, (level, moment) in enumerate(zip(levels, moments, strict=True)):
            if level > 0 and (rate := rates[moment]):
                step = full_step if elastic else batch / rate
                speeds = np.repeat(kinds.samples(np.array([step]))[0], replicas[moment])
                if (speeds := speeds[speeds > 0]).size and not (elastic and np.ptp(speeds) == 0):
                    rows = max(round(rate * step), 1)
                    factors[at] = healthy / stretch((policy, elastic, level), speeds, rows, step)
        return rates * factors.clip(max=1)[index]

    def _elastic(self, replicas: Ints, kinds: _Kinds) -> Floats:
        """Return the best rate over steps that end once the fastest replica has done its quota."""
        quota = self._cluster.local_batch
        ends = (np.arange(1, quota + 1)[:, None] + kinds.bubbles) * kinds.lags
        steps = np.unique(ends.clip(min=ends[-1].min()))
        rates = (kinds.samples(steps).clip(max=quota) / steps[:, None]).T

        def best(part: Ints) -> Floats:
            earliest = np.where(part > 0, ends[-1], np.inf).min(1, keepdims=True)
            return (part @ rates * (steps >= earliest)).max(1)

        parts = np.array_split(replicas, len(replicas) * len(steps) // MAX_CELLS + 1)
        return np.concatenate(list(map(best, parts)))

    def _fixed(self, replicas: Ints, kinds: _Kinds, batch: int) -> Floats:
        """Bisect for the shortest step in which the replicas get through the whole batch."""
        running = replicas.sum(1)
        low = np.zeros(len(replicas))
        high = (batch / running.clip(min=1) + 1 + self._bubble) * kinds.lags.max()
        for _ in range(40):
            middle = (low + high) / 2
            is_enough = np.einsum("ij,ij->i", replicas, kinds.samples(middle)) >= batch
            low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
        counts = kinds.samples(high) * (replicas > 0)
        step = ((counts + kinds.bubbles) * kinds.lags * (counts > 0)).max(1)
        return np.divide(batch, step, out=np.zeros_like(step), where=running > 0)


def pack(groups: Ints, pp: int) -> Ints:
    """Count replicas by the kind of their slowest group, from `groups` with the slowest first.

    The slowest groups fill as few replicas as they can, and those left over idle.
    """
    left_over = groups.sum(1, keepdims=True) % pp
    return np.diff(-(-(groups.cumsum(1) - left_over).clip(min=0) // pp), prepend=0)
