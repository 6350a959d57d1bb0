"""Counting where the host waits for the device, or on CPU where it would wait for a GPU.

On CPU, a tensor is taken to be on the device if it was made with the very object `job.device`, or
from a tensor that is. Kernels of ntp_ext's own and the sync's side thread are not looked into.
"""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch
from weakref import WeakSet

import torch
from oracle import batches, tiny_model
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ntp_ext
from ntp_ext.comm.epoch import Epoch
from ntp_ext.elastic.timing import Stopwatch

aten = torch.ops.aten
READS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__
INDEXING = aten.index, aten.index_put, aten.index_put_
# The host needs their results, if only to size them.
WAITING = aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select
WAITING += aten._unique2, aten.unique_consecutive, aten.bincount, aten.repeat_interleave


def syncs_in_a_step(job, micro_batches):
    """Of a small Llama's second step, with that many passes on each replica. All ranks call it."""
    data = batches(steps=1, samples=micro_batches * len(job.layout.stages))
    return len(places_of_syncs(job, tiny_model(layers=1), data)[0])


def places_of_syncs(job, plain, data, **options):
    """Where the syncs of each step on `data` are, after a first one. A pass has one sample."""
    model, places = ntp_ext.parallelize(plain, job), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=job.device.type == "cuda")
    even = [1] * len(job.layout.stages)
    with watching(job, model) as host:
        options = {"micro_batch": 1, "speeds": even, "max_grad_norm": 0.01} | options
        trainer = ntp_ext.Trainer(model, optimizer, job, **options)
        for batch in data[0], *data:
            places.append(host.syncs)
            assert not trainer.step(batch).skipped
            host.syncs = []
    return places[1:]


@contextmanager
def watching(job, model):
    """Gives a `Host` that takes note of the block's syncs."""
    host = Host(job.device)
    host.place([*model.parameters(), *model.buffers()])

    def noting(owner, name):
        original = getattr(owner, name)

        def wait(*arguments):
            host.wait()
            return original(*arguments)

        return patch.object(owner, name, wait)

    if job.device.type == "cuda":
        waits = [
            (each, "synchronize") for each in (torch.cuda, torch.cuda.Stream, torch.cuda.Event)
        ]
    else:
        waits = [(Epoch, "wait"), (Stopwatch, "laps")]  # which have a branch for a GPU
    with ExitStack() as stack:
        for context in *(noting(*each) for each in waits), _Calls(host), _Operators(host):
            stack.enter_context(context)
        yield host


class Host:
    """
    Attributes:
        syncs: The file and the function of each.
    """

    def __init__(self, device):
        self.device = device
        self.is_real = device.type == "cuda"
        self.syncs = []
        self.is_copying = False
        self._on_device, self._pinned = WeakSet(), WeakSet()
        self._downloads = []

    def place(self, tensors):
        self._on_device.update(each.untyped_storage() for each in _tensors(tensors))

    def pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())

    def on_device(self, thing):
        """Of a tensor, or of an argument that names a device."""
        if not isinstance(thing, Tensor):
            return str(thing).startswith("cuda") if self.is_real else thing is self.device
        return thing.is_cuda if self.is_real else thing.untyped_storage() in self._on_device

    def is_pinned(self, tensor):
        return tensor.is_pinned() if self.is_real else tensor.untyped_storage() in self._pinned

    def note(self):
        ours = __file__, str(Path(torch.__file__).parent) + "/"
        frame = [each for each in traceback.extract_stack() if not each.filename.startswith(ours)][
            -1
        ]
        self.syncs.append(f"{Path(frame.filename).stem}.{frame.name}")

    def wait(self):
        self.note()
        with self.copying():
            while self._downloads:
                Tensor.copy_(*self._downloads.pop(0))

    def transfer(self, source, target, non_blocking):
        """After a copy to or from the device."""
        is_upload = self.on_device(target)
        if not non_blocking or not self.is_pinned(source if is_upload else target):
            self.note()
        elif not is_upload and not self.is_real:  # as on a GPU, it is not there before a wait
            with self.copying():
                self._downloads.append((target, target.clone()))
                target.fill_(77)

    @contextmanager
    def copying(self):
        self.is_copying = True
        try:
            yield
        finally:
            self.is_copying = False


class _Calls(TorchFunctionMode):
    """Sees devices as they were named, and the reads and copies that reach no operator on CPU."""

    def __init__(self, host):
        super().__init__()
        self.host = host

    def __torch_function__(self, call, types, args=(), kwargs=None):
        host, kwargs = self.host, kwargs or {}
        if call in (Tensor.to, Tensor.cpu):
            return self._move(call, args, kwargs)
        if call == Tensor.device.__get__ and host.on_device(args[0]):
            return host.device
        result = call(*args, **kwargs)
        if "pin_memory" in kwargs:  # which must be false where there is no GPU
            host.pin(result)
        is_made_there = host.on_device(kwargs.get("device"))
        if is_made_there:
            host.place(result)
        if (
            call in (torch.tensor, torch.as_tensor)
            and is_made_there
            and not host.on_device(args[0])
        ):
            host.note()
        if call in (*READS, Tensor.new_tensor) and host.on_device(args[0]):
            host.note()
        return result

    def _move(self, call, args, kwargs):
        host, (source, *rest) = self.host, args
        named = [x for x in (*rest, *kwargs.values()) if isinstance(x, str | torch.device | Tensor)]
        is_there = host.on_device(source)
        goes_there = host.on_device(named[0]) if named else is_there and call is Tensor.to
        if goes_there == is_there:
            return call(*args, **kwargs)
        with host.copying():
            target = call(*args, **kwargs)
            target = target.clone() if target is source else target
        non_blocking = kwargs.get("non_blocking", False)
        if goes_there:
            host.place(target)
        elif non_blocking:
            host.pin(target)  # torch does so
        host.transfer(source, target, non_blocking)
        return target


class _Operators(TorchDispatchMode):
    """Follows tensors through every operator, in backward too."""

    def __init__(self, host):
        super().__init__()
        self.host = host

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **(kwargs or {}))
            if not self.host.is_copying:
                self._follow(operator.overloadpacket, args, result)
        return result

    def _follow(self, operator, args, result):
        host = self.host
        if not any(map(host.on_device, _tensors(args))):
            return
        if operator is aten.copy_:
            if host.on_device(args[0]) != host.on_device(args[1]):
                host.transfer(args[1], args[0], non_blocking=any(args[2:]))
            return
        if operator is aten.fill_ and not host.on_device(args[1]):
            if isinstance(args[1], Tensor) and not args[0].dim():
                host.note()  # on a GPU, an assignment to one element is a copy
            return
        indices = _tensors(args[1]) if operator in INDEXING else []
        if operator in WAITING or any(
            i.dtype == torch.bool or not host.on_device(i) for i in indices
        ):
            host.note()
        if operator is torch.ops.ntp_ext.routing_table:
            host.syncs.append("routing_table")
        else:
            host.place(result)


def _tensors(things):
    if isinstance(things, list | tuple):
        return [tensor for each in things for tensor in _tensors(each)]
    return [things] if isinstance(things, Tensor) else []
