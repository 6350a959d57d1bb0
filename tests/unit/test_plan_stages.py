"""Layouts with stages, their cuts, their schedules, and what becomes of them after a loss."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntp_ext.plan import Axis, Layout, Policy, TensorSpec, choose_placement
from ntp_ext.plan.domains import Arrival, form_replicas
from ntp_ext.plan.place import Place
from ntp_ext.plan.placement import Candidate, Placement, Stage
from ntp_ext.plan.schedule import most_in_flight, plan_turns
from ntp_ext.plan.stages import Chain

LAYER = 840  # bytes, and multiplications, which every degree up to 8 divides


def chain_of(widths, interleave=1, embedding=0):
    matrices = [
        (TensorSpec((LAYER, n), (Axis(LAYER),), layers=(i,)), 1) for i, n in enumerate(widths)
    ]
    table = TensorSpec((LAYER, embedding), (Axis(LAYER),), layers=(0,))
    tensors = [table, *(spec for spec, _ in matrices)]
    return Chain(len(widths), matrices, tensors, interleave, [(spec, 1) for spec in tensors])


def even_chain(layers, interleave=1):
    return chain_of([1] * layers, interleave)


def counts(cut):
    return [sum(stop - start for start, stop in chunks) for chunks in cut]


def test_layouts_read_with_stages_and_with_copies():
    layout = Layout.of("4/4, 4/3")
    assert layout == Layout.of([[4, 4], [4, 3]]) == Layout((4, 4, 4, 3), (2, 2))
    assert (str(layout), layout.locate(14), layout.position(3)) == ("4/4,4/3", (3, 2), (1, 1))
    assert layout.replica_ranks(1) == range(8, 15)
    assert Layout.of("8x64") == Layout.of([8] * 64)
    assert str(Layout.of("8/8x2,7")) == "8/8,8/8,7"
    assert str(Layout.of("4,3", pp=2)) == str(Layout.of("4/4,3/3", pp=2)) == "4/4,3/3"


@pytest.mark.parametrize(
    "tp", ["4/", "/4", "4//4", "4/0", "4x", "x4", "4x0", "4x2/2", "4x2x2", [[]]]
)
def test_malformed_stages_are_refused(tp):
    with pytest.raises(ValueError, match="malformed layout"):
        Layout.of(tp)


@pytest.mark.parametrize(
    ("tp", "pp", "words"),
    [
        ("8x999999999", None, "may have 1,048,576 groups"),
        ("8", 10**12, "pp must be"),
        ("8", 0, "pp must be"),
        ("4/4,4", 2, "names its stages"),
    ],
)
def test_too_many_groups_and_contradictions_are_refused(tp, pp, words):
    with pytest.raises(ValueError, match=words):
        Layout.of(tp, pp)


def test_domains_become_stages():
    def formed(hosts, size, pp, policy=Policy(), lost=()):  # noqa: B008
        arrivals = [Arrival(w % size, fault="lost" * (w in lost)) for w in range(hosts * size)]
        return str(Layout.of([[*map(len, r)] for r in form_replicas(arrivals, None, policy, pp)]))

    assert formed(4, 2, pp=2) == "2/2,2/2"
    assert formed(1, 8, pp=4) == formed(2, 4, pp=4) == "2/2/2/2"
    assert formed(4, 2, pp=2, lost=(0, 1, 7)) == "2,2/1"
    assert formed(4, 2, pp=2, policy=Policy("drop"), lost=(7,)) == "2/2"
    for hosts, size, pp in (3, 2, 2), (2, 4, 3), (1, 2, 3):
        with pytest.raises(ValueError, match=f"no replicas of {pp} stages"):
            formed(hosts, size, pp)


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 9), min_size=4, max_size=8),
    st.lists(st.integers(1, 4), min_size=2, max_size=4),
    st.sampled_from([None, 4 * LAYER, 9 * LAYER]),
)
def test_no_cut_that_fits_is_faster(widths, degrees, room):
    chain = chain_of(widths, embedding=3)
    cuts = [
        [(chunk,) for chunk in pairwise([0, *edges, len(widths)])]
        for edges in combinations(range(1, len(widths)), len(degrees) - 1)
    ]
    fitting = [cut for cut in cuts if not room or max(map(chain.need, degrees, cut)) <= room]
    chosen = chain.cut(degrees, room)
    assert chosen in (fitting or [None])
    assert all(
        max(map(chain.work, degrees, chosen)) <= max(map(chain.work, degrees, cut))
        for cut in fitting
    )


def test_cuts_follow_degrees_and_count_both_ends():
    assert counts(even_chain(12).cut([4, 2])) == [8, 4]
    assert counts(chain_of([1] * 9 + [3]).cut([1, 1, 1])) == [4, 4, 2]  # the output layer
    assert counts(chain_of([1] * 11, embedding=2).cut([1, 1, 1])) == [3, 4, 4]
    assert even_chain(8, 2).cut([1, 1]) == [((0, 2), (4, 6)), ((2, 4), (6, 8))]
    assert counts(even_chain(9, 2).cut([1, 1, 1], room=3 * LAYER)) == [3, 3, 3]
    assert even_chain(8, 2).cut([3]) == [((0, 8),)]
    with pytest.raises(ValueError, match="3 layers, which is too few for 2 stages of 2 chunks"):
        even_chain(3, 2).cut([1, 1])


def finish_time(stages, micro_batches, interleave, backward):
    """Run the turns, with exchanges that block at both ends. Backward takes twice forward."""
    turns = [
        plan_turns(s, stages, micro_batches, interleave, backward)[::-1] for s in range(stages)
    ]
    clocks, posted, done = [0] * stages, {}, []
    while any(turns):
        before = len(posted), sum(map(len, turns))
        for stage in (stage for stage in range(stages) if turns[stage]):
            sends, receives, runs = turns[stage][-1]
            assert all(each.source in done for each in sends)
            ends = [(each, True) for each in sends] + [(each, False) for each in receives]
            posted |= dict.fromkeys(ends, clocks[stage])
            if all((each, not is_send) in posted for each, is_send in ends):
                clocks[stage] = max([clocks[stage], *(posted[e, not s] for e, s in ends)])
                for each in runs:
                    assert not each.is_backward or each._replace(is_backward=False) in done
                    clocks[stage] += 1 + each.is_backward
                    done.append(each)
                turns[stage].pop()
        assert before != (len(posted), sum(map(len, turns))), "the stages wait for each other"
    assert len(set(done)) == len(done) == stages * interleave * micro_batches * (1 + backward)
    for chunk in range(stages * interleave):  # so that the sync can start in the last
        order = [each.micro_batch for each in done if each.chunk == chunk and each.is_backward]
        assert order == sorted(order)
    return max(clocks)


@pytest.mark.parametrize("interleave", [1, 2, 3])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_any_number_of_micro_batches_runs_with_the_ideal_bubble(stages, interleave):
    assert finish_time(stages, 0, interleave, True) == 0
    for count in range(1, 3 * stages + 2):
        # With fewer micro-batches than stages, the way through all chunks is the longer.
        ideal = max(count * interleave + stages - 1, stages * interleave + count - 1)
        assert finish_time(stages, count, interleave, backward=True) == 3 * ideal
        assert finish_time(stages, count, interleave, backward=False) == ideal
        assert [most_in_flight(stage, stages, count) for stage in range(stages)] == [
            min(stages - stage, count) for stage in range(stages)
        ]


class Cluster:
    """A job's workers, each group on a host of its own, placed anew after each change."""

    def __init__(self, tp, layers=12, room=None, interleave=1, policy=None):
        self.launched, self.chain = Layout.of(tp), even_chain(layers, interleave)
        self.room, self.policy = room and room * LAYER, policy or Policy()
        layout, rows = self.launched, {}
        for replica, degrees in enumerate(layout.replicas):
            cut = zip(layout.groups(replica), self.chain.cut(degrees), strict=True)
            rows[replica] = [Stage(g, list(layout.ranks(g)), chunks) for g, chunks in cut]
        self.placement = Placement(rows, {}, {})
        self.places, self.joined = self.placement.places, layout.world_size

    def change(self, lost=(), joins=()):
        """Lose a worker of each group in `lost`, and add one to each in `joins`."""
        for group in lost:
            self.places.pop(max(w for w, each in self.places.items() if each.group_id == group))
        for group in joins:
            self.places[self.joined], self.joined = Place(group), self.joined + 1
        workers = [Candidate(w, "", place, self.room) for w, place in self.places.items()]
        self.placement = choose_placement(workers, self.launched, self.policy, int, self.chain)
        spares = {worker: Place(place.group_id) for worker, place in self.places.items()}
        self.places = spares | self.placement.places
        return str(self.placement.layout) if self.placement.replicas else ""

    @property
    def layers(self):
        return {stage.group_id: stage.chunks for stage in self.placement.stages}


