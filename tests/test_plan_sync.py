"""The sync plan, carried out on arrays in one process."""

from collections import defaultdict
from math import lcm

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntp_ext.plan import (
    Axis,
    Grouping,
    Heads,
    Layout,
    TensorSpec,
    choose_grouping,
    fill_buckets,
    plan_sync,
    schedule_rounds,
    traffic_floor,
)
from ntp_ext.plan.cohorts import MAX_PEERS

POISON = 1 << 61


@st.composite
def tensor_specs(draw):
    width, rotation = draw(st.integers(1, 9)), draw(st.integers(0, 5))
    kv = draw(st.integers(1, 4))
    heads = Heads(kv * draw(st.integers(1, 4)), kv, draw(st.integers(1, 4)), rotation)
    ffn = Axis(draw(st.integers(1, 60)), draw(st.integers(1, 8)), rotation)
    qkv = heads.query_axis, heads.kv_axis, heads.kv_axis
    axes = draw(st.sampled_from([(), (ffn,), (ffn, ffn), qkv[:1], qkv[2:], qkv]))
    if axes:
        return TensorSpec((sum(axis.size for axis in axes), width), axes)
    return TensorSpec((draw(st.sampled_from([0, 1, 37, 5000])), width), partial=draw(st.booleans()))


@st.composite
def groupings(draw):
    layout = Layout.of(draw(st.lists(st.sampled_from([1, 2, 3, 3, 5, 8]), min_size=1, max_size=7)))
    if draw(st.booleans()):
        return choose_grouping(layout)
    cohorts = defaultdict(list)
    for replica in draw(st.permutations(range(len(layout.degrees)))):
        cohorts[layout.degrees[replica], draw(st.integers(0, 1))].append(replica)
    return Grouping(layout, tuple(map(tuple, cohorts.values())), hub=draw(st.booleans()))


def plan(specs, grouping, rank, bucket_numel, chunk_numel):
    buckets = fill_buckets(specs, range(len(specs)), max(grouping.layout.degrees), bucket_numel)
    return plan_sync(specs, buckets, grouping, rank, chunk_numel)


def elements(spec, degree, shard):
    everything = np.arange(spec.numel).reshape(spec.shape)
    parts = [everything[rows.start : rows.stop] for rows in spec.rows(degree, shard)]
    return np.concatenate(parts or [everything]).ravel()


def carry(moves, to, source, add=False):
    for here, there, count in moves:
        to[here : here + count] = source[there : there + count] + add * to[here : here + count]


def run_round(rounds, slots, grouping):
    wires = {}
    for rank, each in enumerate(rounds):
        outbox = np.full(sum(count for *_, count in each.sends), POISON)
        carry(each.gather, outbox, slots[rank])
        for peer, start, count in each.sends:
            assert count > 0
            assert peer != rank
            assert (rank, peer) not in wires
            wires[rank, peer] = outbox[start : start + count]
    for rank, each in enumerate(rounds):
        inbox = np.full(sum(count for *_, count in each.receives), POISON)
        for peer, start, count in each.receives:
            inbox[start : start + count] = wires.pop((peer, rank)).reshape(count)
        carry(each.add, slots[rank], inbox, add=True)
        carry(each.overwrite, slots[rank], inbox)
    assert not wires
    for group in zip(*map(grouping.layout.ranks, grouping.hub_replicas), strict=True):
        parts = [slots[rank][rounds[rank].all_reduce or slice(0)] for rank in group]
        total = np.stack(parts).sum(0)
        for part in parts:
            part[:] = total


def run_sync(plans, buffers):
    """`buffers[rank][bucket]` holds gradients. Returns how many elements each rank spoke for."""
    schedules = [schedule_rounds(each) for each in plans]
    slots = [np.full(schedule.slots_numel, POISON) for schedule in schedules]
    chunks = [
        [
            (chunk, buffer)
            for bucket, buffer in zip(each.buckets, own, strict=True)
            for chunk in bucket.chunks
        ]
        for each, own in zip(plans, buffers, strict=True)
    ]
    spoken_for = [0] * len(plans)
    for now, rounds in enumerate(zip(*(schedule.rounds for schedule in schedules), strict=True)):
        for rank, schedule in enumerate(schedules):
            for chunk, buffer in chunks[rank][now : now + 1]:
                carry(chunk.moves, slots[rank][schedule.slots[now] :], buffer)
        run_round(rounds, slots, plans[0].grouping)
        for rank, schedule in enumerate(schedules):
            if (landed := now - schedule.depth + 1) >= 0:
                (moves, route), buffer = chunks[rank][landed]
                back = [(there, here, count) for here, there, count in moves]
                carry(back, buffer, slots[rank][schedule.slots[landed] :])
                spoken_for[rank] += sum(count for here, _, count in moves if here < route.primary)
    return spoken_for


