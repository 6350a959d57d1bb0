"""Dealing a tensor's elements out to the parts of a sharded optimizer, alike at every degree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ntp_ext.plan.intervals import Move, offers_of
from ntp_ext.plan.place import Parts

LEAST_WIDTH = 64  # elements, and every width is a multiple of it
PERIODS = 4  # in a shard at launch: more even out a smaller degree, and fewer make larger messages
STRIPES = 64  # in such a shard, beyond which it has fewer periods, as each takes time to plan


@dataclass(frozen=True)
class Stripes:
    """Cuts a flattened tensor into stripes of `width` elements, which go to its `parts` in turn.

    So every shard has about the same share of each part. The *striped order* lists the elements
    part by part, and what a shard has of one part is then a single interval.

    Args:
        first: The part that gets the first stripe. Tensors take turns, so small ones even out.
    """

    numel: int
    width: int
    parts: int
    first: int = 0

    @classmethod
    def of(cls, numel: int, parts: int, degree: int, turn: int) -> Stripes:
        periods = min(max(STRIPES // parts, 1), PERIODS)
        widths = -(-numel // (parts * degree * periods * LEAST_WIDTH))
        return cls(numel, widths * LEAST_WIDTH, parts, turn % parts)

    def intervals(self, shard: Sequence[range], parts: Parts | None) -> list[range]:
        """Give a shard's elements of some parts, or of all, as intervals of the striped order."""
        return [
            range(self._position(turn, each.start), self._position(turn, each.stop))
            for turn in self._turns(parts)
            for each in shard
        ]

    def moves(self, shard: Sequence[range], parts: Parts | None) -> list[Move]:
        """List the moves from a flattened shard to a buffer of those `intervals`."""
        moves, to, period = [], 0, self.width * self.parts
        for turn in self._turns(parts):
            for _, each, offset in offers_of(None, shard):
                for edge in range(each.start // period * period, each.stop, period):
                    start = max(edge + turn * self.width, each.start)
                    if (numel := min(edge + (turn + 1) * self.width, each.stop) - start) > 0:
                        moves.append((to, offset + start - each.start, numel))
                        to += numel
        return moves

    def runs(self, interval: range) -> Iterator[tuple[int, int]]:
        """List an interval of the tensor, in order, as (part, length)."""
        position = interval.start
        while position < interval.stop:
            stripe = position // self.width
            stop = min((stripe + 1) * self.width, interval.stop)
            yield (stripe + self.first) % self.parts, stop - position
            position = stop

    def part_at(self, position: int) -> int:
        """Give the part of an element of the striped order."""
        turn = max(turn for turn in range(self.parts) if self._position(turn, 0) <= position)
        return (turn + self.first) % self.parts

    def _turns(self, parts: Parts | None) -> Sequence[int]:
        if parts is None:
            return range(self.parts)
        return sorted((part - self.first) % self.parts for part in parts)

    def _position(self, turn: int, element: int) -> int:
        """Find a turn's first element from `element` on, in the striped order."""
        period, edge = self.width * self.parts, turn * self.width
        periods, rest = divmod(self.numel, period)
        earlier_turns = periods * edge + min(rest, edge)
        periods, rest = divmod(element, period)
        return earlier_turns + periods * self.width + min(max(rest - edge, 0), self.width)
