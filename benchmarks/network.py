"""The sync over rate-limited NICs: beside the paper's scheme, and hidden behind a backward pass.

It needs iproute2 and user namespaces. The rate is low, so that the links are the limit and not the
cores. Barriers go over loopback.
"""

import time
from contextlib import nullcontext
from copy import copy
from functools import partial
from statistics import median
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from fabric import bytes_sent, fabric, inside, isolate
from gradient import Gradient
from harness import MIB, Count, Row, in_turns, launch, publish
from oracle import tiny_model
from ranks import Ranks
from rival_paper import PaperSync

import ntp_ext
from ntp_ext.comm.gloo import stop_preempting
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Grouping, Layout

SIZE, BUCKETS = 27 * MIB, 16  # which every degree here divides twice, as the rival needs
LAYERS = 16  # of the Llama whose backward pass is real
CASES = {  # the layout, and its cohorts if they are not the planner's
    "4,4,3": ([4, 4, 3], None),
    "4,4,4,3": ([4, 4, 4, 3], None),
    "eight of 2 and a 1": ([2] * 8 + [1], (tuple(range(8)), (8,))),
}


def measure(
    job: ntp_ext.Job, name: str, namespaces: list[str], file: str, size: int, rounds: int
) -> list[Row]:
    namespace, cohorts, linked = namespaces[job.rank], CASES[name][1], copy(job)
    grouping = cohorts and Grouping(job.layout, cohorts)
    with inside(namespace):
        linked.world = job.connect(range(job.layout.world_size))
        ours = Gradient(linked, size, BUCKETS, grouping)
        store = torch.distributed.FileStore(file, -1)
        stop_preempting()  # so that the rival's gloo runs as ours does
        paper = PaperSync(store, job.layout, job.rank, size, BUCKETS)
    paper.check()
    job.confirm(job.world)
    before = bytes_sent(namespace)
    ours.check_sync()
    job.confirm(job.world)
    counts = [bytes_sent(namespace) - before, ours.scheduler.network_bytes]
    counted, planned = job.world.all_reduce(torch.tensor(counts).double(), "max").div(MIB).tolist()

    own, rival = in_turns([ours.sync, paper.sync], rounds, job)
    ours.check_sync()
    paper.check()
    backward = 2 * median(own)
    steps = [partial(ours.step, backward, overlap) for overlap in (True, False)]
    on, off = in_turns(steps, max(rounds // 2, 1), job)
    ours.check_step()
    ours.scheduler.close()
    hidden, exposed = np.subtract(off, on).tolist(), np.subtract(off, backward).tolist()
    done, saved, whole = behind_a_llama(job, linked, size, grouping, backward, rounds)
    return [
        Row(f"{name}: time, beside the paper's", own, rival, at_most=0.85),
        Row(f"{name}: busiest NIC, beside the plan", [counted], [planned], "MiB", at_most=1.05),
        Row(f"{name}: hidden behind a sleep", hidden, exposed, at_least=0.8),
        Row(f"{name}: done when a real backward ends", done, whole),
        Row(f"{name}: less what that backward loses", saved, whole),
    ]


def behind_a_llama(
    job: ntp_ext.Job,
    linked: ntp_ext.Job,
    size: int,
    grouping: Grouping | None,
    backward: float,
    rounds: int,
) -> tuple[list[float], list[float], list[float]]:
    """Return the time of a sync that falls within backward, the time saved, and the whole time.

    The first two differ, as gloo takes from the cores that backward needs.
    """
    hidden = 24 * max(round((size / 4 / LAYERS / 12) ** 0.5 / 24), 1)  # 12 heads of even width
    shape = {"hidden": hidden, "ffn": hidden * 8 // 3, "q": 12, "kv": 12, "dim": hidden // 12}
    model = ntp_ext.parallelize(tiny_model(**shape, vocab=256, layers=LAYERS), linked)
    options = {"bucket_bytes": size // BUCKETS // max(job.layout.degrees), "grouping": grouping}
    scheduler = ntp_ext.ReshardScheduler(model, linked, **options)

    def step(length: int, overlap: bool) -> tuple[float, float, float]:
        """Return the seconds of backward and until the sync ends, and the gradient's norm."""
        tokens = torch.arange(length * job.degree).view(job.degree, -1) % 256
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        job.confirm(job.world)
        began = time.perf_counter()
        with nullcontext() if overlap else scheduler.no_sync():
            loss.backward()
        if not overlap:  # or a quick replica's sync would start beside a slow one's backward
            job.confirm(job.world)
        middle = time.perf_counter()
        norm = scheduler.finish().grad_norm
        times = torch.tensor([middle - began, time.perf_counter() - began])
        return *job.world.all_reduce(times, "max").tolist(), norm

    step(8, overlap=True)
    length = 8
    while step(length, overlap=False)[0] < 0.8 * backward:
        length += length // 2
    done, saved, whole = [], [], []
    for _ in range(max(rounds // 2, 1)):
        (alone, off, expected), (beside, on, norm) = step(length, False), step(length, True)
        assert 0 < norm == expected, "the overlap changed the gradient"
        done.append(off - alone - (on - beside))
        saved.append(off - on)
        whole.append(off - alone)
    return done, saved, whole


def rows_for(name: str, megabits: int, size: int, rounds: int) -> list[Row]:
    layout = Layout.of(CASES[name][0])
    with fabric(layout, megabits) as namespaces, NamedTemporaryFile() as file:
        return Ranks()(layout.degrees, measure, name, namespaces, file.name, size, rounds)[0]


def main(megabits: Count = 80, *, cases: Count = 3, rounds: Count = 7, shrink: Count = 1) -> bool:
    isolate()
    size = SIZE // shrink
    with fork_server(["torch", "oracle"]):
        rows = [r for name in [*CASES][:cases] for r in rows_for(name, megabits, size, rounds)]
    return publish("network", f"The sync of {size / MIB:g} MiB over {megabits} Mbit/s NICs", rows)


if __name__ == "__main__":
    launch(main)
