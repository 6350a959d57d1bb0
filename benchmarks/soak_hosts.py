"""Where the soak's job runs: on one host that has its store, or on many that share an etcd."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch

from ntp_ext.comm import Member
from ntp_ext.control.address import LOOPBACK, Address
from ntp_ext.control.etcd import EtcdStore
from ntp_ext.control.status import Worker
from ntp_ext.launch.local import GRACE_SECONDS, Launch, _Forked, run_worker
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import WorkerSpec
from ntp_ext.plan import Layout

TIMEOUT = 30  # seconds

Work = Callable[[Member], object]


class OneHost(Launch):
    """Runs every supervisor in this process."""

    def __init__(self, work: Work, layout: Layout, pool: Executor) -> None:
        super().__init__(work, layout.world_size, TIMEOUT)
        self._pool = pool

    def join(self, worker: int) -> None:
        supervisor = Supervisor(self.address.connect(TIMEOUT), self.spawn, False, GRACE_SECONDS)
        self._pool.submit(supervisor.run, [WorkerSpec(self.address, worker, 0)])


class Hosts:
    """Makes each group a host, whose supervisor is a process. So is that of each joiner.

    Attributes:
        lost: The group of each host that was killed.
    """

    def __init__(self, work: Work, layout: Layout, etcd: str) -> None:
        self.address = Address.in_etcd(etcd, LOOPBACK, 0, layout.world_size)
        self.lost: list[int] = []
        self._work, self._layout = work, layout
        self._supervisors: dict[int, BaseProcess] = {}  # by worker
        for group in range(len(layout.degrees)):
            self._start(layout.ranks(group))

    def run(self) -> int:
        """Wait for all supervisors, and return the status of the last to end."""
        while running := [each for each in [*self._supervisors.values()] if _runs(each)]:
            wait([(last := running[0]).sentinel])
        return last.exitcode

    def join(self, worker: int) -> None:
        self._start([worker])

    def lose(self, group: int, workers: Sequence[Worker]) -> None:
        """Kill a host's supervisors with their workers, so that none is left to tell of it."""
        self.lost.append(group)
        self.kill([*self._layout.ranks(group), *(each.worker for each in workers)])

    def kill(self, workers: Sequence[int] = ()) -> None:
        """Kill the supervisors of `workers`, or else all, with their children."""
        for process in filter(_runs, map(self._supervisors.get, workers or self._supervisors)):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _start(self, workers: Sequence[int]) -> None:
        specs = [WorkerSpec(self.address, worker, rank) for rank, worker in enumerate(workers)]
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_supervise, args=(self._work, specs))
        process.start()
        self._supervisors |= dict.fromkeys(workers, process)


@contextmanager
def on_etcd(work: Work, layout: Layout, members: int) -> Iterator[Hosts]:
    """Start an etcd and a job in it, and check that the job leaves no key behind."""
    from etcd import Cluster  # the harness puts it on the path

    with Cluster(members) as cluster:
        hosts = Hosts(work, layout, cluster.url)
        try:
            yield hosts
        finally:
            hosts.kill()
        assert not (keys := EtcdStore(cluster.url).list_keys()), f"the job left keys: {keys[:8]}"


def _runs(process: BaseProcess) -> bool:
    return not wait([process.sentinel], 0)  # two threads that call `is_alive` can lose its status


def _supervise(work: Work, specs: Sequence[WorkerSpec]) -> None:
    def spawn(spec: WorkerSpec, pulse: socket.socket) -> _Forked:
        # A fork server of this process's own would import everything again.
        process = multiprocessing.get_context("fork").Process(
            target=lambda: run_worker(spec.report(pulse.detach(), TIMEOUT), work)
        )
        process.start()
        return _Forked(process)

    os.setpgid(0, 0)
    torch.set_num_threads(1)
    supervisor = Supervisor(specs[0].address.connect(TIMEOUT), spawn, False, GRACE_SECONDS)
    try:
        raise SystemExit(supervisor.run(specs))
    finally:
        supervisor.clean_up()
