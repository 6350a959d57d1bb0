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
    arrivals: Sequence[Arrival], layout: Layout | None, policy: Policy
) -> list[list[int]]:
    """List each replica's workers: as `layout` says, or else one replica for each domain."""
    domains: Sequence[object]
    if layout:
        domains = [layout.locate(worker)[0] for worker in range(len(arrivals))]
    else:
        hosts = list(accumulate(each.local_rank == 0 for each in arrivals))
        domains = [each.domain or host for each, host in zip(arrivals, hosts, strict=True)]
    replicas: dict[object, list[int]] = {}
    for worker, domain in enumerate(domains):
        replicas.setdefault(domain, []).append(worker)
    formed = []
    for workers in replicas.values():
        fit = [worker for worker in workers if not arrivals[worker].fault]
        if fit == workers or len(fit) >= policy.least_degree(len(workers)):
            formed.append(fit)
    return formed
