"""Keeping replicas in step: with power first, and with samples for what that leaves."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ntp_ext.comm import Job
from ntp_ext.control.decision import Roster
from ntp_ext.data.batch import Window
from ntp_ext.elastic.attempt import Attempt
from ntp_ext.elastic.power import PowerManager
from ntp_ext.elastic.settings import Settings
from ntp_ext.elastic.sharing import Sharer, Shares
from ntp_ext.elastic.timing import Laps, compute_times, pipeline_time
from ntp_ext.layers import ParallelExperts
from ntp_ext.layers.sharded import spec_of
from ntp_ext.metrics import ReplicaResult
from ntp_ext.pipeline.cutting import usage_of
from ntp_ext.plan import TensorSpec
from ntp_ext.plan.balance import WINDOWS, Balancer
from ntp_ext.plan.batch import busiest_work
from ntp_ext.plan.placement import Placement
from ntp_ext.plan.profile import EXPONENT
from ntp_ext.reshard.commit import Sums, Terms

# Each has a number for every group, which the commit sums over that group's ranks.
READINGS = *Laps._fields, "passes", "metered", "watts", "joules", "extra_power", "is_enough"


class Pacer:
    """Shares out each batch by the replicas' speeds, and measures those in every step."""

    def __init__(self, model: nn.Module, job: Job, settings: Settings) -> None:
        self.power = PowerManager(job, settings.power)
        self.balancer = Balancer(settings.balance, [], [], [], 0)
        self._job = job
        self._balance, self._speeds = settings.balance, settings.speeds
        self._matrices = matrices_of(model)
        self.sharer = Sharer(model, job, busiest_work(self._matrices, 1), settings.speeds)
        self._has_experts = any(isinstance(each, ParallelExperts) for each in model.modules())
        self._names: list[str] = []  # for each replica's set of workers
        self._lags: list[float] = []  # each group's time for a sample over a full replica's
        self._energy: int | None = None
        self._syncs: deque[float] = deque(maxlen=WINDOWS[0])  # over the slowest's compute time
        self._has_advised = False

    def plan(self, placement: Placement, workers: Roster) -> None:
        """Plan a new layout's shares. A replica that is as it was keeps its measured speed."""
        job, ids = self._job, list(placement.replicas)
        layout, launched = job.layout, job.launched
        work, fastest = self._work()
        self._lags = [each / fastest for each in work]
        lags = [max(each) for each in self._by_replica(self._lags)]
        planned = [1 / lag for lag in lags]
        if speeds := self._speeds:
            ranks = zip(ids, map(sum, layout.replicas), strict=True)
            planned = [speeds[i] * now / sum(launched.replicas[i]) for i, now in ranks]
        known = dict(zip(self._names, self.balancer.speeds, strict=True))
        rows = placement.replicas.values()
        self._names = [str(hash(tuple(tuple(stage.workers) for stage in row))) for row in rows]
        self.balancer = Balancer(self._balance, planned, lags, ids, len(launched.stages))
        # A newcomer knows none, and all must have the same.
        own = torch.tensor([known.get(name, 0) for name in self._names], dtype=torch.float64)
        measured = job.world.all_reduce(own.to(job.device), "max")
        job.confirm(job.world)
        self.balancer.speeds = [m or p for m, p in zip(measured.tolist(), planned, strict=True)]
        self._has_advised = False
        self.power.plan(placement, workers, self._lags)

    def shares(self, window: Window | None, whole: bool = False) -> Shares:
        """Share out a step's samples, or with `whole` all of the window's."""
        if not window:
            return Shares((0,) * len(self._names), (0,) * len(self._names))
        balancer, size = self.balancer, window.size
        counts = balancer.whole_shares(size) if whole else balancer.shares(size, window.available)
        return self.sharer.shares(window, counts, balancer.speeds)

    def terms(self, attempt: Attempt) -> Terms:
        """Give this rank's readings, for the commit to sum."""
        job, own = self._job, attempt.stopwatch.laps()._asdict()
        own["passes"] = attempt.chunk_passes
        if (monitor := job.member.site.monitor) and monitor.limit:
            before, now = self._energy, monitor.energy
            used = math.nan if now is None else max(now - (before or now), 0)
            own |= {"metered": 1, "watts": monitor.limit / 1000, "joules": used / 1000}
            self._energy = now
        terms = {name: [0.0] * len(self._lags) for name in READINGS}
        for name, value in own.items():
            terms[name][job.group] = value
        for group, ranks, boost in self.power.boosts():
            terms["extra_power"][group] = ranks * (boost.factor - 1)
            terms["is_enough"][group] = ranks * boost.is_enough
        ranks_with_experts = range(job.layout.world_size * self._has_experts)
        return terms | {"load": [attempt.expert_load * (r == job.rank) for r in ranks_with_experts]}

    def observe(self, attempt: Attempt, sums: Sums) -> tuple[ReplicaResult, ...]:
        """Take in a committed step's readings, and say where each replica's time went."""
        job, balancer = self._job, self.balancer
        counts, shares, samples, *_ = attempt.work.shares
        means = {
            name: [
                total / ranks for total, ranks in zip(sums[name], job.layout.degrees, strict=True)
            ]
            for name in READINGS
        }
        laps = list(map(Laps, *(means[name] for name in Laps._fields)))
        busy = self._by_replica(compute_times(laps, job.device.type == "cuda"))
        compute = list(map(pipeline_time, busy, map(max, self._by_replica(means["passes"]))))
        slowest = max(compute)
        sync = max(attempt.stopwatch.seconds - slowest, 0)
        # Power goes to the stages that hold their replica up.
        lags = zip(balancer.lags(shares, compute), busy, strict=True)
        self.power.observe(
            [lag * each / max(row) if lag and each else None for lag, row in lags for each in row]
        )
        balancer.observe(samples, shares, compute)
        for replica in range(len(shares)):
            self._note_boost(replica, means)
        self._syncs.append(sync / slowest if slowest else 0)
        if job.rank == 0 and balancer.measured and not self._has_advised:
            self._advise(samples, min(self._syncs))  # noise only ever adds to a sync
        return tuple(
            ReplicaResult(share, seconds, sync, slowest - seconds, *self._meters(replica, sums))
            for replica, (share, seconds) in enumerate(zip(counts, compute, strict=True))
        )

    def _work(self) -> tuple[list[float], float]:
        """Count the work for a token of each group, and of a full replica's slowest."""
        job, degrees = self._job, self._job.layout.degrees
        if not (chain := job.chain):
            full = max(job.launched.degrees)
            by_degree = {d: busiest_work(self._matrices, d) or 1 / d for d in {*degrees, full}}
            return [by_degree[degree] for degree in degrees], by_degree[full]
        work = [
            chain.work(d, chunks or ()) or 1 for d, chunks in zip(degrees, job.cuts, strict=True)
        ]
        rows = [[*map(chain.work, row, chain.cut(row) or ())] for row in set(job.launched.replicas)]
        return work, min(map(max, [*rows, *self._by_replica(work)]))

    def _by_replica(self, values: Sequence[float]) -> list[Sequence[float]]:
        groups = map(self._job.layout.groups, range(len(self._job.layout.stages)))
        return [values[each.start : each.stop] for each in groups]

    def _note_boost(self, replica: int, means: Mapping[str, Sequence[float]]) -> None:
        groups, lags = self._job.layout.groups(replica), self._lags
        boosted = max(lags[g] / (1 + means["extra_power"][g]) ** EXPONENT for g in groups)
        is_enough = all(means["is_enough"][g] == 1 for g in groups if lags[g] > 1)
        self.balancer.note_boost(replica, max(lags[g] for g in groups) / boosted, is_enough)

    def _meters(
        self, replica: int, sums: Sums
    ) -> tuple[float | None, float | None, tuple[int, ...]]:
        """Give a replica's mean power limit, its energy, and its ranks' loads."""
        groups, ranks = self._job.layout.groups(replica), self._job.layout.replica_ranks(replica)
        metered, watts, joules = (
            sum(sums[name][g] for g in groups) for name in ("metered", "watts", "joules")
        )
        loads = tuple(int(sums["load"][rank]) for rank in ranks) if any(sums["load"]) else ()
        if metered < len(ranks):
            return None, None, loads
        return watts / len(ranks), joules if joules >= 0 else None, loads

    def _advise(self, samples: int, sync: float) -> None:
        if not (found := self.balancer.alternative(samples, self._job.layout, sync)):
            return
        balance, dropped, gain = found
        changes = [f"balance={balance}"] * (balance != self._balance)
        if dropped is not None:
            replica_id, launched = self.balancer.replica_ids[dropped], self._job.launched
            degree = min(self._job.layout.replicas[dropped])
            is_degraded = degree < max(launched.degrees) and not launched.has_stages
            means = f"min_tp={degree + 1}, or a drain" if is_degraded else "a drain"
            changes.append(f"dropping replica {replica_id} ({means})")
        self._has_advised = True
        logging.getLogger("ntp_ext").warning(
            "at %s, %s would train about %.0f%% more samples a second%s",
            *(self._job.layout, " and ".join(changes), 100 * (gain - 1)),
            ", in smaller batches" * (balance == "elastic"),
        )


def matrices_of(model: nn.Module) -> list[tuple[TensorSpec, float]]:
    """List the weights that tokens are multiplied by, as often as they are."""
    return [
        (spec, usage)
        for module in model.modules()
        for name, _ in module.named_parameters(recurse=False)
        if (usage := usage_of(module, spec := spec_of(module, name)))
    ]
