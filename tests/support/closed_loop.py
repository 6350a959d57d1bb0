"""The real controller and balancer, on simulated GPUs whose speed follows their power."""

import random
from dataclasses import dataclass, field

import numpy as np

from ntp_ext import PowerController
from ntp_ext.plan.balance import Balancer
from ntp_ext.plan.profile import EXPONENT

FULL, LEFT, NOISE = 32, 30, 0.02
# Speed against power. The paper gives the middle two points, and the last goes on from them.
PAPER = (1.0, 1.1, 1.2, 1.3), (1.0, 1.069, 1.122, 1.165)
FLAT = (1.0, 1.3), (1.0, 1.09)


@dataclass
class Trace:
    """For each step. `times` are free of noise, and relative to a job with no failure."""

    boosts: list = field(default_factory=list)
    shares: list = field(default_factory=list)
    times: list = field(default_factory=list)


def least_boost(curve):
    return float(np.interp(FULL / LEFT, curve[1], curve[0]))


def simulate(gpus, boost, seed, curve=PAPER, healthy=3, steps=60, planned=FULL / LEFT, samples=32):
    """The replica on `gpus` has lost two of 32. Each replica's time has its own noise."""
    generator, trace = random.Random(seed), Trace()
    found, survivors = gpus[0].limit, gpus.cards[:LEFT]
    lags, total = [planned, *[1] * healthy], samples * (1 + healthy)
    balancer = Balancer("fixed", [1 / lag for lag in lags], lags, range(len(lags)), len(lags))
    with PowerController(boost) as controller:
        controller.wait()
        gpus[30].is_lost = gpus[31].is_lost = True
        controller.assign([range(LEFT)], [planned])
        for _ in range(steps):
            controller.wait()
            factor = min(card.enforced for card in survivors) / found
            speeds = [LEFT / FULL * np.interp(factor, *curve), *[1] * healthy]
            shares = balancer.shares(total)
            times = [share / speed / samples for share, speed in zip(shares, speeds, strict=True)]
            measured = [time * generator.gauss(1, NOISE) for time in times]
            (state,) = controller.boosts
            controller.observe(balancer.lags(shares, measured)[:1])
            balancer.observe(total, shares, measured)
            balancer.note_boost(0, state.factor**EXPONENT, state.is_enough)
            trace.boosts.append(factor)
            trace.shares.append(shares)
            trace.times.append(max(times))
    return trace
