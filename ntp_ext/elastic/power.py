"""A job's power controllers: one for each host, in the oldest worker that is active there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ntp_ext.comm import Job
from ntp_ext.control import StoreError
from ntp_ext.control.decision import Roster
from ntp_ext.plan.placement import Placement
from ntp_ext.power import PowerBoost, PowerController
from ntp_ext.power.controller import Boost, warn_of_no_boost


class PowerManager:
    """Runs its host's controller while this worker is the oldest there. Every worker has one."""

    def __init__(self, job: Job, boost: PowerBoost | None) -> None:
        self._member = member = job.member
        self._site = member.site
        self._boost = boost
        self._controller: PowerController | None = None
        self._groups: list[int] = []  # those in this domain, by their index in the layout
        self._ranks_here: list[int] = []  # of each
        self._ours = set(self._site.left_out)
        member.on_leaving("power", self.stop)
        if boost:
            self._store = member.store.clone()
            if not self._site.gpu and self._is_news("driver"):
                warn_of_no_boost(self._site.obstacle)

    def plan(self, placement: Placement, workers: Roster, lags: Sequence[float]) -> None:
        site = self._site
        if not self._boost or not site.gpu:
            return
        local = {gpu.uuid for gpu in site.host.gpus if gpu.fabric == site.domain}
        self._ours |= {each.gpu for each in workers.values() if each.gpu}
        if self._member.worker != min(w for w in placement.workers if workers[w].gpu in local):
            self.stop()
            return
        if not self._controller:
            self._controller = PowerController(
                self._boost,
                self._ours & local,
                host=site.host,
                ledger=self._store.power_claims(site.domain or min(local)),
                is_news=self._is_news,
            )
        groups = [
            [
                each.gpu
                for each in map(workers.__getitem__, group)
                if each.gpu and (each.gpu in local or (site.domain and each.domain == site.domain))
            ]
            for group in placement.groups.values()
        ]
        self._groups = [index for index, gpus in enumerate(groups) if gpus]
        self._ranks_here = [sum(gpu in local for gpu in groups[i]) for i in self._groups]
        self._controller.assign([groups[i] for i in self._groups], [lags[i] for i in self._groups])

    def observe(self, lags: Sequence[float | None]) -> None:
        if self._controller:
            self._controller.observe([lags[group] for group in self._groups])

    def boosts(self) -> list[tuple[int, int, Boost]]:
        """List each group here: its index, its ranks on this host, and their boost."""
        boosts = self._controller.boosts if self._controller else []
        return list(zip(self._groups, self._ranks_here, boosts, strict=False))

    def stop(self) -> None:
        if controller := self._controller:
            self._controller = None
            controller.close()

    def _is_news(self, kind: str) -> bool:
        """Tell whether no host of the job has said this yet."""
        with suppress(StoreError):
            return self._store.is_first(f"power warning: {kind}")
        return True
