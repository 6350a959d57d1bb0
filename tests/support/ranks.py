"""Running test code on a job of real processes."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from gpus import use
from stand_in import NEW

from ntp_ext.comm import Backend, Job
from ntp_ext.control import JobStore
from ntp_ext.control.heartbeats import set_heartbeat_timeout
from ntp_ext.launch.local import GRACE_SECONDS, Launch
from ntp_ext.launch.start import start_job
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import WorkerSpec
from ntp_ext.native import Nccl
from ntp_ext.plan import Layout

SCRIPTED, FIRED = "faults/scripted", "faults/fired"


def note(job, key, fault):
    """In the store, which outlives the worker."""
    store = job.member.store.backend
    store.append(key, f"{fault}\n")
    store.check([key])  # an append waits for no answer


def _assert_all_fired(store):
    scripted, fired = (
        set(store.get(key).decode().splitlines() if store.check([key]) else ())
        for key in (SCRIPTED, FIRED)
    )
    assert scripted <= fired, f"faults that never fired: {sorted(scripted - fired)}"


class Outcomes(list):
    """What the workers that reached their end returned, in the order of `workers`."""

    workers: list[int]
    status: int
    joiners: list[int]  # their exit statuses


@dataclass(frozen=True)
class Ranks:
    device: str = "cpu"
    nccl_path: str | None = None
    nccl_version: int = NEW  # that the stand-in claims
    nvml: dict | None = None  # the environment of some `Gpus`
    etcd: str | None = None
    hosts: tuple = ()  # each worker's (host, local rank) among those

    def __call__(
        self, tp, work, *arguments, timeout=90, heartbeat=30, joiners=0, interleave=1, **options
    ):
        """Run `work(job, *arguments, **options)` on each worker. Joiners start with the rest.

        If `tp` is a number of workers, they find their layout themselves.
        """
        layout = None if isinstance(tp, int) else Layout.of(tp)
        with TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            bound = partial(_call, work, arguments, options)
            task = partial(self._run, layout, interleave, heartbeat, bound, Path(folder))
            launch = Launch(task, layout.world_size if layout else tp, timeout, self.etcd)
            joins = [pool.submit(_join, launch, timeout) for _ in range(joiners)]
            store = launch.address.connect(timeout)
            try:
                with patch.object(JobStore, "delete"):  # the faults' notes are still to be read
                    status = launch.run()
            finally:
                _assert_all_fired(store.backend)
            joined = [join.result() for join in joins]
            files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name))
            outcomes = Outcomes(pickle.loads(file.read_bytes()) for file in files)
        outcomes.workers, outcomes.status = [int(file.name) for file in files], status
        outcomes.joiners = joined
        return outcomes

    def _run(self, layout, interleave, heartbeat, work, folder, member):
        if self.nvml:
            host, member.local_rank = (
                self.hosts[member.worker] if self.hosts else (0, member.worker)
            )
            use(self.nvml | {"NTP_TEST_HOST": str(host)})
        if self.nccl_path:
            os.environ["HOST_NCCL_VERSION"] = str(self.nccl_version)
            set_heartbeat_timeout(member.store, heartbeat)
            job = Job(
                member, layout, Backend(torch.device("cpu"), Nccl(self.nccl_path)), interleave
            )
        else:
            job = start_job(member, layout, self.device, heartbeat, interleave=interleave)
        torch.manual_seed(0)
        with job:
            (folder / str(job.worker)).write_bytes(pickle.dumps(work(job)))


def _call(work, arguments, options, job):
    return work(job, *arguments, **options)


def _join(launch, timeout):
    store = launch.address.connect(timeout)
    supervisor = Supervisor(store, launch.spawn, has_store=False, grace=GRACE_SECONDS)
    return supervisor.run([WorkerSpec(launch.address, store.new_worker(), 0)])
