"""Starting a job in torchrun's store, and letting torchrun's agents go at its end."""

from __future__ import annotations

import json
import os
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ntp_ext.control.address import Address, is_listening
from ntp_ext.control.heartbeats import has_signed_off
from ntp_ext.control.store import POLL_SECONDS, StoreError
from ntp_ext.errors import Refusal

EXIT_BARRIER = "torchelastic/agent/terminal_state"
OWN_STORE = "ntp_ext/own"


class Rendezvous:
    """Opens a new job in the store that the launcher's environment names, or in an `etcd`.

    Attributes:
        worker: This process's rank at launch.
    """

    def __init__(self, timeout: float, etcd: str | None = None) -> None:
        found = dist.rendezvous("env://", timeout=timedelta(seconds=timeout))
        self._server, self.worker, size = next(found)
        # torchrun's store outlives a restart of its workers, and a process may start several jobs.
        attempt = f"ntp_ext/{self._restarts()}"
        prefix = f"{attempt}/{self._server.add(f'{attempt}/jobs of rank {self.worker}', 1)}"
        self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
        # Rank 0 decides, so that hosts that disagree on the store still meet, and can say so.
        if self.worker == 0:
            self._server.set(f"{prefix}/store", json.dumps(self._open(etcd, size)))
        if isinstance(chosen := json.loads(self._server.get(f"{prefix}/store")), str):
            raise Refusal(chosen)
        self.address = Address(**chosen)
        if not self.address.etcd:
            self.store = self.address.create(self._server, size)
            return
        try:
            self.address.connect_briefly().require()
        except StoreError as error:
            raise Refusal(f"cannot use the store: {error}") from None
        self.store = self.address.connect(timeout)

    def _restarts(self) -> str:
        """Count those that the store has seen. One that rank 0 serves is new at each.

        Each host's launcher has a count of its own, which starts at 0 on one that replaces another.
        """
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            self._server.set(OWN_STORE, "")  # for this rank's worker, which is told otherwise
        is_new = self._server.check([OWN_STORE])
        return "0" if is_new else os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

    def _open(self, etcd: str | None, workers: int) -> dict[str, Any] | str:
        """Give the job's address, or why it has none."""
        try:
            own = self.address
            return asdict(Address.in_etcd(etcd, own.host, own.port, workers) if etcd else own)
        except Refusal as refusal:
            return str(refusal)

    def register_agent(self) -> None:
        self.store.backend.set(f"agent/{self.worker}", os.environ.get("GROUP_RANK", ""))

    def unregister_agent(self) -> None:
        self.store.backend.delete_key(f"agent/{self.worker}")

    def release_agents(self, patience: float) -> None:
        """Open torchrun's exit barrier, where its agents would wait five minutes for a lost one.

        Its store ends with the first host's agent, so the others must have come to the barrier.
        """
        if not is_listening(self.address.host, self.address.port):  # then there is no barrier
            return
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
