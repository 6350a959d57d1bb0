"""Which groups are the stages of which replica, after some have shrunk, gone or come."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.stages import Chain


class Group(NamedTuple):
    """Describes a group that can train.

    Attributes:
        id: Its index at launch.
        replica_id, chunks, before: Its replica, layers and degree so far, unless it was idle.
        room: The bytes that a rank's state may take, if that is limited.
    """

    id: int
    degree: int
    replica_id: int | None = None
    chunks: Chunks = ()
    before: int = 0
    room: int | None = None


Row = list[Group]


def arrange(
    groups: Sequence[Group], launched: Layout, chain: Chain, may_recut: bool = True
) -> dict[int, Row]:
    """Give each replica's stages with their layers, by the replica's id. Other groups idle.

    No replica has more stages than at launch, or with `may_recut` off, fewer.
    """
    return _Arranger(groups, launched, chain, may_recut).run()


class _Arranger:
    def __init__(
        self, groups: Sequence[Group], launched: Layout, chain: Chain, may_recut: bool
    ) -> None:
        self._launched, self._chain, self._may_recut = launched, chain, may_recut
        self._full = max(launched.degrees)
        self._rows: dict[int, Row] = {id: [] for id in range(len(launched.stages))}
        self._idle: list[Group] = []
        for group in groups:
            (self._idle if group.replica_id is None else self._rows[group.replica_id]).append(group)

    def run(self) -> dict[int, Row]:
        self._gather()
        broken = {id: row for id, row in self._rows.items() if not self._settle(id, row)}
        for id, row in broken.items():
            self._rows[id] = []
            self._idle += row
        # Those with the most groups left need the fewest weights to move.
        for id in sorted(broken, key=lambda id: -len(broken[id])):
            self._fill(id)
        for id in sorted(self._rows, key=self._health):
            self._fill(id)
        self._replace_damaged()
        self._rows = {id: cut for id, row in self._rows.items() if (cut := self._settle(id, row))}
        self._gather()
        return self._rows

    def _gather(self) -> None:
        """Swap groups that hold the same layers, so that the worst go to the worst replicas."""
        peers = defaultdict(list)
        for id in sorted(self._rows, key=self._health):
            for index, group in enumerate(self._rows[id]):
                if group.chunks != ((0, self._chain.layers),):  # or it is a replica by itself
                    peers[group.chunks].append((self._rows[id], index))
        for places in peers.values():
            wanted = sorted(row[index].degree for row, index in places)
            wrong = [p for p, d in zip(places, wanted, strict=True) if p[0][p[1]].degree != d]
            movers = sorted((row[index] for row, index in wrong), key=lambda group: group.degree)
            for (row, index), group in zip(wrong, movers, strict=True):
                row[index] = group

    def _health(self, id: int) -> tuple[int, list[int]]:
        row = self._rows[id]
        return len(row) - self._launched.stages[id], sorted(group.degree for group in row)

    def _fill(self, id: int) -> None:
        """Give a replica as many idle groups as it lacks, or as many as let its layers fit."""
        row, taken = self._rows[id], list[Group]()

        def preference(group: Group) -> tuple[int, bool, bool, bool]:
            is_held = any(group.chunks == each.chunks for each in row + taken)
            return -group.degree, is_held, group.replica_id != id, not group.chunks

        for _ in range(min(self._launched.stages[id] - len(row), len(self._idle))):
            taken.append(min((each for each in self._idle if each not in taken), key=preference))
        while taken and not self._settle(id, row + taken):
            taken.pop()
        row += taken
        self._idle = [group for group in self._idle if group not in taken]

    def _replace_damaged(self) -> None:
        """Let each idle group take over from the smallest that trains, if it is larger."""
        for group in sorted(self._idle, key=lambda group: -group.degree):
            stages = ((each, id) for id, row in self._rows.items() for each in row)
            worst, id = min(stages, key=lambda pair: pair[0].degree, default=(group, 0))
            if worst.degree >= group.degree:
                return
            heir = group._replace(chunks=worst.chunks, before=worst.before)
            row = [heir if each == worst else each for each in self._rows[id]]
            if self._settle(id, row):
                self._rows[id] = row

    def _settle(self, id: int, row: Row) -> Row | None:
        """Put a replica's groups in order and give them their layers, if those fit."""
        if not row or (len(row) < self._launched.stages[id] and not self._may_recut):
            return None
        chain, row = self._chain, sorted(row, key=self._first_layer)
        held = [group.chunks for group in row]
        can_stay = chain.is_covered_by(held) and all(map(self._still_fits, row))
        # Healthy replicas keep one cut, or their groups could not change places.
        has_grown = any(group.degree > group.before for group in row)
        if can_stay and (not has_grown or held == chain.cut([self._full] * len(row))):
            return row
        # A stage that moves to the front holds more activations, so the least room counts for all.
        room = min((group.room for group in row if group.room is not None), default=None)
        if not (cut := chain.cut([group.degree for group in row], room)):
            return row if can_stay else None
        return [group._replace(chunks=chunks) for group, chunks in zip(row, cut, strict=True)]

    def _still_fits(self, group: Group) -> bool:
        """Tell whether a group can keep its layers. What is known to work is not put in doubt."""
        if group.room is None or group.degree >= group.before:
            return True
        return self._chain.need(group.degree, group.chunks) <= group.room

    def _first_layer(self, group: Group) -> float:
        """Give where a group's layers begin, or for one that has none, about where they did."""
        if group.chunks:
            return group.chunks[0][0]
        replica, stage = self._launched.position(group.id)
        chunks = self._launched.stages[replica] * self._chain.interleave
        return stage * self._chain.layers / chunks
