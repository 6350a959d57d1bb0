"""Bringing each matrix whole to one rank, and its result back to all that hold any of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ntp_ext.plan.intervals import offers_of
from ntp_ext.plan.keepers import speakers, spoken_by
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Slot
from ntp_ext.plan.tensor import TensorSpec


class Message(NamedTuple):
    """Names a piece of a matrix's buffer, and the rank at its other end, which may be this one."""

    matrix: int
    peer: int
    offset: int
    numel: int


@dataclass
class Wave:
    """Lists a rank's messages while every rank works on at most one matrix, its `own`.

    Attributes:
        gives, gets: From its shards before the work, and into them after.
        collects, returns: Into the whole matrix before the work, and from it after.
    """

    own: int | None = None
    gives: list[Message] = field(default_factory=list)
    collects: list[Message] = field(default_factory=list)
    returns: list[Message] = field(default_factory=list)
    gets: list[Message] = field(default_factory=list)


def plan_waves(
    specs: Sequence[TensorSpec], layout: Layout, groups: Sequence[Slot], rank: int
) -> list[Wave]:
    """Give each matrix, the dearest first, to the least busy rank of a group that holds it."""
    own_group, shard = layout.locate(rank)
    slot, waves = groups[own_group]._replace(shard=shard), defaultdict[int, Wave](Wave)
    work, turns = [0] * layout.world_size, [0] * layout.world_size
    for matrix in sorted(range(len(specs)), key=lambda index: -_cost(specs[index])):
        spec = specs[matrix]
        holders = [group for group, each in enumerate(groups) if spec.is_in(each.chunks)]
        # Shard by shard, so that a few matrices go to different groups.
        ranks = (pair for group in holders for pair in enumerate(layout.ranks(group)))
        _, worker = min(ranks, key=lambda pair: (work[pair[1]], pair[0]))
        wave = waves[turns[worker]]
        work[worker] += _cost(spec)
        turns[worker] += 1

        givers = speakers(spec, groups, holders.index(layout.locate(worker)[0]))
        for _, offset, numel in (
            spoken_by(spec, slot, givers[own_group]) if own_group in givers else ()
        ):
            wave.gives.append(Message(matrix, worker, offset, numel))
        for _, held, offset in offers_of(None, spec.intervals(*slot)):
            wave.gets.append(Message(matrix, worker, offset, len(held)))
        if worker != rank:
            continue
        wave.own = matrix
        for group in holders:
            for index, peer in enumerate(layout.ranks(group)):
                theirs = groups[group]._replace(shard=index)
                for start, _, numel in (
                    spoken_by(spec, theirs, givers[group]) if group in givers else ()
                ):
                    wave.collects.append(Message(matrix, peer, start, numel))
                for held in spec.intervals(*theirs):
                    wave.returns.append(Message(matrix, peer, held.start, len(held)))
    return [waves[turn] for turn in sorted(waves)]


def _cost(spec: TensorSpec) -> int:
    return spec.numel * min(spec.shape) + 1