def test_damage_gathers_and_no_group_changes_its_layers():
    cluster = Cluster("4/4/4x4")
    before = cluster.layers
    assert cluster.change(lost=[0]) == "3/4/4,4/4/4,4/4/4,4/4/4"
    assert cluster.change(lost=[4, 11, 11]) == "4/4/4,4/4/4,4/4/4,3/3/2"
    assert cluster.change(lost=[7]).count("4/4/4") == 2
    assert cluster.change(joins=[0, 4, 7, 11, 11]) == str(cluster.launched)
    assert cluster.layers == before


def test_a_replica_that_loses_a_group_cuts_anew_and_joiners_restore_it():
    cluster = Cluster("2/2/2x2")
    before = cluster.layers
    assert cluster.change(lost=[1, 1]) == "2/2,2/2/2"
    assert counts(cluster.placement.cuts) == [6, 6, 4, 4, 4]
    assert cluster.change(joins=[1]) == "2/1/2,2/2/2"
    assert counts(cluster.placement.cuts)[:3] == [5, 2, 5]
    assert cluster.change(joins=[1]) == "2/2/2,2/2/2"
    assert cluster.layers == before


def test_a_replica_whose_layers_do_not_fit_is_taken_apart_to_fill_gaps():
    cluster = Cluster("2/2/2x3", room=2.5)
    before = cluster.layers
    assert cluster.change(lost=[1, 1]) == "2/2/2,2/2/2"
    assert cluster.placement.notes == [
        "replica 0 is dropped, as its layers fit on no groups that are left",
        "group 0 idles, as no replica has a use for it",
        "group 2 idles, as no replica has a use for it",
    ]
    assert cluster.change(lost=[5, 5, 6]) == "2/2/2,2/2/2"
    assert sorted(cluster.layers) == [0, 2, 3, 4, 7, 8]

    cluster = Cluster("2/2/2x2", room=2.5)
    assert cluster.change(lost=[1, 1, 5, 5]) == "2/2/2"
    assert cluster.layers.items() <= before.items()  # so no weight moves


