"""Every policy on the same seeded faults, many times over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntp_ext.plan.profile import Profile
from ntp_ext.plan.ranges import require
from ntp_ext.sim.cluster import DAY, Cluster, Costs
from ntp_ext.sim.damage import MAX_FAULTS, Damage, damage_at, postpone_rejoins
from ntp_ext.sim.faults import Floats, Ints, Source, snapshots
from ntp_ext.sim.pace import Arranged, Pace, Pacing
from ntp_ext.sim.stalls import Losses, count_losses

POLICIES = "drop", "restart", "spares", "ntp-fixed", "ntp", "ntp-boost"
DEFAULT_POLICY = "ntp-fixed"  # what training runs, unless told otherwise
PLACEMENTS, HISTORIES = 1000, 20  # the usual runs at a failed fraction, and over time
PLACED_FAULTS = 250_000  # with more in all, fewer placements give as narrow an interval
PLANNED_GROUPS = 1000  # damaged ones, over the moments of a run that the planner is asked about
LEAST_PLANNED = 8  # moments
MAX_RUNS = 10_000
MAX_TOTAL_FAULTS = 10_000_000
LEAST_RUNS = 5  # for a confidence interval


class Outcome(NamedTuple):
    """Holds one policy's results over all runs.

    Attributes:
        interval: The goodput's 95% confidence interval, given enough runs.
        spare_domains: Those that hold the global batch at full speed throughout 95% of the runs.
    """

    goodput: float
    interval: tuple[float, float] | None
    spare_domains: int
    losses: Losses


class Result(NamedTuple):
    """Holds the results of a simulation.

    Attributes:
        down_fraction: The mean share of GPUs that are out, with the blast radius.
        held_back: The domains that the policy "spares" keeps idle.
        days, rates: Over time, the first run's changes and each policy's pace from each on.
    """

    policies: dict[str, Outcome]
    runs: int
    down_fraction: float
    held_back: int
    days: Floats | None = None
    rates: dict[str, Floats] | None = None


class _History(NamedTuple):
    edges: Floats
    struck: Ints
    dropping: Pace


class Simulation:
    """Simulates the goodput of every policy on one cluster, from one seed.

    Args:
        room: The bytes that a rank's weights, gradients and AdamW state may take, if limited.
    """

    def __init__(
        self,
        cluster: Cluster,
        model: Profile,
        costs: Costs,
        blast_radius: int = 1,
        seed: int = 0,
        room: int | None = None,
    ) -> None:
        require("blast_radius", blast_radius, 1, cluster.size)
        require("seed", seed, 0)
        self.pacing = Pacing(cluster, model, costs, room)
        self._cluster, self._costs, self._radius, self._seed = cluster, costs, blast_radius, seed
        if costs.spares and self._replicas_beside(costs.spares) < 1:
            raise ValueError(f"`spares` {costs.spares:,} leaves too few domains for one replica")

    def at_fraction(self, fraction: float, runs: int | None = None) -> Result:
        """Simulate the pace between failures, with this share of the GPUs out. Nothing stalls."""
        require("failed_fraction", fraction, 0, 1)
        gpus, random = self._cluster.size, np.random.default_rng(self._seed)
        failed = fraction * gpus + 1
        total = HISTORIES * PLANNED_GROUPS if self.pacing.planner else PLACED_FAULTS
        usual = int(np.clip(total / failed, HISTORIES, PLACEMENTS))
        runs = self._runs(runs, usual, failed, MAX_FAULTS)
        faults = snapshots(fraction, runs, gpus, random).blasted(self._radius, gpus)
        damage = damage_at(np.arange(runs, dtype=np.float64), faults, self._cluster)
        paces = self._paces(damage, np.arange(runs))
        held_back = self._held_back(paces["drop"].replicas, np.ones(runs))
        paces["spares"] = self._with_spares(paces["drop"], held_back)
        outcomes = {
            name: _outcome([Losses(1 - rate) for rate in paces[name].rate], paces[name].spares)
            for name in POLICIES
        }
        return Result(outcomes, runs, float(damage.down.mean() / gpus), held_back)

    def over_time(self, source: Source, runs: int | None = None) -> Result:
        gpus = self._cluster.size
        runs = self._runs(runs, HISTORIES, source.expected(gpus), MAX_TOTAL_FAULTS)
        losses: dict[str, list[Losses]] = {name: [] for name in POLICIES}
        peaks: dict[str, list[int]] = {name: [] for name in POLICIES}
        histories, failed, rates = [], 0.0, dict[str, Floats]()

        def account(name: str, history: _History, pace: Pace) -> None:
            edges, struck, _ = history
            step = self.pacing.step_seconds
            losses[name].append(
                count_losses(edges, pace, struck, name == "restart", step, self._costs)
            )
            peaks[name].append(pace.spares[np.diff(edges) > 0].max())
            rates.setdefault(name, pace.rate)

        for random in np.random.default_rng(self._seed).spawn(runs):
            edges, damage = self._draw_history(source, random)
            paces = self._paces(damage, self._sample(edges, damage, random))
            histories.append(_History(edges, damage.struck, paces["drop"]))
            failed += float(np.diff(edges) @ damage.down / edges[-1] / gpus / runs)
            for name, pace in paces.items():
                account(name, histories[-1], pace)
        # How many to hold back is known only now.
        held_back = self._held_back(
            np.concatenate([history.dropping.replicas for history in histories]),
            np.concatenate([np.diff(history.edges) for history in histories]),
        )
        for history in histories:
            account("spares", history, self._with_spares(history.dropping, held_back))
        outcomes = {name: _outcome(losses[name], peaks[name]) for name in POLICIES}
        return Result(outcomes, runs, failed, held_back, histories[0].edges / DAY, rates)

    def _draw_history(self, source: Source, random: np.random.Generator) -> tuple[Floats, Damage]:
        gpus = self._cluster.size
        faults = source.draw(gpus, random).blasted(self._radius, gpus)
        faults = postpone_rejoins(faults, self._costs.rejoin_hours / 24)
        times = np.union1d(faults.start, faults.end)
        times = times[(times >= 0) & (times < source.days)]
        # A first moment of no length has the faults that are there at the start.
        damage = damage_at(np.append(np.nextafter(0, -1), times), faults, self._cluster)
        return DAY * np.concatenate([[0], times, [source.days]]), damage

    def _sample(self, edges: Floats, damage: Damage, random: np.random.Generator) -> Ints:
        """Choose for each moment the one whose replicas stand for its own.

        The planner is too slow for them all. Drawn by duration from each stretch of moments, the
        samples give the mean without bias. The worst moment decides the spares, so it is planned.
        """
        damaged = self._cluster.groups - damage.groups[:, -1]
        count = min(max(int(PLANNED_GROUPS / (damaged.mean() + 1)), LEAST_PLANNED), len(damaged))
        bounds = np.arange(count + 1) * len(damaged) // count
        drawn = np.searchsorted(edges, random.uniform(edges[bounds[:-1]], edges[bounds[1:]])) - 1
        moments = np.repeat(drawn.clip(bounds[:-1], bounds[1:] - 1), np.diff(bounds))
        moments[damaged.argmax()] = damaged.argmax()
        return moments

    def _paces(self, damage: Damage, moments: Ints) -> dict[str, Pace]:
        pace, least, arranged = self.pacing.pace, self.pacing.least, None
        if planner := self.pacing.planner:
            planned, index = np.unique(moments, return_inverse=True)
            degrees = damage.degrees_at(planned, self._cluster)
            arranged = Arranged([planner.of(each * (each >= least)) for each in degrees], index)
        dropping = pace(damage, self._cluster.tp)
        return {
            "drop": dropping,
            "restart": dropping,
            "ntp-fixed": pace(damage, least, elastic=False, arranged=arranged),
            "ntp": pace(damage, least, arranged=arranged),
            "ntp-boost": pace(damage, least, boosted=True, arranged=arranged),
        }

    def _replicas_beside(self, spares: int) -> int:
        cluster = self._cluster
        return (cluster.domains - spares) * cluster.groups_per_domain // cluster.pp

    def _held_back(self, intact: Ints, durations: Floats) -> int:
        """Return the spare domains to hold back: by default, as many as would have been best."""
        if self._costs.spares is not None:
            return self._costs.spares
        cluster = self._cluster
        time_with_at_least = np.bincount(intact, durations, 2)[::-1].cumsum()[::-1]
        best = 1 + int((time_with_at_least * np.arange(len(time_with_at_least)))[1:].argmax())
        return cluster.domains - -(-best * cluster.pp // cluster.groups_per_domain)

    def _with_spares(self, dropping: Pace, held_back: int) -> Pace:
        """Return the pace of a smaller job that keeps its batch, and pauses when out of spares."""
        replicas = self._replicas_beside(held_back)
        rate = (dropping.replicas >= replicas) * replicas / self._cluster.replicas
        return dropping._replace(rate=rate, replicas=np.full_like(dropping.replicas, replicas))

    def _runs(self, asked: int | None, usual: int, faults: float, total: int) -> int:
        """Choose the number of runs: by default `usual`, or fewer if that is over the limit."""
        if faults > MAX_FAULTS:
            raise ValueError(f"a run has {faults:,.0f} faults, and the limit is {MAX_FAULTS:,}")
        blocks = self._radius // np.gcd(self._radius, self._cluster.domain_size)
        most = int(min(max(total / (faults * blocks + 1), 1), MAX_RUNS))
        if asked is not None:
            require("runs", asked, 1, most)
        return asked or min(usual, most)


def _outcome(runs: Sequence[Losses], needs: Sequence[int] | Ints) -> Outcome:
    table = np.array(runs)
    goodputs = (1 - table.sum(1)).clip(min=0)
    mean, interval = float(goodputs.mean()), None
    if len(runs) >= LEAST_RUNS:
        margin = float(student_t(len(runs) - 1) * goodputs.std(ddof=1) / len(runs) ** 0.5)
        interval = max(mean - margin, 0.0), min(mean + margin, 1.0)
    enough = int(np.quantile(needs, 0.95, method="inverted_cdf"))
    return Outcome(mean, interval, enough, Losses(*table.mean(0).tolist()))


def student_t(freedom: int) -> float:
    """Return Student's 97.5% quantile by Fisher's expansion, within 0.3% from 4 degrees on."""
    return 1.95996 + 2.37227 / freedom + 2.8225 / freedom**2 + 2.55585 / freedom**3
