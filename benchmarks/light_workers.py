"""Workers that hold no model: many to a process, each a real `Member` with its own connections."""

import gc
import random
import socket
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn
from unittest.mock import patch

from planning import MODELS, llama

from ntp_ext.comm.epoch import Epoch
from ntp_ext.comm.member import Member
from ntp_ext.control import Address, JobStore, MembershipLog, Status, etcd, group
from ntp_ext.control.decision import Decision, Entry
from ntp_ext.control.gateway import Gateway
from ntp_ext.control.quorum import Quorum, Report
from ntp_ext.plan import Layout, Place, Slot, choose_placement, plan_migration
from ntp_ext.plan.migration import Holding
from ntp_ext.plan.placement import Policy

DEGREE = 8
IN_FLIGHT = 4  # requests to etcd from one process
STEPS, ROOM = 123_456, 71_234_567_890
traffic: Counter[str] = Counter()  # this process's


def host_of(worker: int) -> str:
    return f"gpu-h100-{worker // DEGREE:04}.cluster.example"


def entry_of(worker: int) -> Entry:
    replica, shard = divmod(worker, DEGREE)
    dice = random.Random(worker)
    pid, gpu = dice.randrange(1 << 22), f"GPU-{uuid.UUID(int=dice.getrandbits(128))}"
    return Entry(Place(replica, Slot(DEGREE, shard), replica), host_of(worker), pid, shard, gpu)


class CountedBackend:
    """Adds up the keys, with their prefix, and the values of each call to a store."""

    def __init__(self, backend: Any, prefix: str) -> None:
        self.backend, self.prefix = backend, prefix

    @property
    def __class__(self) -> type:  # the product asks which store it has
        return type(self.backend)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.backend, name)
        return partial(self._call, found) if callable(found) else found

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        result = method(*arguments)
        traffic["calls"] += 1
        traffic["keys and values"] += len(self.prefix) + _size([*arguments, result])
        return result


def _size(item: object) -> int:
    if isinstance(item, list):
        return sum(map(_size, item))
    return len(item) if isinstance(item, str | bytes) else 8 * (type(item) is int)


class CountedStore(JobStore):
    def __init__(self, store: JobStore, prefix: str) -> None:
        super().__init__(CountedBackend(store.backend, f"{prefix}/"))
        self._store, self._prefix = store, prefix

    def clone(self) -> JobStore:
        return CountedStore(self._store.clone(), self._prefix)

    def within(self, prefix: str) -> Any:
        return CountedBackend(self._store.within(prefix), f"{self._prefix}/{prefix}/")


class CountedSocket(socket.socket):
    """Adds up all that etcd's client sends and receives. torch's has no Python socket."""

    def sendall(self, data: Any, *flags: int) -> None:
        traffic["wire"] += len(data)
        super().sendall(data, *flags)

    def recv_into(self, *arguments: Any) -> int:
        size = super().recv_into(*arguments)
        traffic["wire"] += size
        return size


