"""The self-check: a model's twin, sharded over threads, against the same twin in one piece."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ntp_ext.comm import Job
from ntp_ext.comm.threads import ThreadedReplica
from ntp_ext.layers.loss import IGNORED
from ntp_ext.layers.sharded import ShardedModule, shards_of
from ntp_ext.models.generic.experts import InterfaceExperts
from ntp_ext.models.generic.shrinking import ORDINARY_TOKENS, is_noisy
from ntp_ext.models.generic.split import Split
from ntp_ext.models.generic.twin import twin_of
from ntp_ext.pipeline import forward_backward

TOLERANCE = 2e-3  # of a tensor's norm
LENGTHS = 11, 7  # longer than the twin's windows
UNEVEN, SOME_EMPTY, STAGED = (3,), (5,), (2, 1)  # degrees, for the twin's four heads


@dataclass
class Verdict:
    """Says how a model may be sharded.

    Attributes:
        whole: By its class, why a module cannot run on shards.
        split: The classes that were split in the twin. Until it has run, any may be.
        packs: Whether it keeps packed rows apart.
    """

    whole: dict[str, str] = field(default_factory=dict)
    split: set[str] | None = None
    packs: bool = False

    def allows(self, kind: str) -> bool:
        return kind not in self.whole and (self.split is None or kind in self.split)


Splits = Split | InterfaceExperts
Sharder = Callable[..., Any]  # from a model, a job, a verdict and the modes of `parallelize`


class Mismatch(ValueError):
    """Says what differs between a twin and its shards."""


def check_twin(model: Any, shard: Sharder, sequence_parallel: bool, stages: bool) -> Verdict:
    """Find what can be split, and refuse the model if that changes its results."""
    try:
        with _quietly():
            trial = _Trial(twin_of(model), shard, is_noisy(model.config))
            for degrees in UNEVEN, SOME_EMPTY:
                trial.find_what_runs(degrees)
            trial.verdict.packs = trial.can_pack()
            if sequence_parallel:
                trial.require("sequence parallelism", UNEVEN, sequence_parallel=True)
            if stages:
                trial.require("stages", STAGED, sequence_parallel=sequence_parallel)
    except Exception as error:  # the model's own code may raise anything
        raise ValueError(
            f"the model family {model.config.model_type!r} fails the self-check: {_cause(error)}"
        ) from error
    return trial.verdict


class _Trial:
    """Holds what the plain twin gives for some rows, and compares sharded runs with that."""

    def __init__(self, twin: Any, shard: Sharder, is_noisy: bool) -> None:
        self.verdict = Verdict()
        self._twin, self._shard, self._is_noisy = twin, shard, is_noisy
        rows = [torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (n,)) for n in LENGTHS]
        pad = partial(nn.utils.rnn.pad_sequence, rows, batch_first=True)
        self._padded = {"input_ids": pad(padding_value=3), "labels": pad(padding_value=IGNORED)}
        tokens, positions = torch.cat(rows), torch.cat([torch.arange(n) for n in LENGTHS])
        labels = tokens.masked_fill(positions == 0, IGNORED)
        packed = {"input_ids": tokens, "position_ids": positions, "labels": labels}
        self._packed = {name: each[None] for name, each in packed.items()}

        plain = deepcopy(twin)
        buffers = deepcopy(dict(plain.named_buffers()))
        with _recording(plain) as self._outputs:
            logits = plain(input_ids=self._padded["input_ids"], use_cache=False).logits
        with torch.no_grad():
            alone = plain(input_ids=rows[-1][None], use_cache=False).logits
        if _differs(logits[-1:, : LENGTHS[-1]], alone, tolerance=TOLERANCE / 10):
            raise Mismatch("its tokens see later ones or other samples, or it is random")
        targets = self._padded["labels"][:, 1:].flatten()
        self._loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")
        with torch.no_grad():
            own = plain(**self._padded, use_cache=False, num_items_in_batch=1).loss
        if _differs(own, self._loss):
            raise Mismatch("its own loss is not the summed cross-entropy of each next token")
        self._loss.backward()
        parameters = plain.named_parameters(remove_duplicate=False)
        self._gradients = {name: each.grad for name, each in parameters if each.grad is not None}
        saved = plain.state_dict()
        for name in (n for n in buffers if n in saved and not torch.equal(buffers[n], saved[n])):
            raise Mismatch(f"training changes its buffer {name}, which replicas would not share")

    def find_what_runs(self, degrees: Sequence[int]) -> None:
        """Leave whole, class by class, the modules whose code raises on shards."""
        while True:
            try:
                return self._compare(degrees, self._padded)
            except Exception as error:
                kind = _split_module_in(each for each, _ in traceback.walk_tb(error.__traceback__))
                if not kind or kind in self.verdict.whole:
                    raise
                self.verdict.whole[kind] = _cause(error)

    def can_pack(self) -> bool:
        self.verdict.packs = True
        try:
            self._compare(UNEVEN, self._packed)
        except Exception:
            return False
        return True

    def require(self, mode: str, degrees: Sequence[int], **modes: bool) -> None:
        try:
            self._compare(degrees, self._padded, **modes)
        except Exception as error:
            raise Mismatch(f"it cannot run with {mode}, as {_cause(error)}") from error

    def _compare(self, degrees: Sequence[int], batch: Mapping[str, Tensor], **modes: bool) -> None:
        replica = ThreadedReplica(degrees)
        models = [
            self._shard(deepcopy(self._twin), job, self.verdict, **modes) for job in replica.jobs
        ]
        is_split = any(modes.values())

        def run(job: Job) -> tuple[list[Tensor], dict[str, Tensor]]:
            model = models[job.rank]
            guard = _RefuseTorchsDropout(is_split) if self._is_noisy else nullcontext()
            with _recording(model) as outputs, guard:
                losses = forward_backward(
                    lambda _: model(**batch, num_items_in_batch=1).loss, [0], job
                )
            return losses, outputs

        results = replica.run(run)
        self.verdict.split = {m.kind for m in models[0].modules() if isinstance(m, Splits)}
        is_alike = batch is self._padded and not is_split and len(degrees) == 1
        for name, expected in self._outputs.items() if is_alike else ():
            got = [outputs.get(name) for _, outputs in results]
            if any(
                x is not None and x.shape == expected.shape and _differs(x, expected) for x in got
            ):
                raise Mismatch(f"the output of {name} differs")
        if any(_differs(loss, self._loss) for losses, _ in results for loss in losses):
            raise Mismatch("the loss differs")
        floor = 1e-4 * nn.utils.get_total_norm(self._gradients.values())
        for name, gradient in reversed(list(_joined_gradients(models, replica.jobs))):
            if _differs(gradient, self._gradients.get(name, torch.zeros_like(gradient)), floor):
                raise Mismatch(f"the gradient of {name} differs")


def _joined_gradients(
    models: Sequence[nn.Module], jobs: Sequence[Job]
) -> Iterator[tuple[str, Tensor]]:
    """Add the shards' gradients up as the sync would. Any rank might speak for a replicated one."""
    for shards in zip(*map(shards_of, models, jobs), strict=True):
        name, parameter, spec = shards[0]
        is_replicated = not (spec.axes or spec.partial)
        for turn in (
            range(jobs[0].degree if is_replicated else 1) if parameter.requires_grad else ()
        ):
            total = torch.zeros(spec.numel)
            for (_, own, _), job in zip(shards, jobs, strict=True):
                if own.grad is not None and not (is_replicated and job.shard != turn % job.degree):
                    intervals = spec.intervals(*job.slot)
                    parts = own.grad.reshape(-1).split([len(each) for each in intervals] or [0])
                    for interval, part in zip(intervals, parts, strict=False):
                        total[interval.start : interval.stop] += part
            yield name, total.view(spec.shape).T if spec.transposed else total.view(spec.shape)


