"""What training would do at a layout, worked out with no ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ntp_ext.plan.activations import Run
from ntp_ext.plan.balance import Balance, Balancer
from ntp_ext.plan.batch import micro_batch_size, split_batch
from ntp_ext.plan.cohorts import choose_grouping
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.profile import EXPONENT, Profile
from ntp_ext.plan.sync import holders_of, plan_staged_sync


class Speed(NamedTuple):
    """Describes a group's speed, relative to one of the largest degree with the same layers.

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
    """Holds batch shares, and their throughput relative to replicas all of the largest degree.

    Attributes:
        micro_batches: The samples in one of each replica's passes.
    """

    samples: list[int]
    throughput: float
    micro_batches: list[int]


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


def cuts(model: Profile, layout: Layout, interleave: int = 1) -> list[Chunks]:
    """Return each group's layers."""
    chain = model.chain(interleave)
    return [chunks for row in layout.replicas for chunks in chain.cut(row) or ()]


def lags(model: Profile, layout: Layout, interleave: int = 1, seq_len: int = 0) -> list[float]:
    """Return each replica's time for a sample, over that with the most stages and ranks."""
    chain, timed = model.chain(interleave), model.chain(interleave, seq_len)

    @cache
    def slowest(row: tuple[int, ...]) -> float:
        return max(map(timed.work, row, chain.cut(row) or ()))

    full = slowest((max(layout.degrees),) * max(layout.stages))
    return [slowest(row) / full for row in layout.replicas]


def bubble(share: int, size: int, stages: int, interleave: int) -> float:
    """Count the samples' time for which a stage idles in a step."""
    # With fewer micro-batches than stages, each lap waits for the first to come round.
    unfilled = max(stages * min(size, share) - share, 0) * (interleave - 1)
    return ((stages - 1) * min(size, share) + unfilled) / interleave


def splits(layout: Layout, lags: Sequence[float], samples: int, run: Run) -> dict[str, Split]:
    """Return the first shares under each balance, with the smaller replicas dropped or not."""
    replicas, ranks = range(len(lags)), list(map(sum, layout.replicas))
    by_ranks = list(map(len, split_batch(samples, ranks)))

    def size(share: int, even_share: int, stages: int) -> int:
        return run.micro_batch or micro_batch_size(share, even_share, stages)

    def time(share: int, size: int, stages: int) -> float:
        return share + bubble(share, size, stages, run.interleave)

    most, deepest = -(-samples // len(replicas)), max(layout.stages)
    healthy = samples / time(most, size(most, most, deepest), deepest)

    def split(balance: Balance, least: int) -> Split:
        replica_ids = [replica for replica in replicas if ranks[replica] >= least]
        own = [lags[replica] for replica in replica_ids]
        balancer = Balancer(balance, [1 / lag for lag in own], own, replica_ids, len(replicas))
        by_id = dict(zip(replica_ids, balancer.shares(samples), strict=True))
        shares = [by_id.get(replica, 0) for replica in replicas]
        sizes = list(map(size, shares, by_ranks, layout.stages))
        step = max(time(shares[r], sizes[r], layout.stages[r]) * lags[r] for r in replicas)
        return Split(shares, sum(shares) / step / healthy, sizes)

    return {
        "fixed": split("fixed", 1),
        "elastic": split("elastic", 1),
        "drop-fixed": split("fixed", max(ranks)),
        "drop-elastic": split("elastic", max(ranks)),
    }


def traffic(model: Profile, layout: Layout, interleave: int = 1) -> Traffic:
    """Count the elements sent. The paper all-reduces as if all had the smallest degree."""
    specs, numel = model.tensors, model.parameters

    @cache
    def busiest(layout: Layout) -> float:
        held = cuts(model, layout, interleave)
        # Buckets and chunks only pace a sync, so one for each set of holders will do.
        buckets = defaultdict(list)
        for index, groups in enumerate(holders_of(specs, held)):
            buckets[groups].append(index)
        ranks = {r for groups in buckets for r in _unlike_ranks(layout, held, groups)}
        plans = (
            plan_staged_sync(specs, [*buckets.values()], layout, held, r, numel) for r in ranks
        )
        return max(plan.network_numel for plan in plans)

    def uniform(degree: int) -> float:
        return busiest(Layout((degree,) * len(layout.degrees), layout.stages))

    # As `traffic_floor`: all ranks share the sum's traffic, and each group sends its layers once.
    others = len(layout.stages) - 1
    groups = zip(layout.degrees, cuts(model, layout, interleave), strict=True)
    once = max(sum(model.held(1, chunks)) / degree for degree, chunks in set(groups))
    floor = max(2 * others * numel / layout.world_size, once * bool(others))
    return Traffic(
        busiest(layout), uniform(min(layout.degrees)), floor, uniform(max(layout.degrees))
    )


def _unlike_ranks(layout: Layout, held: Sequence[Chunks], groups: Sequence[int]) -> list[int]:
    """List the ranks of one group from each kind of cohort that `groups` sync in."""
    kinds = [(layout.degrees[group], held[group]) for group in groups]
    grouping = choose_grouping(Layout(tuple(degree for degree, _ in kinds)), kinds)
    # Cohorts that are alike send alike, and a hub's first replica takes the most deposits.
    firsts = {(kinds[cohort[0]], len(cohort)): cohort[0] for cohort in grouping.cohorts}
    return [rank for first in firsts.values() for rank in layout.ranks(groups[first])]
