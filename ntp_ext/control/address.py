"""Starting a job's store, and finding it."""

from __future__ import annotations

import socket
import uuid
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Self

from torch.distributed import PrefixStore, Store, TCPStore

from ntp_ext.control.etcd import EtcdStore
from ntp_ext.control.heartbeats import is_beating
from ntp_ext.control.store import JobStore, StoreError
from ntp_ext.errors import Refusal

LOOPBACK = "127.0.0.1"
DIRECTORY = "ntp_ext/job"  # the key that names the prefix of the job that is running
ROOT = "ntp_ext/"  # of all jobs' keys in an etcd
PROBE_SECONDS = 5
LEASE_SECONDS = 6 * 3600  # for which a job's keys outlive it, if it cannot delete them


@dataclass(frozen=True)
class Address:
    """Names a store, and the prefix of one job's keys in it.

    Attributes:
        host, port: Of the embedded store, or with an etcd, of the job's launcher.
        etcd, lease: Its URL, which holds no credential, and the lease of the job's keys.
    """

    host: str
    port: int
    prefix: str
    etcd: str | None = None
    lease: int = 0

    def __str__(self) -> str:
        return self.prefix.removeprefix(ROOT) if self.etcd else f"{self.host}:{self.port}"

    @classmethod
    def of(cls, store: JobStore) -> Self:
        address = cls(**store.wait_for("address"))
        return replace(address, etcd=store.backend.url) if address.etcd else address

    @classmethod
    def in_etcd(cls, url: str, host: str, port: int, workers: int) -> Self:
        """Set up a new job in an etcd, under a name that no other has."""
        name = f"{host}:{port}" if port else socket.gethostname()
        try:
            lease = EtcdStore(url, patience=PROBE_SECONDS).grant(LEASE_SECONDS)
            address = cls(host, port, f"{ROOT}{name}-{uuid.uuid4().hex[:6]}", url, lease)
            address._set_up(address.connect_briefly(), workers)
        except StoreError as error:
            raise Refusal(f"cannot use the store: {error}") from None
        return address

    @classmethod
    def all_in_etcd(cls, url: str) -> list[Address]:
        etcd = EtcdStore(url, patience=PROBE_SECONDS)
        stores = (JobStore(etcd.within(ROOT + name)) for name in etcd.folders(ROOT))
        return [cls.of(store) for store in stores if store.read("address")]

    def create(self, server: Store, workers: int) -> JobStore:
        """Set up the job's part of an embedded store. Every supervisor does, all alike."""
        server.set(DIRECTORY, self.prefix)
        return self._set_up(JobStore(PrefixStore(self.prefix, server)), workers)

    def connect(self, timeout: float) -> JobStore:
        timeout = max(timeout, PROBE_SECONDS)
        if not self.etcd:
            return JobStore(PrefixStore(self.prefix, self._client(timeout)))
        store = JobStore(EtcdStore(self.etcd, self.prefix, self.lease))
        store.set_timeout(timeout)
        return store

    def probe(self) -> JobStore | None:
        """Connect to the job if it is there. With no prefix, that is the store's latest job.

        An etcd that does not answer raises, as the job may well be running.
        """
        if self.etcd:
            store = self.connect_briefly()
            return store if store.exists() and is_beating(store) else None
        if not is_listening(self.host, self.port):
            return None
        try:
            server = self._client(PROBE_SECONDS)
            if not server.check([DIRECTORY]):
                return None
            store = JobStore(PrefixStore(self.prefix or server.get(DIRECTORY).decode(), server))
            return store if store.exists() else None
        except (UnicodeError, StoreError):
            return None

    def _set_up(self, store: JobStore, workers: int) -> JobStore:
        store.publish("address", asdict(self))
        store.backend.set("launched", str(workers))
        return store

    def connect_briefly(self) -> JobStore:
        """Connect to the job's etcd with little patience, as for a person who is waiting."""
        assert self.etcd
        store = JobStore(EtcdStore(self.etcd, self.prefix, self.lease, PROBE_SECONDS))
        store.set_timeout(PROBE_SECONDS)
        return store

    def _client(self, timeout: float) -> Store:
        return TCPStore(self.host, self.port, timeout=timedelta(seconds=timeout))


def is_listening(host: str, port: int) -> bool:
    """Try a port first, as a store's client would keep trying, and fill the screen as it does."""
    try:
        socket.create_connection((host, port), PROBE_SECONDS).close()
    except (OSError, OverflowError, UnicodeError):
        return False
    return True


def serve_on_loopback(workers: int) -> JobStore:
    """Start a new job's store in this process. It serves for as long as the result lives."""
    # Given a port alone, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0), backlog=4 * workers)
    port = listener.getsockname()[1]
    server = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return Address(LOOPBACK, port, "ntp_ext").create(server, workers)
