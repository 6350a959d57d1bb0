"""What a user allows, and the least power that keeps a replica in step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ntp_ext.plan.profile import EXPONENT

LEAD = 0.007  # aim this much faster than the healthy, as only falling behind costs the job time
WILDEST = 0.15  # a step's lag counts up to this, so that one hiccup moves little
MEMORY = 64  # steps
DEADBAND = 0.012


@dataclass(frozen=True)
class PowerBoost:
    """Says how far the power limits of a degraded replica may be raised.

    Args:
        budget: Watts that the limits of an NVLink domain's GPUs may add up to. By default, what
            they add up to as found, so that the survivors get the dead GPUs' share and no more.
        cap: No GPU goes above this multiple of the limit that it was found with.
    """

    budget: float | None = None
    cap: float = 1.3

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 < self.budget < 1e9:
            raise ValueError(f"the power budget must be a number of watts, not {self.budget}")
        if not 1 <= self.cap <= 10:
            raise ValueError(f"the boost cap must be a multiple from 1 to 10, not {self.cap}")


def no_boost(cause: str) -> str:
    return f"no power boost, as {cause}; training goes on without"


class Feedback:
    """Averages the boosts that would have matched the healthy replicas in each step.

    It goes by the boost that was in force, so it cannot wind up while that is held down.

    Attributes:
        wanted: The multiple of the limits as found. It moves only when the average has left it.
    """

    def __init__(self, lag: float, cap: float) -> None:
        self.wanted: float = lag ** (1 / EXPONENT)
        self._average = math.log(min(self.wanted, cap))
        self._steps = 0

    def observe(self, lag: float, boost: float) -> None:
        self._steps += 1
        if self._steps == 1:  # it allocates, tunes and compiles, and the limits were on their way
            return
        behind = min(max(math.log(lag) + LEAD, -WILDEST), WILDEST)
        implied = math.log(boost) + behind / EXPONENT
        self._average += (implied - self._average) / min(self._steps, MEMORY)
        if abs(max(self._average, 0) - math.log(self.wanted)) > DEADBAND:
            self.wanted = math.exp(max(self._average, 0))
