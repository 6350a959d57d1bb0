"""Moving weights and optimizer state from where they are to where a new layout needs them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain, starmap
from typing import Any, NamedTuple

from ntp_ext.plan.intervals import Fetch, Offer, cover, offers_of
from ntp_ext.plan.place import Parts, Slot
from ntp_ext.plan.tensor import TensorSpec

DONOR_DOMAINS = 8  # lost tensors come from this many in turn, and from others only if need be


@dataclass(frozen=True)
class Holding:
    """Records the slot that a worker's share of each tensor is cut for, or None for no share.

    A migration goes through the tensors in order, so one that was cut short leaves several runs.
    Each is (first tensor, slot), and the last one never ends.
    """

    runs: tuple[tuple[int, Slot | None], ...]

    @classmethod
    def of(cls, slot: Slot | None) -> Holding:
        return cls(((0, slot),))

    @classmethod
    def from_json(cls, runs: Sequence[Any]) -> Holding:
        return cls(tuple((first, Slot.from_json(slot)) for first, slot in runs))

    def __bool__(self) -> bool:
        return any(slot for _, slot in self.runs)

    def slot(self, tensor: int) -> Slot | None:
        return next(slot for first, slot in reversed(self.runs) if first <= tensor)

    def within(self, layers: Collection[int]) -> Holding:
        """Return the holding once all but some layers have been freed."""

        def narrow(slot: Slot) -> Slot:
            kept = (n for chunk in slot.chunks or () for n in range(*chunk) if n in layers)
            return slot._replace(chunks=tuple((layer, layer + 1) for layer in kept))

        return Holding(tuple((first, slot and narrow(slot)) for first, slot in self.runs))

    def moved(self, slot: Slot, until: int) -> Holding:
        """Return the holding once the tensors before `until` have been cut for `slot`."""
        later = (run for run in self.runs if run[0] > until)
        return Holding(((0, slot), (until, self.slot(until)), *later))


class Party(NamedTuple):
    """Describes a worker in a migration. With no `target`, it only gives."""

    domain: int | None
    holding: Holding
    target: Slot | None


class Gap(NamedTuple):
    tensor: int
    interval: range


@dataclass
class Migration:
    """Lists the transfers that take state to a new layout.

    Attributes:
        fetches: For each tensor and each worker whose share of it changes, where all of the new
            share comes from. What the worker has already is a fetch from itself.
        lost: What no party holds. If anything is, the plan cannot be run.
        bytes_within, bytes_across: What is sent inside domains and between them.
    """

    fetches: list[dict[int, list[Fetch[int]]]] = field(default_factory=list)
    lost: list[Gap] = field(default_factory=list)
    bytes_within: int = 0
    bytes_across: int = 0

    @property
    def movers(self) -> list[int]:
        return sorted({worker for tensor in self.fetches for worker in tensor})

    @property
    def participants(self) -> list[int]:
        """List the movers, and those who send to them."""
        shares = (share for tensor in self.fetches for share in tensor.values())
        return sorted({fetch.source for share in shares for fetch in share}.union(self.movers))

    def buckets(self, widths: Sequence[int], limit: int) -> Iterator[range]:
        """Yield runs of tensors in which no worker receives over `limit` bytes, or single ones."""
        start, received = 0, dict.fromkeys(self.movers, 0)
        for index, (tensor, width) in enumerate(zip(self.fetches, widths, strict=True)):
            more = {
                worker: width * sum(fetch.numel for fetch in share if fetch.source != worker)
                for worker, share in tensor.items()
            }
            if index > start and any(received[worker] + more[worker] > limit for worker in more):
                yield range(start, index)
                start, received = index, dict.fromkeys(received, 0)
            for worker, count in more.items():
                received[worker] += count
        yield range(start, len(self.fetches))


def plan_migration(
    specs: Sequence[TensorSpec], widths: Sequence[int], parties: Mapping[int, Party]
) -> Migration:
    """Plan to fetch each element from the worker itself, or else its domain, or else another.

    Args:
        widths: The bytes in an element of each tensor.
    """
    domains: dict[int | None, list[int]] = defaultdict(list)
    for worker, party in sorted(parties.items()):
        if party.holding:
            domains[party.domain].append(worker)
    movers = {
        worker: party
        for worker, party in sorted(parties.items())
        if party.target and party.holding != Holding.of(party.target)
    }
    busy = {party.domain for party in movers.values()}
    others = sorted(domains, key=lambda domain: domain in busy)
    slots = {
        domain: {Slot(*slot)[2:] for w in workers for _, slot in parties[w].holding.runs if slot}
        for domain, workers in domains.items()
    }

    @cache
    def donors(layers: tuple[int, ...], parts: Parts | None) -> tuple[list[int | None], int]:
        """List the domains that may have such tensors, idle ones first, and how many take turns."""
        spec = TensorSpec((1,), layers=layers)

        def has_any(chunks: Any, own: Any) -> bool:
            return spec.is_in(chunks) and not (parts and set(parts).isdisjoint(own))

        able = [domain for domain in others if any(starmap(has_any, slots[domain]))]
        return able, min(sum(each not in busy for each in able) or len(able), DONOR_DOMAINS)

    def offers(index: int, worker: int, target: Slot) -> Iterator[Offer[int]]:
        able, turns = donors(specs[index].layers, target.parts if specs[index].stripes else None)
        yield from offers_from(index, worker)
        turn = able[index % turns :][:1] if able else []
        for domain in chain([parties[worker].domain], turn, able):
            for holder in domains.get(domain, ()):
                yield from offers_from(index, holder)

    @lru_cache(maxsize=1024)  # as the movers ask the same holders
    def offers_from(index: int, holder: int) -> list[Offer[int]]:
        slot = parties[holder].holding.slot(index)
        return list(offers_of(holder, specs[index].intervals(*slot))) if slot else []

    plan = Migration()
    for index, (spec, width) in enumerate(zip(specs, widths, strict=True)):
        plan.fetches.append({})
        for worker, (domain, holding, target) in movers.items():
            if not target or holding.slot(index) == target:
                continue
            share, gaps = cover(spec.intervals(*target), offers(index, worker, target))
            plan.fetches[index][worker] = share
            plan.lost += [Gap(index, gap) for gap in gaps]
            for fetch in share:
                if parties[fetch.source].domain != domain:
                    plan.bytes_across += fetch.numel * width
                elif fetch.source != worker:
                    plan.bytes_within += fetch.numel * width
    return plan
