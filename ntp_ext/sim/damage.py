"""From faults to how many groups have each degree, at every change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ntp_ext.sim.cluster import Cluster
from ntp_ext.sim.faults import Faults, Floats, Ints

MAX_FAULTS = 2_000_000  # in memory at once; one that takes several blocks counts for each
MAX_STATES = 16_000_000  # changes, times the degrees that occur


class Damage(NamedTuple):
    """Holds a cluster's state at each change.

    Attributes:
        degrees: Those that occur, in rising order. The last is the full one.
        groups: For each time, the groups of each degree.
        struck: For each time, the highest degree among the domains that lost a GPU then, or 0.
        down: For each time, the GPUs that are out.
        events: In order, rows of a time's index, a domain, and its usable GPUs from then on.
    """

    degrees: Ints
    groups: Ints
    struck: Ints
    down: Ints
    events: Ints = np.zeros((0, 3), np.int64)

    def degrees_at(self, moments: Ints, cluster: Cluster) -> Iterator[Ints]:
        """Yield every group's degree at each of these times, whose indices rise."""
        usable = np.full(cluster.domains, cluster.domain_size)
        earlier = cluster.tp * np.arange(cluster.groups_per_domain)
        ends = np.searchsorted(self.events[:, 0], moments, "right")
        for events in np.split(self.events, ends)[:-1]:
            usable[events[:, 1]] = events[:, 2]
            yield (usable[:, None] - earlier).clip(0, cluster.tp).ravel()


def postpone_rejoins(faults: Faults, wait: float) -> Faults:
    """Delay each repaired GPU to the next failure's stall, or to its own after a quiet `wait`."""
    if not wait:
        return faults
    stalls = np.concatenate([[0], np.sort(faults.start[faults.start >= 0]), [np.inf]])
    following = np.searchsorted(stalls, faults.end).clip(min=1)
    last = stalls[following - 1]
    end = np.minimum(stalls[following], last + np.ceil((faults.end - last) / wait) * wait)
    return faults._replace(end=np.where(faults.end > 0, end, faults.end))


def damage_at(times: Floats, faults: Faults, cluster: Cluster) -> Damage:
    """Count the groups of each degree at `times`, to which faults' starts and ends round up.

    Groups in one domain pool their GPUs, so at most one of them is short and not empty.
    """
    tp, size, ticks = cluster.tp, cluster.domain_size, len(times)
    grain = int(np.gcd.reduce(np.concatenate([[size], faults.first, faults.width])))
    block, tick, sign = _edges(times, faults, grain)
    order = np.lexsort((-sign, tick, block * grain // size))
    tick, change = tick[order], sign[order] * grain
    # Every fault ends, so the sum is back at 0 where the next domain's edges begin.
    after = np.minimum(size - np.cumsum(change), cluster.groups_per_domain * tp)
    before = np.minimum(size - np.cumsum(change) + change, cluster.groups_per_domain * tp)

    degrees = np.union1d(after % tp, [0, tp])
    if ticks * len(degrees) > MAX_STATES:
        raise ValueError(
            f"a run has {ticks:,} changes among {len(degrees)} degrees, and the limit for their "
            f"product is {MAX_STATES:,}: simulate less"
        )
    steps = np.zeros((ticks + 1, len(degrees)), np.int64)
    steps[0, -1] = cluster.groups
    for usable, weight in (before, -1), (after, 1):
        np.add.at(steps, (tick, np.searchsorted(degrees, usable % tp)), weight)
        np.add.at(steps[:, -1], tick, weight * (usable // tp))
    struck, down = np.zeros((2, ticks + 1), np.int64)
    np.maximum.at(struck, tick, np.minimum(before, tp) * (change > 0))
    np.add.at(down, tick, change)
    events = np.stack([tick, block[order] * grain // size, after], 1)[tick.argsort(kind="stable")]
    return Damage(degrees[1:], steps.cumsum(0)[:-1, 1:], struck[:-1], down.cumsum()[:-1], events)


def _edges(times: Floats, faults: Faults, grain: int) -> tuple[Ints, Ints, Ints]:
    """List when each block of `grain` GPUs goes down (1) or comes back (-1). Faults may overlap."""
    widths = faults.width // grain
    if widths.sum() > MAX_FAULTS:
        raise ValueError(
            f"a run has {widths.sum():,} faults of {grain} GPUs, and the limit is {MAX_FAULTS:,}: "
            "simulate less, or take a `blast_radius` that divides the domain"
        )
    fault = np.repeat(np.arange(len(widths)), widths)
    within = np.arange(len(fault)) - (widths.cumsum() - widths)[fault]
    block = np.tile(faults.first[fault] // grain + within, 2)
    tick = np.searchsorted(times, np.concatenate([faults.start[fault], faults.end[fault]]))
    sign = np.repeat([1, -1], len(fault))
    order = np.lexsort((tick, block))  # stable, so at one time starts come before ends
    edges = order[np.cumsum(sign[order]) == (sign[order] > 0)]
    return block[edges], tick[edges], sign[edges]
