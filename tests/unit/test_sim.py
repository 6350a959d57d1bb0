"""The simulator's parts, each against a plain way to the same figure."""

from collections import Counter
from itertools import permutations
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ntp_ext.plan import Axis, Heads, TensorSpec, split_batch
from ntp_ext.plan.batch import shrink_batch
from ntp_ext.plan.profile import Profile
from ntp_ext.sim import Cluster, Costs, Rates, Replay, Simulation
from ntp_ext.sim.cluster import DAY
from ntp_ext.sim.damage import Damage, damage_at, postpone_rejoins
from ntp_ext.sim.faults import Faults
from ntp_ext.sim.goodput import student_t
from ntp_ext.sim.pace import Pace, Pacing, pack
from ntp_ext.sim.stalls import count_losses
from ntp_ext.sim.traces import Outage

LAYERS = [TensorSpec((840 * 10**6, 1), (Axis(840 * 10**6),), layers=(n,)) for n in range(12)]
# It is shared out evenly at degrees up to 8.
EVEN = Profile("even", LAYERS, [(spec, 1) for spec in LAYERS], [Heads(840, 1, 1)] * 12, [])
FREE = {"stall_seconds": 0, "restart_seconds": 0, "rejoin_hours": 0, "step_seconds": 0.001}


def faults_of(rows):
    start, length, first, width = np.array(rows, np.int64).reshape(-1, 4).T
    return Faults(start.astype(float), (start + length).astype(float), first, width)


def damage_of(degrees, tp=8):
    counts = np.bincount(degrees, minlength=tp + 1)[None, 1:]
    return Damage(np.arange(1, tp + 1), counts, np.zeros(1), np.zeros(1))


def pace_of(degrees, pp=1, batch=8, least=1, costs=(), **policy):
    cluster = Cluster(8 * len(degrees), 8, 8, pp, batch, seq_len=1)
    return Pacing(cluster, EVEN, Costs(**dict(costs))).pace(damage_of(degrees), least, **policy)


@given(
    st.lists(
        st.tuples(st.integers(-2, 9), st.integers(0, 5), st.integers(0, 35), st.integers(1, 9)),
        max_size=12,
    ),
    st.sampled_from([(4, 4), (6, 4), (9, 4), (12, 3), (18, 1)]),
    st.sampled_from([1, 2, 3, 5, 12]),
)
def test_damage_equals_a_count_of_every_gpu(rows, shape, radius):
    (size, tp), times = shape, np.arange(8.0)
    damage = damage_at(times, faults_of(rows).blasted(radius, 36), Cluster(36, size, tp))
    for time, groups, down in zip(times, damage.groups, damage.down, strict=True):
        held = [(first, width) for at, length, first, width in rows if at <= time < at + length]
        blocks = {gpu // radius for first, width in held for gpu in range(first, first + width)}
        out = [gpu // radius in blocks for gpu in range(36)]
        expected = Counter()
        for first in range(0, 36, size):
            left = size - sum(out[first : first + size])
            for _ in range(size // tp):
                expected[min(left, tp)] += 1
                left -= min(left, tp)
        del expected[0]
        assert +Counter(dict(zip(damage.degrees, groups, strict=True))) == expected
        assert down == sum(out)


def test_a_fault_strikes_the_degree_that_it_finds_even_if_it_has_no_length():
    rows = [(1, 0, 0, 1), (2, 9, 0, 1), (3, 9, 1, 1), (4, 1, 1, 1)]
    damage = damage_at(np.arange(6.0), faults_of(rows), Cluster(8, 4, 4))
    assert damage.struck.tolist() == [0, 4, 4, 3, 0, 0]


def test_a_repaired_gpu_waits_for_the_next_failure_or_for_a_quiet_spell():
    faults = faults_of([(-3, 2, 0, 1), (1, 2, 0, 1), (4, 0, 1, 1), (10, 12, 2, 1), (40, 1, 3, 1)])
    assert postpone_rejoins(faults, 5).end.tolist() == [-1, 4, 4, 25, 45]


@given(st.lists(st.integers(0, 8), min_size=1, max_size=12), st.integers(1, 20))
def test_a_fixed_batch_takes_as_long_as_with_the_trainers_shares(degrees, batch):
    speeds, expected = [degree / 8 for degree in degrees if degree], 0
    if speeds:
        shares = split_batch(batch * len(degrees), speeds)
        expected = batch / max(len(own) / speed for own, speed in zip(shares, speeds, strict=True))
    assert pace_of(degrees, batch=batch, elastic=False).rate[0] == approx(expected)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=12), st.integers(8, 20))
def test_an_elastic_batch_is_as_fast_as_with_the_trainers_shares(degrees, batch):
    speeds = [degree / 8 for degree in degrees]
    shares = shrink_batch([batch] * len(degrees), speeds)
    step = max(share / speed for share, speed in zip(shares, speeds, strict=True))
    assert pace_of(degrees, batch=batch).rate[0] == approx(sum(shares) / step / len(degrees))


def test_a_replica_too_slow_for_one_sample_holds_nobody_up():
    assert pace_of([8, 8, 8, 1], batch=2).rate[0] == 0.75


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 3))
def test_no_packing_makes_faster_replicas(kinds, pp):
    def replicas(order):
        return sorted(min(order[i : i + pp]) for i in range(0, len(order) - pp + 1, pp))

    packed = np.repeat(range(3), pack(np.bincount(kinds, minlength=3)[None], pp)[0]).tolist()
    others = [replicas(order) for order in permutations(kinds)]
    assert packed in others
    assert all(ours >= theirs for each in others for ours, theirs in zip(packed, each, strict=True))


