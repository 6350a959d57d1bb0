"""Running under the `ft_launcher` of NVIDIA's Resiliency Extension, with its heartbeats.

NVRx kills the process whose heartbeats stop, and restarts the job when a rank's process ends. So
they come from the supervisor, which outlives its worker, and stand for the whole job's progress.
"""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from typing import Any

import ntp_ext

MONITOR = "FT_RANK_MONITOR_IPC_SOCKET"  # in the environment of ft_launcher's ranks
REFUSED = 2  # the exit status for bad input
LOOK_SECONDS = 0.5
NEVER = 365 * 24 * 3600  # seconds


def supervise(arguments: Sequence[str], store: str | None = None) -> int:
    """Do as `ntp_ext.supervise`, send NVRx's heartbeats, and ask it to restart no refusal."""
    launcher, release = os.getppid(), _release()
    if MONITOR not in os.environ:
        raise ValueError("--nvrx is for a job that NVRx's ft_launcher starts")
    nvrx = import_module("nvidia_resiliency_ext.fault_tolerance")
    client = nvrx.RankMonitorClient()
    client.init_workload_monitoring()
    del os.environ[MONITOR]  # it serves one client, and would keep the program's own waiting
    # A monitor breaks for good if a restart ends before its first message. This one is no beat.
    client.end_all_sections()
    status = None
    try:
        _review(client.cfg)
        with _beating(client, launcher) as beat:
            status = ntp_ext.supervise(arguments, store, on_progress=beat)
        return status
    except ValueError:
        status = REFUSED
        raise
    finally:
        # From 0.6 on, a launcher that is asked to stop may exit with 0, as if the job were done.
        if status == REFUSED and release < (0, 6):
            action = nvrx.WorkloadAction.ShutdownWorkload
            request = nvrx.WorkloadControlRequest(action, "ntp_ext refused the job's input")
            with suppress(OSError, EOFError):  # a launcher that has gone restarts nothing
                client.send_workload_control_request(request)


@contextmanager
def _beating(client: Any, launcher: int) -> Iterator[Callable[[], None]]:
    """Give a call that asks for a heartbeat. A thread sends it, as a monitor may be slow."""
    due, stopped = threading.Event(), threading.Event()

    def serve() -> None:
        is_heard = True
        while not stopped.wait(LOOK_SECONDS):
            if os.getppid() != launcher:  # it was killed, and nothing else would stop the job
                os.kill(os.getpid(), signal.SIGTERM)
                return
            if is_heard and due.is_set():
                due.clear()
                try:
                    client.send_heartbeat()
                except Exception as error:  # as when a restart begins, and the job has yet to save
                    _warn(f"NVRx takes no more heartbeats: {error}")
                    is_heard = False

    threading.Thread(target=serve, name="ntp-nvrx", daemon=True).start()
    try:
        yield due.set
    finally:
        stopped.set()


def _review(settings: Any) -> None:
    """Refuse a launcher's setting that cannot work, and say once what the user should know."""
    if settings.rank_out_of_section_timeout is not None:
        raise ValueError(
            "--nvrx sends heartbeats and opens no sections, so NVRx would end a healthy job: "
            "take rank_out_of_section_timeout out of its settings"
        )
    if os.environ["RANK"] != "0":
        return
    # The launcher picks a new port at each start, and `status`, `drain` and `join` need it.
    _warn(f"the job is at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")
    if (settings.node_health_check_interval or NEVER) < NEVER:
        _warn(
            "NVRx's health check restarts the job for one bad GPU or NIC. To go on with the other "
            "GPUs instead, give ft_launcher --ft-node-health-check-interval inf"
        )


def _release() -> tuple[int, ...]:
    """Give the version of NVRx, and refuse if there is none that works."""
    name, advice = "nvidia-resiliency-ext", "pip install 'ntp-ext[nvrx]'"
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise ValueError(f"--nvrx needs {name}: {advice}") from None
    release = tuple(map(int, re.findall("[0-9]+", version)[:3]))
    if release < (0, 4, 1):
        raise ValueError(f"--nvrx needs {name} 0.4.1 or later, not {version}: {advice}")
    return release


def _warn(text: str) -> None:
    logging.getLogger("ntp_ext").warning("%s", text)
