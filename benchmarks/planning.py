"""Planning time, scratch memory and network traffic of the gradient sync, with no ranks started."""

import statistics
import time
from collections import Counter

from harness import Count, Row, launch, publish
from rich.console import Console
from rich.table import Table

from ntp_ext.plan import (
    Axis,
    Heads,
    Layout,
    SyncPlan,
    TensorSpec,
    choose_grouping,
    fill_buckets,
    plan_sync,
    schedule_rounds,
    traffic_floor,
)
from ntp_ext.plan.sync import chunk_size
from ntp_ext.reshard.scheduler import BUCKET_BYTES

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


def plan(model: str, layout: Layout, rank: int) -> SyncPlan:
    """Plan one rank's sync as the scheduler does, from the model's shapes and the layout."""
    specs = llama(*MODELS[model])
    buckets = fill_buckets(specs, reversed(range(len(specs))), max(layout.degrees), BUCKET)
    chunk = chunk_size(specs, min(layout.degrees), BUCKET)
    return plan_sync(specs, buckets, choose_grouping(layout), rank, chunk)


def first_ranks_plan(model: str, degrees: list[int], replica: int) -> SyncPlan:
    layout = Layout.of(degrees)
    return plan(model, layout, layout.ranks(replica)[0])


def seconds_to_plan(model: str, degrees: list[int], replica: int) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        planned = first_ranks_plan(model, degrees, replica)
        rounds = schedule_rounds(planned).rounds
        seconds.append(time.perf_counter() - start)
    wanted = sum(n for route in planned.routes for s in route.phases for _, _, n in s.sends)
    sent = sum(each.sends[:, 2].sum() for each in rounds)
    assert wanted <= sent <= 1.01 * wanted, "the rounds do not send what was planned"
    return statistics.median(seconds)


def one_of_each_degree(degrees: list[int]) -> list[int]:
    return [degrees.index(degree) for degree in dict.fromkeys(degrees)]


def name(degrees: list[int]) -> str:
    return ", ".join(f"{count} of {degree}" for degree, count in Counter(degrees).items())


def planning_time(model: str, layouts: list[list[int]]) -> Table:
    table = Table("layout", "ranks", "seconds", title=f"One rank's plan for {model}")
    table.caption = "the slowest of one rank of each degree"
    for degrees in layouts:
        slowest = max(seconds_to_plan(model, degrees, r) for r in one_of_each_degree(degrees))
        table.add_row(name(degrees), f"{sum(degrees):,}", f"{slowest:.2f}")
    return table


def scratch_memory(models: list[str], layouts: list[list[int]]) -> Table:
    table = Table("layout", *models, title="Scratch, in buckets of 64 MiB")
    table.caption = "and with bf16 on the wire"
    for degrees in layouts:
        row = []
        for model in models:
            plans = [first_ranks_plan(model, degrees, r) for r in one_of_each_degree(degrees)]
            whole = max(schedule_rounds(p).scratch_numel for p in plans)
            halves = max(schedule_rounds(p, range(len(p.buckets))).scratch_numel for p in plans)
            row.append(f"{whole / BUCKET:.1f} and {halves / 2 / BUCKET:.1f}")
        table.add_row(name(degrees), *row)
    return table


def traffic(degrees: list[int]) -> list[Row]:
    """Return the busiest NIC's load, relative to a healthy job's, with even shards."""
    layout, replicas = Layout.of(degrees), len(degrees)
    healthy, paper = (traffic_floor(Layout.of([f(degrees)] * replicas)) for f in (max, min))
    ours, floor = [choose_grouping(layout).load / healthy], [traffic_floor(layout) / healthy]
    return [
        Row(f"{name(degrees)}: beside the floor", ours, floor, "", at_most=1.05),
        Row("beside the paper's", ours, [paper / healthy], ""),
    ]


def report(models: list[str], layouts: list[list[int]], huge: list[list[int]]) -> list[Row]:
    Console().print(planning_time(models[-1], huge), scratch_memory(models, [[8, 8], *layouts]))
    return [row for degrees in layouts for row in traffic(degrees)]


def main(*, models: Count = 4, layouts: Count = 5) -> bool:
    """Run the benchmark on only the first so many `models` and `layouts`."""
    sound = [*SMALL_LAYOUTS, LARGE_LAYOUT][:layouts]
    rows = report([*MODELS][:models], sound, HUGE_LAYOUTS[:layouts])
    return publish("planning", "Bytes through the busiest NIC, over a healthy job's", rows)


if __name__ == "__main__":
    launch(main)
