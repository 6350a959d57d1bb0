"""Pipelining a sync plan into rounds: in round `t`, chunk `t - 2s` takes its phase `s`.

A small replica mostly sends on the way in and mostly receives on the way back, so only such
rounds keep both directions of its links busy. They run on across bucket boundaries. A chunk's
phases are two rounds apart, so that one round's kernels run while the next one's messages travel.

A large piece is sent from its bucket, and its sum is received there: only the terms that a rank
adds up pass through an inbox. A round's small pieces for one peer are packed into one message.

Everything is computed on arrays, as the rounds of a large job have a million pieces.
"""

from __future__ import annotations

from collections.abc import Collection
from enum import IntEnum
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntp_ext.plan.sync import CUT_ALIGNMENT, LAG, TENSOR_ALIGNMENT, Route, SyncPlan, round_up

Rows = NDArray[np.int64]

# A rank's two flat buffers. The first has the wire's type, with the scratch after its buckets.
# Buckets of another type are in the second, and their chunks are cast to a slot in the scratch.
WIRE, STAGED = 0, 1


class Kernel(NamedTuple):
    """Describes a launch of `moves`, (to, from, elements). One that `counts` adds to the norm."""

    moves: Rows
    mode: Literal["copy", "add", "measure"]
    counts: bool = False
    dst: int = WIRE
    src: int = WIRE


class Round(NamedTuple):
    """Lists a round's kernels and its messages, which are (peer, offset, elements).

    They start after the kernels `before`. The kernels `after` wait for the messages of the round
    before, and not for these.
    """

    before: list[Kernel]
    sends: Rows
    receives: Rows
    reductions: Rows  # all-reduced over the hub
    after: list[Kernel]


class Schedule(NamedTuple):
    """Holds a sync's rounds and memory layout. Chunk `i` starts in round `i`, and takes `depth`.

    Attributes:
        places: For each bucket, its buffer and its offset there.
        numel: The size of each buffer.
        ready: For each count of buckets, the rounds that need no more. It is alike on all ranks.
    """

    rounds: list[Round]
    depth: int
    places: list[tuple[int, int]]
    numel: tuple[int, int]
    ready: list[int]
    slots_numel: int
    outbox_numel: int
    inbox_numel: int

    @property
    def scratch_numel(self) -> int:
        return self.slots_numel + self.outbox_numel + self.inbox_numel

    @property
    def numel_read(self) -> int:
        """Count the elements that the kernels read in one sync."""
        total = 0
        for kernel in (k for each in self.rounds for k in (*each.before, *each.after)):
            total += kernel.moves[:, 2].sum()
            if kernel.mode == "add":  # which also reads each destination, once
                starts, _, counts = kernel.moves[np.argsort(kernel.moves[:, 0])].T
                reach = np.maximum.accumulate(starts + counts)
                total += np.minimum(np.diff(reach, prepend=0), counts).sum()
        return int(total)


class _Use(IntEnum):
    SEND = 0
    ADD = 1
    FINISH = 2  # an add that completes a sum, and so can count it towards the norm
    OVERWRITE = 3
    REDUCE = 4
    MEASURE = 5


_Side = IntEnum("_Side", "SENDS RECEIVES REDUCTIONS", start=0)


def schedule_rounds(plan: SyncPlan, staged: Collection[int] = (), pack: bool = False) -> Schedule:
    """Lay a plan out in memory and in time.

    Args:
        staged: The buckets that are not of the wire's type.
        pack: Pack large pieces too, so that a round has only one message for each peer.
    """
    places, numel = [], [0, 0]
    for index, bucket in enumerate(plan.buckets):
        space = STAGED if index in staged else WIRE
        places.append((space, numel[space]))
        numel[space] += round_up(bucket.numel, TENSOR_ALIGNMENT)
    chunks = _Chunks(plan, places, first_slot=numel[WIRE])
    messages = _Messages(chunks, plan.small_numel, pack, first_box=numel[WIRE] + chunks.slots_numel)
    before = [*chunks.kernels_before(), *messages.kernels_before()]
    after = [*messages.kernels_after(), *chunks.kernels_after()]

    def launches(kernels: list[list[Kernel]], now: int) -> list[Kernel]:
        return [each[now] for each in kernels if len(each[now].moves)]

    rounds = [
        Round(launches(before, now), sends, receives, reductions, launches(after, now))
        for now, (sends, receives, reductions) in enumerate(zip(*messages.by_side(), strict=True))
    ]
    scratch = chunks.slots_numel, messages.outbox_numel, messages.inbox_numel
    sizes = numel[WIRE] + sum(scratch), numel[STAGED]
    ready = _ready(plan, staged, len(rounds))
    return Schedule(rounds, chunks.depth, places, sizes, ready, *scratch)