class IdleEpoch(Epoch):
    """Has a `step` to wait in, which an abort ends as it would a collective."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.step = threading.Event()

    def abort(self) -> None:
        super().abort()
        self.step.set()


class Worker(Member):
    """Makes the calls to the store that `Recovery` makes, in its order."""

    def __init__(self, address: Address, worker: int, timeout: float) -> None:
        store = address.connect(timeout)
        store.set_patience(timeout)
        super().__init__(CountedStore(store, address.prefix), worker, worker % DEGREE, timeout)
        self.place = entry_of(worker).place
        self.quorum, self.supervisor = Quorum(worker), MembershipLog(self.store)
        # Sets of all workers, which would take gigabytes, are kept only where they are read.
        self.log.known = set()
        for log in self._news, self.supervisor:
            log.live, log.known = {worker}, set()

    def launch(self) -> None:
        self.quorum.report(self.control, self._report())
        self.decision = self.quorum.decide(self.control, self._choose)

    def decide(self) -> float:
        """Wait in a step for a death, and return when this worker has the decision."""
        self.epoch.step.wait()
        self.post("regroup", "gave up its connections")
        if self.worker not in self.log.live:
            return 0.0
        workers = self.next_epoch()
        self.quorum.report(self.group_of(workers, "quorum"), self._report())
        self.quorum_reached()
        self.everyone = self.group_of(workers, "everyone")
        self.decision = self.quorum.decide(self.everyone, self._choose)
        return time.perf_counter()

    def resume(self) -> None:
        self.supervisor.refresh()
        self.everyone.barrier("the new layout")
        self.move_to(self.decision.roster[self.worker].place)
        active = self.group_of(sorted(self.log.live), "active")
        active.barrier("the new epoch")
        if active.rank == 0:
            epoch, decision = self.epoch.number, self.decision
            layouts = str(decision.placement.layout), str(self._launched)
            rest = decision.workers(has_stages=False), decision.dropped, self.log.deaths(epoch - 1)
            self.store.publish("steps", STEPS)
            self.store.publish(
                "status", Status(epoch, epoch, *layouts, *rest, decision.placement.copies)
            )
            self.store.forget_epochs(epoch)

    @property
    def _launched(self) -> Layout:
        return Layout.of([DEGREE] * (self.log.launched // DEGREE))

    def _report(self) -> Report:
        entry = entry_of(self.worker)._replace(place=self.place)
        room = ROOM - 512 * (entry.pid % 1024)  # no two GPUs have quite the same
        fields = Holding.of(self.place.slot), self.worker, room, "ready", STEPS
        return Report(entry, *fields, lost_peer=bool(self.log.excluded))

    def _choose(self, candidates: Any) -> Any:
        return choose_placement(candidates, self._launched, Policy(), lambda degree: ROOM // degree)

    def _new_epoch(self, number: int) -> Epoch:
        return IdleEpoch(self.store, number, self.timeout, self._tripwire)

    def _vanish(self, status: int, cause: str = "") -> NoReturn:
        raise SystemExit  # ends its watcher, and spares the rest of the process


class Crowd:
    """Runs one process's workers. Each method is an order that `serve` takes."""

    def __init__(self, address: Address, numbers: range, timeout: float) -> None:
        self.workers = [Worker(address, number, timeout) for number in numbers]

    def launch(self) -> None:
        # All get the same roster of everyone. A copy for each would take gigabytes, and minutes.
        rosters, decode = {}, Decision.from_changes

        def decode_once(fields: Sequence[Any], roster: Any) -> Decision:
            return rosters.get(id(fields)) or rosters.setdefault(id(fields), decode(fields, roster))

        unpack, lock = cache(group._unpack), threading.Lock()

        def unpack_once(packed: bytes) -> Any:
            with lock:
                return unpack(packed)

        with (
            patch.object(group, "_unpack", unpack_once),
            patch.object(Decision, "from_changes", decode_once),
        ):
            self._start(Worker.launch)()

    def enlist(self) -> None:
        for worker in self.workers:
            worker.enlist()

    def step(self) -> None:
        self._decided = self._start(Worker.decide)

    def decide(self) -> float:
        last = max(self._decided())
        self.workers = [each for each in self.workers if each.worker in each.log.live]
        return last

    def resume(self) -> None:
        self._start(Worker.resume)()

    def check(self, survivors: Sequence[int]) -> None:
        """Require of all the one decision in which each replica goes on with what it has left."""
        replicas: dict[int, list[int]] = {}
        for worker in survivors:
            replicas.setdefault(worker // DEGREE, []).append(worker)
        roster = {
            worker: entry_of(worker)._replace(place=Place(id, Slot(len(workers), shard), id))
            for id, workers in replicas.items()
            for shard, worker in enumerate(workers)
        }
        first = self.workers[0].decision
        assert first.roster == roster, "the layout is wrong"
        assert all(each.decision == first for each in self.workers), "the decisions differ"

    def plan(self) -> dict[str, float]:
        """Give the processor's seconds for what each worker next works out for itself."""
        decision, specs = self.workers[-1].decision, llama(*MODELS["70B"])
        times = [time.thread_time()]
        assert decision.placement.replicas
        times.append(time.thread_time())
        parties = decision.parties
        times.append(time.thread_time())
        migration = plan_migration(specs, [4] * len(specs), parties)
        times.append(time.thread_time())
        assert migration.movers and not migration.lost, "the state cannot move"
        names = "placement", "parties", "plan_migration"
        return {name: times[index + 1] - times[index] for index, name in enumerate(names)}

    def count(self) -> Counter[str]:
        return traffic.copy()

    def _start(self, action: Callable[[Worker], Any]) -> Callable[[], list[Any]]:
        """Start `action` on all workers, and give a way to wait that raises the first error."""
        results: SimpleQueue[Any] = SimpleQueue()

        def run(worker: Worker) -> None:
            try:
                results.put(action(worker))
            except Exception as error:
                results.put(error)

        def take() -> Any:
            if isinstance(result := results.get(), Exception):
                raise result
            return result

        for worker in self.workers:
            threading.Thread(target=run, args=[worker], daemon=True).start()
        return lambda: [take() for _ in self.workers]


def spare_etcd(timeout: float) -> None:
    """Keep the client's timers from swamping an etcd that shares a few cores with all workers."""
    attempt, turns = Gateway._attempt, threading.Semaphore(IN_FLIGHT)

    def in_turn(*arguments: Any) -> Any:
        with turns:
            return attempt(*arguments)

    Gateway._attempt, etcd.LOOK_SECONDS = in_turn, timeout


def serve(pipe: Connection, address: Address, numbers: range, timeout: float) -> None:
    """Answer each order with its result, or with the error that ends this process."""
    # Real workers share no interpreter, so none pays for the others' garbage or their turns at it.
    gc.disable()
    sys.setswitchinterval(10)
    socket.socket = CountedSocket
    spare_etcd(timeout)
    try:
        crowd = Crowd(address, numbers, timeout)
        while True:
            order, *arguments = pipe.recv()
            pipe.send(getattr(crowd, order)(*arguments))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))
