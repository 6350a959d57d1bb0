"""The sync with one rank lost, on loopback, beside a plain all-reduce at the healthy layout.

A size is that of a replica's whole gradient. Both run in the same processes, of which one sits out
our turn. Ours also takes the gradient's norm.
"""

from copy import copy

import torch
from gradient import Gradient, Messages
from harness import MIB, Count, Degrees, Row, in_turns, launch, publish
from ranks import Ranks

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Layout
from ntp_ext.reshard.scheduler import BUCKET_BYTES

LAYOUTS = "4,3", "8,7", "4,4,3"
SIZES = 4 << 10, 64 << 10, MIB, 16 * MIB, 64 * MIB, 256 * MIB


def measure(job: ntp_ext.Job, layout: Layout, sizes: list[int], rounds: int) -> list[Row]:
    replicas = len(layout.degrees)
    healthy = job.connect([job.layout.ranks(replica)[job.shard] for replica in range(replicas)])
    degraded = copy(job) if job.rank < layout.world_size else None
    if degraded:
        degraded.take_place(job.member.group_of(list(range(layout.world_size)), "degraded"), layout)

    def compare(size: int) -> list[Row]:
        shard = torch.empty(size // 4 // job.degree, device=job.device)
        gradient = degraded and Gradient(degraded, size, buckets=1)
        messages = gradient and Messages(gradient)

        def rival() -> None:
            for bucket in shard.split(BUCKET_BYTES // 4):
                healthy.all_reduce(bucket)

        def check() -> None:
            shard.fill_(job.replica + 1)
            rival()
            assert (shard == sum(range(replicas + 1))).all(), "the all-reduce gave a wrong sum"
            if gradient and messages:
                gradient.check_sync()
                messages.check()

        check()
        ours = [gradient.sync, messages.send] if gradient and messages else [lambda: None] * 2
        repeats = min(max(32 * MIB // size, 1), 20)
        whole, bare, theirs = in_turns([*ours, rival], rounds, job, repeats)
        check()
        if gradient:
            gradient.scheduler.close()
        name = f"{layout}: " + (f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB")
        target = 1.25 if size >= 16 * MIB else 1.5
        return [Row(name, whole, theirs, at_most=target), Row("messages alone", bare, theirs)]

    return [row for size in sizes for row in compare(size)]


def rows_for(tp: str, sizes: list[int], rounds: int) -> list[Row]:
    layout = Layout.of(tp)
    healthy = [max(layout.degrees)] * len(layout.degrees)
    return Ranks("auto")(healthy, measure, layout, sizes, rounds, timeout=300)[0]


def main(*layouts: Degrees, most_mib: Count = 256, rounds: Count = 11) -> bool:
    sizes = [size for size in SIZES if size <= most_mib * MIB]
    with fork_server(["torch", "ntp_ext.train"]):
        rows = [row for tp in layouts or LAYOUTS for row in rows_for(tp, sizes, rounds)]
    return publish("latency", "Time of the sync, beside an all-reduce at the healthy layout", rows)


if __name__ == "__main__":
    launch(main)
