"""The sync plan, carried out on arrays in one process."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from math import lcm

import numpy as np
import planning
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_plan_stages import even_chain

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
from ntp_ext.plan.rounds import WIRE
from ntp_ext.plan.sync import holders_of, plan_staged_sync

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


class Rank:
    """Runs a schedule on integers, and fails if two things that can overlap on a GPU collide."""

    def __init__(self, plan, staged, pack):
        self.schedule = schedule_rounds(plan, staged, pack)
        self.memory = [np.full(numel, POISON) for numel in self.schedule.numel]
        self.buckets = [
            self.memory[space][start : start + bucket.numel]
            for (space, start), bucket in zip(self.schedule.places, plan.buckets, strict=True)
        ]
        self.gradients = [bucket.copy() for bucket in self.buckets]
        self.counted = []
        # For each element, the last round whose messages read it, and wrote it.
        self.read, self.written = np.full((2, self.schedule.numel[WIRE]), -9)

    def fill(self, now):
        """Backward fills each bucket as late as the schedule allows."""
        for bucket, gradient, ready in zip(
            self.buckets, self.gradients, self.schedule.ready, strict=False
        ):
            if now == ready:
                bucket[:] = gradient

    def touch(self, space, start, count, done, writes):
        """Only the messages of round `done` and before are known to be through."""
        assert 0 <= start < start + count <= len(self.memory[space])
        part = slice(start, start + count)
        if space == WIRE:
            assert self.written[part].max() <= done
            assert not writes or self.read[part].max() <= done
        return self.memory[space][part]

    def launch(self, kernel, done):
        held = self.memory[kernel.dst]
        sums = held.copy() if kernel.mode == "add" else np.zeros_like(held)
        reached = np.zeros(len(held), bool)
        for to, source, count in kernel.moves.tolist():
            self.touch(kernel.dst, to, count, done, writes=kernel.mode != "measure")
            sums[to : to + count] += self.touch(kernel.src, source, count, done, writes=False)
            reached[to : to + count] = True
        self.counted += sums[reached].tolist() if kernel.counts else []
        if kernel.mode != "measure":
            held[reached] = sums[reached]

    def messages(self, rows, now, writes):
        for peer, start, count in rows.tolist():
            yield peer, self.touch(WIRE, start, count, now - 2, writes)
            (self.written if writes else self.read)[start : start + count] = now


def run_sync(ranks, hubs):
    for now, rounds in enumerate(zip(*(rank.schedule.rounds for rank in ranks), strict=True)):
        wires = defaultdict(list)
        for me, (rank, each) in enumerate(zip(ranks, rounds, strict=True)):
            rank.fill(now)
            for kernel in each.before:
                rank.launch(kernel, done=now - 2)
            for peer, message in rank.messages(each.sends, now, writes=False):
                assert peer != me
                wires[me, peer].append(message.copy())
        for me, (rank, each) in enumerate(zip(ranks, rounds, strict=True)):
            for peer, message in rank.messages(each.receives, now, writes=True):
                message[:] = wires[peer, me].pop(0).reshape(len(message))
        assert not any(wires.values())
        for group in hubs:
            own = [ranks[r].messages(rounds[r].reductions, now, writes=True) for r in group]
            for parts in zip(*own, strict=True):
                total = np.stack([part for _, part in parts]).sum(0)
                for _, part in parts:
                    part[:] = total
        for rank, each in zip(ranks, rounds, strict=True):
            for kernel in each.after:
                rank.launch(kernel, done=now - 1)
    assert all(rank.written.max(initial=-1) < now for rank in ranks)


def check_sums(specs, grouping, bucket_numel, chunk_numel, *options):
    layout = grouping.layout
    plans = [plan(specs, grouping, r, bucket_numel, chunk_numel) for r in range(layout.world_size)]
    check_plans(specs, layout, [None] * len(layout.degrees), plans, *options)


def check_plans(specs, layout, cuts, plans, staged=(), small=None, pack=False):
    """Every term is a random 40-bit number, so one that is lost, doubled or misplaced shows."""
    random = np.random.default_rng(0)
    ranks = [
        Rank(replace(each, small_numel=small or each.small_numel), staged, pack) for each in plans
    ]
    totals, terms, views = [np.zeros(spec.numel, dtype=np.int64) for spec in specs], {}, []
    for rank, each in enumerate(plans):
        group, shard = layout.locate(rank)
        own = each.buckets, ranks[rank].buckets, ranks[rank].gradients
        for bucket, buffer, gradient in zip(*own, strict=True):
            for index, offset in bucket.offsets.items():
                spec = specs[index]
                if not spec.is_in(cuts[group]):
                    continue
                held = elements(spec, layout.degrees[group], shard)
                if shard == 0 or spec.axes or spec.partial:  # or else the same as shard 0's
                    terms[index] = random.integers(1 << 40, size=len(held))
                    totals[index][held] += terms[index]
                views.append((buffer[offset : offset + len(held)], index, held))
                gradient[offset : offset + len(held)] = terms[index]

    assert all(plans[rank].hub == each.hub for each in plans for rank in each.hub)
    run_sync(ranks, {tuple(each.hub) for each in plans})
    assert all(rank.schedule.ready == ranks[0].schedule.ready for rank in ranks)
    for each in (each for rank in ranks for each in rank.schedule.rounds if pack):
        assert len(set(each.sends[:, 0])) == len(each.sends)
    for view, index, held in views:
        assert np.array_equal(view, totals[index][held])
    counted = [value for rank in ranks for value in rank.counted]  # towards the norm
    assert np.array_equal(np.sort(counted), np.sort(np.concatenate(totals)))


@settings(max_examples=250)
@given(
    st.lists(tensor_specs(), min_size=1, max_size=5),
    groupings(),
    st.sampled_from([1, 300, 10**6]),
    st.sampled_from([1, 2, 7, 20]),
    st.sets(st.integers(0, 4)),
    st.sampled_from([None, 8, 40, 10**6]),
    st.sampled_from([False, False, True]),
)
def test_each_element_is_summed_once_and_reaches_every_holder(
    specs, grouping, bucket, chunks, staged, small, pack
):
    chunk = max(max(spec.numel for spec in specs) // chunks, 1)
    check_sums(specs, grouping, bucket, chunk, staged, small, pack)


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


def check_staged_sums(specs, layout, cuts, chunk_numel, *options):
    holders = holders_of(specs, cuts)
    buckets = [list(run) for _, run in groupby(range(len(specs)), holders.__getitem__)]
    ranks = range(layout.world_size)
    plans = [plan_staged_sync(specs, buckets, layout, cuts, rank, chunk_numel) for rank in ranks]
    check_plans(specs, layout, cuts, plans, *options)
    return plans


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(tensor_specs(), st.sets(st.integers(0, 5), max_size=2)), min_size=1, max_size=6
    ),
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 7]),
    st.sets(st.integers(0, 4)),
    st.booleans(),
)
def test_with_stages_each_element_is_summed_over_the_groups_that_hold_it(
    tensors, rows, interleave, chunks, staged, pack
):
    specs = [replace(spec, layers=tuple(sorted(layers))) for spec, layers in tensors]
    chain, layout = even_chain(6, interleave), Layout.of(rows)
    cuts = [each for row in rows for each in chain.cut(row)]
    chunk = max(max(spec.numel for spec in specs) // chunks, 1)
    check_staged_sums(specs, layout, cuts, chunk, staged, None, pack)


def test_healthy_stages_keep_their_all_reduce_beside_a_replica_with_other_cuts():
    layout, chain = Layout.of("2/2/2x40,2/1/2,2/2"), even_chain(6)
    cuts = [each for row in layout.replicas for each in chain.cut(row)]
    layers = [(0, 5), *((layer,) for layer in range(6))]
    specs = [TensorSpec((24, 9), (Axis(24),), layers=each) for each in layers]
    plans = check_staged_sums(specs, layout, cuts, 100)
    assert all(len(plan.hub) >= 40 for plan in plans[:240])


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
    assert [phase.all_reduce for phase in route.phases if phase.all_reduce] == [16 * 64]
    assert not any(phase.sends or phase.receives for phase in route.phases)


@pytest.mark.parametrize(("tp", "most"), [("8,8,8,7", 1.2), ("8,8", 0.51)])
def test_a_large_models_gradient_is_hardly_copied_and_takes_few_rounds(tp, most):
    planned = planning.plan("8B", Layout.of(tp), 3)
    schedule = schedule_rounds(planned)
    assert 0.49 <= schedule.numel_read / sum(bucket.numel for bucket in planned.buckets) <= most
    assert schedule.scratch_numel < 1.5 * planning.BUCKET
    assert len(schedule.rounds) <= 2 * 2 * 32  # two for each collective of its 32 layers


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
