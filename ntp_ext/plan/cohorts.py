"""Which replica sends which fraction of a gradient to which other, and what that costs.

Nothing here depends on the model. Loads count what a rank sends out of its domain, in units of
the whole gradient. With stages, the "replicas" here are the groups that hold some run of layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from ntp_ext.plan.layout import Layout

WHOLE = 1 << 30  # fractions are integers, so that both ends of a transfer round alike
MAX_LONE_REPLICAS = 16  # up to here every replica is its own cohort
MAX_PEERS = 32  # replicas that one replica talks to in a hop; more would make messages small

Cohort = tuple[int, ...]


class Share(NamedTuple):
    """Names a fraction of the gradient, out of `WHOLE`, and the replica at the other end."""

    replica: int
    start: int
    stop: int


class Hop(NamedTuple):
    """Lists what a replica sends (`up`) and adds to its own (`down`). Sums return the same way."""

    up: list[Share]
    down: list[Share]


class Path(NamedTuple):
    """Lists a replica's hops for some elements: those that add them up, and those that return them.

    Attributes:
        owned: The sums that it completes, and counts towards the norm.
        folds, copies: Whether its ranks add up their copies first, and all get the result last.
    """

    adds: list[Hop]
    returns: list[Hop]
    owned: list[Share]
    folds: bool = True
    copies: bool = True


@dataclass(frozen=True)
class Grouping:
    """Groups replicas into cohorts of one degree each.

    Every cohort reduce-scatters, sends each piece to its owner, gets the sum back and
    all-gathers. With `hub`, the first cohort is too large to own pieces one replica apiece:
    the others add theirs into a few of its replicas, and it runs a plain all-reduce.
    """

    layout: Layout
    cohorts: tuple[Cohort, ...]
    hub: bool = False

    def __post_init__(self) -> None:
        degrees = self.layout.degrees
        if sorted(r for cohort in self.cohorts for r in cohort) != list(range(len(degrees))):
            raise ValueError(f"cohorts {self.cohorts} must name each replica of {self.layout} once")
        for cohort in self.cohorts:
            if len({degrees[replica] for replica in cohort}) != 1:
                raise ValueError(f"cohort {cohort} must have replicas of exactly one degree")

    @property
    def hub_replicas(self) -> Cohort:
        """Return the replicas that all-reduce, in the order of their communicator."""
        return self.cohorts[0] if self.hub and len(self.cohorts[0]) > 1 else ()

    def path(self, replica: int, part: int | None = None) -> Path:
        """Give the way of all elements, whatever their part, to their sum and back."""
        hops = self.hops(replica)
        return Path(hops, hops[::-1], [self.owned(replica)])

    def hops(self, replica: int) -> list[Hop]:
        """List the hops of `replica` on the way to the full sum. All replicas get as many."""
        index = next(i for i, cohort in enumerate(self.cohorts) if replica in cohort)
        hops = []
        if any(len(cohort) > 1 for cohort in self.cohorts[self.hub :]):
            hops.append(self._reduce_scatter(index, replica))
        if len(self.cohorts) > 1:
            hops.append(
                self._to_hub(index, replica) if self.hub else self._to_owners(index, replica)
            )
        return hops

    def owned(self, replica: int) -> Share:
        """Return the sums that `replica` owns. Every element has exactly one owner."""
        for cohort, section in zip(self.cohorts, self._sections, strict=False):
            if replica in cohort:
                return _divide(section, cohort)[cohort.index(replica)]
        return Share(replica, 0, 0)  # beside a hub

    @cached_property
    def load(self) -> float:
        """Return what the busiest rank sends, when shards are even."""
        sends = [2.0 * len(cohort) - 1 for cohort in self.cohorts]
        if self.hub:
            deposits = dict.fromkeys(self.cohorts[0], 0.0)
            for window in self._windows:
                for replica in window:
                    deposits[replica] += 1 / len(window)
            sends[0] += len(deposits) * max(deposits.values()) - 1
        else:
            sends = [s + (len(sends) - 2) * w for s, w in zip(sends, self._ownership, strict=True)]
        return max(s / ranks for s, ranks in zip(sends, self._rank_counts, strict=True))

    @property
    def peers(self) -> int:
        """Estimate the most replicas that one replica outside a hub talks to in a hop."""
        sizes = [len(cohort) for cohort in self.cohorts[self.hub :]]
        if self.hub:
            return max(sizes, default=1) - 1
        return max(max(sizes), sum(-(-size // min(sizes)) for size in sizes)) - 1

    @property
    def _rank_counts(self) -> list[int]:
        return [len(cohort) * self.layout.degrees[cohort[0]] for cohort in self.cohorts]

    @cached_property
    def _ownership(self) -> list[float]:
        """Return each cohort's share of the sums, filled up to one level of load per rank."""
        ranks = self._rank_counts
        if len(ranks) <= 2:  # either end sends the same whoever owns, so only the adding counts
            return [count / sum(ranks) for count in ranks]
        fixed = [2 * len(cohort) - 1 for cohort in self.cohorts]
        owners = sorted(range(len(ranks)), key=lambda c: fixed[c] / ranks[c])
        while True:
            level = (len(ranks) - 2 + sum(fixed[c] for c in owners)) / sum(ranks[c] for c in owners)
            if level * ranks[owners[-1]] >= fixed[owners[-1]]:
                break
            owners.pop()  # over the level even when it owns nothing
        return [max(level * n - f, 0) / (len(ranks) - 2) for n, f in zip(ranks, fixed, strict=True)]

    @cached_property
    def _sections(self) -> list[tuple[int, int]]:
        if self.hub:
            return [(0, WHOLE)]
        edges = [round(WHOLE * share) for share in accumulate(self._ownership[:-1], initial=0.0)]
        return list(pairwise([*edges, WHOLE]))

    @cached_property
    def _windows(self) -> list[Cohort]:
        """Return the hub replicas that each other cohort adds into. Windows go round the hub."""
        hub, windows, start = self.cohorts[0], [], 0
        for cohort in self.cohorts[1:]:
            width = min(len(hub), len(cohort) * MAX_PEERS)
            windows.append((hub[start:] + hub[:start])[:width])
            start = (start + width) % len(hub)
        return windows

    def _reduce_scatter(self, index: int, replica: int) -> Hop:
        hop = Hop([], [])
        if self.hub and index == 0:
            return hop
        cohort = self.cohorts[index]
        for section in self._sections:
            shares = _divide(section, cohort)
            mine = shares.pop(cohort.index(replica))
            hop.up.extend(shares)
            hop.down.extend(mine._replace(replica=other.replica) for other in shares)
        return hop

    def _to_owners(self, index: int, replica: int) -> Hop:
        hop = Hop([], [])
        own = self.cohorts[index]
        for other, section in zip(self.cohorts, self._sections, strict=True):
            if other != own:
                hop.up.extend(_meet(section, own, replica, other))
                hop.down.extend(_meet(self._sections[index], own, replica, other))
        return hop

    def _to_hub(self, index: int, replica: int) -> Hop:
        if index:
            return Hop(
                _meet((0, WHOLE), self.cohorts[index], replica, self._windows[index - 1]), []
            )
        hop = Hop([], [])
        for guest, window in zip(self.cohorts[1:], self._windows, strict=True):
            if replica in window:
                hop.down.extend(_meet((0, WHOLE), window, replica, guest))
        return hop


