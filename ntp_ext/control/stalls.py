"""What the ranks say of themselves when a step is late."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

from ntp_ext.control.store import JobStore


class Report(NamedTuple):
    """Says what a rank is doing: it has moved lately or is excused, it waits, or neither.

    Attributes:
        wait: What it waits in.
        in_step: Whether it waits between a step's opening and the end of its update.
    """

    state: Literal["busy", "waiting", "still"]
    wait: str = ""
    in_step: bool = False


class Stall:
    """Gives one rank access to the reports on one step. Only the judge reads them.

    Attributes:
        is_judge: Whether this rank was the first to report.
    """

    def __init__(self, store: JobStore, epoch: int, step: int, rank: int) -> None:
        self.is_judge = False
        self._backend, self._rank = store.backend, rank
        self._reports, self._count = (
            f"epoch {epoch}/stall {step}/{k}" for k in ("reports", "count")
        )
        self._said: Report | None = None

    def report(self, report: Report) -> None:
        """Say what this rank is doing, unless that is known."""
        if not self._said and self._backend.add(self._count, 1) == 1:
            self.is_judge = True
        if report != self._said:
            self._backend.append(self._reports, json.dumps([self._rank, *report]) + "\n")
            self._said = report

    def read(self) -> list[tuple[int, Report]]:
        """List all reports so far with their ranks, oldest first."""
        has_any = self._backend.check([self._reports])
        lines = self._backend.get(self._reports).splitlines() if has_any else []
        return [(rank, Report(*rest)) for rank, *rest in map(json.loads, lines)]

    def clear(self) -> None:
        """Delete the keys as the judge, or else what this rank may have written after that."""
        if self.is_judge:
            self._backend.delete_key(self._count)
        if self.is_judge or (self._said and not self._backend.check([self._count])):
            self._backend.delete_key(self._reports)
