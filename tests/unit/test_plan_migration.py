"""Migration plans, run on lists of element numbers; and who gets which seat."""

from hypothesis import given
from hypothesis import strategies as st

from ntp_ext.plan import Axis, Heads, Layout, Place, Policy, Slot, TensorSpec, plan_migration
from ntp_ext.plan.migration import Holding, Party
from ntp_ext.plan.placement import Candidate, choose_placement

HEADS = Heads(6, 2, 2, rotation=1)
SPECS = [
    TensorSpec((3,)),
    TensorSpec((11, 2), (Axis(11),)),
    TensorSpec((14, 1), (Axis(7, rotation=2),) * 2),
    TensorSpec((20, 3), (HEADS.query_axis, HEADS.kv_axis, HEADS.kv_axis)),
    TensorSpec((2, 2), (Axis(2),)),
]
WIDTHS = [4, 4, 2, 4, 8]


def elements(index, place):
    return [i for part in SPECS[index].intervals(*place) for i in part] if place else []


@st.composite
def after_deaths(draw, parties):
    """Some die, some join, and each domain's workers take its shards in order."""
    domains = {party.domain for party in parties.values()}
    dead = draw(st.sets(st.sampled_from(sorted(parties)), max_size=len(parties) - 1))
    living = {worker: party for worker, party in parties.items() if worker not in dead}
    for turn, domain in enumerate(draw(st.lists(st.sampled_from(sorted(domains)), max_size=2))):
        living[max(parties) + 1 + turn] = Party(domain, Holding.of(None), None)
    for domain in domains:
        tp_control = [worker for worker, party in living.items() if party.domain == domain]
        for shard, worker in enumerate(tp_control):
            living[worker] = living[worker]._replace(target=(len(tp_control), shard))
    return living


@st.composite
def situations(draw):
    """After one round of deaths, or after a second that cut the first migration short."""
    degrees = draw(st.lists(st.integers(1, 6), min_size=1, max_size=11))
    places = [(d, (n, shard)) for d, n in enumerate(degrees) for shard in range(n)]
    whole = {w: Party(d, Holding.of(place), place) for w, (d, place) in enumerate(places)}
    parties = draw(after_deaths(whole))
    if until := draw(st.integers(0, len(SPECS))):
        cut_short = {
            w: p._replace(holding=p.holding.moved(p.target, until)) for w, p in parties.items()
        }
        parties = draw(after_deaths(cut_short))
    return parties


@given(situations())
def test_every_element_comes_from_the_nearest_holder_or_is_called_lost(parties):
    plan, within, across = plan_migration(SPECS, WIDTHS, parties), 0, 0
    for index, width in enumerate(WIDTHS):
        held = {w: elements(index, party.holding.slot(index)) for w, party in parties.items()}
        anywhere, lost = set().union(*held.values()), set()
        for worker, (domain, holding, target) in parties.items():
            wanted = elements(index, target)
            assert (worker in plan.fetches[index]) == (holding.slot(index) != target)
            if worker not in plan.fetches[index]:
                continue
            got = [None] * len(wanted)
            for source, to, offset, numel in plan.fetches[index][worker]:
                assert got[to : to + numel] == [None] * numel
                got[to : to + numel] = held[source][offset : offset + numel]
            assert got == [i if i in anywhere else None for i in wanted]
            near = set().union(*(held[w] for w in parties if parties[w].domain == domain))
            within += width * len(set(wanted) & near - set(held[worker]))
            across += width * len(set(wanted) & anywhere - near)
            lost |= set(wanted) - anywhere
        assert {i for gap in plan.lost if gap.tensor == index for i in gap.interval} == lost
    assert (plan.bytes_within, plan.bytes_across) == (within, across)


@given(situations(), st.integers(1, 300))
def test_buckets_cover_all_tensors_and_keep_their_limit(parties, limit):
    plan = plan_migration(SPECS, WIDTHS, parties)
    buckets = list(plan.buckets(WIDTHS, limit))
    assert [index for bucket in buckets for index in bucket] == list(range(len(SPECS)))
    for bucket in (each for each in buckets if len(each) > 1):
        for worker in plan.movers:
            fetches = [(i, fetch) for i in bucket for fetch in plan.fetches[i].get(worker, ())]
            assert sum(WIDTHS[i] * f.numel for i, f in fetches if f.source != worker) <= limit


def test_healthy_replicas_take_turns_as_donors():
    parties = {w: Party(w // 2, Holding.of((2, w % 2)), (2, w % 2)) for w in range(8)}
    parties[8] = Party(4, Holding.of((2, 0)), (1, 0))
    plan = plan_migration([SPECS[1]] * 8, [4] * 8, parties)
    assert (plan.movers, plan.participants) == ([8], [1, 3, 5, 7, 8])


def place(launched, *candidates, policy=None):
    workers = [
        Candidate(worker, host, Place(replica_id, slot and Slot(*slot)), None)
        for worker, (host, replica_id, slot) in enumerate(candidates)
    ]
    return choose_placement(workers, Layout.of(launched), policy or Policy(), lambda degree: 0)


def test_a_new_worker_joins_a_replica_on_its_own_host():
    small, smaller = [("a", 0, (2, 0)), ("a", 0, (2, 1))], [("b", 1, (1, 0))]
    assert place("3,3", *small, *smaller, ("a", None, None)).groups == {0: [0, 1, 3], 1: [2]}
    assert place("3,3", *small, *smaller, ("c", None, None)).groups == {0: [0, 1], 1: [2]}
    assert place("3,3", *small, *smaller, ("c", 1, None)).groups == {0: [0, 1], 1: [2, 3]}


def test_a_new_host_takes_the_place_of_a_lost_one():
    newcomers = [("c", None, None)] * 3
    placement = place("2,2", ("a", 0, (2, 0)), ("a", 0, (2, 1)), *newcomers)
    assert placement.groups == {0: [0, 1], 1: [2, 3]}
