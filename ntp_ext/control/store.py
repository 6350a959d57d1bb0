"""The job's key-value store, and the life of each key in it.

| key | holds | lives until |
|---|---|---|
| `launched`, `joined` | how many workers were launched, and numbered since | the end |
| each `Fact` | its latest value | it is replaced |
| `log/N` | an event of the `MembershipLog` | the end |
| `beat/W`, `signed off/W` | a worker's `Heartbeats` | the end |
| `ntp_ext/own`, outside any job | that a rank serves the store, and not its launcher | the end |
| `agent/W` | which of torchrun's agents started a worker | the agent drains |
| `claim/HOST/GPU` | the joining worker that was given a GPU | it is replaced |
| `workers on GPU` | all who have used a GPU | the end |
| `power/DOMAIN` | the power that a domain's GPUs claim | it is replaced |
| `once/TOPIC` | what the first worker to ask decided | the end |
| `epoch N/GROUP/M/` | a meeting of a `StoreGroup` | the group's next one |
| `epoch N/stall S/` | the reports of a `Stall` | the next step |
| `epoch N/` otherwise | its communicators' addresses, and its ranks' progress | a later epoch |
| `save/STEP/` | how many of a checkpoint's writers are done | it, or a later one, is complete |

In an etcd, all of them go at the end, or with their lease.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal

from torch.distributed import DistError, DistNetworkError, HashStore, PrefixStore

from ntp_ext.control.etcd import EtcdStore
from ntp_ext.power.budget import Ledger

Fact = Literal[
    "address",
    "checkpoint",
    "heartbeat timeout",
    "identity",
    "last step",
    "memory",
    "progress",
    "status",
    "steps",
]

StoreError = DistError  # the store is out of reach
FOREVER = 20 * 24 * 3600.0  # seconds; about the most that the store can wait
POLL_SECONDS = 0.01


class JobStore:
    """Holds one connection to a job's part of a store. A call that waits blocks that connection.

    Attributes:
        backend: The `torch.distributed.Store` or the `EtcdStore`, for this package's use.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    @classmethod
    def in_memory(cls) -> JobStore:
        """Make the store of a job that has only this process."""
        store = cls(HashStore())
        store.backend.set("launched", "1")
        return store

    def clone(self) -> JobStore:
        """Open another connection, for another thread."""
        return JobStore(self.backend.clone())

    def set_timeout(self, seconds: float) -> None:
        self.backend.set_timeout(timedelta(seconds=seconds))

    @property
    def is_etcd(self) -> bool:
        return isinstance(self.backend, EtcdStore)

    def set_patience(self, seconds: float) -> None:
        """Say for how long this connection and later clones wait for an etcd that is away."""
        if self.is_etcd:
            self.backend.patience = seconds

    def within(self, prefix: str) -> Any:
        """Give the backend's keys under a prefix."""
        return self.backend.within(prefix) if self.is_etcd else PrefixStore(prefix, self.backend)

    def exists(self) -> bool:
        return bool(self.backend.check(["launched"]))

    def require(self) -> None:
        if not self.exists():
            raise DistNetworkError("the job's keys are gone")

    def keep_alive(self) -> None:
        if self.is_etcd:
            self.backend.keep_alive()

    def delete(self) -> None:
        """Delete the keys of a job that has ended. An embedded store goes with its server."""
        if self.is_etcd:
            self.backend.revoke()

    def forget_epochs(self, current: int) -> None:
        self._forget("epoch ", lambda epoch: epoch < current)

    def hand_in(self, step: int, attempt: str, problem: str, writers: int) -> str | None:
        """Count a checkpoint's writer. The last gets the first problem or "", and others None."""
        save = f"save/{step}/{attempt}"
        if problem:
            decide_once(self.backend, f"{save}/problem", problem.encode(errors="backslashreplace"))
        if self.backend.add(f"{save}/count", 1) < writers:
            return None
        problem = self._text(f"{save}/problem")
        for key in "count", "problem":  # another attempt at this step may be under way
            self.backend.delete_key(f"{save}/{key}")
        self._forget("save/", lambda saved: saved < step)
        return problem

    def launched(self) -> int:
        return int(self.backend.get("launched"))

    def new_worker(self) -> int:
        """Give a joining worker its number."""
        return self.launched() + int(self.backend.add("joined", 1)) - 1

    def numbered(self) -> set[int]:
        """List all workers so far, with those that are still starting."""
        return set(range(self.launched() + self.backend.add("joined", 0)))

    def publish(self, fact: Fact, value: object) -> None:
        self.backend.set(fact, json.dumps(value))

    def read(self, fact: Fact) -> Any:
        """Return a fact, or None if it has not been published."""
        return self.wait_for(fact) if self.backend.check([fact]) else None

    def wait_for(self, fact: Fact) -> Any:
        return json.loads(self.backend.get(fact))

    def decide(self, topic: str, proposal: str) -> str:
        """Return the first proposal that any worker has made on `topic`."""
        return decide_once(self.backend, f"once/{topic}", proposal.encode()).decode()

    def is_decided(self, topic: str) -> bool:
        return bool(self.backend.check([f"once/{topic}"]))

    def is_first(self, topic: str) -> bool:
        """Tell whether no worker has asked about `topic` before, so that a job says it once."""
        proposal = uuid.uuid4().hex
        return self.decide(topic, proposal) == proposal

    def mark(self) -> str:
        """Give the job a token that tells it from a later one at the same address."""
        self.backend.set("token", token := uuid.uuid4().hex)
        return token

    def has_mark(self, token: str) -> bool:
        return self._text("token") == token

    def register_gpu(self, gpu: str, worker: int) -> None:
        self.backend.append(f"workers on {gpu}", f" {worker}")

    def workers_on(self, gpus: Iterable[str]) -> set[int]:
        return {int(worker) for gpu in gpus for worker in self._text(f"workers on {gpu}").split()}

    def claimant(self, host: str, gpu: int) -> int | None:
        """Return the last joining worker that was given this GPU."""
        return int(worker) if (worker := self._text(f"claim/{host}/{gpu}")) else None

    def claim(self, host: str, gpu: int, worker: int, claimant: int | None) -> bool:
        """Take a GPU over from its `claimant`, unless another worker has just done so."""
        before = "" if claimant is None else str(claimant)
        return int(self.backend.compare_set(f"claim/{host}/{gpu}", before, str(worker))) == worker

    def power_claims(self, domain: str) -> Ledger:
        return Ledger(self.backend, f"power/{domain}")

    def _forget(self, prefix: str, is_old: Callable[[int], bool]) -> None:
        """Delete the keys under `prefix` and a number that is old."""
        if self.is_etcd:
            for number in filter(is_old, map(int, self.backend.folders(prefix))):
                self.backend.delete_prefix(f"{prefix}{number}/")
            return
        for key in self.backend.list_keys():
            if key.startswith(prefix) and is_old(int(key.removeprefix(prefix).partition("/")[0])):
                self.backend.delete_key(key)

    def _text(self, key: str) -> str:
        return self.backend.get(key).decode() if self.backend.check([key]) else ""


def decide_once(backend: Any, key: str, value: bytes) -> bytes:
    """Set `key` unless it is set, and return what it then holds."""
    winner: bytes = backend.compare_set(key, b"", value)
    if winner == value and not isinstance(backend, EtcdStore):
        backend.set(key, value)  # without libuv, only this wakes the ranks that wait for it
    return winner
