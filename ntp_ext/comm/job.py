"""One rank's view of a job: its place in the layout, its device and its communicators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from ntp_ext.comm.communicator import Communicator, Unconnected
from ntp_ext.comm.desync import DesyncDetector
from ntp_ext.comm.epoch import Backend
from ntp_ext.comm.member import Member
from ntp_ext.comm.transfers import download
from ntp_ext.control import StoreGroup
from ntp_ext.errors import CommunicationError
from ntp_ext.native import load_kernels
from ntp_ext.plan import Layout, Place, Slot, TensorSpec, split_batch
from ntp_ext.plan.place import Chunks, Parts
from ntp_ext.plan.stages import Chain

T = TypeVar("T")


class RecoveryHandler(NamedTuple):
    """Takes a job's calls between steps through a failure. `Elastic` installs one.

    Attributes:
        persist: Calls an action, and after each failure recovers and calls it again. Its second
            argument says whether the job is closing.
        flush: Finishes what runs in the background.
        settle: Completes the weights, which a sharded optimizer may have left to be gathered.
    """

    persist: Callable[[Callable[[], Any], bool], Any]
    flush: Callable[[], None]
    settle: Callable[[], None]


@dataclass
class PassState:
    """Holds what the layers must know of the forward or backward pass that is running.

    Attributes:
        sequence: While a sequence-parallel block runs, an empty tensor with a row for each
            position. A compiler can leave a tensor's size open, but not a number's.
        seeded: During a micro-batch with dropout, the step's seed and the place in the global
            batch where the micro-batch begins.
        rows: If that micro-batch is packed, the place and the length of each of its rows.
        visit: During a forward pass of a replica with stages, which layers are to run.
    """

    sequence: torch.Tensor | None = None
    seeded: tuple[int, int] | None = None
    rows: tuple[tuple[int, int], ...] = ()
    visit: Any = None


class Job:
    """Gives a rank its place in the layout, its device and its communicators.

    `ntp_ext.init` makes one. End it with `close`, or use it in a `with` statement. When a worker
    dies, leaves or joins, all but `worker`, `device` and `launched` can change.

    Attributes:
        worker: This process's number for good: its rank at launch, or else its turn in joining.
        layout: The degree of every stage of every replica.
        launched: The layout at launch.
        rank: This process, among all.
        replica: Its replica.
        stage, stages: Its stage in that replica, and how many that has.
        group: The ranks of its stage, as an index into `layout.degrees`.
        shard: Its place in that group.
        degree: The ranks in that group.
        interleave: The chunks of layers in each stage.
        chain, cuts: With stages, the model once it is cut, and each group's layers.
        parts: What each group keeps of a sharded optimizer's state.
        device: Where its tensors live.
        tp: The communicator of its group.
        pipeline: That of its replica, with all stages.
        world: The communicator of all ranks.
        control, replica_control: All ranks, and those of its replica, for meeting in the store. A
            spare has no `replica_control`.
        handle: Stands for it in torch's operators, which take only numbers and tensors.
        modules: Its sharded modules in the order of their making, each told of a new slot.
    """

    _handles: ClassVar[count[int]] = count()
    _by_handle: ClassVar[WeakValueDictionary[int, Job]] = WeakValueDictionary()

    def __init__(
        self, member: Member, layout: Layout, backend: Backend, interleave: int = 1
    ) -> None:
        self.member = member
        self.interleave = interleave
        self.chain: Chain | None = None
        self.worker = member.worker
        self.launched = layout
        self.backend = backend
        self.device = backend.device
        self.handler: RecoveryHandler | None = None
        self._is_retrying = False
        self.closed = False
        self.handle = next(self._handles)
        self._by_handle[self.handle] = self
        self.modules: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self.current_pass = PassState()
        load_kernels(self.device)
        self.tp: Communicator
        self.world: Communicator
        self.pipeline: Communicator
        self.cuts: Sequence[Chunks | None]
        self.parts: Sequence[Parts | None]
        self.replica_control: StoreGroup | None = None
        if member.joiner:
            # It builds its model as a shard of some full replica, and gets the real one later.
            waiting = Layout((*layout.degrees, max(layout.degrees)), (*layout.stages, 1))
            self._place(member.control, waiting, waiting.world_size - 1, ())
        else:
            self.take_place(member.control, layout)
            member.move_to(Place(self.group, self.slot, self.replica))

    @classmethod
    def of(cls, handle: int) -> Job:
        return cls._by_handle[handle]

    def __repr__(self) -> str:
        place = f"replica={self.replica}" + f", stage={self.stage}" * (self.stages > 1)
        return f"Job(tp={self.layout}, {place}, shard={self.shard}, {self.device})"

    def __deepcopy__(self, _: object) -> Self:
        """Return the job itself, as copies of a model belong to the same one."""
        return self

    @property
    def slot(self) -> Slot:
        return Slot(self.degree, self.shard, self.cuts[self.group], self.parts[self.group])

    @property
    def groups(self) -> list[Slot]:
        """List the first slot of every group."""
        groups = zip(self.layout.degrees, self.cuts, self.parts, strict=True)
        return [Slot(degree, 0, chunks, parts) for degree, chunks, parts in groups]

    @property
    def is_last_stage(self) -> bool:
        """Tell whether this rank computes the loss."""
        return self.stage == self.stages - 1

    @property
    def is_joining(self) -> bool:
        """Tell whether this worker came to a running job, and has yet to train a step in it."""
        return not self.member.is_proven

    def gather(self, value: object) -> list[Any]:
        """Give every rank's small value, through JSON. All ranks call this, in `retry`."""
        return self.control.gather("job.gather", value)

    def share(self, samples: int) -> slice:
        """Give this replica's part of a global batch, by its ranks. It may be empty."""
        mine = split_batch(samples, list(map(sum, self.layout.replicas)))[self.replica]
        return slice(mine.start, mine.stop)

    def stage_ranks(self, stage: int) -> range:
        """Give the ranks of a stage of this replica, as `pipeline` numbers them."""
        degrees = self.layout.replicas[self.replica]
        return range(sum(degrees[:stage]), sum(degrees[: stage + 1]))

    def stage_of(self, spec: TensorSpec) -> int:
        """Give the first stage of this replica that holds a tensor."""
        groups = self.layout.groups(self.replica)
        return next(stage for stage, group in enumerate(groups) if spec.is_in(self.cuts[group]))

    def cut(self, chain: Chain) -> None:
        """Give every group its layers. The job's first model decides, and later ones follow."""
        if self.chain and self.chain.layers != chain.layers:
            raise ValueError(
                f"the job's stages are those of a model of {self.chain.layers} layers, and this "
                f"one has {chain.layers}: pass stages=False to keep it whole on every stage"
            )
        if self.chain:
            return
        if self.member.is_active:
            self.cuts = [chunks for row in self.layout.replicas for chunks in chain.cut(row) or ()]
            self.member.move_to(self.member.place._replace(slot=self.slot))
        else:
            self.cuts = [()] * len(self.layout.degrees)
        self.chain = chain

    def keep(self, parts: Sequence[Parts | None]) -> None:
        """Give every group its parts of the optimizer's state, or None for all of it."""
        self.parts = parts
        self.member.move_to(self.member.place._replace(slot=self.slot))

    def take_place(
        self, control: StoreGroup, layout: Layout, cuts: Sequence[Chunks | None] = ()
    ) -> None:
        """Become a rank of `layout` in the current epoch, and connect to the others."""
        self._place(control, layout, control.rank, cuts)
        group, replica = layout.ranks(self.group), layout.replica_ranks(self.replica)
        self.world = self.connect(range(layout.world_size))
        self.pipeline = self.tp = self.connect(group)
        group_control, self.replica_control = control.part(group), control.part(replica)
        if self.stages > 1:
            self.pipeline = self.epoch.connect(self.replica_control, self.backend)
        if layout.world_size > 1:
            levels = [(control, self.world, "the job")]
            levels.append((self.replica_control, self.pipeline, "its replica"))
            levels += [(group_control, self.tp, "its stage")] * (self.stages > 1)
            DesyncDetector(self.member, levels).start()

    def connect(self, ranks: Sequence[int]) -> Communicator:
        """Split the job into new groups. Every rank calls this, with the ranks of its own."""
        return self.epoch.connect(self.control.part(ranks), self.backend)

    def disconnect(self, groups: Sequence[Communicator]) -> None:
        """Release groups that `connect` made, once all ranks are done with them."""
        if not self.epoch.aborted:
            self.wait()
            self.epoch.disconnect(groups, self.control)

    def wait(self) -> None:
        """Wait for the current stream, and raise if any communicator has failed."""
        self.epoch.wait(self.device)

    def confirm(self, group: Communicator) -> None:
        """Return only if what `group` has done so far is sound. All its ranks call this.

        An aborted NCCL kernel hands garbage to its peers, and they get no error. But its rank
        never adds its token, and garbage does not add up to the sum of a new one.
        Downloads that were queued before this are complete after it.
        """
        self.wait()
        group.confirmations += 1
        token = (group.confirmations * 0x9E3779B97F4A7C15 >> 20) % 2**40 + 1
        total = download(group.all_reduce(torch.full((), token, device=self.device)))
        self.wait()
        if total.item() != token * group.size:
            raise CommunicationError("another rank aborted a collective")

    def retry(self, action: Callable[[], T]) -> T:
        """Call `action` on all ranks, and again if one dies before all are through.

        It is for communication between steps, such as an evaluation.
        """
        if self.is_joining:
            raise ValueError(
                "a joining worker cannot save or communicate before its first step, as the job "
                "is past that point: trainer.run and elastic.loop start where the job is"
            )

        def attempt() -> T:
            # First, or its collectives could pair up with those of ranks that did not call it.
            self.control.barrier(_public_name(action))
            if self.handler:
                self.handler.settle()
            result = action()
            self.wait()
            self.control.barrier("the end of job.retry")
            return result

        return action() if self._is_retrying else self._persist(attempt, closing=False)

    def close(self) -> None:
        """Wait for all ranks to get here, and release every communicator."""

        def attempt() -> None:
            if not self.member.log.outcome:
                self.wait()
                self.epoch.disconnect(self.epoch.groups, self.control)

        if self.member.is_active and not self.closed:
            if self.handler:
                self.handler.flush()
            self._persist(attempt, closing=True)
            self.member.leave("end", "ended the job")
        self.closed = True
        self.member.exit()

    def abort(self) -> None:
        """Release every communicator at once, from any thread. Waiting operations raise."""
        self.closed = True
        self.member.epoch.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.closed = True
            self.member.fail(error)

    def _place(
        self, control: StoreGroup, layout: Layout, rank: int, cuts: Sequence[Chunks | None]
    ) -> None:
        self.control, self.epoch = control, self.member.epoch
        self.layout, self.cuts = layout, cuts or [None] * len(layout.degrees)
        self.parts = [None] * len(layout.degrees)
        self.rank = rank
        self.group, self.shard = layout.locate(rank)
        self.replica, self.stage = layout.position(self.group)
        self.degree, self.stages = layout.degrees[self.group], layout.stages[self.replica]
        self.world = Unconnected(rank, layout.world_size)
        self.pipeline = self.tp = Unconnected(self.shard, self.degree)
        self.is_alone = self.degree == 1  # so that compiled code need not depend on the degree
        for module in list(self.modules):
            module.reshard()

    def _persist(self, attempt: Callable[[], T], closing: bool) -> T:
        self._is_retrying = True
        try:
            return self.handler.persist(attempt, closing) if self.handler else attempt()
        finally:
            self._is_retrying = False


def _public_name(action: Callable[[], object]) -> str:
    """Name the user's call: our function that `action` is or is part of, or else `retry`."""
    if not str(getattr(action, "__module__", "")).startswith("ntp_ext."):
        return "job.retry"
    return action.__qualname__.partition(".<locals>")[0].rpartition(".")[2]
