"""Batch shares that follow measured speeds, and whether another policy would be faster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import Literal

from ntp_ext.plan.batch import shrink_batch, split_batch
from ntp_ext.plan.cohorts import traffic_floor
from ntp_ext.plan.layout import Layout

Balance = Literal["fixed", "elastic", "off"]
BALANCES = "fixed", "elastic", "off"

WINDOWS = 8, 32  # steps: a large gain shows in the short one, and a small one in the long
LEAST_GAIN = 0.01
STANDARD_ERRORS = 5  # by which a gain must stand out from the noise
LONGEST_REST = 512  # steps
WORTH_TELLING = 1.03


class Balancer:
    """Sets batch shares from measured speeds. All ranks feed theirs alike, and so agree.

    Args:
        planned: Each replica's relative speed, by the plan.
        lags: Each one's time for a sample over a full replica's, by the plan.
        replica_ids, launched: Their indices at launch, and how many there were then.

    Attributes:
        speeds: Those that the shares follow.
        measured: Those of the last window, if it left the shares as they were.
    """

    def __init__(
        self,
        balance: Balance,
        planned: Sequence[float],
        lags: Sequence[float],
        replica_ids: Sequence[int],
        launched: int,
    ) -> None:
        self.balance = balance
        self.planned = list(planned)
        self.speeds = list(planned)
        self.measured: list[float] | None = None
        self.replica_ids = replica_ids
        self._lags = lags
        self._boosted = [1.0] * len(planned)  # the speed-ups from power that `speeds` count on
        self._launched = launched
        self._window: list[list[float]] = []  # each step's speeds
        self._reviewed: Sequence[Sequence[float]] = []  # the steps that `measured` is of
        self._warm = False
        self._before: list[int] = []  # the shares before the last move
        self._rest = self._last_rest = 0

    def shares(self, samples: int, available: int | None = None) -> list[int]:
        """Share out a batch of `samples`, or only those `available` at the end of the data."""
        shares = self._shares(samples, self.speeds, self.balance)
        if available is not None and available < sum(shares):
            return self.whole_shares(available)
        return shares

    def whole_shares(self, samples: int) -> list[int]:
        return self._shares(samples, self.speeds, "fixed")

    def lags(self, shares: Sequence[float], seconds: Sequence[float]) -> list[float | None]:
        """Return the lag that power has to make up for each replica, or None if it is not known.

        That is its time for a sample over a full replica's. If shares cannot move back to it, it
        is only its time for its share.
        """
        costs = [
            (time if self.balance == "off" else time / share) if share and time > 0 else None
            for share, time in zip(shares, seconds, strict=True)
        ]
        full = [cost for cost, lag in zip(costs, self._lags, strict=True) if cost and lag <= 1]
        usual = median(full) if full else None
        return [cost / usual if cost and usual else None for cost in costs]

    def note_boost(self, replica: int, speed_up: float, is_enough: bool) -> None:
        """Count on a change of power at once, without waiting for it to show through the noise."""
        lag = self._lags[replica]
        speed_up = lag if is_enough else min(speed_up, lag)
        if self.balance != "off" and abs(speed_up / self._boosted[replica] - 1) > LEAST_GAIN:
            self._boosted[replica], self.measured = speed_up, None
            self.speeds[replica] = self.planned[replica] * speed_up
            self._window.clear()

    def observe(self, samples: int, shares: Sequence[float], seconds: Sequence[float]) -> None:
        """Note each replica's compute time for its share of a batch of `samples`."""
        warm, self._warm = self._warm, True  # the first step allocates, tunes and compiles
        rates = {r: n / seconds[r] for r, n in enumerate(shares) if n and seconds[r] > 0}
        if not warm or not rates:
            return
        # Only ratios count, as one batch may be longer than the next.
        scale = median(rate / self.planned[replica] for replica, rate in rates.items())
        self._window.append(
            [rates[r] / scale if r in rates else speed for r, speed in enumerate(self.speeds)]
        )
        self._rest = max(self._rest - 1, 0)
        for steps in WINDOWS:
            if self._window and len(self._window) % steps == 0:
                self._review(samples, self._window[-steps:])
        if len(self._window) == WINDOWS[-1]:
            self._window.clear()

    def alternative(
        self, samples: int, layout: Layout, sync: float
    ) -> tuple[Balance, int | None, float] | None:
        """Find a faster policy, and return it with the replica that it drops and its speed-up.

        Args:
            sync: The exposed sync, as a fraction of the slowest replica's compute time.
        """
        now, speeds = self.shares(samples), self.measured
        # A replica with no sample is not measured, and it is the batch that is too small.
        if not speeds or len(speeds) == 1 or not all(now):
            return None
        sync_time = sync * _finish(now, speeds)
        ranks = Layout(tuple(map(sum, layout.replicas)))  # stages share a replica's traffic

        def speed_up(balance: Balance, dropped: int | None, step: Sequence[float]) -> float:
            kept = [replica for replica in range(len(speeds)) if replica != dropped]
            rest = [speeds[replica] for replica in kept]
            replica_ids = [self.replica_ids[replica] for replica in kept]
            shares = Balancer(balance, rest, [], replica_ids, self._launched).shares(samples)
            degrees = Layout(tuple(ranks.degrees[replica] for replica in kept))
            traffic = traffic_floor(degrees) / traffic_floor(ranks) if len(kept) > 1 else 0
            then = _finish(shares, [step[replica] for replica in kept]) + sync_time * traffic
            return sum(shares) / then * (_finish(now, step) + sync_time) / sum(now)

        slowest = speeds.index(min(speeds))
        ways: list[tuple[Balance, int | None]] = [
            ("fixed", None), ("fixed", slowest), ("elastic", None), ("elastic", slowest)
        ]  # fmt: skip
        # The milder ways come first, and a harsher one must beat them clearly.
        best, found = 1.0, None
        for way in ways[2 * (self.balance == "elastic") :]:
            gain = speed_up(*way, speeds)
            if (
                gain > best * WORTH_TELLING
                and way != (self.balance, None)
                and _beyond_noise(
                    [math.log(speed_up(*way, step)) for step in self._reviewed], STANDARD_ERRORS
                )
            ):
                best, found = gain, (*way, gain)
        return found

    def _review(self, samples: int, window: Sequence[Sequence[float]]) -> None:
        self._reviewed = window
        self.measured = measured = [median(each) for each in zip(*window, strict=True)]
        if self.balance == "off" or self._rest:
            return
        expected = [plan * boost for plan, boost in zip(self.planned, self._boosted, strict=True)]
        now, then, usual = (
            self._shares(samples, speeds, self.balance)
            for speeds in (self.speeds, measured, expected)
        )
        if _gain(now, then, window, STANDARD_ERRORS) < LEAST_GAIN:
            # A move that chance brought about would otherwise last, as its harm is as small.
            if len(window) == WINDOWS[-1] and usual != now and _gain(usual, now, window, 1) <= 0:
                self.speeds, self._before = expected, []
            return
        # Time is not always proportional to samples: one more may need another forward pass.
        # So a move that has to be undone is tried ever more rarely.
        if then == self._before:
            self._rest = self._last_rest = min(2 * self._last_rest or WINDOWS[-1], LONGEST_REST)
        self._before = [] if self._rest else now
        self.speeds, self.measured = measured, None
        self._window.clear()

    def _shares(self, samples: int, speeds: Sequence[float], balance: Balance) -> list[int]:
        each, spare = divmod(samples, self._launched)
        if balance == "elastic" and each:
            return shrink_batch([each + (index < spare) for index in self.replica_ids], speeds)
        shares = list(map(len, split_batch(samples, speeds)))
        if all(shares):
            return shares
        # A replica with no sample is not measured, and could never show that it has recovered.
        for replica, planned in enumerate(split_batch(samples, self.planned)):
            if planned and not shares[replica]:
                donors = [r for r, share in enumerate(shares) if share > 1]
                if donors:
                    shares[max(donors, key=lambda r: shares[r] / speeds[r])] -= 1
                    shares[replica] = 1
        return shares


def _gain(
    old: Sequence[int], new: Sequence[int], window: Sequence[Sequence[float]], errors: float
) -> float:
    """Return the log speed-up of `new` shares over `old`, or 0 within `errors` standard errors."""
    gains = [
        math.log(_finish(old, speeds) / sum(old) * sum(new) / _finish(new, speeds))
        for speeds in window
    ]
    return _beyond_noise(gains, errors)


def _beyond_noise(gains: Sequence[float], errors: float) -> float:
    """Return the mean gain, or 0 if it is within so many standard errors of none."""
    return mean if (mean := fmean(gains)) > errors * stdev(gains) / len(gains) ** 0.5 else 0


def _finish(shares: Sequence[int], speeds: Sequence[float]) -> float:
    return max(share / speed for share, speed in zip(shares, speeds, strict=True))