def _ready(plan: SyncPlan, staged: Collection[int], rounds: int) -> list[int]:
    starts = accumulate((len(bucket.chunks) for bucket in plan.buckets[:-1]), initial=0)
    first_uses = [
        start if index in plan.folding or index in staged else start + LAG
        for index, start in enumerate(starts)
    ]
    # The last round makes the caller wait for the sync, so it is never ready during backward.
    return [*accumulate(reversed([*first_uses, rounds - 1]), min)][::-1]


class _Chunks:
    """Says where the chunks' elements are. A position counts through all chunks, end to end."""

    def __init__(self, plan: SyncPlan, places: list[tuple[int, int]], first_slot: int) -> None:
        chunks = [
            (chunk, *place)
            for bucket, place in zip(plan.buckets, places, strict=True)
            for chunk in bucket.chunks
        ]
        self.depth = LAG * (max(len(chunk.route.phases) for chunk, _, _ in chunks) - 1) + 2
        self.count = len(chunks) + self.depth - 1  # of rounds
        slots = [chunk.route.numel for chunk, space, _ in chunks if space == STAGED]
        self.slots_numel = min(len(slots), self.depth) * max(slots, default=0)

        rows_of = cache(_pieces)
        pieces, runs, locations, casts, position, turn = [], [], [], [], 0, 0
        for now, ((moves, route), space, start) in enumerate(chunks):
            pieces.append(np.add(rows_of(route, space == STAGED), (now, 0, 0, position, 0)))
            own = [(position + at, start + offset, count) for at, offset, count in moves]
            runs += own
            if space == STAGED:
                slot = first_slot + turn % self.depth * max(slots)
                casts += [(now, slot + at, start + offset, count) for at, offset, count in moves]
                own, turn = [(position, slot, route.numel)], turn + 1
            locations += own
            position += route.numel
        uses = np.concatenate(pieces)
        measured = uses[:, 1] == _Use.MEASURE
        self.pieces = _locate(uses[~measured], _table(locations, 3))
        self._measured = _locate(uses[measured], _table(runs, 3))
        self._casts = _table(casts, 4)

    def kernels_before(self) -> list[list[Kernel]]:
        moves = _by_round(self._casts[:, 0], self._casts[:, 1:], self.count)
        return [[Kernel(each, "copy", src=STAGED) for each in moves]]

    def kernels_after(self) -> list[list[Kernel]]:
        last = self.depth - 1
        moves = _by_round(self._casts[:, 0] + last, self._casts[:, [2, 1, 3]], self.count)
        kernels = [[Kernel(each, "copy", dst=STAGED) for each in moves]]
        for space in WIRE, STAGED:
            rows = self._measured[self._measured[:, 2] == space]
            moves = _by_round(rows[:, 0] + last, rows[:, [3, 3, 4]], self.count)
            kernels.append([Kernel(each, "measure", True, space, space) for each in moves])
        return kernels


