"""An operator's hold on a running job."""

from __future__ import annotations

import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import typer

from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.comm import JobFailure
from ntp_ext.control import Address, JobStore, Status, StoreError
from ntp_ext.control.address import PROBE_SECONDS
from ntp_ext.control.etcd import parse_url
from ntp_ext.control.heartbeats import has_signed_off
from ntp_ext.control.membership import Event, MembershipLog
from ntp_ext.launch.torchrun import supervise_joiner
from ntp_ext.launch.worker import WorkerSpec
from ntp_ext.plan import Layout

POLL_SECONDS = 0.1


class Remote:
    def __init__(self, target: str, etcd: str | None = None) -> None:
        self.record = None
        if target.startswith("etcd:"):
            target, etcd = "", target
        if etcd is not None:
            parse_url(etcd)
        elif not target:
            raise ValueError("name the job, or its etcd with --store")
        if etcd and not (target and Path(target).is_dir()):
            store, target = _find_in(etcd, target), target or etcd
        elif not Path(target).exists() and (
            match := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", target)
        ):
            store = Address(match[1], int(match[2]), prefix="").probe()
        elif Path(target).is_dir():
            folder = RunFolder(Path(target))
            is_held = folder.is_held()
            self.record = None if is_held and not folder.record.exists() else folder.read_record()
            store = self.record.find_job(etcd) if self.record else None
            if is_held and not store:
                raise JobFailure(f"the job in {target} is starting")
        else:
            raise ValueError(
                f"{target} is neither the folder of a run nor HOST:PORT. "
                "A job that is starting makes its folder within seconds"
            )
        if store is None:
            raise JobFailure(f"no job is running at {target}")
        self.store = store
        self.log = MembershipLog(store)

    def status(self) -> Status:
        self.log.refresh()
        if self.log.outcome:
            raise JobFailure("the job has ended")
        if not (status := Status.read(self.store)):
            raise JobFailure("the job is starting, and has no Trainer yet")
        return status

    def steps(self) -> int:
        return int(self.store.wait_for("steps"))

    def drain(self, workers: Sequence[int], host: str | None) -> str:
        status = self.status()
        on_host = [each.worker for each in status.workers if each.host == host]
        if host is not None and not on_host:
            hosts = ", ".join(sorted({each.host for each in status.workers}))
            raise ValueError(f"the job has no worker on {host}; its hosts are {hosts}")
        if not (chosen := sorted({*workers, *on_host})):
            raise ValueError("name the workers to drain, or a --host")
        for worker in set(chosen) - self.log.live:
            raise ValueError(f"the job has no worker {worker}: see `ntp-ext status`")
        for worker in chosen:
            self.log.post(Event("drain", worker))
        asked = len(self.log.events)
        while (status := self.status()).answered < asked and _names(status) & set(chosen):
            time.sleep(POLL_SECONDS)
        if kept := sorted(_names(status) & set(chosen)):
            reasons = [cause for cause in status.causes if "cannot leave" in cause]
            raise JobFailure("; ".join(reasons) or f"the job kept workers {kept}")
        left = f"worker{'s' * (len(chosen) > 1)} {', '.join(map(str, chosen))} left"
        return f"{left}, and the layout is {status.tp}"

    def join(
        self, program: Sequence[str], replica: int | None, group: int | None, gpu: int | None
    ) -> int:
        """Run a new worker, and return its status when it has left or the job has ended."""
        status = self.status()
        launched = Layout.of(status.launched)
        if replica is not None and (launched.has_stages or group is not None):
            raise ValueError("groups change replicas in a job with stages: pass --group alone")
        flag, group = ("--group", group) if replica is None else ("--replica", replica)
        if group is not None and not 0 <= group < len(launched.degrees):
            raise ValueError(f"{flag} must be from 0 to {len(launched.degrees) - 1}, not {group}")
        if gpu is not None and gpu < 0:
            raise ValueError(f"--gpu must be at least 0, not {gpu}")
        worker, address = self.store.new_worker(), Address.of(self.store)
        gpu = self._claim_gpu(status, worker) if gpu is None else gpu
        typer.echo(f"starting worker {worker} with local rank {gpu}")
        done = threading.Event()
        narrator = threading.Thread(target=self._narrate, args=(worker, done), daemon=True)
        narrator.start()
        try:
            spec = WorkerSpec(address, worker, gpu, group)
            return supervise_joiner(address.connect(PROBE_SECONDS), spec, program)
        finally:
            done.set()
            narrator.join()

    def _claim_gpu(self, status: Status, worker: int) -> int:
        """Take this host's first GPU that no worker has, counting those that are still starting."""
        host, store = socket.gethostname(), self.store
        live = [each for each in status.workers if each.worker in self.log.live]
        taken = {each.local_rank for each in live if each.host == host}
        gone = self.log.known - self.log.live
        for gpu in count():
            holder = store.claimant(host, gpu)
            is_free = holder is None or holder in gone or has_signed_off(store, holder)
            if is_free and gpu not in taken and store.claim(host, gpu, worker, holder):
                break
        return gpu

    def _narrate(self, worker: int, done: threading.Event) -> None:
        said = ""
        with suppress(StoreError):
            while not done.wait(POLL_SECONDS):
                status = Status.wait_for(self.store)
                for each in (each for each in status.workers if each.worker == worker):
                    stage = f"stage {each.stage} of " * bool(each.layers)
                    place = f"is shard {each.shard} of {stage}replica {each.replica}"
                    if each.shard is None:
                        place = "waits as a spare"
                    if place != said:
                        typer.echo(
                            f"worker {worker} {(said := place)}, and the layout is {status.tp}"
                        )
        if not said:
            typer.echo(f"worker {worker} ended before it had joined the job")


def _find_in(etcd: str, name: str) -> JobStore | None:
    """Find the job whose name is `name`, or that and the random part of it."""
    jobs = Address.all_in_etcd(etcd)
    named = [job for job in jobs if name in ("", str(job), str(job).rpartition("-")[0])]
    running = {str(job): store for job in named if (store := job.probe())}
    if len(running) > 1:
        raise ValueError(f"{etcd} has several jobs, so name one: {', '.join(running)}")
    return next(iter(running.values()), None)


def _names(status: Status) -> set[int]:
    return {each.worker for each in status.workers}
