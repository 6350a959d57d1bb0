"""Running a job's ranks as child processes on this host."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch.distributed import TCPStore

from ntp_ext.comm import Assembly, CommunicationError, Refusal

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 3


class RankFailure(RuntimeError):
    """A rank raised an exception or died."""


@contextmanager
def fork_server(modules: Sequence[str]) -> Iterator[None]:
    """Import `modules` once, in the background, in the process that ranks are forked from.

    None of them may touch CUDA, which does not survive a fork.
    """
    multiprocessing.set_forkserver_preload(list(modules))
    # The server must import from where this process does, and not from the current folder.
    environment = os.environ.copy()
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path))
    forkserver.ensure_running()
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


def launch(work: Callable[[Assembly], T], size: int, timeout: float) -> list[T]:
    """Run `work` on `size` ranks and return their results. No rank outlives this call."""
    # Given a port alone, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0), backlog=size)
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    context = multiprocessing.get_context("forkserver")
    task = pickle.dumps(work)
    ranks: dict[Connection, BaseProcess] = {}
    try:
        for rank in range(size):
            reports, report = context.Pipe(duplex=False)
            arguments = task, store.port, rank, size, timeout, report
            process = context.Process(target=_run_rank, args=arguments, name=f"rank {rank}")
            process.start()
            ranks[reports] = process
            report.close()
        return _results(ranks)
    finally:
        for child in ranks.values():
            child.kill()
        for reports, child in ranks.items():
            child.join()
            reports.close()


def _results(ranks: dict[Connection, BaseProcess]) -> list[Any]:
    """One rank's failure echoes through its peers' collectives, which often report first."""
    results: dict[Connection, Any] = {}
    echoes: dict[Connection, Exception] = {}
    while pending := [pipe for pipe in ranks if pipe not in results and pipe not in echoes]:
        ready: list[Any] = wait(pending, GRACE_SECONDS if echoes else None)
        if not ready:
            break
        for pipe in ready:
            try:
                outcome, value = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise RankFailure(_obituary(ranks[pipe])) from None
            if outcome == "failure":
                raise value
            (results if outcome == "result" else echoes)[pipe] = value
    for echo in echoes.values():
        raise echo
    return [results[pipe] for pipe in ranks]


def _obituary(process: BaseProcess) -> str:
    process.join(GRACE_SECONDS)
    code = process.exitcode or 0
    cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
    return f"{process.name} (pid {process.pid}) {cause or f'exited early with status {code}'}"


def _run_rank(
    task: bytes, port: int, rank: int, size: int, timeout: float, report: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers Ctrl-C for all
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // size, 1))

    def send(outcome: str, value: object) -> None:
        with suppress(OSError):
            sys.stdout.flush()
        report.send_bytes(pickle.dumps((outcome, value)))

    try:
        store = TCPStore(LOOPBACK, port, timeout=timedelta(seconds=timeout))
        send("result", pickle.loads(task)(Assembly(store, rank, size, rank, timeout)))
    except Refusal as refusal:
        send("failure", refusal)
    except BaseException as error:
        outcome = "echo" if isinstance(error, CommunicationError) else "failure"
        send(outcome, RankFailure(f"rank {rank} failed:\n{traceback.format_exc()}"))


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