class _Messages:
    """Sorts pieces into messages, and gives a place in a box to those that need one."""

    def __init__(self, chunks: _Chunks, small_numel: int, pack: bool, first_box: int) -> None:
        self._count = chunks.count
        now, use, peer, start, length = _join_reductions(chunks.pieces).T
        side = (use > _Use.SEND).astype(np.int64) + (use == _Use.REDUCE)
        large = (length > small_numel) & ((use == _Use.REDUCE) | (not pack))
        order = np.lexsort((large, peer, side, now))  # stable, so both ends list them alike
        now, use, peer, start, length, side, large = (
            each[order] for each in (now, use, peer, start, length, side, large)
        )
        starts_message = _changes(now, side, peer) | large
        packed = ~(starts_message & np.append(starts_message[1:], True))
        boxed = packed | (use == _Use.ADD) | (use == _Use.FINISH)

        room = np.where(boxed, round_up(length, CUT_ALIGNMENT), 0)
        taken = room.cumsum() - room
        outgoing = side == _Side.SENDS
        offset = taken - np.maximum.accumulate(np.where(_changes(now, outgoing), taken, 0))
        out, in_ = (int((offset + room)[m].max(initial=0)) for m in (outgoing, ~outgoing))
        self.outbox_numel, self.inbox_numel = LAG * out, LAG * in_
        box = first_box + now % LAG * (out + in_) + np.where(outgoing, 0, out) + offset

        firsts = np.flatnonzero(starts_message)
        lengths = np.add.reduceat(np.where(packed, room, length), firsts) if len(firsts) else firsts
        self._messages = np.array([peer[firsts], np.where(boxed, box, start)[firsts], lengths]).T
        self._when, self._side = now[firsts], side[firsts]
        self._now, self._use = now[boxed], use[boxed]
        self._moves = np.array([start, box, length]).T[boxed]

    def by_side(self) -> list[list[Rows]]:
        masks = (self._side == side for side in _Side)
        return [_by_round(self._when[m], self._messages[m], self._count) for m in masks]

    def kernels_before(self) -> list[list[Kernel]]:
        moves = self._moves_of([_Use.SEND, _Use.REDUCE], delay=0)
        return [[Kernel(each[:, [1, 0, 2]], "copy") for each in moves]]

    def kernels_after(self) -> list[list[Kernel]]:
        """List the kernels that empty the inbox. Sums go in the order of the senders' ranks."""
        return [
            [Kernel(each, "add") for each in self._moves_of([_Use.ADD])],
            [Kernel(each, "add", counts=True) for each in self._moves_of([_Use.FINISH])],
            [Kernel(each, "copy") for each in self._moves_of([_Use.OVERWRITE, _Use.REDUCE])],
        ]

    def _moves_of(self, uses: list[_Use], delay: int = 1) -> list[Rows]:
        chosen = np.isin(self._use, uses)
        return _by_round(self._now[chosen] + delay, self._moves[chosen], self._count)


def _pieces(route: Route, is_staged: bool) -> Rows:
    """List a route as rows of (round, use, peer, position, elements).

    What is measured has its buffer in place of a peer.
    """
    # The norm is of the gradient as it is stored, so a sum in a slot does not count.
    fused = not is_staged and any(phase.finishes for phase in route.phases)
    rows = [(0, _Use.MEASURE, int(is_staged), *owned) for owned in ([] if fused else route.owned)]
    for index, phase in enumerate(route.phases):
        adding = _Use.FINISH if fused and phase.finishes else _Use.ADD
        now, use = LAG * index, adding if phase.adds else _Use.OVERWRITE
        rows += [(now, _Use.SEND, *transfer) for transfer in phase.sends]
        rows += [(now, use, *transfer) for transfer in phase.receives]
        rows += [(now, _Use.REDUCE, 0, 0, phase.all_reduce)] if phase.all_reduce else []
    return _table(rows, 5)


def _locate(pieces: Rows, runs: Rows) -> Rows:
    """Cut pieces where the runs (position, offset, elements) end, and give them those offsets."""
    first = np.searchsorted(runs[:, 0], pieces[:, 3], "right") - 1
    counts = np.searchsorted(runs[:, 0], pieces[:, 3] + pieces[:, 4]) - first
    pieces = pieces.repeat(counts, axis=0)
    position, offset, length = runs[
        np.arange(len(pieces)) - (counts.cumsum() - counts - first).repeat(counts)
    ].T
    start = np.maximum(pieces[:, 3], position)
    pieces[:, 4] = np.minimum(pieces[:, 3] + pieces[:, 4], position + length) - start
    pieces[:, 3] = offset + start - position
    return pieces


def _join_reductions(pieces: Rows) -> Rows:
    """Join neighbouring tensors, which have the same offsets on all ranks of a hub."""
    reduces = pieces[:, 1] == _Use.REDUCE
    rows = pieces[reduces]
    if not len(rows):
        return pieces
    now, _, _, offset, length = rows.T
    firsts = np.flatnonzero(_changes(now, offset - (length.cumsum() - length)))
    joined = np.column_stack([rows[firsts, :4], np.add.reduceat(length, firsts)])
    return np.concatenate([pieces[~reduces], joined])


def _changes(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Mark the first row, and each that differs from the one before it."""
    marks = np.ones(len(columns[0]), bool)
    marks[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return marks


def _by_round(now: Rows, rows: Rows, count: int) -> list[Rows]:
    """Split `rows`, which are in the order of their rounds `now`."""
    edges = np.searchsorted(now, np.arange(count + 1)).tolist()
    return [rows[start:stop] for start, stop in pairwise(edges)]


def _table(rows: Collection[tuple[int, ...]], width: int) -> Rows:
    return np.array(rows, np.int64).reshape(-1, width)