def test_a_group_that_shrinks_too_far_hands_layers_on():
    cluster = Cluster("2/2/2x2", room=2.5)
    assert cluster.change(lost=[4]) == "2/2/2,2/1/2"
    assert counts(cluster.placement.cuts) == [4, 4, 4, 5, 2, 5]


def test_the_policy_to_drop_keeps_only_whole_replicas():
    cluster = Cluster("2/2x3", policy=Policy("drop"))
    assert cluster.change(lost=[0]) == "2/2,2/2"
    assert cluster.change(lost=[3]) == "2/2,2/2"
    assert cluster.change(joins=[0, 3]) == "2/2,2/2,2/2"


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=4),
    st.lists(st.lists(st.tuples(st.booleans(), st.integers(0, 11)), max_size=5), max_size=6),
    st.sampled_from([None, 3, 6]),
    st.sampled_from([1, 2]),
)
def test_after_any_changes_each_replica_runs_every_layer_once(rows, changes, room, interleave):
    cluster = Cluster([[3, 3], *rows], room=room, interleave=interleave)
    chain, groups = cluster.chain, len(cluster.launched.degrees)
    known = {(len(stage.workers), stage.chunks) for stage in cluster.placement.stages}
    for change in changes:
        staffed = {place.group_id for place in cluster.places.values()}
        lost = {group % groups for is_loss, group in change if is_loss} & staffed
        cluster.change(lost, [group % groups for is_loss, group in change if not is_loss])
        placement = cluster.placement
        assert len(set(placement.workers)) == len(placement.workers)
        for replica, row in placement.replicas.items():
            assert len(row) <= cluster.launched.stages[replica]
            assert chain.is_covered_by([stage.chunks for stage in row])
        for _, workers, chunks, _ in placement.stages if room else ():
            was_launched = any(len(workers) >= d and chunks == c for d, c in known)
            assert was_launched or chain.need(len(workers), chunks) <= cluster.room
        if not room:  # then nothing is wasted, unless every replica is complete
            assert not placement.idle or len(placement.stages) == groups
        before = cluster.layers
        cluster.change()
        assert cluster.layers == before  # a recovery with no loss moves no weight
