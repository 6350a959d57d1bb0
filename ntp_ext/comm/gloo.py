"""The CPU backend.

gloo cannot be told to stop waiting. Closing its sockets ends most waits, but not one for a
half-received message or for a peer to connect. So every wait here can be walked away from, and is
then left to time out on a thread of its own.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ntp_ext.comm.communicator import Communicator, Messages, ReduceOp, Transport
from ntp_ext.control.epoch import EpochStore, GlooStore
from ntp_ext.errors import CommunicationError
from ntp_ext.native.executor import Streams
from ntp_ext.plan.rounds import Round, Rows

UNUSED_TAG = 2**31 - 1
SYNC_TAGS = 1 << 29  # apart from those of `exchange`, and for odd and even rounds
GLANCE = timedelta(milliseconds=20)

Wait = Callable[[], object]


class GlooCommunicator(Communicator):
    def __init__(self, store: EpochStore, name: str, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._addresses = GlooStore(store, name)
        self._timeout = timedelta(seconds=store.timeout)
        self._group: Any = None
        self._aborted = False
        self._waiters = [_Waiter()]  # its own, and then one for each sync
        self._changing = threading.Lock()

    def transport(self, hub: Communicator, rounds: Sequence[Round], memory: Tensor) -> Transport:
        with self._changing:
            self._waiters.append(waiter := _Waiter())
            if self._aborted:
                waiter.abandon()
        return _GlooTransport(waiter, _Courier(self, hub, rounds, memory))

    def check(self) -> None:
        if self._aborted:
            raise RuntimeError("the communicator was aborted")

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        for each in groups:
            if isinstance(each, cls):
                each._abort()

    def _abort(self) -> None:
        with self._changing:
            self._aborted = True
            group, self._group = self._group, None
            for waiter in self._waiters:
                waiter.abandon()
        if group:
            # gloo's own abort does nothing, but a receive that times out closes every socket.
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(seconds=1e-3))

    def _live_group(self) -> Any:
        group = self._group
        self.check()
        return group

    def _connect(self) -> None:
        place = self._addresses, self.rank, self.size, self._timeout
        group = self._waiters[0].call(lambda: dist.ProcessGroupGloo(*place))
        with self._changing:
            self.check()
            self._group = group

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        group = self._live_group()
        work = group.allreduce([tensor], getattr(dist.ReduceOp, op.upper()))
        # Unlike a message, a collective survives a timed wait, which saves a thread for each.
        while not work.is_completed():
            if self._aborted:
                _start(_attempt, _wait_for([work], group))
                self.check()
            with suppress(RuntimeError):
                work.wait(GLANCE)
        work.wait()

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        parts = whole.split(counts)
        parts[self.rank].copy_(part)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._exchange([(peer, part) for peer in peers], [(peer, parts[peer]) for peer in peers])

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        parts, terms = whole.split(counts), whole.new_empty(self.size, len(part))
        terms[self.rank] = parts[self.rank]
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._exchange([(p, parts[p]) for p in peers], [(p, terms[p]) for p in peers])
        torch.sum(terms, dim=0, out=part)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        self._waiters[0].call(self._post(sends, receives, first_tag=0))

    def _post(self, sends: Messages, receives: Messages, first_tag: int) -> Wait:
        group, works = self._live_group(), []
        for post, messages in (group.recv, receives), (group.send, sends):
            tags: Counter[int] = Counter()
            for peer, tensor in messages:
                if tensor.numel():
                    works.append(post([tensor], peer, first_tag + tags[peer]))
                    tags[peer] += 1
        return _wait_for(works, group)


class _Waiter:
    """Runs waits in order, on one thread, as starting one costs more than a small message."""

    def __init__(self) -> None:
        self._waits: SimpleQueue[tuple[Wait, SimpleQueue[object]] | None] = SimpleQueue()
        self._outcomes: set[SimpleQueue[object]] = set()  # of the waits that have not ended
        self._abandoned = False
        self._changing = threading.Lock()
        _start(self._serve)

    def submit(self, wait: Wait) -> SimpleQueue[object]:
        with self._changing:
            outcome = SimpleQueue[object]()
            if self._abandoned:
                _start(_attempt, wait)  # what has been posted needs its buffers until it ends
                outcome.put(None)
            else:
                self._outcomes.add(outcome)
                self._waits.put((wait, outcome))
        return outcome

    def call(self, wait: Wait) -> Any:
        return self.result(self.submit(wait))

    def result(self, submitted: SimpleQueue[object]) -> Any:
        outcome = submitted.get()
        if self._abandoned:
            raise RuntimeError("the communicator was aborted")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def abandon(self) -> None:
        """Make `result` raise, now and later. The thread ends after the waits that it has."""
        with self._changing:
            self._abandoned = True
            self._waits.put(None)
            for outcome in self._outcomes:
                outcome.put(None)

    def _serve(self) -> None:
        stop_preempting()
        while entry := self._waits.get():
            wait, outcome = entry
            outcome.put(_attempt(wait))
            with self._changing:
                self._outcomes.remove(outcome)
            del entry, wait, outcome  # with its buffers


class _Courier:
    """Posts a round's messages and then waits for the last round's, so that links never idle."""

    def __init__(
        self, peers: GlooCommunicator, hub: Communicator, rounds: Sequence[Round], memory: Tensor
    ) -> None:
        def views(rows: Rows) -> Messages:
            return [(peer, memory.narrow(0, at, count)) for peer, at, count in rows.tolist()]

        self._peers, self._hub = peers, hub
        self._rounds = [(views(r.sends), views(r.receives), views(r.reductions)) for r in rounds]
        self._in_flight: list[Wait] = []

    def __call__(self, index: int) -> None:
        sends, receives, reductions = self._rounds[index]
        earlier = len(self._in_flight)
        if isinstance(self._hub, GlooCommunicator):
            group = self._hub._live_group()
            for _, tensor in reductions:  # a wait for each, as one may fail while the next is stuck
                self._in_flight.append(_wait_for([group.allreduce([tensor])], group))
        self._in_flight.append(self._peers._post(sends, receives, SYNC_TAGS << index % 2))
        for _ in range(earlier):
            self._in_flight.pop(0)()

    def settle(self) -> None:
        while self._in_flight:
            _attempt(self._in_flight.pop())


class _GlooTransport(Transport):
    """Runs the rounds on a thread, which makes their waits itself and can be walked away from."""

    def __init__(self, waiter: _Waiter, courier: _Courier) -> None:
        super().__init__(Streams(), courier)
        self._waiter, self._courier = waiter, courier
        self._error: object = None
        self._running = threading.Lock()  # an abandoned waiter gives each task a thread

    def submit(self, task: Callable[[], None]) -> None:
        self._waiter.submit(partial(self._run, task))

    def join(self) -> None:
        self.mark()()

    def mark(self) -> Callable[[], None]:
        return partial(self._await, self._waiter.submit(lambda: None))

    def _await(self, submitted: SimpleQueue[object]) -> None:
        try:
            self._waiter.result(submitted)
        except RuntimeError as error:
            raise CommunicationError(str(error)) from error
        if self._error:
            raise CommunicationError(str(self._error))

    def close(self) -> None:
        with suppress(RuntimeError):
            self._waiter.call(partial(self._run, self._courier.settle))
        self._waiter.abandon()

    def _run(self, task: Wait) -> None:
        with self._running:
            self._error = self._error or _attempt(task)
            if self._error:
                self._courier.settle()


def stop_preempting() -> None:
    """Keep this thread, and those that it starts, from taking a core from another as they wake.

    gloo's socket thread spins while a pair is locked. If it has preempted the lock's holder, it
    does so for a whole time slice, which is several times a small sync.
    """
    with suppress(OSError):  # some sandboxes have only the default policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _wait_for(works: list[Any], group: Any) -> Wait:
    """Return a wait for `works` that holds `group`, whose destructor would block on them."""
    return lambda: ([work.wait() for work in works], group.size())


def _start(target: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="ntp-gloo-wait", daemon=True).start()


def _attempt(wait: Wait) -> object:
    try:
        return wait()
    except Exception as error:
        return error.with_traceback(None)
