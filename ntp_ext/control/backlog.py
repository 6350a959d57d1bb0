"""Which events of the membership log have yet to take effect."""

from __future__ import annotations

from ntp_ext.control.decision import Decision
from ntp_ext.control.membership import REQUESTS, Event, MembershipLog


class Backlog:
    """Keeps one worker's place in the log. An `epoch` is the log's length when it began.

    Attributes:
        answered: The requests before this have been granted or refused.
    """

    def __init__(self, log: MembershipLog, epoch: int) -> None:
        self.answered = self._settled = epoch
        self._log = log
        self._peers: set[int] = set()
        self._retries = (0, 0)  # at which step, and how many

    def leaving(self, worker: int, epoch: int) -> int | None:
        """Give the status of a worker's unanswered request to drain, if it has one."""
        events = self._log.events[self.answered : epoch]
        drains = (e.status for e in events if e.kind == "drain" and e.worker == worker)
        return max(drains, default=None)

    def lost_peer(self, epoch: int) -> bool:
        return any(e.kind == "died" and e.worker in self._peers for e in self._unsettled(epoch))

    def retries(self, step: int, epoch: int) -> int:
        """Count the interruptions after `step`, with this one. A request is none."""
        if any(event.kind in REQUESTS for event in self._unsettled(epoch)):
            return 0
        return 1 + (self._retries[1] if self._retries[0] == step else 0)

    def causes(self, epoch: int) -> list[str]:
        """Say what led from the last epoch that trained to this one."""
        events = [event for event in self._unsettled(epoch) if event.text]
        causes = [str(event) for event in events if event.kind in ("died", *REQUESTS)]
        return causes or [str(event) for event in events if event.kind == "regroup"][:1]

    def note_peers(self, workers: list[int], is_active: bool) -> None:
        """Note a new layout's workers. Those of the last one count until the epoch is settled."""
        self._peers = set(workers) | (self._peers if is_active else set())

    def settle(self, decision: Decision, epoch: int) -> None:
        """Note that `epoch` has begun, so that the events before it have had their effect."""
        summary = decision.summary
        self._retries, self._settled = (summary.steps, summary.retries), epoch
        self._peers &= decision.roster.keys()
        asked = any(event.kind in REQUESTS for event in self._log.events[self.answered : epoch])
        if summary.at_boundary or not (asked or summary.has_spares):
            self.answered = epoch

    def _unsettled(self, epoch: int) -> list[Event]:
        return self._log.events[self._settled : epoch]
