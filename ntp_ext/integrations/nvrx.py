"""Running under the `ft_launcher` of NVIDIA's Resiliency Extension, with its heartbeats.

NVRx kills the process whose heartbeats stop, and restarts the job when a rank's process ends. So
they come from the supervisor, which outlives its worker, and stand for the whole job's progress.
"""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

import ntp_ext

DISTRIBUTION, OLDEST = "nvidia-resiliency-ext", "0.4.1"
MONITOR = "FT_RANK_MONITOR_IPC_SOCKET"  # in the environment of ft_launcher's ranks
REFUSED = 2  # the exit status for bad input
LOOK_SECONDS = 1
NEVER = 365 * 24 * 3600  # seconds


def supervise(arguments: Sequence[str], store: str | None = None) -> int:
    """Do as `ntp_ext.supervise`, send NVRx's heartbeats, and let it restart no refusal."""
    launcher, nvrx = os.getppid(), _import_nvrx()
    if MONITOR not in os.environ:
        raise ValueError("--nvrx is for a job that NVRx's ft_launcher starts")
    client = nvrx.RankMonitorClient()
    client.init_workload_monitoring()
    del os.environ[MONITOR]  # it serves one client, and would keep the program's own waiting
    # A monitor breaks for good if a restart ends before its first message. This one is no beat.
    client.end_all_sections()
    status = None
    try:
        _check_settings(client.cfg)
        if os.environ["RANK"] == "0":
            _introduce(client.cfg)
        with _Heart(client, launcher) as heart:
            status = ntp_ext.supervise(arguments, store, on_progress=heart.beat)
        return status
    except ValueError:
        status = REFUSED
        raise
    finally:
        if status == REFUSED:
            action = nvrx.WorkloadAction.ShutdownWorkload
            request = nvrx.WorkloadControlRequest(action, "ntp_ext refused the job's input")
            with suppress(OSError, EOFError):  # a launcher that has gone restarts nothing
                client.send_workload_control_request(request)


class _Heart:
    """Sends heartbeats from a thread, so that a slow monitor cannot hold up the supervisor."""

    def __init__(self, client: Any, launcher: int) -> None:
        self._client, self._launcher = client, launcher
        self._due, self._stopped = threading.Event(), threading.Event()

    def __enter__(self) -> _Heart:
        for task in self._send, self._watch_launcher:
            threading.Thread(target=task, name="ntp-nvrx", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._due.set()

    def beat(self) -> None:
        self._due.set()

    def _send(self) -> None:
        try:
            while self._due.wait() and not self._stopped.is_set():
                self._due.clear()
                self._client.send_heartbeat()
        except _import_nvrx().RankMonitorClientError as error:
            # As when a restart begins, and the job has yet to save.
            logging.getLogger("ntp_ext").warning("NVRx takes no more heartbeats: %s", error)

    def _watch_launcher(self) -> None:
        """Stop as if asked to once the launcher is dead, as nothing else would tell the job."""
        while not self._stopped.wait(LOOK_SECONDS):
            if os.getppid() != self._launcher:
                os.kill(os.getpid(), signal.SIGTERM)
                return


def _check_settings(settings: Any) -> None:
    if settings.rank_out_of_section_timeout is not None:
        raise ValueError(
            "--nvrx sends heartbeats and opens no sections, so NVRx would end a healthy job: "
            "take rank_out_of_section_timeout out of its settings"
        )


def _introduce(settings: Any) -> None:
    say = logging.getLogger("ntp_ext").warning
    # The launcher picks a new port at each start, and `status`, `drain` and `join` need it.
    say("the job is at %s:%s", os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    if (settings.node_health_check_interval or NEVER) < NEVER:
        say(
            "NVRx's health check restarts the job for one bad GPU or NIC. To go on with the other "
            "GPUs instead, give ft_launcher --ft-node-health-check-interval inf"
        )


def _import_nvrx() -> Any:
    advice = "pip install 'ntp-ext[nvrx]'"
    try:
        version = metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise ValueError(f"--nvrx needs {DISTRIBUTION}: {advice}") from None
    from packaging.version import Version

    if Version(version) < Version(OLDEST):
        raise ValueError(f"--nvrx needs {DISTRIBUTION} {OLDEST} or later, not {version}: {advice}")
    return import_module("nvidia_resiliency_ext.fault_tolerance")
