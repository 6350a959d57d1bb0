"""Pipelining a sync plan: in round `t`, chunk `t - s` takes its stage `s`.

A small replica mostly sends on the way in and mostly receives on the way back, so only such
rounds keep both directions of its links busy. They run on across bucket boundaries.

A round has one message to and from each peer. That keeps messages large, and NCCL 2.28 can hang
on a large group with several messages for one peer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntp_ext.plan.sync import CUT_ALIGNMENT, Stage, SyncPlan, Transfer

Rows = NDArray[np.int64]  # arrays, as the rounds of a large job have a million pieces


@dataclass(frozen=True, eq=False)  # by identity: rounds that are alike are one object
class Round:
    """`sends` lie in an outbox and `receives` in an inbox. Rows are (to, from, elements)."""

    gather: Rows  # slots to outbox
    sends: list[Transfer]
    receives: list[Transfer]
    add: Rows  # inbox to slots
    overwrite: Rows  # inbox to slots
    all_reduce: slice | None  # of the slots, over the hub


class Schedule(NamedTuple):
    """Chunk `i` is packed at `slots[i]` before round `i`, and takes `depth` rounds."""

    rounds: list[Round]
    depth: int
    slots: list[int]
    slots_numel: int
    outbox_numel: int
    inbox_numel: int


def schedule_rounds(plan: SyncPlan) -> Schedule:
    routes = plan.routes
    depth, slot_numel = len(routes[0].stages), max(route.numel for route in routes)
    slots = [index % depth * slot_numel for index in range(len(routes))]
    pieces = {
        stage: (_rows(stage.sends, 0), _rows(stage.receives, stage.adds))
        for stage in {stage for route in routes for stage in route.stages}
    }
    merged: dict[object, Round] = {}
    rounds = []
    names = [id(route) for route in routes]
    for now in range(len(routes) + depth - 1):
        chunks = range(max(now - depth + 1, 0), min(now + 1, len(routes)))
        key = now - chunks.start, now % depth, *names[chunks.start : chunks.stop]
        if key not in merged:
            merged[key] = _merge([(routes[i].stages[now - i], slots[i]) for i in chunks], pieces)
        rounds.append(merged[key])
    return Schedule(
        rounds=rounds,
        depth=depth,
        slots=slots,
        slots_numel=max(slots) + slot_numel,
        outbox_numel=max(sum(n for _, _, n in each.sends) for each in merged.values()),
        inbox_numel=max(sum(n for _, _, n in each.receives) for each in merged.values()),
    )


def _rows(transfers: Sequence[Transfer], adds: int) -> Rows:
    """A row of (peer, offset, elements, adds) for each."""
    return np.array([(*transfer, adds) for transfer in transfers], np.int64).reshape(-1, 4)


def _merge(stages: Sequence[tuple[Stage, int]], pieces: dict[Stage, tuple[Rows, Rows]]) -> Round:
    (sends, sent), (receives, received) = (
        _lay_out(np.concatenate([pieces[s][side] + (0, slot, 0, 0) for s, slot in stages]))
        for side in (0, 1)
    )
    adds = received[:, 3] == 1
    return Round(
        gather=sent[:, [1, 0, 2]],
        sends=sends,
        receives=receives,
        add=received[adds, :3],
        overwrite=received[~adds, :3],
        all_reduce=next((slice(at, at + s.all_reduce) for s, at in stages if s.all_reduce), None),
    )


def _lay_out(pieces: Rows) -> tuple[list[Transfer], Rows]:
    """One message per peer, and for each piece (offset, place in the box, elements, adds).

    Peers in order of rank fix the order of sums.
    """
    peers, offsets, counts, adds = pieces.take(np.argsort(pieces[:, 0], kind="stable"), axis=0).T
    room = (counts + CUT_ALIGNMENT - 1) // CUT_ALIGNMENT * CUT_ALIGNMENT
    places = room.cumsum() - room
    names, firsts = np.unique(peers, return_index=True)
    lengths = np.add.reduceat(room, firsts)
    messages = zip(names.tolist(), places[firsts].tolist(), lengths.tolist(), strict=True)
    return list(messages), np.array([offsets, places, counts, adds]).T
