"""Running a migration plan, in a way that a second death cannot spoil."""

from __future__ import annotations

import torch
from torch import Tensor

from ntp_ext.comm import Backend, Member
from ntp_ext.plan import Slot
from ntp_ext.plan.migration import Holding, Migration
from ntp_ext.state.tensors import Entry, ShardedTensors

NAMED_GAPS = 3


def describe_loss(plan: Migration, entries: list[Entry]) -> str:
    gaps = [f"{entries[i].spec.describe(gap)} of {entries[i].key}" for i, gap in plan.lost]
    more = f" and {len(gaps) - NAMED_GAPS} more" if len(gaps) > NAMED_GAPS else ""
    return f"no worker holds {', '.join(gaps[:NAMED_GAPS])}{more}"


def make_room(tensors: ShardedTensors, plan: Migration, target: Slot, me: int, room: int) -> None:
    """Free the layers that go and that nobody fetches from here, if new ones need their room.

    Otherwise they stay until their turn, as a second death may leave them the last copy.
    """
    slots = [target, *(slot for _, slot in tensors.holding.runs if slot)]
    both = tuple(chunk for slot in slots for chunk in slot.chunks or ())
    # A sharded optimizer has few copies to spare, and has just freed all its weights.
    if tensors.masters or not target.chunks or me not in plan.movers:
        return
    if tensors.bytes_at(target.degree, both) <= room:
        return
    entries = tensors.entries()
    kept = {layer for chunk in target.chunks for layer in range(*chunk)}
    for entry, shares in zip(entries, plan.fetches, strict=True):
        if any(fetch.source == me for share in shares.values() for fetch in share):
            kept.update(entry.spec.layers)
    tensors.holding = tensors.holding.within(kept)
    for index, entry in enumerate(entries):
        if (slot := tensors.holding.slot(index)) and not entry.spec.is_in(slot.chunks):
            tensors.recut(entry, slot)


def migrate(
    tensors: ShardedTensors,
    plan: Migration,
    target: Slot | None,
    member: Member,
    backend: Backend,
    bucket_bytes: int,
) -> None:
    """Move the state bucket by bucket: receive into scratch, agree, and only then repack.

    Either all movers repack a bucket or none does, so `tensors.holding` is always true, and no
    element is given up before its next holder has it.
    """
    me, workers = member.worker, plan.participants
    if me not in workers:
        tensors.holding = Holding.of(target) if target else tensors.holding
        return
    control, rank_of = (
        member.group_of(workers, "migration"),
        {w: rank for rank, w in enumerate(workers)},
    )
    group = member.epoch.connect(control.part(range(len(workers))), backend)
    entries, moves = tensors.entries(), me in plan.movers
    widths = [tensors.dtype(entry).itemsize for entry in entries]

    def run(bucket: range) -> None:
        sends, receives = [], []
        arrivals: dict[int, list[tuple[int, Tensor]]] = {index: [] for index in bucket}
        for index in bucket:
            held = tensors.tensor(entries[index]).view(-1)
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
        control.barrier("migration")  # a donor that aborted has sent garbage, and stays away
        if target and moves:
            for index in bucket:
                if me in plan.fetches[index]:
                    kept = [fetch[1:] for fetch in plan.fetches[index][me] if fetch.source == me]
                    flat = tensors.recut(entries[index], target, kept)
                    for to, piece in arrivals[index]:
                        flat[to : to + len(piece)] = piece
            tensors.holding = tensors.holding.moved(target, bucket.stop)

    for bucket in plan.buckets(widths, bucket_bytes):
        run(bucket)
    if target:
        tensors.holding = Holding.of(target)
    member.epoch.disconnect([group], control, "the end of a migration")
    torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache
