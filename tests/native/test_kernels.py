"""Each kernel against plain torch, bit for bit."""

import random
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import torch

from ntp_ext.native import SegmentTable, SquareSum, repack
from ntp_ext.native.rows import Rows, counting_sort, scatter_rows, sum_rows

DTYPES = torch.float32, torch.bfloat16


def bits(tensor):
    return tensor.cpu().view(torch.uint8)


def any_length(rng):
    return rng.choice([0, 1, rng.randrange(200), rng.randrange(70_000)])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("dst_type", "src_type"), list(product(DTYPES, DTYPES)))
def test_moves_are_summed_in_order_and_rounded_once(device, dst_type, src_type, accumulate):
    rng, size = random.Random(0), 300_000
    torch.manual_seed(0)
    for max_sms in 1, 3, 1024:
        moves = [
            (rng.randrange(200_000), rng.randrange(200_000), any_length(rng)) for _ in range(30)
        ]
        before, src = torch.randn(size).to(dst_type), torch.randn(size).to(src_type)
        sums, written = before.float() * accumulate, torch.zeros(size, dtype=torch.bool)
        for to, start, count in moves:
            sums[to : to + count] += src[start : start + count].float()
            written[to : to + count] = True
        expected = torch.where(written, sums.to(dst_type), before)

        table, squares = SegmentTable(moves, device, max_sms), SquareSum(device)
        dst = before.to(device, copy=True)
        (table.add if accumulate else table.copy)(dst, src.to(device), squares)
        assert torch.equal(bits(dst), bits(expected))
        assert squares.take().item() == pytest.approx(
            expected[written].double().square().sum().item(), 1e-12
        )
        assert squares.take().item() == 0


@pytest.mark.parametrize(("dst_type", "src_type"), list(product(DTYPES, DTYPES)))
def test_buffers_may_start_at_any_alignment(device, dst_type, src_type):
    table = SegmentTable([(0, 0, 1000)], device)
    src = torch.randn(1008, device=device).to(src_type)
    for to, start in product(range(8), range(8)):
        dst = torch.zeros(1008, dtype=dst_type, device=device)
        table.copy(dst[to:], src[start:])
        expected = torch.nn.functional.pad(src[start : start + 1000].to(dst_type), (to, 8 - to))
        assert torch.equal(dst, expected)