def test_a_pipelines_bubble_makes_fewer_samples_help_less():
    degrees = [8] * 79 + [7]
    # (7 + 3) * 8 / 7 is more than 8 + 3, so the replica can take only 6.
    assert pace_of(degrees, pp=4, costs={"interleave": 1}).rate[0] == approx(158 / 160)
    assert pace_of(degrees, pp=1).rate[0] == approx(639 / 640)


@pytest.mark.parametrize(
    ("costs", "samples"),
    [({}, 8), ({"boost_cap": 1.2}, 7), ({"boost_budget": 1}, 7), ({"boost_budget": 1.1}, 8)],
)
def test_a_boost_is_held_by_the_cap_and_the_budget(costs, samples):
    """(8 / 7) ** (1 / 0.6) is 1.249 for a GPU, and 1.093 for the group."""
    pace = pace_of([8] * 99 + [7], costs=costs, boosted=True)
    assert pace.rate[0] == approx((792 + samples) / 800)


@pytest.mark.parametrize(
    ("damaged", "least", "spares"), [([7] * 6, 8, 6), ([7] * 6, 1, 2), ([4], 1, 1), ([], 1, 0)]
)
def test_spares_replace_groups_or_add_replicas(damaged, least, spares):
    assert pace_of(damaged + [8] * (40 - len(damaged)), pp=2, least=least).spares[0] == spares


def losses_of(edges, rates, struck, restarts=False, replicas=2, **costs):
    pace = Pace(np.array(rates), np.full(len(rates), replicas), np.zeros(len(rates)), least=4)
    costs = Costs(stall_seconds=10, restart_seconds=100, **costs)
    return count_losses(np.array(edges, float), pace, np.array(struck), restarts, 7, costs)


def test_a_live_failure_costs_a_stall_and_part_of_a_step_and_a_rejoin_a_stall():
    losses = losses_of([0, 100, 500, 1000], [1, 0.5, 1], [0, 4, 0])
    assert losses == approx((0.2, 0.015, 100 % 7 / 1000, 0))


