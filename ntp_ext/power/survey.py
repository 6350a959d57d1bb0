"""A host's GPUs as they are, and as a boost would leave them. It only reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ntp_ext.power.boost import PowerBoost
from ntp_ext.power.budget import WATT, boosted, budget_of, share_out, total_found
from ntp_ext.power.ceiling import POWER_BRAKE, SLOWDOWN, THERMAL, outside_hold
from ntp_ext.power.claims import claims_of
from ntp_ext.power.health import GpuFault, examine, unresponsive
from ntp_ext.power.journal import Journal
from ntp_ext.power.limits import Limit
from ntp_ext.power.nvml import Gpu, Host, NvmlError


class Reading(NamedTuple):
    """Holds a GPU's state in watts and degrees Celsius, with None for what it does not tell."""

    index: int  # type: ignore[assignment]
    dead: bool
    health: str | None
    name: str | None = None
    uuid: str | None = None
    domain: str | None = None
    found: float | None = None
    limit: float | None = None
    enforced: float | None = None
    headroom: float | None = None
    draw: float | None = None
    thermal_margin: int | None = None
    throttled: bool = False
    would_set: float | None = None
    module_draw: float | None = None
    module_limit: float | None = None
    warnings: tuple[str, ...] = ()


def survey(host: Host, boost: PowerBoost, dead: Sequence[int]) -> list[Reading]:
    """Read every GPU, with a dry run of a boost that takes each domain for one replica."""
    if not host.gpus and not host.lost:
        raise ValueError("NVML has no GPU on this host")
    for index in set(dead) - {gpu.index for gpu in host.gpus} - set(host.lost):
        raise ValueError(f"this host has no GPU {index}")
    readings = [Reading(index, True, f"GPU {index}: lost to the driver") for index in host.lost]
    for gpus in host.domains().values():
        faults = {gpu: examine(gpu) or unresponsive(gpu) for gpu in gpus}
        idle = [gpu for gpu in gpus if faults[gpu] or gpu.index in dead]
        idle = idle if idle or dead or host.lost else gpus[-1:]
        limits = [Limit(gpu, _journal_of(gpu)) for gpu in gpus]
        for limit in limits:
            limit.read()
        targets = _dry_run({x.gpu.uuid: x for x in limits}, idle, host.lost, boost)
        readings += [_describe(x, x.gpu in idle, faults[x.gpu], targets) for x in limits]
    return sorted(readings)


def _journal_of(gpu: Gpu) -> Journal:
    """Return the journal that has a GPU's entry, which may be another user's."""
    own = Journal()
    for journal in own, *own.others():
        with suppress(OSError, ValueError):
            if journal.current(gpu.uuid):
                return journal
    return own


def _describe(limit: Limit, dead: bool, fault: GpuFault | None, targets: dict[str, int]) -> Reading:
    gpu, now = limit.gpu, limit.now if limit.is_known else None
    module = gpu.module()
    return Reading(
        index=gpu.index,
        dead=dead,
        health=fault.text if fault else None,
        name=_try(gpu.name),
        uuid=gpu.uuid,
        domain=gpu.fabric,
        found=_in_watts(limit.found or None),
        limit=_in_watts(now),
        enforced=_in_watts(_try(gpu.enforced_limit)),
        headroom=_in_watts(now and max(_range(limit)[1] - now, 0)),
        draw=_in_watts(gpu.draw()),
        thermal_margin=gpu.thermal_margin(),
        throttled=bool((gpu.clock_events() or 0) & (SLOWDOWN | THERMAL | POWER_BRAKE)),
        would_set=_in_watts(targets.get(gpu.uuid)),
        module_draw=_in_watts(module.draw if module else None),
        module_limit=_in_watts(module.limit if module else None),
        warnings=tuple(filter(None, _warnings(limit))),
    )


def _warnings(limit: Limit) -> list[str | None]:
    gpu = limit.gpu
    if not limit.is_known:
        return [f"cannot read the limit of {gpu} ({limit.error})"]
    hold = outside_hold(limit)
    mig = f"{gpu} is in MIG mode, so its limit is left alone" if _try(gpu.is_mig) else None
    return [hold.cause if hold else None, mig, limit.why_fleeting()]


def _range(limit: Limit) -> tuple[int, int]:
    """Return the limits that a job could set and the card could use."""
    if _try(limit.gpu.is_mig) is not False:
        return limit.found, limit.found
    least, most = _try(limit.gpu.limit_range) or (limit.found, limit.found)
    hold = outside_hold(limit)
    return least, max(min(most, hold.limit) if hold else most, limit.found)


def _dry_run(
    limits: dict[str, Limit], idle: Sequence[Gpu], lost: Sequence[int], boost: PowerBoost
) -> dict[str, int]:
    found = {uuid: limit.found for uuid, limit in limits.items() if limit.is_known}
    if any(not limit.is_known and not limit.is_lost for limit in limits.values()):
        return found  # it cannot tell what the budget leaves
    working = [uuid for uuid in found if limits[uuid].gpu not in idle]
    wants = {}
    for uuid in found:
        least, most = _range(limits[uuid])
        wants[uuid] = min(boosted(found[uuid], boost.cap), most) if uuid in working else least
    claims = claims_of(limits, lost, wants, {})
    if total_found(claims) > budget_of(claims, boost.budget):
        return found
    claims |= {u: claims[u]._replace(held=min(found[u], wants[u])) for u in found}
    (factor,) = share_out(claims, [working], budget_of(claims, boost.budget))
    if factor == 1:
        return found
    return wants | {uuid: boosted(found[uuid], factor) for uuid in working}


def _try(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except NvmlError:
        return None


def _in_watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / WATT
