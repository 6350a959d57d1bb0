"""Changing a power limit so that it can always be put back, and putting it back."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ntp_ext.power.journal import FOLDER, ROUNDING, Journal
from ntp_ext.power.nvml import GPU_IS_LOST, Gpu, Host, NvmlError

CLAIMED = "is in the hands of a job that is still running"
POSTPONED = "until the others are lowered"


class Limit:
    """Tracks one GPU's power limit in milliwatts. The card and the journal hold what must last.

    Attributes:
        now: What it is, or if it could not be `read`, the most that it may be.
        found: What it is to go back to; 0 until it has been read.
        least: The card's minimum; 0 until it has been read.
        outside_cap: What is enforced, if something else holds the card below `now`.
        is_reset: Whether it has gone back to the card's default, which is above `found`.
        error: Why the latest `read` failed.
    """

    def __init__(self, gpu: Gpu, journal: Journal) -> None:
        self.gpu = gpu
        self.now = self.found = self.least = 0
        self.outside_cap: int | None = None
        self.is_known = self.is_reset = False
        self.error: NvmlError | None = None
        self._journal = journal

    @property
    def is_lost(self) -> bool:
        return self.error is not None and self.error.code == GPU_IS_LOST

    def read(self, is_ours: bool = False) -> None:
        """Read the limit. With `is_ours`, record a reset even if the limit was as found."""
        try:
            now = self.gpu.limit()
            entry = self._journal.current(self.gpu.uuid)
            before = entry.found if entry else self.found if is_ours and self.found else now
            is_explained = entry is not None and entry.explains(now)
            self.is_reset = not is_explained and before < now == self.gpu.default_limit()
        except NvmlError as error:
            self.error, self.is_known = error, False
            if entry := self._journal.current(self.gpu.uuid):
                self.now, self.found = max(self.now, entry.found, *entry.limits), entry.found
            return
        self.now, self.found = now, before if is_explained or self.is_reset else now
        self.error, self.is_known = None, True
        with suppress(NvmlError):
            self.least = self.least or self.gpu.limit_range()[0]
        with suppress(NvmlError):
            enforced = self.gpu.enforced_limit()
            self.outside_cap = enforced if enforced <= now - ROUNDING else None
        if self.is_reset and not entry:
            self.record()

    def record(self) -> None:
        """Write down what was found, for whoever comes upon the card at its default."""
        self._journal.write(self.gpu.uuid, self.found, (self.found,))

    def why_fleeting(self) -> str | None:
        """Return a warning if the card will not keep the limit that it was found with."""
        with suppress(NvmlError):
            if self.gpu.is_persistent() is False and self.found < self.gpu.default_limit():
                return (
                    f"{self.gpu} loses its cap of {watts(self.found)} once no process uses it, as "
                    "persistence mode is off (`nvidia-smi -pm 1` turns it on)"
                )
        return None

    def set(self, limit: int) -> None:
        """Set the limit of a GPU claimed by this process. A failed call may still have effect."""
        assert self.is_known
        try:
            if limit != self.now:
                if limit != self.found:  # so that a full disk cannot prevent going back
                    self._journal.write(self.gpu.uuid, self.found, (self.now, limit))
                try:
                    self.gpu.set_limit(limit)
                finally:
                    self.read()
        finally:
            if self.is_known and self.now == self.found:
                self._journal.erase(self.gpu.uuid)


class Restoration(NamedTuple):
    """Holds a line for each GPU that is as it should be now, and for each that is not."""

    done: list[str]
    left: list[str]


def restore(lower_only: bool = False) -> Restoration:
    """Put back the limits that dead processes left changed on this host, lowering first.

    Args:
        lower_only: Raise none in a domain that may have other hosts, as those may be boosted still.
    """
    journal = Journal()
    report = Restoration([], changes_elsewhere(journal))
    if not journal.uuids():
        return report
    try:
        host = Host.find()
    except NvmlError as error:
        raise OSError(f"cannot reach NVML ({error}) to restore {journal.folder}") from None
    with journal.turn():
        try:
            limits = [_orphan(uuid, host, journal, report) for uuid in journal.uuids()]
            _put_back([limit for limit in limits if limit], lower_only, report)
        finally:
            journal.release()
    return report


def changes_elsewhere(journal: Journal) -> list[str]:
    """Return a line for each other user's journal that has changed limits, or that may have."""
    lines = []
    for other in journal.others():
        advice = f"restore with {FOLDER}={other.folder}" + ", as root" * other.is_roots
        try:
            if any(map(other.current, other.uuids())):
                lines.append(f"another journal has limits that a job changed ({advice})")
        except (OSError, ValueError) as error:
            if other.is_roots or not isinstance(error, PermissionError):  # as a home on NFS gives
                lines.append(f"cannot read another journal: {error} ({advice})")
    return lines


def _orphan(uuid: str, host: Host, journal: Journal, report: Restoration) -> Limit | None:
    gpu = host.gpu(uuid)
    try:
        entry = journal.read(uuid)
    except ValueError as error:
        report.left.append(str(error))
        return None
    if not gpu:
        if entry and entry.is_current:  # or else it is another host's, in a shared folder
            report.left.append(f"{uuid} is out of reach, and had {watts(entry.found)}")
        return None
    if not journal.claim(uuid):
        report.left.append(f"{gpu} {CLAIMED}")
        return None
    limit = Limit(gpu, journal)
    limit.read()
    if not limit.is_known:
        report.left.append(f"{gpu} is out of reach, and had {watts(limit.found)}")
        return None
    if entry and limit.found != entry.found:
        cause = "it has been given that" if entry.is_current else "the host has rebooted"
        since = f"since it had {watts(entry.found)}"
        report.done.append(f"{gpu} stays at {watts(limit.now)}, as {cause} {since}")
    return limit


def _put_back(limits: list[Limit], lower_only: bool, report: Restoration) -> None:
    for limit in sorted(limits, key=lambda limit: limit.found - limit.now):
        gpu, before, found = limit.gpu, limit.now, limit.found
        is_any_high = any(each.now > each.found and not each.is_lost for each in limits)
        if before < found and (is_any_high or (lower_only and gpu.fabric)):
            report.left.append(f"{gpu} stays at {watts(before)} {POSTPONED}")
            continue
        cause = "the driver did not take it"
        try:
            limit.set(found)
        except NvmlError as error:
            cause = str(error)
        if not limit.is_known or limit.now != found:
            report.left.append(f"cannot set {gpu} back to {watts(found)}: {cause}")
        elif warning := limit.why_fleeting():  # which may be as soon as this process ends
            limit.record()
            report.left.append(warning)
        elif before != found:
            report.done.append(f"{gpu} is back from {watts(before)} to {watts(found)}")


def watts(milliwatts: float) -> str:
    return f"{milliwatts / 1000:,.0f} W"