def test_a_failure_in_a_stall_begins_it_again_and_one_among_idle_gpus_costs_nothing():
    assert losses_of([0, 70, 74, 1000], [1, 1, 1], [0, 4, 4]) == approx((0, 0.014, 0, 0))
    assert losses_of([0, 100, 1000], [1, 1], [0, 3]) == (0, 0, 0, 0)


@pytest.mark.parametrize("why", [{"restarts": True}, {"replicas": 1}])
def test_a_restart_redoes_the_work_since_the_checkpoint(why):
    every_minute = {"checkpoint_minutes": 0.9, "checkpoint_seconds": 6}
    losses = losses_of([0, 200, 1000], [1, 0.5], [0, 4], **every_minute, **why)
    assert losses == approx((0.4, 0.05, 0.02, 0.1 * (180 + 350) / 1000))


def test_restarts_lose_what_dalys_formula_says():
    """With no repair time, failures are a Poisson process that takes no capacity."""
    rates, costs = Rates(100, 100, 0, software_hours=0), Costs(checkpoint_minutes=10)
    result = Simulation(Cluster(1600, 8, 8), EVEN, costs).over_time(rates)
    mtbf = 100 * DAY / 1600
    expected = 600 / (mtbf * np.exp(600 / mtbf) * np.expm1(610 / mtbf))
    low, high = result.policies["restart"].interval
    assert low < expected < high < low + 0.005


def test_rates_give_the_steady_state_from_the_first_day():
    rates = Rates(days=0.5, gpu_mtbf_days=400)
    result = Simulation(Cluster(80000, 8, 8), EVEN, Costs(**FREE)).over_time(rates)
    up = np.exp(-(0.78 * 4 + 0.22 / 8) / 400)
    assert result.down_fraction == approx(1 - up, rel=0.03)
    low, high = result.policies["drop"].interval
    assert low < up**8 < high


def test_intervals_cover_the_exact_value_as_often_as_they_say():
    exact, covered = comb(120, 12) / comb(128, 12), 0
    for seed in range(200):
        simulation = Simulation(Cluster(128, 8, 8), EVEN, Costs(), seed=seed)
        low, high = simulation.at_fraction(12 / 128, runs=12).policies["drop"].interval
        covered += low <= exact <= high
    assert 180 <= covered <= 198
    assert [student_t(n) for n in (4, 19, 999)] == approx([2.776, 2.093, 1.962], rel=0.003)


def test_less_than_one_failed_gpu_still_counts():
    result = Simulation(Cluster(64, 8, 8), EVEN, Costs()).at_fraction(0.25 / 64)
    assert result.policies["drop"].goodput == approx(1 - 0.25 / 8, abs=0.005)


def test_hot_spares_are_as_many_as_pay_and_the_job_pauses_without_them():
    outages = [Outage("a", 0, 50, 1), Outage("b", 10, 12, 1), Outage("c", 100, 100, 1)]

    def spares(count):
        simulation = Simulation(Cluster(80, 8, 8), EVEN, Costs(spares=count, **FREE))
        result = simulation.over_time(Replay(outages, 10, 8))
        return result.held_back, result.policies["spares"].goodput

    assert [spares(n)[1] for n in range(3)] == approx([0.5, 0.9 * 0.98, 0.8])
    assert spares(None) == spares(1)


@pytest.mark.parametrize("gpus", [40, 80, 800, 1000])
def test_a_trace_keeps_its_share_of_failed_gpus_on_any_cluster(gpus):
    outages = [Outage("a", 5, 9, 8), Outage("b", 7, 15, 1), Outage("a", 8, 10, 1, gpu=3)]
    simulation = Simulation(Cluster(gpus, 8, 8), EVEN, Costs(**FREE))
    result = simulation.over_time(Replay(outages, 10, 8), runs=200 if gpus == 40 else 20)
    error = 1e-9 if gpus % 80 == 0 else 0.1  # of a sample
    assert result.down_fraction == approx((32 + 8 + 1) / 800, rel=error)
