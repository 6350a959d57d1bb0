"""A job's first layout, from where its workers are and which of them have a sound GPU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ntp_ext.plan.layout import Layout
from ntp_ext.plan.placement import Policy


class Arrival(NamedTuple):
    """Describes a worker at launch.

    Attributes:
        domain: Its NVLink domain, if that can span hosts. Otherwise its host is its domain.
        fault: Why its GPU is unfit, if it is.
    """

    local_rank: int
    gpu: str | None = None
    domain: str | None = None
    fault: str | None = None


def form_replicas(
    arrivals: Sequence[Arrival], layout: Layout | None, policy: Policy, pp: int | None = None
) -> list[list[list[int]]]:
    """List the workers of each stage of each replica, as `layout` says, or else by domain."""
    if layout:
        groups = [list(layout.ranks(group)) for group in range(len(layout.degrees))]
        replicas = [[groups[g] for g in layout.groups(r)] for r in range(len(layout.stages))]
    else:
        replicas = _by_domain(arrivals, pp or 1)
    formed = []
    for replica in replicas:
        stages = []
        for workers in replica:
            fit = [worker for worker in workers if not arrivals[worker].fault]
            if fit == workers or len(fit) >= policy.least_degree(len(workers)):
                stages.append(fit)
        if stages and (len(stages) == len(replica) or policy.on_failure != "drop"):
            formed.append(stages)
    return formed


def domains_of(arrivals: Sequence[Arrival]) -> list[object]:
    hosts = accumulate(each.local_rank == 0 for each in arrivals)
    return [each.domain or host for each, host in zip(arrivals, hosts, strict=True)]


def _by_domain(arrivals: Sequence[Arrival], pp: int) -> list[list[list[int]]]:
    """Make each domain a stage, or if there are too few for one replica, several stages."""
    members: dict[object, list[int]] = {}
    for worker, domain in enumerate(domains_of(arrivals)):
        members.setdefault(domain, []).append(worker)
    parts = max(pp // len(members), 1)
    groups = [
        workers[len(workers) * part // parts : len(workers) * (part + 1) // parts]
        for workers in members.values()
        for part in range(parts)
    ]
    if len(groups) % pp or not all(groups):
        raise ValueError(
            f"{len(arrivals):,} ranks in {len(members):,} domains make no replicas of {pp} stages: "
            "name the layout, such as 4/4,4/4"
        )
    return [groups[first : first + pp] for first in range(0, len(groups), pp)]
