"""What training would do at a layout, worked out with no ranks."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ntp_ext.plan.balance import Balance, Balancer
from ntp_ext.plan.cohorts import choose_grouping, traffic_floor
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.profile import EXPONENT, Profile
from ntp_ext.plan.sync import plan_sync


class Speed(NamedTuple):
    """Describes a replica's speed, relative to one of the largest degree.

    Attributes:
        imbalance: Its time over what it would take if all work could be shared evenly.
        lag: Its time for a sample.
        power: The multiple of its GPUs' power limit at which it would keep pace.
        freed_power: The multiple that the missing GPUs' share would pay for.
    """

    imbalance: float
    lag: float
    power: float
    freed_power: float


class Split(NamedTuple):
    """Holds batch shares, and their throughput relative to replicas all of the largest degree."""

    samples: list[int]
    throughput: float


class Traffic(NamedTuple):
    """Holds what the busiest rank sends out of its domain in a sync."""

    ours: float
    paper: float
    floor: float
    healthy: float


def speeds(model: Profile, layout: Layout, seq_len: int = 0) -> dict[int, Speed]:
    """Return the speed of each degree, from the largest down."""
    degrees = sorted(set(layout.degrees), reverse=True)
    work = {degree: model.work(degree, seq_len) for degree in {1, *degrees}}
    lags = {degree: work[degree] / work[degrees[0]] for degree in degrees}
    return {
        d: Speed(work[d] * d / work[1], lag, max(lag, 1) ** (1 / EXPONENT), degrees[0] / d)
        for d, lag in lags.items()
    }


def splits(layout: Layout, by_degree: dict[int, Speed], samples: int) -> dict[str, Split]:
    """Return the first shares under each balance, with the smaller replicas dropped or not."""
    replicas, full = range(len(layout.degrees)), max(layout.degrees)
    lags = [by_degree[degree].lag for degree in layout.degrees]
    healthy = samples / -(-samples // len(replicas))

    def split(balance: Balance, least: int) -> Split:
        replica_ids = [replica for replica in replicas if layout.degrees[replica] >= least]
        own = [lags[replica] for replica in replica_ids]
        balancer = Balancer(balance, [1 / lag for lag in own], own, replica_ids, len(replicas))
        shares = dict(zip(replica_ids, balancer.shares(samples), strict=True))
        step = max(share * lags[replica] for replica, share in shares.items())
        return Split([shares.get(r, 0) for r in replicas], sum(shares.values()) / step / healthy)

    return {
        "fixed": split("fixed", 1),
        "elastic": split("elastic", 1),
        "drop-fixed": split("fixed", full),
        "drop-elastic": split("elastic", full),
    }


def traffic(model: Profile, layout: Layout) -> Traffic:
    """Count the elements sent. The paper all-reduces as if all had the smallest degree."""

    @cache
    def busiest(layout: Layout) -> float:
        grouping, numel = choose_grouping(layout), model.parameters
        # Cohorts that are alike send alike, and a hub's first replica takes the most deposits.
        kinds = {(layout.degrees[c[0]], len(c)): c[0] for c in grouping.cohorts}
        ranks = (rank for replica in kinds.values() for rank in layout.ranks(replica))
        # Buckets and chunks only pace a sync, so one of each will do.
        whole = [range(len(model.tensors))]
        return max(plan_sync(model.tensors, whole, grouping, r, numel).network_numel for r in ranks)

    def uniform(degree: int) -> float:
        return busiest(Layout((degree,) * len(layout.degrees)))

    floor = traffic_floor(layout) * model.parameters
    return Traffic(
        busiest(layout), uniform(min(layout.degrees)), floor, uniform(max(layout.degrees))
    )
