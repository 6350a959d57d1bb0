"""Supervising a user's program, under torchrun or as a worker that joins."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from ntp_ext.comm import JobFailure, Refusal
from ntp_ext.console import relayed_console
from ntp_ext.control import JobStore, StoreError
from ntp_ext.control.etcd import parse_url
from ntp_ext.control.membership import FAILED, REFUSED
from ntp_ext.control.rendezvous import Rendezvous
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import WorkerSpec

GRACE_SECONDS = 10  # a program may have logs of its own to close
RENDEZVOUS_SECONDS = 1800.0
PR_SET_PDEATHSIG = 1


def has_launcher() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def become_supervisor(etcd: str | None) -> NoReturn:
    """Replace this process with a supervisor, which frees all that the program has loaded."""
    sys.stdout.flush()
    sys.stderr.flush()
    root = str(Path(__file__).parents[2])  # the program may have put it on the path itself
    code = (
        f"import sys; sys.path.append({root!r}); from {__name__} import supervise; "
        f"sys.exit(supervise(sys.argv[1:], {etcd!r}))"
    )
    os.execv(sys.executable, [sys.executable, "-P", "-c", code, *sys.orig_argv[1:]])


@relayed_console()
def supervise(
    arguments: Sequence[str],
    store: str | None = None,
    *,
    on_progress: Callable[[], object] | None = None,
) -> int:
    """Run Python with `arguments` in place of this rank, and return the job's exit status.

    It is what `ntp-ext run` does. It outlives a worker that the job can do without, and returns 2
    for bad input, which a restart would not mend.

    Args:
        store: As for `init`.
        on_progress: For a watchdog. From the job's first step under `Elastic` on, it is called
            when any worker has stepped or communicated, up to ten times in a heartbeat timeout.
            The calls go on if the program does after its job. It must not block.
    """
    if not has_launcher():
        raise ValueError("start this with torchrun: torchrun ... -m ntp_ext run SCRIPT")
    if store is not None:
        parse_url(store)
    try:
        meeting = Rendezvous(RENDEZVOUS_SECONDS, store)
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr, flush=True)
        return REFUSED
    spec = WorkerSpec(meeting.address, meeting.worker, local_rank())
    # Whoever serves the store, the program must not try to as well.
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    supervisor = Supervisor(
        meeting.store,
        partial(_Program, arguments),
        has_store=spec.worker == 0 and not meeting.store.is_etcd,
        grace=GRACE_SECONDS,
        on_progress=on_progress,
    )
    meeting.register_agent()
    status = _run(supervisor, spec, speaks=spec.local_rank == 0)
    with suppress(StoreError):
        if supervisor.is_drained:  # and so its agent goes too
            meeting.unregister_agent()
        elif not status and supervisor.is_last and "TORCHELASTIC_RUN_ID" in os.environ:
            meeting.release_agents(GRACE_SECONDS)
    supervisor.clean_up()
    return status


def supervise_joiner(store: JobStore, spec: WorkerSpec, arguments: Sequence[str]) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    supervisor = Supervisor(
        store, partial(_Program, arguments), has_store=False, grace=GRACE_SECONDS
    )
    status = _run(supervisor, spec, speaks=True)
    supervisor.clean_up()
    return status


def _run(supervisor: Supervisor, spec: WorkerSpec, speaks: bool) -> int:
    try:
        return supervisor.run([spec])
    except (JobFailure, Refusal) as error:
        if speaks:
            print(f"error: {error}", file=sys.stderr, flush=True)
        return REFUSED if isinstance(error, Refusal) else FAILED


class _Program(subprocess.Popen[bytes]):
    """Runs a worker in a process group of its own.

    torchrun signals a whole group, and a data loader's processes would die before the save. They
    must not outlive a worker that dies, though.
    """

    def __init__(self, arguments: Sequence[str], spec: WorkerSpec, pulse: socket.socket) -> None:
        super().__init__(
            [sys.executable, *arguments],
            env=os.environ | spec.environment(pulse.fileno()),
            pass_fds=[pulse.fileno()],
            start_new_session=True,
            # Its pulse ends it with its supervisor too, but not before `init` or while frozen.
            preexec_fn=partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )

    def poll(self) -> int | None:
        if self.returncode is None and super().poll():
            self.kill()
        return self.returncode

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
