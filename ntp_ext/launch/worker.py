"""What a supervisor tells a worker that it starts, and how the worker joins the job."""

from __future__ import annotations

import json
import os
import signal
from dataclasses import asdict, dataclass
from typing import Self

from ntp_ext.comm import Member
from ntp_ext.control.address import LOOPBACK, Address
from ntp_ext.launch.progress import report_progress
from ntp_ext.native import start_pulse

WORKER_SPEC = "NTP_EXT_WORKER"  # in a worker's environment
# These stop a job with a save: Ctrl-C, a closed terminal, and a scheduler's warnings.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def leave_signals_to_supervisor() -> None:
    """Ignore what comes to a whole job, unless the program handles it. SIGTERM drains a worker."""
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        if number == signal.SIGINT or signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class WorkerSpec:
    """Says which worker to be. `group_id` is the group that a joiner is meant for, if any."""

    address: Address
    worker: int
    local_rank: int
    group_id: int | None = None

    def environment(self, pulse: int) -> dict[str, str]:
        return {WORKER_SPEC: json.dumps(asdict(self) | {"pulse": pulse})}

    @classmethod
    def take(cls) -> tuple[Self, int] | None:
        """Take the spec and the pulse's socket out of the environment. They serve one job only."""
        text = os.environ.get(WORKER_SPEC)
        if not text:
            return None
        os.environ[WORKER_SPEC] = ""
        fields = json.loads(text)
        pulse, address = fields.pop("pulse"), Address(**fields.pop("address"))
        return cls(address, **fields), pulse

    def report(self, pulse: int, timeout: float) -> Member:
        """Connect to the job as the worker that the supervisor is waiting for."""
        tripwire = start_pulse(pulse)
        leave_signals_to_supervisor()
        if self.address.host == LOOPBACK:
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        store = self.address.connect(timeout)
        member = Member(store, self.worker, self.local_rank, timeout, self.group_id, tripwire)
        report_progress(member)
        if not member.joiner:
            member.enlist()
        return member
