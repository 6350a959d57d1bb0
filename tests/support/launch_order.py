"""A model of when a GPU would run what the stand-in NCCL logged in a backward pass.

A kernel of NCCL starts once the one issued before it has started, its stream is free, and the
work that the main stream had before it is done. It ends when its peers have started too and its
bytes have passed the NIC. Launches, the sync's own kernels and NVLink messages take no time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from stand_in import HostNccl

import ntp_ext
from ntp_ext.layers.sharded import shards_of

COLLECTIVES = 0.15  # their share of a backward pass


def log_backward(job, path, model, reshard, paced=True):
    """Log a rank's second backward pass and sync, with a note of each weight's arithmetic."""
    nccl, scheduler = HostNccl(path), ntp_ext.ReshardScheduler(model, job, **reshard)
    embedding = model.get_input_embeddings().weight
    hooks = [
        weight.register_hook(lambda _, n=spec.numel: nccl.note("compute", amount=n))
        for _, weight, spec in shards_of(model, job)
        if weight is not embedding
    ]
    tokens = torch.zeros(1, max(job.layout.degrees), dtype=torch.int64)
    for _ in range(2):
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        tp = {entry["comm"] for entry in nccl.take_log()[-1:] if job.degree > 1}
        if not paced:
            scheduler._pacer._burst = 0
        loss.backward()
        nccl.note("finish")
        norm = scheduler.finish(figures=lambda: nccl.note("commit") or ()).grad_norm
        log = nccl.take_log()
    assert 0 < norm < float("inf"), "the gradient is not finite"
    scheduler.close()
    for hook in hooks:
        hook.remove()
    log = log[: log.index({"op": "commit"})]
    return [entry | {"op": "tp"} if entry.get("comm") in tp else entry for entry in log]


def hidden_share(logs, layout, backward=2.0):
    """Give the sync's time that is hidden, and all of it, if backward takes so many times that."""
    whole = replay(logs, layout, 0)
    return whole - (replay(logs, layout, backward * whole) - backward * whole), whole


@dataclass(eq=False)
class _Kernel:
    duration: float
    peers: list = field(default_factory=list)
    start: float | None = None


def replay(logs, layout, backward):
    """Give the time until all ranks are done, in bytes through a NIC."""
    kernels = _match(logs, layout, backward)
    running = {
        rank: _run(log, kernels[rank], backward * (1 - COLLECTIVES))
        for rank, log in enumerate(logs)
    }
    end, started = 0, -1
    while running:
        before, started = started, sum(k.start is not None for own in kernels for k in own.values())
        assert started > before, "the ranks wait for each other for ever"
        for rank, steps in list(running.items()):
            try:
                next(steps)
            except StopIteration as done:
                end = max(end, done.value)
                del running[rank]
    return end


def _run(log, kernels, seconds):
    """Yield whenever a peer has yet to start."""
    rate = seconds / sum(entry.get("amount", 0) for entry in log)
    main, last_start, on_stream = 0, 0, {}

    def end_of(kernel):
        while any(peer.start is None for peer in kernel.peers):
            yield
        return max(
            max(kernel.start, peer.start) + max(kernel.duration, peer.duration)
            for peer in (kernel, *kernel.peers)
        )

    for index, entry in enumerate(log):
        main += rate * entry.get("amount", 0)
        if kernel := kernels.get(index):
            earlier = on_stream.get(entry["op"])
            free = (yield from end_of(earlier)) if earlier else 0
            kernel.start = last_start = max(main, last_start, free)
            on_stream[entry["op"]] = kernel
            if entry["op"] == "tp":
                main = yield from end_of(kernel)
    for kernel in on_stream.values():
        main = max(main, (yield from end_of(kernel)))
    return main


def _match(logs, layout, backward):
    """Make each rank's kernels, by their place in its log, and tell each whom it waits for."""
    kernels, meetings, replicas = [{} for _ in logs], defaultdict(list), len(layout.degrees)
    for rank, log in enumerate(logs):
        (replica, shard), turns = layout.locate(rank), Counter()
        collectives, domain = sum(entry["op"] == "tp" for entry in log), layout.ranks(replica)
        for index, entry in enumerate(log):
            if entry["op"] == "tp":
                duration, links = backward * COLLECTIVES / collectives, [("tp", replica)]
            elif entry["op"] == "collective":  # of equal degrees, so over all replicas
                duration, links = entry["bytes"] * 2 * (1 - 1 / replicas), [("hub", shard)]
            elif entry["op"] == "exchange":
                sides = entry["sends"], entry["receives"]
                duration = max(sum(n for peer, n in s if peer not in domain) for s in sides)
                links = [(rank, p) for p, _ in sides[0]] + [(p, rank) for p, _ in sides[1]]
            else:
                continue
            kernels[rank][index] = _Kernel(duration)
            for link in links:
                turns[link] += 1
                meetings[link, turns[link]].append(kernels[rank][index])
    for members in meetings.values():
        for kernel in members:
            kernel.peers += members
    return kernels
