"""The degree of every replica, and which ranks make it up."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate


@dataclass(frozen=True)
class Layout:
    """Holds each replica's degree. Ranks are consecutive: at `4,3`, 0 to 3 and then 4 to 6."""

    degrees: tuple[int, ...]

    def __post_init__(self) -> None:
        if not self.degrees or not all(type(d) is int and d > 0 for d in self.degrees):
            raise ValueError(
                f"malformed layout {list(self.degrees)}: "
                "give one positive whole number per replica, such as [4, 3]"
            )

    @classmethod
    def of(cls, tp: Layout | str | Sequence[int]) -> Layout:
        """Read `"4,3"` or `[4, 3]`."""
        if isinstance(tp, Layout):
            return tp
        if isinstance(tp, int):
            raise ValueError(f"malformed layout {tp}: list every replica's degree, as in [{tp}]")
        if not isinstance(tp, str):
            return cls(tuple(tp))
        fields = tp.split(",")
        if not all(re.fullmatch(r"\s*0*[1-9][0-9]{0,8}\s*", field) for field in fields):
            raise ValueError(
                f"malformed layout {tp!r}: "
                "give one positive whole number per replica, separated by commas, such as 4,3"
            )
        return cls(tuple(map(int, fields)))

    def __str__(self) -> str:
        return ",".join(map(str, self.degrees))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.degrees, initial=0))

    @property
    def world_size(self) -> int:
        return self._starts[-1]

    def ranks(self, replica: int) -> range:
        return range(self._starts[replica], self._starts[replica + 1])

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the replica of `rank`, and its shard in that replica."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"layout {self} has no rank {rank}")
        replica = bisect_right(self._starts, rank) - 1
        return replica, rank - self._starts[replica]
