"""One domain's power, shared among GPUs that may be on several hosts. All is in milliwatts."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

WATT = 1000


class Claim(NamedTuple):
    """Holds what a GPU's own host says of it.

    Attributes:
        share: Its part of the default budget: the lowest that it was ever found with.
        found: Its limit as found, or its minimum if it is lost.
        held: The most that its limit can be. It goes up before the limit, and down after it.
        wanted: What its host would set, were there power enough.
        enforced: How much of its limit as found it can use, which a BMC may make less than all.
    """

    share: int
    found: int
    held: int
    wanted: int
    enforced: int

    def backed(self, limit: int) -> int:
        """Return the part of `limit` that it holds or could lend: never more than it had."""
        return min(limit, max(self.held, self.enforced))


Claims = dict[str, Claim]  # by UUID


class Ledger:
    """Holds every GPU's claim, shared through a `torch.distributed.Store` if given one."""

    def __init__(self, store: Any = None, key: str = "power") -> None:
        self.claims: Claims = {}
        self._store = store
        self._key = key
        self._text = b""

    def change(self, edit: Callable[[Claims], Claims]) -> Claims:
        """Merge in what `edit` makes of the claims, with no other change in between."""
        while True:
            claims = self.claims | edit(self.claims)
            text = json.dumps(claims, sort_keys=True).encode()
            self._text = (
                text
                if self._store is None
                else self._store.compare_set(self._key, self._text, text)
            )
            self.claims = {uuid: Claim(*fields) for uuid, fields in json.loads(self._text).items()}
            if self._text == text:
                return self.claims


def budget_of(claims: Mapping[str, Claim], watts: float | None) -> int:
    if watts is None:
        return sum(claim.backed(claim.share) for claim in claims.values())
    return int(watts * WATT)


def total_found(claims: Mapping[str, Claim]) -> int:
    return sum(claim.backed(claim.found) for claim in claims.values())


def wanted_boosts(claims: Mapping[str, Claim], replicas: Sequence[Sequence[str]]) -> list[float]:
    """Return each replica's boost: the least that its GPUs want, as the slowest sets the pace."""
    if not all(uuid in claims for replica in replicas for uuid in replica):
        return [1.0] * len(replicas)  # some host has yet to say what it takes of the budget
    return [
        max(min((claims[u].wanted / (claims[u].found or 1) for u in replica), default=1), 1)
        for replica in replicas
    ]


def share_out(
    claims: Mapping[str, Claim], replicas: Sequence[Sequence[str]], budget: int
) -> list[float]:
    """Grant each replica the boost that it wants, up to the highest that the budget gives all."""
    boosts = wanted_boosts(claims, replicas)
    if max(boosts, default=1) == 1:
        return boosts
    working = {uuid for replica in replicas for uuid in replica}
    idle = [claim for uuid, claim in claims.items() if uuid not in working]
    room: float = budget - sum(max(claim.held, claim.wanted) for claim in idle)
    bases = [sum(claims[uuid].found for uuid in replica) for replica in replicas]
    rest = sum(bases)
    for boost, base in sorted(zip(boosts, bases, strict=True)):
        if boost * rest > room:
            return [max(min(each, room / rest), 1) for each in boosts]
        room, rest = room - boost * base, rest - base
    return boosts


def boosted(found: int, boost: float) -> int:
    """Return a boosted limit, rounded down to whole watts."""
    return max(int(found * boost + 1e-3) // WATT * WATT, found)


def can_raise(
    claims: Mapping[str, Claim], uuid: str, limit: int, budget: int, gone: Set[str]
) -> bool:
    """Tell whether the budget lets a GPU go up to `limit`."""
    # Once no GPU but those `gone` is above what it was found with, any may go back to that.
    if limit + sum(claim.held for each, claim in claims.items() if each != uuid) <= budget:
        return True
    is_any_high = any(
        claim.held > claim.found for each, claim in claims.items() if each not in gone
    )
    return limit <= claims[uuid].found and not is_any_high
