"""No order of failures, rejoins, NVML errors and crashes breaks a limit or leaves one changed."""

import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch.distributed as dist
from gpus import NO_PERMISSION, UNKNOWN, Gpus, using
from hypothesis import given, settings
from hypothesis import strategies as st

from ntp_ext import PowerBoost
from ntp_ext.power import governor, restore
from ntp_ext.power.budget import Ledger
from ntp_ext.power.governor import Governor
from ntp_ext.power.journal import Journal
from ntp_ext.power.nvml import Gpu, Host

COUNT = 6
cards, hosts = st.integers(0, COUNT - 1), st.integers(0, 1)
rounds = st.tuples(st.just("round"), hosts, st.floats(1, 1.6), st.none() | st.integers(0, 5))
events = st.one_of(
    rounds,
    rounds,
    st.tuples(st.sampled_from(["fail", "lose", "rejoin"]), cards),
    st.tuples(st.just("learn"), hosts),
    st.tuples(st.just("restart"), hosts),
    st.tuples(st.just("set_error"), cards, st.sampled_from([0, UNKNOWN, NO_PERMISSION])),
    st.tuples(st.just("sets_despite_error"), cards, st.just(1)),
    st.tuples(st.just("read_error"), cards, st.sampled_from([0, UNKNOWN])),
    st.tuples(st.just("clock_events"), cards, st.sampled_from([0, 0x20, 0x80])),
    st.tuples(st.just("outside_cap"), cards, st.sampled_from([0, 450_000, 530_000])),
)


class Killed(BaseException):
    """As with SIGKILL, nothing that the process tries afterwards has any effect."""


class Domain:
    """Two replicas across the hosts, each of which learns of a change in its own time."""

    def __init__(self, gpus, boost, hosts):
        self.gpus, self.boost, self.hosts = gpus, boost, hosts
        self.store, self.clock = dist.HashStore(), 0
        self.working = set(range(COUNT))
        self.views, self.governors, self.journals = {}, {}, {}
        for host in range(hosts):
            self.restart(host)
        for host in range(hosts):
            self.round(host, 1)

    def restart(self, host):
        host %= self.hosts
        if host in self.journals:
            self.journals[host].release()
        os.environ["NTP_TEST_HOST"] = str(host)
        (local, lost), journal = Host.find(), Journal()
        ledger = Ledger(self.store) if self.hosts > 1 else Ledger()
        self.governors[host] = Governor(local, self.boost, journal, ledger, lambda *_: None, lost)
        self.governors[host].ours, self.journals[host] = {gpu.uuid for gpu in local}, journal
        self.learn(host)

    def learn(self, host):
        replicas = [[n for n in self.working if n % 2 == parity] for parity in (0, 1)]
        self.views[host % self.hosts] = [[self.gpus[n].uuid for n in each] for each in replicas]

    def round(self, host, wanted, dies_after=None):
        host, self.clock = host % self.hosts, self.clock + 20
        replicas, set_limit, calls = self.views[host], Gpu.set_limit, []

        def set_until_killed(gpu, limit):
            calls.append(limit)
            if dies_after is not None and len(calls) > dies_after:
                raise Killed
            set_limit(gpu, limit)

        boosts = [wanted if len(replica) < COUNT // 2 else 1 for replica in replicas]
        with patch.object(Gpu, "set_limit", set_until_killed):
            try:
                self.governors[host].adjust(replicas, boosts, self.clock)
            except Killed:
                self.restart(host)

    def fail(self, card):
        self.working.discard(card)

    def lose(self, card):
        self.fail(card)
        self.gpus[card].is_lost = True

    def rejoin(self, card):
        if not self.gpus[card].is_lost:
            self.working.add(card)


@patch.object(governor, "ABSENCE_SECONDS", math.inf)  # here a host may be slow, but is never gone
@pytest.mark.slow
def test_limits_hold_and_come_back(host_nvml):
    boosted = []

    @settings(max_examples=300)
    @given(
        st.sampled_from([1, 2]),
        st.sampled_from([None, 3000, 3200, 9000]),
        st.sampled_from([1.1, 1.3, 2]),
        st.sets(cards, min_size=1, max_size=2),
        st.floats(1.05, 1.6),
        st.lists(events, min_size=5, max_size=30),
        st.booleans(),
    )
    def check(hosts, budget, cap, first_failures, first_boost, script, ends_orderly):
        with TemporaryDirectory() as folder:
            gpus = Gpus(host_nvml, Path(folder), COUNT, hosts=hosts)
            with using(gpus.environment):
                domain = Domain(gpus, PowerBoost(budget, cap), hosts)
                start = [*(("fail", card) for card in first_failures), ("learn", 0), ("learn", 1)]
                for name, *arguments in (
                    start + [("round", h, first_boost) for h in (0, 1, 0)] + script
                ):
                    if hasattr(domain, name):
                        getattr(domain, name)(*arguments)
                    else:
                        setattr(gpus[arguments[0]], name, arguments[1])
                boosted.append(max(card.highest for card in gpus.cards) > 500_000)
                end(domain, ends_orderly)
            assert gpus.peak <= (budget or 3000)
            assert max(card.highest for card in gpus.cards) <= min(500_000 * cap, 700_000)
            assert (gpus.limits, gpus.journaled) == ([500] * COUNT, [])

    check()
    assert sum(boosted) > len(boosted) / 2


def test_a_host_that_is_lost_while_boosted_does_not_starve_a_gpu_that_rejoins(make_gpus):
    gpus = make_gpus(COUNT, hosts=2)
    domain = Domain(gpus, PowerBoost(), hosts=2)
    domain.fail(0)
    for host in 0, 1, 0, 1:
        domain.learn(host)
        domain.round(host, 1.3)
    assert gpus.limits == [200, 500, 650, 500, 650, 500]
    domain.working = {0, 1, 2}
    domain.learn(0)
    domain.round(0, 1.3)
    assert gpus.limits[:3] == [200, 500, 500]
    domain.round(0, 1.3)
    assert gpus.limits[:3] == [500, 500, 500]


def end(domain, is_orderly):
    for card in domain.gpus.cards:
        card.set_error = card.read_error = 0
    if is_orderly:
        for host in [*range(domain.hosts)] * 2:
            domain.views[host] = []
            domain.round(host, 1)
        # A new process has no handle to see that a GPU is lost, so that one's boost still counts.
        is_any_lost_high = any(c.is_lost and c.highest > 500_000 for c in domain.gpus.cards)
        for card in domain.gpus.cards:
            assert (
                card.is_lost or card.limit == 500_000 or (card.limit < 500_000 and is_any_lost_high)
            )
    for host in range(domain.hosts):
        domain.journals[host].release()
    for card in domain.gpus.cards:
        card.is_lost = False
    for lower_only in True, False:
        for host in range(domain.hosts):
            os.environ["NTP_TEST_HOST"] = str(host)
            restore(lower_only)