def _divide(section: tuple[int, int], replicas: Cohort) -> list[Share]:
    start, stop = section
    edges = [start + (stop - start) * i // len(replicas) for i in range(len(replicas) + 1)]
    return [Share(replica, *edges[i : i + 2]) for i, replica in enumerate(replicas)]


def _meet(section: tuple[int, int], own: Cohort, replica: int, other: Cohort) -> list[Share]:
    """Divide `section` in both cohorts, and find who in `other` has the part of `replica`."""
    _, start, stop = _divide(section, own)[own.index(replica)]
    return [
        Share(share.replica, max(share.start, start), min(share.stop, stop))
        for share in _divide(section, other)
        if max(share.start, start) < min(share.stop, stop)
    ]


def traffic_floor(layout: Layout) -> float:
    """Return the least load on the busiest rank under any scheme without in-network reduction."""
    replicas = len(layout.degrees)
    if replicas == 1:
        return 0.0
    return max(2 * (replicas - 1) / layout.world_size, 1 / min(layout.degrees))


def choose_grouping(layout: Layout, kinds: Sequence[Hashable] = ()) -> Grouping:
    """Choose the grouping that puts the least load on the busiest rank and keeps peers few.

    Args:
        kinds: Only replicas of one kind share a cohort. By default, a degree is a kind.
    """
    replicas, kinds = range(len(layout.degrees)), kinds or layout.degrees
    if len(set(kinds)) == 1:
        return Grouping(layout, (tuple(replicas),), hub=True)
    if len(replicas) <= MAX_LONE_REPLICAS:
        return Grouping(layout, tuple((replica,) for replica in replicas))
    allowed = (grouping for grouping in _candidates(layout, kinds) if grouping.peers <= MAX_PEERS)
    # Half a percent is not worth more cohorts, and so more messages.
    return min(allowed, key=lambda g: (round(200 * g.load / traffic_floor(layout)), len(g.cohorts)))


def _candidates(layout: Layout, kinds: Sequence[Hashable]) -> Iterator[Grouping]:
    """Yield groupings by kind, split further for each bound on a cohort's load."""
    by_kind, degrees = defaultdict(list), layout.degrees
    for replica, kind in enumerate(kinds):
        by_kind[kind].append(replica)
    main, *others = sorted(by_kind.values(), key=lambda alike: -degrees[alike[0]] * len(alike))
    seen = set()
    for slack in (0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.35, 0.6, 1):
        bound = traffic_floor(layout) * (1 + slack)
        sizes = tuple(_largest_cohort(degrees[alike[0]], bound) for alike in others)
        if sizes not in seen:
            seen.add(sizes)
            cohorts = [tuple(main)]
            for alike, size in zip(others, sizes, strict=True):
                cohorts += _split(alike, size)
            yield Grouping(layout, tuple(cohorts), hub=True)
            yield Grouping(layout, tuple(cohorts))


def _largest_cohort(degree: int, bound: float) -> int:
    sizes = range(1, MAX_PEERS + 1)
    return max((size for size in sizes if 2 * size - 1 <= bound * size * degree), default=1)


def _split(replicas: Sequence[int], size: int) -> list[Cohort]:
    count = -(-len(replicas) // size)
    return [tuple(replicas[first::count]) for first in range(count)]
