"""The most power that a GPU can put to use, whatever its limit is set to."""

from __future__ import annotations

import math
from typing import NamedTuple

from ntp_ext.power.limits import Limit, watts

SLOWDOWN, THERMAL, POWER_BRAKE = 0x8, 0x20 | 0x40, 0x80  # clock events
FULL = 0.98  # of a module's limit, which its average draw stays a little under
COOL_DOWN_SECONDS = 60
REACTION_SECONDS = 2  # for a lower limit to show in the temperature


class Hold(NamedTuple):
    limit: int
    cause: str


def outside_hold(limit: Limit) -> Hold | None:
    """Find what keeps a GPU from a higher limit: its module's limit, or a cap such as a BMC's."""
    gpu, holds = limit.gpu, []
    if cap := limit.outside_cap:
        holds.append(Hold(cap, f"{gpu} is held to {watts(cap)} from outside"))
    if (module := gpu.module()) and module.draw >= FULL * module.limit:
        cause = f"the module of {gpu} is at its limit of {watts(module.limit)}"
        holds.append(Hold(min(gpu.draw() or limit.found, limit.now), cause))
    return min(holds, default=None)


class Ceiling:
    """Backs off from a limit that a card cannot use, and lets it try again after a while."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._since = -math.inf
        self._was_slowed = False

    def update(self, limit: Limit, hold: Hold | None, now: float) -> None:
        if now - self._since > COOL_DOWN_SECONDS:
            self.limit = math.inf
        events, lower = limit.gpu.clock_events() or 0, [hold.limit] if hold else []
        # A change of clocks can show as a hardware slowdown, but not for long.
        if events & POWER_BRAKE or (events & SLOWDOWN and self._was_slowed):
            lower.append(limit.found)
        elif events & THERMAL and now - self._since >= REACTION_SECONDS:
            lower.append((limit.found + limit.now) // 2)
        self._was_slowed = bool(events & SLOWDOWN)
        if lower:
            self.limit, self._since = max(min(lower), limit.found), now
