"""Keeping replicas in step: with power first, and with samples for what that leaves."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from ntp_ext.comm import Job
from ntp_ext.comm.transfers import rows_of, upload
from ntp_ext.data.batch import Batch, Window, map_tensors, size_of
from ntp_ext.elastic.attempt import Attempt
from ntp_ext.elastic.power import PowerManager
from ntp_ext.elastic.settings import Settings
from ntp_ext.elastic.timing import Laps, compute_times
from ntp_ext.layers import ParallelExperts, VocabParallelEmbedding
from ntp_ext.metrics import ReplicaResult
from ntp_ext.plan import TensorSpec, split_batch
from ntp_ext.plan.balance import WINDOWS, Balancer
from ntp_ext.plan.batch import busiest_work
from ntp_ext.plan.placement import Candidate, Placement
from ntp_ext.plan.profile import EXPONENT
from ntp_ext.reshard.commit import Sums, Terms

# Each has a number for every replica, which the commit sums over that replica's ranks.
READINGS = *Laps._fields, "metered", "watts", "joules", "extra_power", "is_enough"


class Pacer:
    """Shares out each batch by the replicas' speeds, and measures those in every step."""

    def __init__(self, model: nn.Module, job: Job, settings: Settings) -> None:
        self.power = PowerManager(job, settings.power)
        self.balancer = Balancer(settings.balance, [], [], [], 0)
        self._job = job
        self._balance, self._speeds = settings.balance, settings.speeds
        self._matrices = matrices_of(model)
        self._has_experts = any(isinstance(each, ParallelExperts) for each in model.modules())
        self._groups: list[str] = []  # a name for each replica's set of workers
        self._energy: int | None = None
        self._syncs: deque[float] = deque(maxlen=WINDOWS[0])  # over the slowest's compute time
        self._has_advised = False

    def plan(self, placement: Placement, workers: Mapping[int, Candidate]) -> None:
        """Plan a new layout's shares. A replica that is as it was keeps its measured speed."""
        job, ids = self._job, list(placement.replicas)
        degrees, launched = job.layout.degrees, job.launched.degrees
        work = {d: busiest_work(self._matrices, d) or 1 / d for d in {*degrees, max(launched)}}
        lags = [work[degree] / work[max(launched)] for degree in degrees]
        planned = [1 / lag for lag in lags]
        if speeds := self._speeds:
            planned = [speeds[i] * d / launched[i] for i, d in zip(ids, degrees, strict=True)]
        known = job.control.broadcast(dict(zip(self._groups, self.balancer.speeds, strict=True)))
        self._groups = [str(hash(tuple(each))) for each in placement.replicas.values()]
        self.balancer = Balancer(self._balance, planned, lags, ids, len(launched))
        self.balancer.speeds = list(map(known.get, self._groups, planned))
        self._has_advised = False
        self.power.plan(placement, workers, lags)

    def shares(self, window: Window | None) -> tuple[int, ...]:
        if not window:
            return (0,) * len(self._groups)
        return tuple(self.balancer.shares(window.size, window.available))

    def split(
        self, window: Window | None, shares: Sequence[int], size: int | None
    ) -> dict[int, Batch]:
        """Give this replica's micro-batches on its device, by where each begins in the window."""
        assert window
        if size is not None and size < 1:
            raise ValueError(f"the size of micro-batches must be positive or None, not {size}")
        job, pieces = self._job, {}
        first = sum(shares[: job.replica])
        for part in window.rows(first, first + shares[job.replica]):
            rows = size_of(part)
            most = size or self._usual_size(rows, window.size)
            share = map_tensors(partial(upload, device=job.device), part)
            for start in range(0, rows, most):
                cut = partial(rows_of, start=start, stop=start + most)
                pieces[first + start] = map_tensors(cut, share)
            first += rows
        return pieces

    def terms(self, attempt: Attempt) -> Terms:
        """Give this rank's readings, for the commit to sum."""
        job, own = self._job, attempt.stopwatch.laps()._asdict()
        if (monitor := job.member.site.monitor) and monitor.limit:
            before, now = self._energy, monitor.energy
            used = math.nan if now is None else max(now - (before or now), 0)
            own |= {"metered": 1, "watts": monitor.limit / 1000, "joules": used / 1000}
            self._energy = now
        terms = {name: [0.0] * len(self._groups) for name in READINGS}
        for name, value in own.items():
            terms[name][job.replica] = value
        for replica, ranks, boost in self.power.boosts():
            terms["extra_power"][replica] = ranks * (boost.factor - 1)
            terms["is_enough"][replica] = ranks * boost.is_enough
        ranks_with_experts = range(job.layout.world_size * self._has_experts)
        return terms | {"load": [attempt.expert_load * (r == job.rank) for r in ranks_with_experts]}

    def observe(self, attempt: Attempt, sums: Sums) -> tuple[ReplicaResult, ...]:
        """Take in a committed step's readings, and say where each replica's time went."""
        job, balancer, shares = self._job, self.balancer, attempt.work.shares
        samples = attempt.work.window.size if attempt.work.window else 0
        means = [
            {name: sums[name][replica] / degree for name in READINGS}
            for replica, degree in enumerate(job.layout.degrees)
        ]
        laps = [Laps(*(mean[name] for name in Laps._fields)) for mean in means]
        compute = compute_times(laps, job.device.type == "cuda")
        slowest = max(compute)
        sync = max(attempt.stopwatch.seconds - slowest, 0)
        self.power.observe(balancer.lags(shares, compute))
        balancer.observe(samples, shares, compute)
        for replica, mean in enumerate(means):
            speed_up = (1 + mean["extra_power"]) ** EXPONENT
            balancer.note_boost(replica, speed_up, is_enough=mean["is_enough"] == 1)
        self._syncs.append(sync / slowest if slowest else 0)
        if job.rank == 0 and balancer.measured and not self._has_advised:
            self._advise(samples, min(self._syncs))  # noise only ever adds to a sync
        loads = sums["load"] if any(sums["load"]) else ()
        return tuple(
            ReplicaResult(
                *(shares[replica], compute[replica], sync, slowest - compute[replica]),
                power_limit=mean["watts"] if mean["metered"] == 1 else None,
                energy=joules if mean["metered"] == 1 and joules >= 0 else None,
                expert_load=tuple(int(loads[rank]) for rank in job.layout.ranks(replica) if loads),
            )
            for replica, (mean, joules) in enumerate(zip(means, sums["joules"], strict=True))
        )

    def _usual_size(self, share: int, samples: int) -> int:
        """Split a share that has grown since the launch, so that activations still fit."""
        job, replica_id = self._job, self._job.member.place.replica_id or 0
        at_launch = len(split_batch(samples, self._speeds or job.launched.degrees)[replica_id])
        most = max(math.ceil(at_launch * job.degree / job.launched.degrees[replica_id]), 1)
        return math.ceil(share / math.ceil(share / most))

    def _advise(self, samples: int, sync: float) -> None:
        if not (found := self.balancer.alternative(samples, self._job.layout, sync)):
            return
        balance, dropped, gain = found
        changes = [f"balance={balance}"] * (balance != self._balance)
        if dropped is not None:
            replica_id, degree = (
                self.balancer.replica_ids[dropped],
                self._job.layout.degrees[dropped],
            )
            is_degraded = degree < max(self._job.launched.degrees)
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
        (
            getattr(module, "tensor_specs", {}).get(name) or TensorSpec(tuple(parameter.shape)),
            module.usage if isinstance(module, ParallelExperts) else 1,
        )
        for module in model.modules()
        if not isinstance(module, nn.Embedding | VocabParallelEmbedding)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() > 1
    ]
