"""What stalls, redone work and checkpoints take from a policy's pace."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ntp_ext.sim.cluster import Costs
from ntp_ext.sim.faults import Floats, Ints
from ntp_ext.sim.pace import Pace


class Losses(NamedTuple):
    """Holds shares of the work of a cluster with no failure. The rest is the goodput."""

    capacity: float
    stalls: float = 0.0
    redone: float = 0.0
    checkpoints: float = 0.0


def count_losses(
    edges: Floats, pace: Pace, struck: Ints, restarts: bool, step_seconds: float, costs: Costs
) -> Losses:
    """Work out what share of a run's work is lost to each cause.

    Args:
        edges: In seconds, when each moment of `pace` begins, and when the last ends.
        restarts: Whether every change is a restart from a checkpoint.
    """
    rate, span = pace.rate, edges[-1]
    failed = np.append(False, (struck[1:] >= pace.least) & (rate[:-1] > 0))
    is_new = rate[1:] != rate[:-1] if pace.changed is None else pace.changed
    changed = failed | np.append(False, is_new)
    # With no second replica, what a dead GPU held is only in the checkpoint.
    rolled_back = failed & (restarts | np.append(False, pace.replicas[:-1] < 2))
    restarted = rolled_back | (changed & restarts)
    stall = np.where(restarted, costs.restart_seconds, costs.stall_seconds * changed)
    resumed = np.maximum.accumulate(edges[:-1] + stall)  # a failure in a stall begins it again
    running = (edges[1:] - resumed).clip(min=0)
    clock, work = (np.append(0, np.cumsum(each)) for each in (running, running * rate))

    def work_undone(moments: Ints, since: Ints, period: float) -> float:
        """Sum the work lost at `moments`. It is safe at `since`, and each `period` after."""
        starts = np.append(0, since)[np.searchsorted(since, moments)]
        safe = clock[moments] - (clock[moments] - clock[starts]) % period
        return float((work[moments] - np.interp(safe, clock, work)).sum())

    writing, period = _checkpoints(costs, clock[-1], int(rolled_back.sum()))
    redone = work_undone(np.flatnonzero(rolled_back), np.flatnonzero(restarted), period)
    cut_short = np.flatnonzero(failed & ~rolled_back)
    redone += work_undone(cut_short, np.flatnonzero(changed), step_seconds)
    possible, kept = np.diff(edges) @ rate, max(work[-1] - redone, 0)
    parts = span - possible, possible - work[-1], work[-1] - kept, kept * writing
    return Losses(*(max(float(part / span), 0.0) for part in parts))


def _checkpoints(costs: Costs, running: float, rollbacks: int) -> tuple[float, float]:
    """Return the share of time spent writing checkpoints, and the time from one to the next."""
    write = costs.checkpoint_seconds
    if costs.checkpoint_minutes:
        interval = 60 * costs.checkpoint_minutes
    elif rollbacks:
        interval = max((2 * write * running / rollbacks) ** 0.5, 1e-3)  # Young's optimum
    else:
        return 0.0, np.inf
    return write / (interval + write), interval + write