@contextmanager
def _recording(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Keep each module's first output, in the order that they end, but for those within shards."""
    outputs: dict[str, Tensor] = {}

    def note(name: str, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(first := next(iter(tree_leaves(output)), None), Tensor):
            outputs.setdefault(name, first.detach().as_subclass(Tensor).float().clone())

    inner = {
        part
        for module in model.modules()
        if isinstance(module, ShardedModule)
        for child in module.children()
        for part in child.modules()
    }
    named = [
        (name, module) for name, module in model.named_modules() if name and module not in inner
    ]
    hooks = [module.register_forward_hook(partial(note, name)) for name, module in named]
    yield outputs
    for hook in hooks:
        hook.remove()


class _RefuseTorchsDropout(TorchFunctionMode):
    """Refuses torch's dropout on shards, whose sizes would part the ranks' generators."""

    def __init__(self, is_all_split: bool) -> None:
        super().__init__()
        self._is_all_split = is_all_split

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(None)) if func is F.dropout else None
        if frames and (self._is_all_split or _split_module_in(frames)):
            raise ValueError("it draws dropout masks with torch's own function")
        return func(*args, **kwargs or {})


def _split_module_in(frames: Iterator[Any]) -> str | None:
    owners = (frame.f_locals.get("self") for frame in frames)
    found = next((each for each in owners if isinstance(each, Splits)), None)
    return found.kind if found is not None else None


def _differs(
    got: Tensor, expected: Tensor, floor: Tensor | float = 1e-6, tolerance: float = TOLERANCE
) -> bool:
    got, expected = got.nan_to_num(1e9, 0, 0), expected.nan_to_num(-1e9, 0, 0)
    return not (got - expected).norm() <= tolerance * (expected.norm() + floor)


def _cause(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"


@contextmanager
def _quietly() -> Iterator[None]:
    """Leave no trace in the caller's random state or console, and ignore its modes."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(verbosity)
