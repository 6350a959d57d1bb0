"""Serving a job's store, and finding it."""

from __future__ import annotations

import socket
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Self

from torch.distributed import PrefixStore, Store, TCPStore

from ntp_ext.control.store import JobStore, StoreError

LOOPBACK = "127.0.0.1"
DIRECTORY = "ntp_ext/job"  # the key that names the prefix of the job that is running
PROBE_SECONDS = 5


@dataclass(frozen=True)
class Address:
    """Names a store, and the prefix of one job's keys in it."""

    host: str
    port: int
    prefix: str

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @classmethod
    def of(cls, store: JobStore) -> Self:
        return cls(**store.wait_for("address"))

    def create(self, server: Store, workers: int) -> JobStore:
        """Set up the job's part of a store. Every supervisor does, with the same values."""
        server.set(DIRECTORY, self.prefix)
        store = JobStore(PrefixStore(self.prefix, server))
        store.publish("address", asdict(self))
        store.backend.set("launched", str(workers))
        return store

    def connect(self, timeout: float) -> JobStore:
        return JobStore(PrefixStore(self.prefix, self._client(max(timeout, PROBE_SECONDS))))

    def probe(self) -> JobStore | None:
        """Connect to the job if it is there. With no prefix, that is the store's latest job."""
        try:
            # The store's client would keep trying, and fill the screen as it does.
            socket.create_connection((self.host, self.port), PROBE_SECONDS).close()
            server = self._client(PROBE_SECONDS)
            if not server.check([DIRECTORY]):
                return None
            part = PrefixStore(self.prefix or server.get(DIRECTORY).decode(), server)
            return JobStore(part) if part.check(["launched"]) else None
        except (OSError, OverflowError, UnicodeError, StoreError):
            return None

    def _client(self, timeout: float) -> Store:
        return TCPStore(self.host, self.port, timeout=timedelta(seconds=timeout))


def serve_on_loopback(workers: int) -> JobStore:
    """Start a new job's store in this process. It serves for as long as the result lives."""
    # Given a port alone, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0), backlog=4 * workers)
    port = listener.getsockname()[1]
    server = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return Address(LOOPBACK, port, "ntp_ext").create(server, workers)
