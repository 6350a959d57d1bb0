"""Running a migration plan, in a way that a second death cannot spoil."""

from __future__ import annotations

import torch
from torch import Tensor

from ntp_ext.comm import Backend, Member
from ntp_ext.plan.migration import Holding, Migration, Place
from ntp_ext.state.training import TrainingState


def migrate(
    state: TrainingState,
    plan: Migration,
    target: Place | None,
    member: Member,
    backend: Backend,
    bucket_bytes: int,
) -> None:
    """For each bucket: receive into scratch, agree, and only then repack.

    Either all movers repack a bucket or none does, so `state.holding` is always true, and no
    element is given up before its next holder has it.
    """
    me, crew = member.worker, plan.crew
    if me not in crew:
        return
    assembly, rank_of = member.among(crew, "crew"), {w: rank for rank, w in enumerate(crew)}
    group = assembly.connect(range(len(crew)), backend)
    entries, moves = state.entries(), me in plan.movers
    widths = [state.tensor(entry).element_size() for entry in entries]

    def run(bucket: range) -> None:
        sends, receives = [], []
        arrivals: dict[int, list[tuple[int, Tensor]]] = {index: [] for index in bucket}
        for index in bucket:
            held = state.tensor(entries[index]).view(-1)
            for receiver, share in plan.fetches[index].items():
                for source, to, offset, numel in share:
                    if source == me != receiver:
                        sends.append((rank_of[receiver], held[offset : offset + numel]))
                    elif receiver == me != source:
                        arrivals[index].append((to, held.new_empty(numel)))
                        receives.append((rank_of[source], arrivals[index][-1][1]))
        group.exchange(sends, receives)
        member.epoch.wait(backend.device)
        sends.clear()  # these would keep a reallocated entry's old memory alive
        assembly.barrier("migration")  # a donor that aborted has sent garbage, and stays away
        if target and moves:
            for index in bucket:
                if me in plan.fetches[index]:
                    kept = [fetch[1:] for fetch in plan.fetches[index][me] if fetch.source == me]
                    flat = state.recut(entries[index], target, kept)
                    for to, piece in arrivals[index]:
                        flat[to : to + len(piece)] = piece
            state.holding = state.holding.moved(target, bucket.stop)

    for bucket in plan.buckets(widths, bucket_bytes):
        run(bucket)
    if target:
        state.holding = Holding.of(target)
    assembly.disconnect([group], "the end of a migration")
    torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache
