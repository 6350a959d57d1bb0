"""The kernels' bandwidth beside torch's copy, on the GPU if there is one.

python benchmarks/bandwidth.py
"""

import statistics
import time
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table

from ntp_ext.native import SegmentTable, repack


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    samples = []
    for _ in range(15):
        start = now()
        for _ in range(5):
            work()
        samples.append((now() - start) / 5)
    return statistics.median(samples)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    torch.set_num_threads(1)  # as the kernels use
    n = (256 if on_gpu else 64) << 18
    src, dst = torch.randn(n + 1, device=device), torch.empty(n, device=device)
    halves, quarter = dst.bfloat16(), n // 4
    copy, shifted = SegmentTable([(0, 0, n)], device), SegmentTable([(0, 1, n)], device)
    four = SegmentTable([(0, k * quarter, quarter) for k in range(4)], device)
    a, b, c, d = src[:n].split(quarter)
    cases = [  # name, work, what it writes, what that should be, bytes moved
        ("copy", lambda: copy.copy(dst, src), dst, src[:n], 8 * n),
        ("copy, misaligned", lambda: shifted.copy(dst, src), dst, src[1:], 8 * n),
        ("cast to bf16", lambda: copy.copy(halves, src), halves, src[:n].bfloat16(), 6 * n),
        ("sum of 4", lambda: four.copy(dst, src), dst[:quarter], a + b + c + d, 5 * n),
        ("repack", lambda: repack(src, [(0, 1, n)]), src[:n], src[1:].clone(), 8 * n),
    ]
    where = torch.cuda.get_device_name() if on_gpu else "one CPU core"
    table = Table("kernel", "GB/s", "of torch's copy", title=f"{n >> 18} MiB on {where}")
    for name, work, result, expected, moved in cases:
        work()
        if not torch.equal(result, expected):
            raise SystemExit(f"{name} gave a wrong result")
        ours = moved / seconds(work, device)
        rival = 8 * n / seconds(lambda: dst.copy_(src[:n]), device)
        table.add_row(name, f"{ours / 1e9:.1f}", f"{ours / rival:.2f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
