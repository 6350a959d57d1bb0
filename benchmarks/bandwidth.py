"""The kernels, on the GPU if there is one: beside a plain copy, and on many small segments.

python benchmarks/bandwidth.py [--mib N] [--rounds N]

Bandwidth counts the bytes read and written. The copy is CuPy's on a GPU, where the kernels are
given CuPy's arrays too, and memcpy on one CPU core.
"""

import ctypes
import random
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from harness import MIB, Count, Row, in_turns, launch, publish

from ntp_ext.native import SegmentTable, repack

SEGMENTS, LONGEST = 1000, 256
ON_GPU = torch.cuda.is_available()


def bandwidths(device: torch.device, size: int, rounds: int) -> Iterator[Row]:
    n, on_gpu = size // 4, device.type == "cuda"
    repeats, quarter = 20 if on_gpu else 3, n // 4
    src, dst = torch.randn(n + 1, device=device), torch.empty(n, device=device)
    # The rival has buffers of its own, so that both results are still there after the timing.
    halves, original, duplicate = dst.bfloat16(), torch.empty_like(dst), torch.empty_like(dst)
    copy, shifted = SegmentTable([(0, 0, n)], device), SegmentTable([(0, 1, n)], device)
    four = SegmentTable([(0, k * quarter, quarter) for k in range(4)], device)
    a, b, c, d = src[:n].split(quarter)
    if on_gpu:
        import cupy

        source, target, read, written = map(cupy.from_dlpack, (src, dst, original, duplicate))
    else:
        source, target = src, dst

    def rival() -> None:
        if on_gpu:
            written.data.copy_from_device_async(read.data, size, cupy.cuda.get_current_stream())
        else:
            ctypes.memmove(duplicate.data_ptr(), original.data_ptr(), size)

    def repacked() -> torch.Tensor:
        """Predict the buffer: each call shifts it by one, and leaves its last element."""
        calls = (rounds + 1) * repeats
        return torch.cat([src, src[n:].expand(calls)])[calls : calls + n]

    cases = [  # name, work, what it writes, what that should become, bytes moved for each element
        ("copy", lambda: copy.copy(target, source), dst, src[:n].clone, 8),
        ("copy, misaligned", lambda: shifted.copy(target, source), dst, src[1:].clone, 8),
        ("cast to bf16", lambda: copy.copy(halves, source), halves, src[:n].bfloat16, 6),
        ("sum of 4", lambda: four.copy(target, source), dst[:quarter], lambda: a + b + c + d, 5),
        ("repack in place", lambda: repack(source, [(0, 1, n)]), src[:n], repacked, 8),
    ]
    for name, work, result, predict, moved in cases:
        # After a first call the inputs change, so what that call wrote cannot pass the check.
        work(), rival()
        src.normal_(), original.normal_()
        expected = predict()
        ours, theirs = in_turns([work, rival], rounds, repeats=repeats)
        assert torch.equal(result, expected), f"{name} gave a wrong result"
        assert torch.equal(duplicate, original), "the plain copy gave a wrong result"
        speeds = [moved * n / 1e9 / each for each in ours], [8 * n / 1e9 / each for each in theirs]
        least = (0.7 if "repack" in name else 0.9) if on_gpu else 0.8
        yield Row(f"{name}, {size // MIB} MiB", *speeds, "GB/s", at_least=least)


def small_segments(device: torch.device, rounds: int) -> Row:
    """Time a gather of small segments. Preparing tables, views or indices is not timed."""
    rng = random.Random(0)
    lengths = [rng.randint(1, LONGEST) for _ in range(SEGMENTS)]
    starts = [LONGEST * place for place in rng.sample(range(SEGMENTS), SEGMENTS)]
    src = torch.randn(SEGMENTS * LONGEST, device=device)
    names = "ours", "cat", "_foreach_copy_", "index_select", "gather"
    dst = {name: torch.empty(sum(lengths), device=device) for name in names}
    parts = [src[s : s + n] for s, n in zip(starts, lengths, strict=True)]
    places = dst["_foreach_copy_"].split(lengths)
    moves = [(to.storage_offset(), s, len(to)) for to, s in zip(places, starts, strict=True)]
    index = torch.cat([torch.arange(s, s + n, device=device) for _, s, n in moves])
    ways = [
        SegmentTable(moves, device).bind(dst["ours"], src),
        partial(torch.cat, parts, out=dst["cat"]),
        partial(torch._foreach_copy_, places, parts),
        partial(torch.index_select, src, 0, index.int(), out=dst["index_select"]),
        partial(torch.gather, src, 0, index, out=dst["gather"]),
    ]
    for way in ways:
        way()
    src.normal_()
    times = dict(zip(names, in_turns(ways, rounds, repeats=50), strict=True))
    for name, result in dst.items():
        assert torch.equal(result, src[index]), f"{name} gave a wrong result"
    ours, best = times.pop("ours"), min(times, key=lambda name: median(times[name]))
    rates = ([1 / each for each in seconds] for seconds in (ours, times[best]))
    return Row(f"{SEGMENTS:,} small segments, beside {best}", *rates, "/s", at_least=3)


def main(*, mib: Count = 256 if ON_GPU else 64, rounds: Count = 15) -> bool:
    torch.set_num_threads(1)  # as the kernels use
    device = torch.device("cuda:0" if ON_GPU else "cpu")
    rows = [*bandwidths(device, mib * MIB, rounds), small_segments(device, rounds)]
    return publish("bandwidth", "Speed of the kernels", rows)


if __name__ == "__main__":
    launch(main)
