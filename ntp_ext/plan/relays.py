"""The paths of a sharded optimizer: gradients to a part's keepers, and new weights from them.

Each element is summed by its owner, who passes the sum on to the keepers, and after the update the
weight to all the rest. The owner is a keeper, so that is as many bytes as an all-reduce, unless the
keepers are too small for the traffic.
Nothing here depends on the model. As in `cohorts.py`, a "replica" is any group that holds a layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import isqrt

from ntp_ext.plan.cohorts import MAX_PEERS, WHOLE, Hop, Path, Share
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Parts

SWEEPS = 4  # a closed team is level after one
SLACK = 1.04  # keepers that are busier than this times the mean get help
HELPERS = 4  # for each of their parts


@dataclass(frozen=True)
class Relays:
    """Routes each part between its keepers and the other replicas.

    With many replicas, each cohort of neighbours goes through one of its members, the relay, so
    that nobody has many peers. Part None is what every replica keeps.

    Args:
        kept: Each replica's parts.
        gathers: Give the paths of the weights, and not those of the gradients.
    """

    layout: Layout
    kept: Sequence[Parts]
    gathers: bool = False
    hub_replicas: tuple[int, ...] = ()

    def path(self, replica: int, part: int | None) -> Path:
        keepers = self._keepers[part]
        near, far, kept = (Hop([], []) for _ in range(3))
        cohort = next(index for index, each in enumerate(self._cohorts) if replica in each)
        source = max(keepers, key=self.layout.degrees.__getitem__)
        for owner in self._owners[part]:
            relays = self._relays[part, owner.replica]
            links: list[tuple[Hop, int, Sequence[int]]] = [
                (near, relays[cohort], self._cohorts[cohort]),
                (far, owner.replica, relays),
                (kept, source, [owner.replica]) if self.gathers else (kept, owner.replica, keepers),
            ]
            for hop, root, members in links:
                leaves = [m for m in members if m != root and not (self.gathers and m in keepers)]
                if replica == root:
                    hop.down.extend(owner._replace(replica=leaf) for leaf in leaves)
                elif replica in leaves:
                    hop.up.append(owner._replace(replica=root))
        hops = [near] * (len(self.kept) > 1) + [far] * (len(self._cohorts) > 1)
        if self.gathers:
            return Path([], [kept, *reversed(hops)], [], folds=False, copies=replica not in keepers)
        owned = [owner for owner in self._owners[part] if owner.replica == replica]
        return Path(hops, [kept], owned, copies=replica in keepers)

    @cached_property
    def _keepers(self) -> dict[int | None, list[int]]:
        keepers: dict[int | None, list[int]] = {}
        for part, replica in sorted((p, r) for r, parts in enumerate(self.kept) for p in parts):
            keepers.setdefault(part, []).append(replica)
        return keepers | {None: list(range(len(self.kept)))}

    @cached_property
    def _cohorts(self) -> list[range]:
        replicas = len(self.kept)
        count = 1 if replicas <= MAX_PEERS else isqrt(replicas)
        return [range(*each) for each in pairwise(replicas * i // count for i in range(count + 1))]

    @cached_property
    def _fan_out(self) -> float:
        """Give what the owner of a whole part sends beyond its gradient, in gradients."""
        peers = len(self._cohorts[0]) + len(self._cohorts) - 3
        return max(peers, 1) / (len(self._keepers) - 1)

    @cached_property
    def _owners(self) -> dict[int | None, list[Share]]:
        """Share each part out among owners, so that a small replica's NICs get less."""
        degrees, sent = self.layout.degrees, [1.0] * len(self.kept)
        shares: dict[int, dict[int, float]] = {}
        for part, keepers in self._keepers.items():
            if part is not None:
                first = min(keepers, key=lambda keeper: (sent[keeper] - 1) / degrees[keeper])
                shares[part] = dict.fromkeys(keepers, 0.0) | {first: self._fan_out}
                sent[first] += self._fan_out

        def level(own: dict[int, float]) -> None:
            rest = {owner: sent[owner] - share for owner, share in own.items()}
            own.update(_fill(self._fan_out, rest, degrees))
            for owner, share in own.items():
                sent[owner] = rest[owner] + share

        for own in [*shares.values()] * SWEEPS:
            level(own)
        most = SLACK * sum(sent) / sum(degrees)
        # With several cohorts it is the choice of relays that evens the load out.
        for own in shares.values() if len(self._cohorts) == 1 else ():
            if any(share and sent[owner] / degrees[owner] > most for owner, share in own.items()):
                idlest = sorted(range(len(sent)), key=lambda each: sent[each] / degrees[each])
                own.update({each: own.get(each, 0.0) for each in idlest[:HELPERS]})
                level(own)
        owners: dict[int | None, list[Share]] = {None: [Share(0, 0, WHOLE)]}
        for part, own in shares.items():
            totals = list(accumulate(own.values(), initial=0.0))
            edges = pairwise(round(WHOLE * total / totals[-1]) for total in totals)
            owners[part] = [Share(k, a, b) for k, (a, b) in zip(own, edges, strict=True) if a < b]
        return owners

    @cached_property
    def _relays(self) -> dict[tuple[int | None, int], list[int]]:
        """Choose each cohort's relay for an owner's share: the owner, or else the least busy."""
        degrees, sent, parts = self.layout.degrees, [1.0] * len(self.kept), len(self._keepers) - 1
        shares = [
            (part, owner, (stop - start) / WHOLE * (part is not None))
            for part, owners in self._owners.items()
            for owner, start, stop in owners
        ]
        for _, owner, size in shares:
            sent[owner] += size * self._fan_out
        relays: dict[tuple[int | None, int], list[int]] = {}
        for part, owner, size in sorted(shares, key=lambda share: -share[2]):
            chosen = relays[part, owner] = []
            for cohort in self._cohorts:
                more = size * (len(cohort) - 1) / parts * (owner not in cohort)
                loads = {relay: (sent[relay] + more) / degrees[relay] for relay in cohort}
                chosen.append(owner if owner in cohort else min(loads, key=loads.__getitem__))
                sent[chosen[-1]] += more
        return relays


def _fill(amount: float, sent: dict[int, float], degrees: Sequence[int]) -> dict[int, float]:
    """Add `amount` to what some replicas send, up to one level for each of their ranks."""
    takers = sorted(sent, key=lambda replica: sent[replica] / degrees[replica])
    while True:
        level = (amount + sum(sent[r] for r in takers)) / sum(degrees[r] for r in takers)
        if level * degrees[takers[-1]] >= sent[takers[-1]]:
            return {replica: max(level * degrees[replica] - sent[replica], 0) for replica in sent}
        takers.pop()
