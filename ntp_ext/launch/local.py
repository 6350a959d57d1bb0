"""Running a job's workers as child processes on this host."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from ntp_ext.comm import Member
from ntp_ext.control.address import LOOPBACK, Address, serve_on_loopback
from ntp_ext.control.membership import FAILED
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import STOP_SIGNALS, WorkerSpec, leave_signals_to_supervisor

GRACE_SECONDS = 3


@contextmanager
def fork_server(modules: Sequence[str]) -> Iterator[None]:
    """Import `modules` once, in the background, in the process that ranks are forked from.

    None of them may touch CUDA, which does not survive a fork.
    """
    multiprocessing.set_forkserver_preload(list(modules))
    # The server must import from where this process does, and not from the current folder.
    environment = os.environ.copy()
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path))
    # A signal to the whole process group must spare the server, which reports the workers' ends.
    for helper in resource_tracker, forkserver:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        helper.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        # multiprocessing has no public way to keep its two helpers from outliving this process.
        server: Any = forkserver._forkserver
        tracker: Any = resource_tracker._resource_tracker
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()
        tracker._stop()


class Launch:
    """Runs a job whose store is in this process and listens on loopback only, or in an `etcd`."""

    def __init__(
        self, work: Callable[[Member], object], size: int, timeout: float, etcd: str | None = None
    ) -> None:
        self._task = pickle.dumps(work)
        self._size = size
        self._timeout = timeout
        self._store = (
            Address.in_etcd(etcd, LOOPBACK, 0, size).connect(timeout)
            if etcd
            else serve_on_loopback(size)
        )
        self.address = Address.of(self._store)

    def run(self) -> int:
        """Supervise the workers until the job ends, and return its exit status."""
        specs = [WorkerSpec(self.address, worker, worker) for worker in range(self._size)]
        supervisor = Supervisor(self._store, self.spawn, has_store=True, grace=GRACE_SECONDS)
        try:
            return supervisor.run(specs)
        finally:
            supervisor.clean_up()

    def spawn(self, spec: WorkerSpec, pulse: socket.socket) -> _Forked:
        arguments = self._task, spec, pulse, self._size, self._timeout
        process = multiprocessing.get_context("forkserver").Process(target=_work, args=arguments)
        process.start()
        return _Forked(process)


class _Forked:
    """Gives a multiprocessing process the methods of a `subprocess.Popen`."""

    def __init__(self, process: BaseProcess) -> None:
        self._process = process
        self.pid = process.pid or 0
        self.kill, self.wait = process.kill, process.join

    def poll(self) -> int | None:
        return self._process.exitcode


def _work(task: bytes, spec: WorkerSpec, pulse: socket.socket, size: int, timeout: float) -> None:
    leave_signals_to_supervisor()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // size, 1))
    run_worker(spec.report(pulse.detach(), timeout), lambda member: pickle.loads(task)(member))


def run_worker(member: Member, work: Callable[[Member], object]) -> None:
    """Tell the job how `work` ended. Its error goes to the log, and a supervisor says it once."""
    try:
        work(member)
    except SystemExit as stop:
        if stop.code:
            member.fail(stop)
            raise
    except BaseException as error:
        member.fail(error)
        if not member.is_active:  # its failure is not the job's
            text = f"error: {error}\n" if isinstance(error, ValueError) else traceback.format_exc()
            sys.stderr.write(text)
        sys.exit(FAILED)
    member.exit()
