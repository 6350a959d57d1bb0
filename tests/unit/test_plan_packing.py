"""Sharing out rows by their cost, in the planner and in the simulator."""

from itertools import product

import numpy as np
import pytest
from answers import call
from hypothesis import given
from hypothesis import strategies as st

from ntp_ext.plan import split_batch
from ntp_ext.plan.packing import pack_rows, row_costs, share_rows
from ntp_ext.plan.profile import paper_model
from ntp_ext.sim import Cluster, Costs, Rates, Simulation

LENGTHS = st.lists(st.integers(1, 500), min_size=1, max_size=40).map(np.array)
SPEEDS = st.lists(st.floats(0.05, 2), min_size=1, max_size=6)


def finish(costs, shares, speeds):
    return max(costs[rows].sum() / speed for rows, speed in zip(shares, speeds, strict=True))


@given(LENGTHS, SPEEDS)
def test_each_row_goes_to_one_replica_and_none_idles_needlessly(lengths, speeds):
    shares = share_rows(row_costs(lengths, 0.01), speeds)
    assert sorted(np.concatenate(shares)) == [*range(len(lengths))]
    assert sum(map(bool, map(len, shares))) == min(len(lengths), len(speeds))


@given(st.integers(30, 99), st.lists(st.floats(0.5, 2), min_size=1, max_size=6))
def test_equal_rows_are_shared_as_samples_are(rows, speeds):
    costs = np.ones(rows)
    expected = finish(costs, split_batch(rows, speeds), speeds)
    assert finish(costs, share_rows(costs, speeds), speeds) == pytest.approx(expected)


def test_a_few_rows_come_close_to_the_best_of_all_splits():
    speeds, random = [1, 1 / 1.3], np.random.default_rng(0)
    splits, ratios = np.array([*product((0, 1), repeat=14)]), []
    for lengths in np.rint(16 * 64 ** random.random((100, 14))).astype(int):
        slow = splits @ (costs := row_costs(lengths, 1e-3))
        best = np.maximum(costs.sum() - slow, 1.3 * slow).min()
        ratios.append(finish(costs, share_rows(costs, speeds), speeds) / best)
    assert min(ratios) >= 1 - 1e-9 and np.mean(ratios) < 1.01 and max(ratios) < 1.03


def test_one_long_row_costs_more_than_as_many_tokens_in_short_ones():
    costs = row_costs(np.array([1000] + [10] * 200), 1e-3)
    long, short = share_rows(costs, [1, 1])
    assert (long[0], len(long) + len(short)) == (0, 201) and len(short) > 195


@given(LENGTHS, st.integers(0, 2000))
def test_no_pass_is_over_its_size_but_for_the_longest_row(lengths, most):
    passes = pack_rows(lengths, most)
    assert sorted(np.concatenate(passes)) == [*range(len(lengths))]
    assert all(0 < lengths[rows].sum() <= max(most, lengths.max()) for rows in passes)
    assert len(passes) == 1 or lengths.sum() > most


def simulated(fraction, rows=128, lengths=(64, 16384)):
    cluster = Cluster(32768, 32, 32, 8, rows, row_lengths=lengths)
    result = Simulation(cluster, paper_model(), Costs()).at_fraction(fraction)
    return {name: outcome.goodput for name, outcome in result.policies.items()}


def test_packed_rows_keep_a_fixed_batch_cheap():
    assert simulated(0.004)["ntp-fixed"] >= 0.975
    assert (few := simulated(0.001))["ntp-fixed"] > few["drop"]
    assert [*simulated(0).values()] == pytest.approx([1] * 6)


def test_rows_that_fill_the_context_gain_nothing():
    assert simulated(0.004, 8, (16384, 16384)) == simulated(0.004, 8, None)
    # The planner finds that for itself, where the rows are only nearly alike.
    nearly, whole = (simulated(0.004, 8, each) for each in ((16380, 16384), None))
    assert nearly["ntp-fixed"] == pytest.approx(whole["ntp-fixed"], abs=0.01)


def test_packed_rows_are_simulated_over_time_and_without_stages():
    def goodput(lengths):
        cluster = Cluster(256, 8, 8, 1, 8, 4096, row_lengths=lengths)
        simulation = Simulation(cluster, paper_model(), Costs())
        return simulation.over_time(Rates(days=60), runs=5).policies["ntp-fixed"].goodput

    assert goodput(None) < goodput((512, 4096)) < 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "Rows that fill the whole context gain nothing"),
        ("--row-lengths 64:4096", "Rows of 64 to 4,096 tokens"),
        ("--row-lengths 64:99999", "error: --row-lengths must rise"),
        ("--row-lengths short", "error: --row-lengths must be like"),
    ],
)
def test_the_command_says_what_rows_it_takes(flags, said):
    arguments = f"simulate --gpus 128 --failed-fraction 0.01 --runs 2 {flags}".split()
    assert said in " ".join("".join(call(*arguments)[1:]).split())
