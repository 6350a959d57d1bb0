"""The degree of every group, which groups make up a replica, and which ranks make up a group."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

MAX_GROUPS = 1 << 20
_NUMBER = r"\s*0*[1-9][0-9]{0,8}\s*"
_REPLICAS = re.compile(rf"({_NUMBER}(?:/{_NUMBER})*)(?:[xX]({_NUMBER}))?")

Degrees = str | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Layout:
    """Holds each group's degree, replica by replica and stage by stage.

    Ranks are consecutive: at `4,3` and at `4/3`, 0 to 3 and then 4 to 6.

    Args:
        stages: How many groups each replica has. By default, one.
    """

    degrees: tuple[int, ...]
    stages: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.degrees or not _are_positive(self.degrees):
            raise ValueError(
                f"malformed layout {list(self.degrees)}: "
                "give one positive whole number per replica, such as [4, 3]"
            )
        object.__setattr__(self, "stages", tuple(self.stages) or (1,) * len(self.degrees))
        if not _are_positive(self.stages) or sum(self.stages) != len(self.degrees):
            raise ValueError(
                f"malformed layout: stages {list(self.stages)} for {len(self.degrees)} groups"
            )

    @classmethod
    def of(cls, tp: Layout | Degrees, pp: int | None = None) -> Layout:
        """Read `"4,3"` or `[4, 3]`, `"4/4,4/3"` or `[[4, 4], [4, 3]]`, and `"8/8x4"`.

        Args:
            pp: Give each replica so many stages of its degree, unless all have that many.
        """
        if isinstance(tp, int):
            raise ValueError(f"malformed layout {tp}: list every replica's degree, as in [{tp}]")
        if not isinstance(tp, Layout):
            listed = _parse(tp) if isinstance(tp, str) else tp
            rows: list[Any] = [row if isinstance(row, list | tuple) else [row] for row in listed]
            tp = cls(tuple(degree for row in rows for degree in row), tuple(map(len, rows)))
        if pp is None or set(tp.stages) == {pp}:
            return tp
        check_pp(pp, len(tp.stages))
        if tp.has_stages:
            raise ValueError(f"layout {tp} names its stages, and they are not {pp} in each replica")
        return cls.of([[degree] * pp for degree in tp.degrees])

    def __str__(self) -> str:
        return ",".join("/".join(map(str, replica)) for replica in self.replicas)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.degrees, initial=0))

    @cached_property
    def _first_groups(self) -> list[int]:
        return list(accumulate(self.stages, initial=0))

    @cached_property
    def replicas(self) -> list[tuple[int, ...]]:
        """List the degrees of each replica's stages."""
        return [self.degrees[g.start : g.stop] for g in map(self.groups, range(len(self.stages)))]

    @property
    def has_stages(self) -> bool:
        return len(self.stages) < len(self.degrees)

    @property
    def world_size(self) -> int:
        return self._starts[-1]

    def groups(self, replica: int) -> range:
        return range(self._first_groups[replica], self._first_groups[replica + 1])

    def ranks(self, group: int) -> range:
        return range(self._starts[group], self._starts[group + 1])

    def replica_ranks(self, replica: int) -> range:
        groups = self.groups(replica)
        return range(self._starts[groups.start], self._starts[groups.stop])

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the group of `rank`, and its shard in that group."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"layout {self} has no rank {rank}")
        group = bisect_right(self._starts, rank) - 1
        return group, rank - self._starts[group]

    def position(self, group: int) -> tuple[int, int]:
        """Return the replica of `group`, and its stage in that replica."""
        replica = bisect_right(self._first_groups, group) - 1
        return replica, group - self._first_groups[replica]


def check_pp(pp: int, replicas: int = 1) -> None:
    if not _are_positive([pp]) or pp * replicas > MAX_GROUPS:
        raise ValueError(f"pp must be from 1 to {MAX_GROUPS // replicas:,} stages, not {pp!r}")


def _are_positive(numbers: Sequence[object]) -> bool:
    return all(type(number) is int and number > 0 for number in numbers)


def _parse(text: str) -> list[list[int]]:
    rows, groups = [], 0
    for field in text.split(","):
        if not (match := _REPLICAS.fullmatch(field)):
            raise ValueError(
                f"malformed layout {text!r}: give one positive whole number per replica, "
                "separated by commas, such as 4,3. 4/3 is a replica of two stages, and 8x64 is 64 "
                "replicas of 8"
            )
        row, copies = list(map(int, match[1].split("/"))), int(match[2] or 1)
        if (groups := groups + len(row) * copies) > MAX_GROUPS:
            raise ValueError(f"a layout may have {MAX_GROUPS:,} groups, and {field} makes it more")
        rows += [row] * copies
    return rows
