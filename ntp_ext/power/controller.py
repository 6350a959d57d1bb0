"""Boosting degraded replicas from a thread, so that no step waits for NVML."""

from __future__ import annotations

import atexit
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from ntp_ext.power.boost import DEADBAND, Feedback, PowerBoost, no_boost
from ntp_ext.power.budget import Ledger
from ntp_ext.power.governor import Governor
from ntp_ext.power.journal import Journal
from ntp_ext.power.limits import changes_elsewhere, watts
from ntp_ext.power.nvml import Gpu, Host, NvmlError

ROUND_SECONDS = 0.5
RESTORE_SECONDS = 5  # for other hosts to give back the power that a GPU here lent them

GpuName = int | str


class Boost(NamedTuple):
    """Holds a replica's enforced limits as a multiple of those found, and whether that will do."""

    factor: float = 1.0
    is_enough: bool = False


class PowerController:
    """Hands the power of dead GPUs to the replicas that lost them. Use it in a `with` statement.

    With no driver, permission or headroom it logs one warning and does nothing.

    Args:
        gpus: Those that it may change, by UUID or NVML's index, all of one NVLink domain. By
            default all of this host's. The domain's others count against the budget too.
        host: The GPUs, if they have been looked up already.
        ledger: For a domain of several hosts, each with a controller: one on a shared store.
        is_news: Given the kind of a warning, whether to log it. Each is logged once at most.

    Attributes:
        boosts: Of each replica, after the latest round.
    """

    def __init__(
        self,
        boost: PowerBoost | None = None,
        gpus: Iterable[GpuName] | None = None,
        *,
        host: Host | None = None,
        ledger: Ledger | None = None,
        is_news: Callable[[str], bool] | None = None,
    ) -> None:
        self.boosts: list[Boost] = []
        self._allowed = boost or PowerBoost()
        self._is_news = is_news
        self._told: set[str] = set()
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._count = 0
        self._replicas: list[tuple[str, ...]] = []
        self._feedback: dict[tuple[str, ...], Feedback] = {}
        self._due = 0.0  # of the next round
        self._deadline = math.inf  # of closing
        self._thread = threading.Thread(target=self._serve, name="ntp-power", daemon=True)
        self._journal = Journal()
        try:
            self._host = host or Host.find()
        except NvmlError as error:
            self._host = Host([], [])
            self._tell("driver", no_boost(f"it cannot reach NVML ({error})"))
            return
        ours = self._host.gpus if gpus is None else [self._find(name) for name in gpus]
        domains = [each for each in self._host.domains().values() if set(each) & set(ours)]
        if len(domains) > 1:
            raise ValueError("those GPUs are in several NVLink domains: give each its controller")
        if not domains:
            self._tell("driver", no_boost("it has no GPU"))
            return
        self._governor = Governor(
            domains[0],
            self._allowed,
            self._journal,
            ledger or Ledger(),
            self._tell,
            self._host.lost,
        )
        self._governor.ours = {gpu.uuid for gpu in ours}
        self._thread.start()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def assign(self, replicas: Sequence[Sequence[GpuName]], lags: Sequence[float]) -> None:
        """Say which GPUs of the domain work, at the start and after each failure or rejoin.

        Args:
            replicas: Each one's GPUs. Those on other hosts go by UUID.
            lags: How many times a healthy replica's compute time each should take without a
                boost, such as 8 / 7. With 1, a replica is not boosted.
        """
        _check(lags, len(replicas))
        self._count = len(replicas)
        if self._thread.is_alive():
            uuids = [tuple(map(self._uuid, replica)) for replica in replicas]
            self._orders.put(partial(self._assign, uuids, list(lags)))

    def observe(self, lags: Sequence[float | None]) -> None:
        """Note each replica's time for a sample over a healthy one's, if known, after a step."""
        _check([1 if lag is None else lag for lag in lags], self._count)
        if self._thread.is_alive():
            self._orders.put(partial(self._observe, list(lags)))

    def wait(self) -> None:
        """Return once the calls so far have been acted on. Training has no need to."""
        done = threading.Event()
        self._orders.put(done.set)
        while self._thread.is_alive() and not done.wait(ROUND_SECONDS):
            pass

    def close(self) -> None:
        """Put the limits back."""
        atexit.unregister(self.close)
        if self._thread.is_alive():
            self._orders.put(self._retire)
            self._thread.join(3 * RESTORE_SECONDS)

    def _find(self, name: GpuName) -> Gpu:
        if not (gpu := self._host.gpu(name)):
            raise ValueError(f"NVML has no working GPU {name!r} on this host")
        return gpu

    def _uuid(self, name: GpuName) -> str:
        return name if isinstance(name, str) else self._find(name).uuid

    def _assign(self, replicas: list[tuple[str, ...]], lags: list[float]) -> None:
        self._replicas, self.boosts, self._due = replicas, [], 0
        self._governor.ours |= {uuid for uuids in replicas for uuid in uuids}
        self._feedback = {
            uuids: self._feedback.get(uuids) or Feedback(lag, self._allowed.cap)
            for uuids, lag in zip(replicas, lags, strict=True)
            if lag > 1 and set(uuids) & self._governor.limits.keys()
        }

    def _observe(self, lags: list[float | None]) -> None:
        for uuids, lag, boost in zip(self._replicas, lags, self.boosts, strict=False):
            if lag and (feedback := self._feedback.get(uuids)):
                before = feedback.wanted
                feedback.observe(lag, boost.factor)
                if feedback.wanted != before:
                    self._due = 0

    def _retire(self) -> None:
        self._assign([], [])
        self._deadline = time.monotonic() + RESTORE_SECONDS

    def _serve(self) -> None:
        try:
            for line in changes_elsewhere(self._journal):
                self._tell("journal", f"the limits as found may not be the site's, as {line}")
            self._round()
            while not self._is_closed:
                is_idle = self._governor.is_as_found and not self._feedback
                patience = None if is_idle else max(self._due - time.monotonic(), 0)
                with suppress(Empty):
                    self._orders.get(timeout=patience)()
                if time.monotonic() >= self._due:
                    self._round()
        except Exception as error:  # a full disk or a lost store must not end training
            cause = f"it failed ({(str(error) or repr(error)).splitlines()[0]})"
            self._tell("error", no_boost(cause))
        finally:
            self.boosts = []
            self._journal.release()
        for limit in self._governor.limits.values():
            if limit.gpu.uuid in self._governor.ours and limit.now != limit.found:
                logging.getLogger("ntp_ext").warning(
                    "%s is not back at %s: run `ntp-ext power restore`",
                    limit.gpu,
                    watts(limit.found),
                )

    @property
    def _is_closed(self) -> bool:
        is_closing = self._deadline < math.inf
        return is_closing and (self._governor.is_as_found or time.monotonic() > self._deadline)

    def _round(self) -> None:
        feedback = [self._feedback.get(uuids) for uuids in self._replicas]
        wanted = [each.wanted if each else 1 for each in feedback]
        self._governor.adjust(self._replicas, wanted, time.monotonic())
        self._due = time.monotonic() + ROUND_SECONDS
        factors = [self._enforced(uuids) for uuids in self._replicas]
        self.boosts = [
            Boost(factor, bool(each and factor > max(each.wanted * (1 - DEADBAND), 1)))
            for each, factor in zip(feedback, factors, strict=True)
        ]

    def _enforced(self, uuids: Sequence[str]) -> float:
        boosts = []
        for limit in filter(None, map(self._governor.limits.get, uuids)):
            with suppress(NvmlError):
                if limit.now > limit.found:
                    boosts.append(max(limit.gpu.enforced_limit() / limit.found, 1))
                    continue
            return 1.0
        return min(boosts, default=1.0)

    def _tell(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            if not self._is_news or self._is_news(kind):
                logging.getLogger("ntp_ext").warning("%s", text)


def warn_of_no_boost(cause: str) -> None:
    logging.getLogger("ntp_ext").warning("%s", no_boost(cause))


def _check(lags: Sequence[float], replicas: int) -> None:
    if len(lags) != replicas or not all(0 < lag < math.inf for lag in lags):
        raise ValueError(f"expected a positive lag for each of {replicas} replicas, not {lags}")
