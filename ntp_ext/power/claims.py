"""What a host's GPUs take of their domain's budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ntp_ext.power.budget import Claim, Claims
from ntp_ext.power.limits import Limit


def claims_of(
    limits: Mapping[str, Limit], lost: Sequence[int], wants: Mapping[str, int], before: Claims
) -> Claims:
    """Make a claim for each GPU whose limit is known. A lost one may still draw its minimum.

    Args:
        lost: The indices of GPUs that were lost before they gave a UUID. They lend nothing.
        before: The claims so far, which remember what a GPU no longer shows.
    """
    least = max((limit.least for limit in limits.values()), default=0)
    claims = {f"{min(limits)} lost {index}": Claim(*[least] * 5) for index in lost}
    for uuid, limit in limits.items():
        old, floor = before.get(uuid), limit.least or least
        share = min(filter(None, [limit.found, old and old.share]), default=floor)
        if limit.is_lost:
            claims[uuid] = Claim(share, floor, floor, floor, old.enforced if old else share)
        elif limit.found:
            claims[uuid] = Claim(share, limit.found, limit.now, wants[uuid], _enforced(limit, old))
    return claims


def _enforced(limit: Limit, old: Claim | None) -> int:
    if limit.is_known and limit.outside_cap:
        return min(limit.outside_cap, limit.found)
    if old and (limit.now < limit.found or not limit.is_known):  # a lowered limit hides the cap
        return old.enforced
    return limit.found
