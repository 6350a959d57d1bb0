"""Shares from measured times, on replicas whose times are made up."""

import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntp_ext.elastic.timing import Laps, compute_times
from ntp_ext.plan import Axis, Heads, Layout, Policy, TensorSpec
from ntp_ext.plan.balance import Balancer
from ntp_ext.plan.batch import busiest_work, shrink_batch
from ntp_ext.plan.domains import Arrival, form_replicas


def balancer_for(replicas, balance="fixed"):
    return Balancer(balance, [1] * replicas, [1] * replicas, range(replicas), replicas)


def drive(balancer, samples, cost, steps, noise=0.02, seed=0):
    """`cost(replica, share)` is a time. Whole steps vary too, as batches do in length."""
    generator, history = random.Random(seed), []
    for _ in range(steps):
        history.append(shares := balancer.shares(samples))
        length = generator.uniform(1, 4)
        times = [cost(*each) * generator.lognormvariate(0, noise) for each in enumerate(shares)]
        balancer.observe(samples, shares, [time * length for time in times])
    return history


def slowed(factor, overhead=0):
    return lambda replica, share: (overhead + share) * (factor if replica == 1 else 1)


def finish(cost, shares):
    return max(cost(*each) for each in enumerate(shares))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("replicas", "overhead"), [(2, 0), (2, 10), (4, 3), (16, 0), (200, 0)])
def test_a_slow_replica_gets_about_the_best_share(replicas, overhead, seed):
    cost, samples = slowed(1.3, overhead), 32 * replicas
    best = min(max(cost(1, n), cost(0, -(-(samples - n) // (replicas - 1)))) for n in range(33))
    for shares in drive(balancer_for(replicas), samples, cost, 60, seed=seed)[20:]:
        assert sum(shares) == samples
        assert finish(cost, shares) <= 1.05 * best


@pytest.mark.parametrize(("noise", "each"), [(0.02, 32), (0.02, 512), (0.1, 32), (0.3, 8)])
def test_noise_hardly_moves_the_shares(noise, each):
    history = drive(balancer_for(4), 4 * each, slowed(1), 2000, noise)
    assert sum(shares == [each] * 4 for shares in history) >= 0.97 * len(history)


@pytest.mark.parametrize("balance", ["fixed", "elastic"])
def test_a_replica_that_was_very_slow_keeps_a_sample_and_gets_its_share_back(balance):
    balancer = balancer_for(3, balance)
    assert drive(balancer, 24, slowed(100), 20)[-1][1] == 1
    assert drive(balancer, 24, slowed(1), 30)[-1] == [8, 8, 8]


def test_a_move_that_backfires_is_tried_ever_more_rarely():
    def cost(replica, share):  # a ninth sample takes a second pass
        return 1.3 * share if replica else share + 3 * (share > 8)

    history = drive(balancer_for(2), 16, cost, 1000)
    assert 0 < sum(shares != [8, 8] for shares in history) < 70


def test_elastic_leaves_the_healthy_their_share_and_off_moves_nothing():
    assert drive(balancer_for(4, "elastic"), 32, slowed(1.3), 20)[-1] == [8, 6, 8, 8]
    assert drive(balancer_for(4, "off"), 32, slowed(2), 20)[-1] == [8] * 4
    lost_one = Balancer("elastic", [1, 1], [1, 1], [0, 2], launched=3)
    assert (lost_one.shares(25), lost_one.shares(25, 5), lost_one.shares(2)) == (
        [9, 8],
        [3, 2],
        [1, 1],
    )


@given(st.lists(st.tuples(st.integers(1, 6), st.floats(0.1, 3)), min_size=1, max_size=3))
def test_no_smaller_batch_has_a_higher_rate(replicas):
    quotas, speeds = zip(*replicas, strict=True)
    earliest = max(quotas) / max(speeds)

    def rate(counts):
        return sum(counts) / max(earliest, *(n / s for n, s in zip(counts, speeds, strict=True)))

    counts = shrink_batch(quotas, speeds)
    assert all(1 <= count <= quota for count, quota in zip(counts, quotas, strict=True))
    assert rate(counts) >= max(map(rate, product(*(range(1, q + 1) for q in quotas)))) - 1e-6


@pytest.mark.parametrize(
    ("balance", "degrees", "factor", "sync", "expected"),
    [
        ("fixed", [8] * 16, 1, 0, None),
        ("fixed", [8, 7, *[8] * 14], 8 / 7, 0, ("elastic", None, 9 / 8 * 127 / 128)),
        ("elastic", [8, 7, *[8] * 14], 8 / 7, 0, None),
        ("off", [8, 8], 3, 0, ("fixed", None, 2)),
        ("fixed", [8, 1], 100, 0, ("fixed", 1, 100 / 16)),
        ("elastic", [8, 1, 8], 8, 1, ("elastic", 1, 16 / 9 * 16 / 17)),  # its NIC holds all up
    ],
)
def test_a_faster_policy_is_named(balance, degrees, factor, sync, expected):
    balancer, samples = balancer_for(len(degrees), balance), 8 * len(degrees)
    drive(balancer, samples, slowed(factor), 30, noise=0)
    found = balancer.alternative(samples, Layout.of(degrees), sync)
    assert found == (expected and (*expected[:2], pytest.approx(expected[2])))


def test_the_plan_counts_the_busiest_rank():
    heads = Heads(32, 8, 128)
    queries = TensorSpec((4096, 4096), (heads.query_axis,))
    assert busiest_work([(queries, 1)], 7) / busiest_work([(queries, 1)], 8) == 5 / 4
    fused = TensorSpec((14, 3), (Axis(7), Axis(7)))
    assert busiest_work([(fused, 1), (TensorSpec((2, 5)), 0.5)], 3) == (3 + 3) * 3 + 5


def test_a_backward_pass_that_stalled_behind_the_sync_does_not_count_as_compute():
    fast, slow, idle = Laps(3, 1, 4.1), Laps(4.5, 1.5, 3), Laps()
    assert compute_times([fast, slow, idle], in_one_order=True) == [6, 9, 0]
    assert compute_times([fast, slow, idle], in_one_order=False) == [8.1, 9, 0]


def groups_of(*arguments):
    return [group for (group,) in form_replicas(*arguments)]


def test_replicas_form_by_domain_or_host_without_the_unfit():
    hosts = ["rack", "other rack", "rack", None, None]
    arrivals = [Arrival(local, domain=domain) for domain in hosts for local in (0, 1)]
    assert groups_of(arrivals, None, Policy()) == [[0, 1, 4, 5], [2, 3], [6, 7], [8, 9]]
    for worker in 0, 6, 7:
        arrivals[worker] = arrivals[worker]._replace(fault="lost")
    assert groups_of(arrivals, None, Policy()) == [[1, 4, 5], [2, 3], [8, 9]]
    assert groups_of(arrivals, Layout.of("6,2,2"), Policy()) == [[1, 2, 3, 4, 5], [8, 9]]
    assert groups_of(arrivals, None, Policy("drop")) == [[2, 3], [8, 9]]
    assert groups_of(arrivals, None, Policy(min_tp=4)) == [[2, 3], [8, 9]]


@pytest.mark.parametrize("samples", [1, 2, 16])
def test_neither_noise_nor_an_idle_replica_brings_advice(samples):
    for seed in range(20):
        balancer, dice = balancer_for(2, "off"), random.Random(seed)
        for _ in range(64):
            shares = balancer.shares(samples)
            balancer.observe(samples, shares, [n * dice.lognormvariate(0, 0.3) for n in shares])
            assert not balancer.alternative(samples, Layout.of("1,1"), 0.5 * (samples == 1))
