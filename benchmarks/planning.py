"""Planning time, scratch memory and network traffic of the gradient sync, with no ranks started.

python benchmarks/planning.py
"""

import statistics
import time
from collections import Counter

from rich.console import Console
from rich.table import Table

from ntp_ext.plan import (
    Axis,
    Heads,
    Layout,
    TensorSpec,
    choose_grouping,
    fill_buckets,
    plan_sync,
    schedule_rounds,
    traffic_floor,
)
from ntp_ext.plan.rounds import Schedule
from ntp_ext.reshard.scheduler import BUCKET_BYTES, CHUNKS_PER_BUCKET

BUCKET = BUCKET_BYTES // 4
MODELS = {  # layers, hidden, query heads, KV heads, FFN
    "1B": (16, 2048, 32, 8, 8192),
    "8B": (32, 4096, 32, 8, 14336),
    "70B": (80, 8192, 64, 8, 28672),
    "600B": (100, 20480, 128, 8, 81920),
}
HUGE_LAYOUTS = [
    [32] * 993 + [31] * 32,
    [32] * 900 + [31] * 120 + [30] * 6 + [28] * 2 + [12],
    [32] * 902 + [31] * 114 + [30] * 9 + [25] * 4,
    [64] * 480 + [63] * 25 + [62] * 5 + [61, 60, 42],
    [8] * 4089 + [7] * 8,
]
SMALL_LAYOUTS = [[8, 7], [4, 4, 3], [8, 8, 8, 7], [8] * 14 + [7, 6]]
LARGE_LAYOUT = [32] * 112 + [31] * 12 + [30] * 3 + [28]


def llama(layers: int, hidden: int, query: int, kv: int, ffn: int) -> list[TensorSpec]:
    def matrix(axis: Axis) -> TensorSpec:
        return TensorSpec((axis.size, hidden), (axis,))

    specs = [matrix(Axis(128256, 64))]
    for layer in range(layers):
        heads = Heads(query, kv, hidden // query, layer)
        axes = [heads.query_axis, heads.kv_axis, heads.kv_axis, heads.query_axis]
        specs += map(matrix, axes + [Axis(ffn, 64, layer)] * 3)
        specs += [TensorSpec((hidden,))] * 2
    return [*specs, TensorSpec((hidden,)), specs[0]]


def plan(model: str, degrees: list[int], replica: int) -> Schedule:
    """All that one rank computes from the model's shapes and the layout."""
    specs, layout = llama(*MODELS[model]), Layout.of(degrees)
    buckets = fill_buckets(specs, reversed(range(len(specs))), max(degrees), BUCKET)
    rank = layout.ranks(replica)[0]
    chunk = BUCKET // CHUNKS_PER_BUCKET
    return schedule_rounds(plan_sync(specs, buckets, choose_grouping(layout), rank, chunk))


def seconds_to_plan(degrees: list[int], replica: int) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        plan("600B", degrees, replica)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def one_of_each_degree(degrees: list[int]) -> list[int]:
    return [degrees.index(degree) for degree in dict.fromkeys(degrees)]


def name(degrees: list[int]) -> str:
    return ", ".join(f"{count} of {degree}" for degree, count in Counter(degrees).items())


def planning_time() -> Table:
    table = Table("layout", "ranks", "seconds", title="One rank's plan for 600B, 100 layers")
    table.caption = "the slowest of one rank of each degree"
    for degrees in HUGE_LAYOUTS:
        slowest = max(seconds_to_plan(degrees, replica) for replica in one_of_each_degree(degrees))
        table.add_row(name(degrees), f"{sum(degrees):,}", f"{slowest:.2f}")
    return table


def scratch_memory() -> Table:
    table = Table("layout", *MODELS, title="Scratch, in buckets of 64 MiB")
    for degrees in [8, 8], *SMALL_LAYOUTS, LARGE_LAYOUT:
        row = []
        for model in MODELS:
            plans = (plan(model, degrees, replica) for replica in one_of_each_degree(degrees))
            sizes = (s.slots_numel + s.outbox_numel + s.inbox_numel for s in plans)
            row.append(f"{max(sizes) / BUCKET:.1f}")
        table.add_row(name(degrees), *row)
    return table


def traffic() -> Table:
    table = Table("layout", "paper", "ours", "floor", title="Bytes through the busiest NIC")
    table.caption = "relative to a healthy job, with even shards"
    for degrees in *SMALL_LAYOUTS, LARGE_LAYOUT:
        layout, healthy = (
            Layout.of(degrees),
            traffic_floor(Layout.of([max(degrees)] * len(degrees))),
        )
        paper = traffic_floor(Layout.of([min(degrees)] * len(degrees)))
        loads = paper, choose_grouping(layout).load, traffic_floor(layout)
        table.add_row(name(degrees), *(f"{load / healthy:.3f}" for load in loads))
    return table


if __name__ == "__main__":
    for make in planning_time, scratch_memory, traffic:
        Console().print(make())
