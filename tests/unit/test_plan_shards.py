from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntp_ext.plan import Axis, Heads, Layout, split_batch


def widths(axis, degree):
    return [len(span) for span in axis.spans(degree)]


def test_heads_stay_whole():
    assert widths(Heads(8, 8, 4).query_axis, 3) == [12, 12, 8]


def test_kv_groups_are_split_when_that_is_more_even():
    assert max(widths(Heads(64, 8, 2).query_axis, 7)) == 10 * 2


def test_kv_heads_are_copied_to_their_queries():
    assert Heads(8, 2, 8).kv_axis.spans(4) == (range(8), range(8), range(8, 16), range(8, 16))


def test_queries_may_pair_unevenly():
    assert Heads(36, 9, 1).pairing(4, 0) == [0, 0, 0, 0, 1, 1, 1, 1, 2]


def test_remainders_rotate_over_layers():
    layers = [widths(Axis(256, block=64, rotation=layer), 3) for layer in range(6)]
    assert [sum(shard) // 64 for shard in zip(*layers, strict=True)] == [8, 8, 8]


@given(st.integers(1, 300), st.integers(1, 70), st.integers(0, 99), st.integers(1, 72))
def test_spans_tile_the_axis_evenly_in_whole_blocks(size, block, rotation, degree):
    spans = Axis(size, block, rotation).spans(degree)
    assert [feature for span in spans for feature in span] == list(range(size))
    assert all(span.start % block == 0 for span in spans if span)
    blocks = [-(-len(span) // block) for span in spans]
    assert max(blocks) - min(blocks) <= 1


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.integers(1, 20))
def test_a_rank_holds_exactly_the_kv_heads_of_its_queries(kv, group, rotation, degree):
    heads = Heads(kv * group, kv, 1, rotation)
    spans = zip(heads.query_axis.spans(degree), heads.kv_axis.spans(degree), strict=True)
    for shard, (queries, kvs) in enumerate(spans):
        assert set(kvs) == {query // group for query in queries}
        assert [kvs[i] for i in heads.pairing(degree, shard)] == [q // group for q in queries]


@pytest.mark.parametrize(
    "make",
    [lambda: Axis(0), lambda: Axis(4, 0), lambda: Axis(5, 2, readers=2), lambda: Heads(6, 4, 2)],
)
def test_impossible_axes_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_layouts_read_as_text_or_list():
    layout = Layout.of(" 8, 7,5 ,1")
    assert layout == Layout.of([8, 7, 5, 1])
    assert (layout.world_size, layout.locate(15), layout.ranks(3)) == (21, (2, 0), range(20, 21))


@pytest.mark.parametrize(
    "tp",
    ["", "4,", "4,,3", "4,0", "-1", "4;3", "4 3", "2.5", "1_0", "four", [], [0], [2.0], [True], 4],
)
def test_malformed_layouts_are_refused(tp):
    with pytest.raises(ValueError, match="malformed layout"):
        Layout.of(tp)


def test_the_batch_is_shared_by_speed():
    assert split_batch(14, [4, 4]) == [range(7), range(7, 14)]
    assert split_batch(14, [4, 3]) == [range(8), range(8, 14)]
    assert list(map(len, split_batch(2, [8, 7, 5, 1]))) == [1, 1, 0, 0]


@given(st.integers(0, 12), st.lists(st.floats(0.1, 10), min_size=1, max_size=3))
def test_no_split_finishes_sooner(samples, speeds):
    def finish(counts):
        return max(count / speed for count, speed in zip(counts, speeds, strict=True))

    shares = split_batch(samples, speeds)
    assert [sample for share in shares for sample in share] == list(range(samples))
    splits = (c for c in product(range(samples + 1), repeat=len(speeds)) if sum(c) == samples)
    assert finish(map(len, shares)) == pytest.approx(min(map(finish, splits)))
