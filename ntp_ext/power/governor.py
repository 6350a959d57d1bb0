"""One round of bringing a host's limits to where they should be."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import partial

from ntp_ext.power.boost import PowerBoost, no_boost
from ntp_ext.power.budget import (
    Claims,
    Ledger,
    boosted,
    budget_of,
    can_raise,
    share_out,
    total_found,
    wanted_boosts,
)
from ntp_ext.power.ceiling import Ceiling, outside_hold
from ntp_ext.power.claims import claims_of
from ntp_ext.power.journal import ROUNDING, Journal
from ntp_ext.power.limits import Limit, watts
from ntp_ext.power.nvml import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, Gpu, NvmlError

ABSENCE_SECONDS = 10  # after which a host that has not lowered an idle GPU is taken to be gone


class Governor:
    """Adjusts a host's limits. It raises only by what it has reserved, whatever other hosts do.

    Args:
        gpus: All of one domain on this host. They all count against the budget.
        tell: Gets the kind of a warning, and its text.
        lost: The indices of the host's GPUs that were lost before they gave a UUID.

    Attributes:
        ours: The UUIDs of those that it may change.
    """

    def __init__(
        self,
        gpus: Sequence[Gpu],
        boost: PowerBoost,
        journal: Journal,
        ledger: Ledger,
        tell: Callable[[str, str], object],
        lost: Sequence[int] = (),
    ) -> None:
        self.limits = {gpu.uuid: Limit(gpu, journal) for gpu in gpus}
        self.ours: set[str] = set()
        self._boost = boost
        self._journal = journal
        self._ledger = ledger
        self._tell = tell
        self._claimed: set[str] = set()
        self._usable: dict[str, tuple[int, int]] = {}  # the range of each that takes a limit
        self._probed: set[str] = set()
        self._lost = lost
        self._posted: Set[str] = self.limits.keys()  # the ledger's keys that are this host's
        self._ceilings = {uuid: Ceiling() for uuid in self.limits}
        self._failures: dict[str, str] = {}  # of NVML calls in this round, by UUID
        self._starved_since: float | None = None

    @property
    def is_as_found(self) -> bool:
        """Tell whether all its own GPUs that can be reached have their limits as found."""
        limits = (self.limits[uuid] for uuid in self._claimed)
        return all(x.is_lost or (x.is_known and x.now == x.found) for x in limits)

    def adjust(
        self, replicas: Sequence[Sequence[str]], wanted: Sequence[float], now: float
    ) -> None:
        """Read the limits, and move them one round towards the `wanted` boosts.

        Args:
            replicas: The working GPUs of the whole domain.
            wanted: The boost for each, as far as this host knows.
            now: Seconds, by any steady clock.
        """
        failed_before, self._failures = self._failures, {}
        try:
            with self._journal.turn():
                self._read(now)
                self._adjust(replicas, wanted, now)
        except BaseException:
            self._retreat()
            raise
        for uuid in sorted(self._failures.keys() & failed_before):  # once may be by chance
            cause = self._failures[uuid]
            is_boosting = any(x.is_known and x.now > x.found for x in self.limits.values())
            text = f"the power boost may fall short, as {cause}" if is_boosting else no_boost(cause)
            self._tell("failure", text)

    def _read(self, now: float) -> None:
        # An orphaned entry is adopted, so that its GPU goes back to what it really had.
        for uuid in (self.ours | set(self._journal.uuids())) & self.limits.keys():
            if self._journal.claim(uuid):
                self._claimed.add(uuid)
        for uuid, limit in self.limits.items():
            limit.read(is_ours=uuid in self._usable)
            if limit.error and not limit.is_lost:
                self._failures[uuid] = f"it cannot read the limit of {limit.gpu} ({limit.error})"
            if limit.is_known and uuid in self._claimed:
                if uuid not in self._probed:
                    self._probe(limit)
                self._watch(limit, now)

    def _probe(self, limit: Limit) -> None:
        """Try setting a limit at once, so that an obstacle shows before the first failure."""
        gpu = limit.gpu
        try:
            if gpu.is_mig():
                self._tell("mig", no_boost(f"{gpu} is in MIG mode, and others may share its limit"))
            else:
                least, most = gpu.limit_range()
                if most <= limit.found:
                    cause = f"{gpu} is at its maximum of {watts(most)} already"
                    self._tell("headroom", no_boost(cause))
                else:
                    gpu.set_limit(limit.now)
                self._usable[gpu.uuid] = least, most
                if warning := limit.why_fleeting():
                    self._tell("persistence", warning)
            self._probed.add(gpu.uuid)
        except NvmlError as error:
            self._note(gpu, error)

    def _watch(self, limit: Limit, now: float) -> None:
        if limit.is_reset:
            news = f"{limit.gpu} was reset to its default of {watts(limit.now)}"
            self._tell("reset", f"{news}; its limit as found is still {watts(limit.found)}")
        hold = outside_hold(limit)
        if hold and hold.limit <= limit.found:
            self._tell("headroom", no_boost(hold.cause))
        self._ceilings[limit.gpu.uuid].update(limit, hold, now)

    def _adjust(
        self, replicas: Sequence[Sequence[str]], wanted: Sequence[float], now: float
    ) -> None:
        boost_of = _by_gpu(replicas, wanted)
        if any(not limit.found and not limit.is_lost for limit in self.limits.values()):
            boost_of = dict.fromkeys(boost_of, 1.0)  # it cannot tell what the budget leaves
        wants = {uuid: self._want(x, boost_of.get(uuid, 1)) for uuid, x in self.limits.items()}
        claims = self._post(wants)
        budget = budget_of(claims, self._boost.budget)
        if (total := total_found(claims)) > budget:
            cause = f"the limits add up to {watts(total)}, of {watts(budget)} allowed"
            self._tell("budget", no_boost(cause))
            wants = {uuid: limit.found for uuid, limit in self.limits.items()}
        elif max(wanted_boosts(claims, replicas), default=1) > 1:
            idle = (self.ours & self._usable.keys()) - boost_of.keys()
            wants |= {uuid: min(self._usable[uuid][0], wants[uuid]) for uuid in idle}

        for uuid, target in self._targets(wants, replicas).items():
            if target <= self.limits[uuid].now:
                self._set(self.limits[uuid], target)
        targets, gone = self._targets(wants, replicas), self._gone(boost_of.keys(), now)
        for uuid in sorted(targets, key=lambda uuid: targets[uuid] - self.limits[uuid].found):
            limit, target = self.limits[uuid], targets[uuid]
            if target > limit.now:
                reserved = self._ledger.change(partial(self._reserve, uuid, target, gone))
                if reserved[uuid].held >= target:
                    self._set(limit, target)
        self._post(wants)

    def _want(self, limit: Limit, boost: float) -> int:
        uuid = limit.gpu.uuid
        if uuid not in self._usable:
            return limit.found
        ceiling = self._ceilings[uuid].limit
        most = min(
            boosted(limit.found, min(boost, self._boost.cap)), self._usable[uuid][1], ceiling
        )
        return max(int(most), limit.found)

    def _post(self, wants: dict[str, int]) -> Claims:
        def own(before: Claims) -> Claims:
            claims = claims_of(self.limits, self._lost, wants, before)
            self._posted = claims.keys() | self.limits.keys()
            return claims

        return self._ledger.change(own)

    def _targets(self, wants: dict[str, int], replicas: Sequence[Sequence[str]]) -> dict[str, int]:
        claims = self._post(wants)
        budget = budget_of(claims, self._boost.budget)
        boost_of = _by_gpu(replicas, share_out(claims, replicas, budget))
        return {
            uuid: min(boosted(limit.found, boost_of.get(uuid, 1)), wants[uuid])
            for uuid, limit in self.limits.items()
            if limit.is_known and uuid in self._claimed
        }

    def _gone(self, working: Set[str], now: float) -> Set[str]:
        """Return the idle GPUs of other hosts that are taken to be gone.

        A lost host cannot lower its idle GPUs. Their claims stand against any boost, but not for
        ever against a working GPU that only wants back what it was found with.
        """
        if not any(x.now < x.found for uuid, x in self.limits.items() if uuid in working):
            self._starved_since = None
        elif self._starved_since is None:
            self._starved_since = now
        elif now - self._starved_since > ABSENCE_SECONDS:
            return self._ledger.claims.keys() - working - self._posted
        return set()

    def _reserve(self, uuid: str, limit: int, gone: Set[str], claims: Claims) -> Claims:
        fits = can_raise(claims, uuid, limit, budget_of(claims, self._boost.budget), gone)
        return {uuid: claims[uuid]._replace(held=limit)} if fits else {}

    def _set(self, limit: Limit, target: int) -> None:
        try:
            limit.set(target)
        except NvmlError as error:  # the next round tries again
            self._note(limit.gpu, error)
        else:
            if limit.is_known and abs(limit.now - target) >= ROUNDING:
                self._failures[limit.gpu.uuid] = f"{limit.gpu} does not take {watts(target)}"

    def _note(self, gpu: Gpu, error: NvmlError) -> None:
        cause = f"it cannot set the limit of {gpu} ({error})"
        if error.code in (NO_PERMISSION, NOT_SUPPORTED):
            self._usable.pop(gpu.uuid, None)
            self._probed.add(gpu.uuid)
            hint = ", which takes root or CAP_SYS_ADMIN" * (error.code == NO_PERMISSION)
            self._tell("permission", no_boost(cause + hint))
        elif error.code != GPU_IS_LOST:
            self._failures[gpu.uuid] = cause

    def _retreat(self) -> None:
        """Restore limits without the ledger, raising only if no other host shares the budget."""
        own = [x for uuid, x in self.limits.items() if x.is_known and uuid in self._claimed]
        for limit in sorted(own, key=lambda limit: limit.found - limit.now):
            is_safe = self._ledger.claims.keys() <= self._posted and all(
                each.now <= each.found or each.is_lost for each in self.limits.values()
            )
            if limit.now > limit.found or is_safe:
                with suppress(OSError, ValueError):
                    self._set(limit, limit.found)


def _by_gpu(replicas: Sequence[Sequence[str]], boosts: Sequence[float]) -> dict[str, float]:
    return {uuid: boost for uuids, boost in zip(replicas, boosts, strict=True) for uuid in uuids}