def check_sums(specs, grouping, bucket_numel, chunk_numel):
    """Every term is a random 40-bit number, so one that is lost, doubled or misplaced shows."""
    layout, random = grouping.layout, np.random.default_rng(0)
    plans = [plan(specs, grouping, r, bucket_numel, chunk_numel) for r in range(layout.world_size)]
    buffers = [[np.full(bucket.numel, POISON) for bucket in each.buckets] for each in plans]
    totals, terms, views = [np.zeros(spec.numel, dtype=np.int64) for spec in specs], {}, []
    for rank, each in enumerate(plans):
        replica, shard = layout.locate(rank)
        for bucket, buffer in zip(each.buckets, buffers[rank], strict=True):
            for index, offset in bucket.offsets.items():
                spec = specs[index]
                held = elements(spec, layout.degrees[replica], shard)
                if shard == 0 or spec.axes or spec.partial:  # or else the same as shard 0's
                    terms[index] = random.integers(1 << 40, size=len(held))
                    totals[index][held] += terms[index]
                views.append((buffer[offset : offset + len(held)], index, held))
                views[-1][0][:] = terms[index]

    spoken_for = run_sync(plans, buffers)
    for view, index, held in views:
        assert np.array_equal(view, totals[index][held])
    for replica in range(len(layout.degrees)):  # so that the norm counts each element once
        assert sum(spoken_for[rank] for rank in layout.ranks(replica)) == sum(map(len, totals))


@settings(max_examples=400)
@given(
    st.lists(tensor_specs(), min_size=1, max_size=5),
    groupings(),
    st.sampled_from([1, 300, 10**6]),
    st.sampled_from([1, 2, 7]),
)
def test_each_element_is_summed_once_and_reaches_every_holder(specs, grouping, bucket, chunks):
    check_sums(specs, grouping, bucket, max(max(spec.numel for spec in specs) // chunks, 1))


@pytest.mark.parametrize(
    "degrees", [[8, 7, 5, 1], [2] * 90 + [1] * 3, [4] * 40 + [3] * 9 + [2], [4, 3] * 9]
)
def test_sums_hold_in_the_groupings_that_large_layouts_get(degrees):
    heads = Heads(6, 2, 4, rotation=1)
    specs = [
        TensorSpec((24, 99), (heads.query_axis,)),
        TensorSpec((8, 99), (heads.kv_axis,)),
        TensorSpec((99,), partial=True),
    ]
    check_sums(specs, choose_grouping(Layout.of(degrees)), 10**6, 900)


def busiest_over_floor(degrees):
    """From the messages of real plans, for a model whose shards are even at every degree."""
    layout, units = Layout.of(degrees), lcm(*degrees)
    specs = [TensorSpec((units, -(-(1 << 28) // units)), (Axis(units),))]
    grouping = choose_grouping(layout)
    sent = max(
        plan(specs, grouping, rank, 1, specs[0].numel // 4).network_numel
        for rank in range(layout.world_size)
    )
    assert sent / specs[0].numel == pytest.approx(grouping.load, rel=0.005)
    return sent / specs[0].numel / traffic_floor(layout)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=16))
def test_up_to_16_replicas_the_busiest_rank_is_at_the_floor(degrees):
    assert 0.999 <= busiest_over_floor(degrees) <= 1.05


@pytest.mark.parametrize(
    ("degrees", "floor_over_healthy"),
    [
        ([8, 7], 1.143),
        ([4, 4, 3], 1.091),
        ([8, 8, 8, 7], 1.032),
        ([8] * 14 + [7, 6], 1.024),
        ([32] * 112 + [31] * 12 + [30] * 3 + [28], 1.005),
    ],
)
def test_known_layouts_are_at_their_floor(degrees, floor_over_healthy):
    healthy = traffic_floor(Layout.of([max(degrees)] * len(degrees)))
    assert traffic_floor(Layout.of(degrees)) / healthy == pytest.approx(
        floor_over_healthy, abs=1e-3
    )
    assert 0.999 <= busiest_over_floor(degrees) <= 1.05


def test_a_healthy_job_runs_a_plain_all_reduce():
    specs = [TensorSpec((64, 64), (Axis(64),))]
    (route,) = plan(specs, choose_grouping(Layout.of([4, 4, 4])), 5, 10**6, 10**6).routes
    assert [stage.all_reduce for stage in route.stages if stage.all_reduce] == [16 * 64]
    assert not any(stage.sends or stage.receives for stage in route.stages)


@given(st.integers(17, 1000), st.lists(st.integers(24, 31), min_size=1, max_size=150))
@settings(max_examples=25)
def test_a_degraded_replica_has_few_peers_in_any_job(healthy, degraded):
    grouping = choose_grouping(Layout.of([32] * healthy + degraded))
    for hop in grouping.hops(healthy):
        assert len({share.replica for share in hop.up + hop.down}) <= 2 * MAX_PEERS


@pytest.mark.parametrize(
    "cohorts", [((0, 1),), ((0, 1), (1, 2)), ((0,), (1, 2)), ((0, 1), (2,), ())]
)
def test_impossible_cohorts_are_refused(cohorts):
    with pytest.raises(ValueError, match="cohort"):
        Grouping(Layout.of([2, 2, 1]), cohorts)