def test_rounding_matches_torch_for_ties_and_special_values(device):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    src = torch.cat([high + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(
        torch.float32
    )
    dst = torch.empty(len(src), dtype=torch.bfloat16, device=device)
    SegmentTable([(0, 0, len(src))], device).copy(dst, src.to(device))
    assert torch.equal(dst.isnan().cpu(), src.isnan())
    assert torch.equal(bits(dst.cpu()[~src.isnan()]), bits(src[~src.isnan()].bfloat16()))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_repack_moves_overlapping_ranges_both_ways(device, dtype):
    rng = random.Random(1)
    for _ in range(10):
        moves, to, start = [], 0, 0
        for _ in range(12):
            to, start, count = to + any_length(rng), start + any_length(rng), any_length(rng)
            moves.append((to, start, count))
            to, start = to + count, start + count
        before = torch.randint(200, (max(to, start),)).to(dtype)
        expected, buffer = before.clone(), before.to(device, copy=True)
        for to, start, count in moves:
            expected[to : to + count] = before[start : start + count]
        repack(buffer, rng.sample(moves, len(moves)))
        assert torch.equal(buffer.cpu(), expected)


@pytest.mark.parametrize(("to", "start"), [(0, 1), (1, 0)])
def test_repack_shifts_a_long_range_by_one(device, to, start):
    count = 5_000_000
    buffer = torch.arange(count + 1, dtype=torch.int32, device=device)
    repack(buffer, [(to, start, count)])
    assert torch.equal(buffer[to : to + count].cpu(), torch.arange(start, start + count).int())


@pytest.mark.parametrize("name", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_arrays_of_other_libraries_are_changed_in_place(name):
    """On a GPU they have a stream of their own, which must be ordered with torch's."""
    library, count = pytest.importorskip(name), 1 << 22
    device = torch.device("cuda", 0) if name == "cupy" else torch.device("cpu")
    table = SegmentTable([(0, 0, count), (0, count, count)], device)
    with library.cuda.Stream(non_blocking=True) if name == "cupy" else nullcontext():
        src, dst = library.arange(2 * count, dtype="f4"), library.ones(count, dtype="f4")
        table.add(dst, src)
        repack(dst, [(0, 1, count - 1)])
        assert (dst[:-1] == 2 * src[1:count] + count + 1).all()


@pytest.mark.parametrize(
    ("dst", "src", "message"),
    [
        (torch.zeros(9), torch.zeros(10), "at least 10 elements"),
        (torch.zeros(10), torch.zeros(9), "at least 10 elements"),
        (torch.zeros(20)[::2], torch.zeros(10), "contiguous"),
        (torch.zeros(10).half(), torch.zeros(10), "float32 and bfloat16"),
        (torch.zeros(10, device="meta"), torch.zeros(10), "on cpu"),
        (*torch.zeros(15).unfold(0, 10, 5), "overlap"),
        (np.frombuffer(bytes(40), "f4"), torch.zeros(10), "read-only"),
        (torch.zeros(10), np.zeros(10, "f4")[::-1], "contiguous"),
        (torch.zeros(10), [0.0] * 10, "not a list"),
    ],
)
def test_unsafe_buffers_are_refused(dst, src, message):
    with pytest.raises(ValueError, match=message):
        SegmentTable([(0, 0, 10)], torch.device("cpu")).copy(dst, src)


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ([(0, 5, 5), (5, 0, 5)], "keep their order"),
        ([(0, 0, 5), (4, 5, 5)], "disjoint"),
        ([(6, 0, 5)], "at least 11 elements"),
        ([(-1, 0, 5)], "out of range"),
    ],
)
def test_unsafe_repacks_are_refused(moves, message):
    with pytest.raises(ValueError, match=message):
        repack(torch.zeros(10), moves)


@pytest.mark.parametrize(("count", "experts"), [(0, 3), (5, 1), (3000, 130)])
def test_the_counting_sort_is_stable_and_sets_bad_choices_apart(device, count, experts):
    torch.manual_seed(0)
    choices = torch.randint(-2, experts + 2, (3, count)).T
    keys = torch.where((choices < 0) | (choices >= experts), experts, choices).flatten()
    places, counts = counting_sort(choices.to(device), experts)
    assert torch.equal(places.cpu(), keys.argsort(stable=True).argsort().view(count, 3))
    assert torch.equal(counts.cpu(), keys.bincount(minlength=experts + 1))


@pytest.mark.parametrize(("token_type", "row_type"), list(product(DTYPES, DTYPES)))
@pytest.mark.parametrize(
    ("count", "width", "skip"), [(0, 8, 0), (3, 0, 0), (9, 7, 0), (9, 200, 1), (1024, 2052, 0)]
)
def test_rows_are_scattered_and_summed_in_order(device, token_type, row_type, count, width, skip):
    """The last size is one that a CPU stores past its cache, with rows at several alignments."""
    torch.manual_seed(0)
    places, weights = torch.randperm(3 * count).view(count, 3), torch.randn(count, 3)
    tokens = torch.randn(count, width).to(token_type)
    given = torch.randn(3 * count, width).to(row_type)

    def in_two_buffers(values):
        whole = values.new_empty(skip + values.numel(), device=device)[skip:].view(values.shape)
        return Rows(places.to(device), *whole.copy_(values).tensor_split([count]))

    summed, written = in_two_buffers(given), in_two_buffers(torch.zeros_like(given))
    terms = given[places] * weights[..., None]
    sums = sum_rows(summed, weights.to(device), token_type)
    assert torch.equal(sums.cpu(), sum(terms.unbind(1)).to(token_type))

    dots = scatter_rows(tokens.to(device), written, weights.to(device), summed)
    scattered = torch.cat(written[1:]).cpu()[places]
    assert torch.equal(scattered, (tokens[:, None] * weights[..., None]).to(row_type))
    products = tokens[:, None].double() * given[places]
    assert ((dots.cpu() - products.sum(2)).abs() <= 1e-6 * products.abs().sum(2)).all()


def test_a_place_outside_the_buffers_writes_nothing_and_reads_nan(device):
    memory, tokens = torch.zeros(4, 8, device=device), torch.ones(4, 8, device=device)
    rows = Rows(torch.tensor([[-1], [1], [2], [2**62]], device=device), memory[1:2], memory[2:3])
    dots = scatter_rows(tokens, rows, summed=rows._replace(first=tokens[:1], second=tokens[:1]))
    assert memory.sum(1).tolist() == [0, 0, 8, 0]
    for result in dots, sum_rows(rows, None, torch.float32):
        assert result.isnan().all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"places": torch.zeros(3, 1, dtype=torch.long)}, "choices of"),
        ({"places": torch.zeros(2, 1, dtype=torch.int32)}, "int64"),
        ({"first": torch.zeros(2, 3)}, r"of \[2, 4\]"),
        ({"first": torch.zeros(4, 2).T}, "contiguous"),
        ({"second": torch.zeros(2, 4).bfloat16()}, "float32"),
        ({"second": torch.zeros(2, 4, device="meta")}, "on cpu"),
        ({"first": torch.zeros(2, 4).half(), "second": torch.zeros(2, 4).half()}, "two buffers"),
        ({"weights": torch.ones(2)}, "weights of"),
    ],
)
def test_unsafe_rows_are_refused(change, message):
    parts = {"places": torch.tensor([[0], [1]]), "first": torch.zeros(2, 4)} | change
    weights = parts.pop("weights", None)
    with pytest.raises(ValueError, match=message):
        scatter_rows(torch.ones(2, 4), Rows(**parts), weights)
