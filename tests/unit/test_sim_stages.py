"""The simulator's shortcuts with stages, against training's planner on the whole cluster."""

from collections import Counter

import numpy as np
import pytest
from pytest import approx

from ntp_ext.plan import Axis, Heads, Layout, TensorSpec
from ntp_ext.plan.arrangement import Group, arrange
from ntp_ext.plan.profile import Profile
from ntp_ext.sim import Cluster, Costs, Rates, Replay, Simulation, goodput
from ntp_ext.sim.damage import damage_at
from ntp_ext.sim.faults import Faults
from ntp_ext.sim.replicas import Replicas
from ntp_ext.sim.traces import Outage

LAYERS = [TensorSpec((840, 1), (Axis(840),), layers=(layer,)) for layer in range(12)]
MODEL = Profile("even", LAYERS, [(spec, 1) for spec in LAYERS], [Heads(840, 1, 1)] * 12, [])
CHAIN = MODEL.chain().with_state([(spec, 1) for spec in LAYERS])
CUT = CHAIN.cut([8] * 4)
# A healthy rank has 315 bytes, one of 7 has 360, and one of three stages 420.
ROOMS = [None, 430, 370, 320]


def planned(degrees, room, may_recut=True):
    groups = [Group(id, d, id // 4, CUT[id % 4], 8, room) for id, d in enumerate(degrees) if d]
    rows = arrange(groups, Layout.of([8] * (len(degrees) // 4), 4), CHAIN, may_recut).values()
    return Counter(tuple((group.degree, group.chunks) for group in row) for row in rows)


def shortcut(degrees, room):
    return Replicas(Cluster(8 * len(degrees), 8, 8, 4), CHAIN, room).of(np.array(degrees))


def speed(replicas):
    full = CHAIN.work(8, CUT[0])
    return sum(n * full / max(CHAIN.work(*stage) for stage in row) for row, n in replicas.items())


def damaged(seed, groups, odds):
    return np.random.default_rng(seed).choice([8, 7, 6, 0], groups, p=odds).tolist()


@pytest.mark.parametrize("room", ROOMS)
def test_the_replicas_are_exactly_those_of_training(room):
    for seed in range(10):
        degrees = damaged(seed, 400, [0.85, 0.06, 0.02, 0.07])
        assert shortcut(degrees, room) == planned(degrees, room)


def test_shrunken_groups_gather_exactly_as_in_training_in_batches_too():
    degrees = damaged(0, 1600, [0.7, 0.25, 0.05, 0])
    assert shortcut(degrees, None) == planned(degrees, None)


@pytest.mark.slow
@pytest.mark.parametrize("room", ROOMS)
def test_in_batches_heavy_damage_costs_within_3_percent_of_what_it_does_in_training(room):
    cases = [damaged(seed, 1600, [0.85, 0.06, 0.02, 0.07]) for seed in range(4)]
    ours, theirs = (sum(400 - speed(way(c, room)) for c in cases) for way in (shortcut, planned))
    print(room, ours / theirs)
    assert ours == approx(theirs, rel=0.03)


def test_dropping_keeps_as_many_replicas_as_in_training():
    degrees = damaged(0, 400, [0.9, 0, 0, 0.1])
    assert planned(degrees, 320, may_recut=False).total() == degrees.count(8) // 4


def test_a_spare_group_takes_over():
    replicas = Replicas(Cluster(72, 8, 8, 4), CHAIN, None)
    for degree in 0, 7:
        assert replicas.of(np.array([8, degree, *[8] * 7])) == {replicas.healthy: 2}


def test_each_groups_degree_is_known_at_any_moment():
    random, cluster = np.random.default_rng(0), Cluster(180, 18, 8, 2)
    start, first = random.uniform(-5, 30, 200), random.integers(180, size=200)
    faults = Faults(start, start + 5, first, np.ones_like(first))
    moments = np.array([0, 1, 7, 29])
    found = damage_at(np.arange(30.0), faults, cluster).degrees_at(moments, cluster)
    for moment, degrees in zip(moments, found, strict=True):
        out = np.unique(first[(start <= moment) & (moment < start + 5)])
        left = 18 - np.bincount(out // 18, minlength=10)
        assert degrees.tolist() == [d for n in left for d in (min(n, 8), min(max(n - 8, 0), 8))]


@pytest.mark.parametrize(("room", "samples"), [(None, 5), (16 * 370, 0)])
def test_a_replica_that_loses_a_host_trains_on_if_its_layers_fit(room, samples):
    """On three stages a sample takes 4 / 3 as long, and 5 + 2 of them fit in a step of 7 + 3."""
    cluster, costs = Cluster(3200, 8, 8, 4, local_batch=7, seq_len=1), Costs(interleave=1)
    result = Simulation(cluster, MODEL, costs, room=room).over_time(
        Replay([Outage("a", 0, 9, 8)], 400, 8), runs=2
    )
    assert result.policies["ntp"].losses.capacity == approx((7 - samples) / 700)


def test_a_sample_of_the_moments_gives_what_all_of_them_do(monkeypatch):
    def losses(groups):
        monkeypatch.setattr(goodput, "PLANNED_GROUPS", groups)
        simulation = Simulation(Cluster(1600, 8, 8, 4, seq_len=1), MODEL, Costs())
        return simulation.over_time(Rates(30, 400), runs=10).policies["ntp"].losses

    assert losses(1)[:2] == approx(losses(10**9)[:2], rel=0.05)
