"""Starting a job in torchrun's store, and letting torchrun's agents go at its end."""

from __future__ import annotations

import os
import time
from datetime import timedelta

import torch.distributed as dist

from ntp_ext.control.address import Address
from ntp_ext.control.heartbeats import has_signed_off
from ntp_ext.control.store import POLL_SECONDS

EXIT_BARRIER = "torchelastic/agent/terminal_state"


class Rendezvous:
    """Opens a new job in the store that the launcher's environment names.

    Attributes:
        worker: This process's rank at launch.
    """

    def __init__(self, timeout: float) -> None:
        found = dist.rendezvous("env://", timeout=timedelta(seconds=timeout))
        self._server, self.worker, size = next(found)
        # torchrun's store outlives a restart of its workers, and a process may start several jobs.
        attempt = f"ntp_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        prefix = f"{attempt}/{self._server.add(f'{attempt}/jobs of rank {self.worker}', 1)}"
        self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
        self.store = self.address.create(self._server, size)

    def register_agent(self) -> None:
        self.store.backend.set(f"agent/{self.worker}", os.environ.get("GROUP_RANK", ""))

    def unregister_agent(self) -> None:
        self.store.backend.delete_key(f"agent/{self.worker}")

    def release_agents(self, patience: float) -> None:
        """Open torchrun's exit barrier, where its agents would wait five minutes for a lost one.

        The store ends with this host's agent, so the others must have come to the barrier first.
        """
        store, barrier = self.store, f"{os.environ['TORCHELASTIC_RUN_ID']}/{EXIT_BARRIER}"
        keys = [f"agent/{w}" for w in range(store.launched()) if has_signed_off(store, w)]
        agents = {store.backend.get(key) for key in keys if store.backend.check([key])}
        if len(agents) < int(os.environ.get("GROUP_WORLD_SIZE", 0)):
            deadline = time.monotonic() + patience
            while self._server.add(f"{barrier}/num_members", 0) < len(agents) - 1:
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
            self._server.set(f"{barrier}/last_member", "")
