"""The one interface that NCCL and gloo stand behind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal

from torch import Tensor

from ntp_ext.comm.activity import Activity
from ntp_ext.errors import CommunicationError
from ntp_ext.native.executor import Carrier, NcclGroups, Streams
from ntp_ext.plan.rounds import Round

Messages = Sequence[tuple[int, Tensor]]  # peer, and the tensor to send or to fill
ReduceOp = Literal["sum", "max"]
COLLECTIVE, EXCHANGE, SYNC = "a collective", "an exchange", "the gradient sync"  # in messages


class Transport:
    """Runs a sync's rounds on its streams, and carries their messages.

    The calling thread queues them, which gives NCCL one launch order.
    """

    def __init__(self, streams: Streams, carrier: Carrier) -> None:
        self.streams = streams
        self.carrier = carrier

    def submit(self, task: Callable[[], None]) -> None:
        """Have `task` run some rounds, after those of earlier tasks."""
        _call(task)

    def join(self) -> None:
        """Wait until the tasks so far have returned."""

    def mark(self) -> Callable[[], None]:
        """Give a function that puts the caller's work behind just the rounds so far."""
        return self.streams.kernels.record_event().wait if self.streams.kernels else lambda: None

    def close(self) -> None:
        """Let go of the rounds' memory."""
        for stream in filter(None, self.streams):
            stream.synchronize()


class Communicator(ABC):
    """Runs collectives and point-to-point messages over a group of ranks.

    On a GPU an operation is queued on the current stream. On CPU it returns when it is done.
    Either way, run it in a `SideStream` to overlap it with other work.

    Attributes:
        groups_messages: Whether an exchange sends several messages for one peer in one go.
        before_use: Called before any operation is issued.
        after_collective: Called when an all-reduce or an all-gather has been issued.
        syncs: On a job's world, how many gradient syncs are open.
        begun: How many operations this rank has begun that all ranks take part in.
        activity: Where it notes its waits. An epoch's groups share one.
    """

    groups_messages = True

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.confirmations = 0
        self.before_use: Callable[[], None] | None = None
        self.after_collective: Callable[[], None] | None = None
        self.syncs = 0
        self.begun = 0
        self.activity = Activity()

    def connect(self) -> None:
        """Wait for the other ranks. It is apart from construction so that `abort` can end it."""
        with self.activity.waiting("a new connection"):
            _call(self._connect)

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        """Reduce `tensor` in place, to the same bits on every rank, and return it."""
        if op not in ("sum", "max"):
            raise ValueError(f"the reduction must be 'sum' or 'max', not {op!r}")
        if not tensor.is_contiguous():
            raise ValueError("only a contiguous tensor can be reduced in place")
        if tensor.numel():
            self._collective(self._all_reduce, tensor.detach().view(-1), op)
        return tensor

    def all_gather(self, part: Tensor, rows: Sequence[int]) -> Tensor:
        """Join the ranks' parts along the first dimension. Rank `r` has `rows[r]`, maybe 0."""
        counts = self._counts(part, rows, whole=False)
        whole = part.new_empty((sum(rows), *part.shape[1:]))
        self._collective(
            self._all_gather, part.detach().contiguous().view(-1), whole.view(-1), counts
        )
        return whole

    def reduce_scatter(self, whole: Tensor, rows: Sequence[int]) -> Tensor:
        """Sum over the ranks, and give rank `r` the next `rows[r]` rows, maybe 0."""
        counts = self._counts(whole, rows, whole=True)
        part = whole.new_empty((rows[self.rank], *whole.shape[1:]))
        self.begun += 1
        flat = whole.detach().contiguous().view(-1)
        self._issue(COLLECTIVE, self._reduce_scatter, flat, part.view(-1), counts)
        return part

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and receive as one group. Messages between two ranks match in order."""
        for peer, tensor in (*sends, *receives):
            if peer == self.rank or not 0 <= peer < self.size:
                raise ValueError(f"rank {self.rank} of {self.size} has no peer {peer}")
            if not tensor.is_contiguous():
                raise ValueError(f"the message for peer {peer} is not contiguous")
        if sends or receives:
            self._issue(EXCHANGE, self._exchange, sends, receives)

    def transport(self, hub: Communicator, rounds: Sequence[Round], memory: Tensor) -> Transport:
        """Carry a sync's messages on this group, and its all-reduces on `hub`."""
        return Transport(Streams.on(memory.device), NcclGroups())

    def _collective(self, operation: Callable[..., None], *arguments: Any) -> None:
        self.begun += 1
        self._issue(COLLECTIVE, operation, *arguments)
        if self.after_collective:
            self.after_collective()

    def _issue(self, name: str, operation: Callable[..., None], *arguments: Any) -> None:
        if self.before_use:
            self.before_use()
        with self.activity.waiting(name):
            _call(operation, *arguments)

    def _counts(self, tensor: Tensor, rows: Sequence[int], whole: bool) -> list[int]:
        if len(rows) != self.size or min(rows) < 0:
            raise ValueError(f"expected a row count for each of {self.size} ranks, not {rows}")
        if len(tensor) != (expected := sum(rows) if whole else rows[self.rank]):
            raise ValueError(f"expected {expected} rows on rank {self.rank}, not {len(tensor)}")
        return [count * prod(tensor.shape[1:]) for count in rows]

    @abstractmethod
    def check(self) -> None:
        """Raise if the group has failed or was aborted."""

    def abort(self) -> None:
        """Make waiting and later operations raise, and release the group, from any thread."""
        self.abort_together([self])

    @classmethod
    @abstractmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        """Abort those of `groups` that are of this class. One by one, NCCL's can hang."""

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None: ...

    @abstractmethod
    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None: ...

    @abstractmethod
    def _exchange(self, sends: Messages, receives: Messages) -> None: ...


def _call(operation: Callable[..., None], *arguments: Any) -> None:
    try:
        operation(*arguments)
    except RuntimeError as error:
        raise CommunicationError(str(error)) from error


class Solo(Communicator):
    """Stands in for a group of one rank, which needs no backend."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def check(self) -> None:
        """Do nothing, as it cannot fail."""

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        """Do nothing, as it never waits."""

    def _connect(self) -> None:
        """Do nothing, as it has no peers."""

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        """Leave the tensor as it is, since it is its own reduction."""

    def _all_gather(self, part: Tensor, whole: Tensor, counts: list[int]) -> None:
        whole.copy_(part)

    def _reduce_scatter(self, whole: Tensor, part: Tensor, counts: list[int]) -> None:
        part.copy_(whole)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        raise AssertionError("a group of one has no peers")


class Unconnected(Communicator):
    """Stands in on a worker that has yet to be given a slot."""

    def check(self) -> None:
        """Do nothing, as it has run nothing that could fail."""

    @classmethod
    def abort_together(cls, groups: Sequence[Communicator]) -> None:
        """Do nothing, as it never waits."""

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise ValueError("a joining worker cannot communicate before its Trainer's first step")

    _connect = _all_reduce = _all_gather = _reduce_scatter = _exchange = _refuse
