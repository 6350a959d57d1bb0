"""A sharded optimizer's plans, carried out on arrays in one process."""

from dataclasses import replace
from itertools import combinations, groupby
from math import lcm

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_plan_stages import even_chain
from test_plan_sync import POISON, Rank, elements, run_sync, tensor_specs

from ntp_ext.plan import Axis, Layout, Slot, TensorSpec, choose_grouping, plan_migration
from ntp_ext.plan.cohorts import MAX_PEERS
from ntp_ext.plan.keepers import Keeper, choose_keepers, fewest_copies, speakers, spoken_by
from ntp_ext.plan.matrices import plan_waves
from ntp_ext.plan.migration import Holding, Party
from ntp_ext.plan.profile import state_width
from ntp_ext.plan.relays import Relays
from ntp_ext.plan.stripes import Stripes
from ntp_ext.plan.sync import holders_of, plan_sharded_sync


def part_of(spec, element):
    return (element // spec.stripes.width + spec.stripes.first) % spec.stripes.parts


def is_kept(spec, held, group):
    return np.isin(part_of(spec, held), group.parts) if spec.stripes else np.ones(len(held), bool)


def stored(spec, slot):
    """The elements in a slot's buffer, by the definition of the striped order."""
    order = np.arange(spec.numel)
    if spec.stripes:
        order = np.argsort(order // spec.stripes.width % spec.stripes.parts, kind="stable")
    return np.array(
        [i for each in spec.intervals(*slot) for i in order[each.start : each.stop]], int
    )


def groups_of(layout, copies, cuts=None, launched=None):
    cuts = cuts or [None] * len(layout.degrees)
    keepers = [
        Keeper(layout.position(group)[0], str(group), degree, cuts[group])
        for group, degree in enumerate(layout.degrees)
    ]
    parts = launched or len(layout.stages)
    kept = choose_keepers(keepers, parts, min(copies, parts))
    return [Slot(k.degree, 0, k.chunks, own) for k, own in zip(keepers, kept, strict=True)]


@st.composite
def jobs(draw):
    """Striped tensors on a layout, which may have stages and may have lost replicas."""
    most = draw(st.sampled_from([1, 3]))
    row = st.lists(st.integers(1, 4), min_size=1, max_size=most)
    layout = Layout.of(draw(st.lists(row, min_size=1, max_size=5)))
    cuts = [each for row in layout.replicas for each in even_chain(6).cut(row)]
    parts = len(layout.stages) + draw(st.integers(0, 2))
    specs = []
    for turn, spec in enumerate(draw(st.lists(tensor_specs(), min_size=1, max_size=4))):
        stripes = Stripes(spec.numel, draw(st.sampled_from([3, 16, 999])), parts, turn % parts)
        stripes = stripes if draw(st.integers(0, 5)) else None
        layers = tuple(sorted(draw(st.sets(st.integers(0, 5), max_size=2))))
        specs.append(replace(spec, stripes=stripes, layers=layers))
    return specs, layout, groups_of(layout, draw(st.integers(1, 3)), cuts, parts)


def slots_of(layout, groups):
    return [groups[g]._replace(shard=s) for g, s in map(layout.locate, range(layout.world_size))]


@settings(max_examples=30)
@given(jobs())
def test_a_slot_stores_its_parts_of_its_shard_and_the_moves_find_them(job):
    specs, layout, groups = job
    for spec in (spec for spec in specs if spec.stripes):
        for slot in (slot for slot in slots_of(layout, groups) if spec.is_in(slot.chunks)):
            held = elements(spec, slot.degree, slot.shard)
            assert sorted(stored(spec, slot)) == sorted(held[is_kept(spec, held, slot)])
            moves = spec.stripes.moves(spec.plain_intervals(*slot[:3]), slot.parts)
            taken = [i for _, offset, numel in moves for i in held[offset : offset + numel]]
            assert taken == stored(spec, slot).tolist()


def check_both_halves(specs, layout, groups, chunk, staged=(), pack=False):
    holders = holders_of(specs, [group.chunks for group in groups])
    buckets = [list(run) for _, run in groupby(range(len(specs)), holders.__getitem__)]
    random, slots = np.random.default_rng(0), slots_of(layout, groups)
    totals = [np.zeros(spec.numel, np.int64) for spec in specs]
    for gathers in False, True:
        ranks, views, terms = [], [], {}
        for me, slot in enumerate(slots):
            plan = plan_sharded_sync(specs, buckets, layout, groups, me, chunk, gathers)
            ranks.append(rank := Rank(plan, () if gathers else staged, pack))
            for bucket, buffer, given_ in zip(
                plan.buckets, rank.buckets, rank.gradients, strict=True
            ):
                for index, offset in bucket.offsets.items():
                    if not (spec := specs[index]).is_in(slot.chunks):
                        continue
                    held = elements(spec, slot.degree, slot.shard)
                    kept, own = is_kept(spec, held, slot), slice(offset, offset + len(held))
                    if gathers:
                        terms[index] = np.where(kept, totals[index][held], POISON)
                    elif slot.shard == 0 or spec.axes or spec.partial:
                        terms[index] = random.integers(1 << 40, size=len(held))
                        totals[index][held] += terms[index]
                    given_[own] = terms[index]
                    views.append((buffer[own], index, held, kept | gathers))
        run_sync(ranks, ())
        for view, index, held, wanted in views:
            assert np.array_equal(view[wanted], totals[index][held][wanted])
        counted = sorted(value for rank in ranks for value in rank.counted)
        assert counted == ([] if gathers else sorted(np.concatenate(totals)))


@settings(max_examples=80)
@given(jobs(), st.sampled_from([1, 7]), st.sets(st.integers(0, 3)), st.booleans())
def test_keepers_get_each_sum_and_then_all_get_the_keepers_values(job, chunks, staged, pack):
    chunk = max(max(spec.numel for spec in job[0]) // chunks, 1)
    check_both_halves(*job, chunk, staged, pack)


def test_others_sum_and_send_for_keepers_that_are_too_small():
    layout = Layout.of("3x7,2")
    groups = groups_of(layout, 2)
    relays = Relays(layout, [group.parts for group in groups])
    assert any(relays.path(other, 7).owned for other in (0, 1, 2, 4, 5, 6))
    specs = [TensorSpec((24, 99), (Axis(24),), stripes=Stripes(24 * 99, 64, 8))]
    check_both_halves(specs, layout, groups, 900)


def test_many_replicas_go_through_relays_and_have_few_peers():
    layout = Layout.of("2x36,1x3")
    specs = [TensorSpec((24, 99), (Axis(24),), stripes=Stripes(24 * 99, 16, 39))]
    check_both_halves(specs, layout, groups_of(layout, 2), 900)
    layout = Layout.of("8x511,7")
    relays = Relays(layout, [group.parts for group in groups_of(layout, 2)])
    for hop in zip(*(relays.path(511, part).adds for part in range(512)), strict=True):
        assert (
            len({share.replica for each in hop for share in each.up + each.down}) <= 2 * MAX_PEERS
        )


@pytest.mark.parametrize("tp", ["1x4", "8x3", "8,8,8,7", "3,2,2,1", "8x4,7", "8x14,7,6"])
def test_the_busiest_rank_sends_about_what_it_does_without_sharding(tp):
    layout = Layout.of(tp)
    units, parts = lcm(*layout.degrees), len(layout.degrees)
    numel = units * (width := parts << 16)
    specs = [TensorSpec((units, width), (Axis(units),), stripes=Stripes(numel, 1 << 16, parts))]
    job = specs, [[0]], layout, groups_of(layout, 2)
    sent = max(
        sum(plan_sharded_sync(*job, rank, numel, each).network_numel for each in (False, True))
        for rank in (layout.ranks(group)[-1] for group in range(parts))
    )
    assert 0.99 <= sent / numel / choose_grouping(layout).load <= 1.05


@settings(max_examples=30)
@given(jobs(), st.integers(0, 9))
def test_one_rank_speaks_for_each_element(job, turn):
    specs, _, groups = job
    for spec in specs:
        spoken = []
        for group, parts in speakers(spec, groups, turn).items():
            for slot in (groups[group]._replace(shard=s) for s in range(groups[group].degree)):
                places = [i for each in spec.intervals(*slot) for i in each]
                for start, offset, numel in spoken_by(spec, slot, parts):
                    assert places[offset : offset + numel] == [*range(start, start + numel)]
                    spoken += range(start, start + numel)
        assert sorted(spoken) == [*range(spec.numel)]


@settings(max_examples=30)
@given(jobs())
def test_each_matrix_comes_whole_to_one_rank_and_returns_to_all_its_holders(job):
    specs, layout, groups = job
    slots = slots_of(layout, groups)
    plans = [plan_waves(specs, layout, groups, rank) for rank in range(layout.world_size)]
    places = [[[i for each in s.intervals(*slot) for i in each] for s in specs] for slot in slots]

    def between(messages, peer, buffers):
        chosen = (each for each in messages if each.peer == peer and each.numel)
        return [(m, [*buffers[m][offset : offset + numel]]) for m, _, offset, numel in chosen]

    wholes, done = [range(spec.numel) for spec in specs], []
    for waves in zip(*plans, strict=True):
        for me, own in enumerate(waves):
            for peer, other in enumerate(waves):
                assert between(own.collects, peer, wholes) == between(other.gives, me, places[peer])
                assert between(own.returns, peer, wholes) == between(other.gets, me, places[peer])
            if own.own is not None:
                done.append(own.own)
                assert sum(each.numel for each in own.collects) == specs[own.own].numel
    assert sorted(done) == [*range(len(specs))]
    for waves, own in zip(plans, places, strict=True):
        assert sum(each.numel for wave in waves for each in wave.gets) == sum(map(len, own))


def test_matrices_are_spread_over_all_ranks():
    layout, specs = Layout.of("3,2"), [TensorSpec((8, 8), (Axis(8),))] * 10
    for rank in range(5):
        waves = plan_waves(specs, layout, [Slot(3, 0), Slot(2, 0)], rank)
        assert [wave.own is None for wave in waves] == [False, False]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=7), st.integers(1, 3), st.integers(0, 2))
def test_any_fewer_domains_than_copies_can_go(domains, copies, lost):
    parts = max(len(domains) + lost, copies)
    kept = choose_keepers([Keeper(i, str(d), 4) for i, d in enumerate(domains)], parts, copies)
    assert fewest_copies([None] * len(kept), kept) >= min(copies, len(domains))
    for gone in combinations(set(domains), min(copies, len(set(domains))) - 1):
        left = {
            p for own, domain in zip(kept, domains, strict=True) for p in own if domain not in gone
        }
        assert left == set(range(parts))


def after_losses(*homes, **options):
    """Each of eight replicas' parts, once those have gone one after the other."""
    kept = dict.fromkeys(range(8), ())
    for home in None, *homes:
        kept.pop(home, None)
        groups = [Keeper(each, str(each), 4, None, own, **options) for each, own in kept.items()]
        kept = dict(zip(kept, choose_keepers(groups, 8, 2), strict=True))
    return kept


def test_replicas_pair_up_and_a_loss_moves_only_the_parts_that_were_lost():
    assert after_losses() == {home: (home % 4, home % 4 + 4) for home in range(8)}
    for losses in [5], [5, 0], [5, 0, 1], [5, 0, 1, 7]:
        before, after = after_losses(*losses[:-1]), after_losses(*losses)
        assert all(set(before[home]) <= set(after[home]) for home in after)
        gained = [part for home in after for part in after[home] if part not in before[home]]
        assert sorted(gained) == [*before[losses[-1]]]


def test_a_group_with_no_room_takes_a_part_only_if_nobody_has_it():
    kept = after_losses(5, has_room=lambda parts: parts <= 2)
    assert {len(own) for own in kept.values()} == {2}
    assert fewest_copies([None] * 7, [*kept.values()]) == 1
    assert {*sum(after_losses(5, 1, has_room=lambda _: False).values(), ())} == set(range(8))


def test_a_death_moves_across_domains_just_what_the_victim_kept():
    layout, numel = Layout.of("8x4"), 4096 * 64
    specs = [TensorSpec((4096, 64), (Axis(4096),), stripes=Stripes.of(numel, 4, 8, 0))]
    parties = {
        rank: Party(rank // 8, Holding.of(slot), slot)
        for rank, slot in enumerate(slots_of(layout, groups_of(layout, 2)))
    }
    victim = parties.pop(11).target
    for shard, rank in enumerate(rank for rank in range(8, 16) if rank != 11):
        parties[rank] = parties[rank]._replace(target=victim._replace(degree=7, shard=shard))
    plan = plan_migration(specs, [4], parties)
    assert (plan.lost, plan.bytes_across) == ([], 4 * numel // 8 // 2)
    assert {rank // 8 for rank in plan.participants} == {1, 3}


def test_the_sizes_are_those_of_the_formulas():
    assert [state_width("adamw", 8, copies) for copies in (0, 1, 2, 9)] == [16, 9, 10, 16]
    assert (state_width("adamw", 8, 2, "bf16"), state_width("sgd", 8, 2)) == (9, 8)
    with pytest.raises(ValueError, match="needs `optimizer_copies`"):
        state_width("adamw", 8, 0, "bf16")
