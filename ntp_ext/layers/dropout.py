"""Dropout whose masks agree where activations do, and differ where they do not.

A mask comes from a generator of its own. All that it takes from torch's CPU generator is a key,
whatever the shapes, so recomputation and checkpoints repeat it as they do any random state.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.comm.ops import SEQUENCE, sequence_parts
from ntp_ext.comm.ordering import ordered_operator


class Places(NamedTuple):
    """Says where a micro-batch's samples are in the global batch.

    Attributes:
        rows: If they are packed, the place and the length of each.
    """

    first: int
    rows: tuple[tuple[int, int], ...] = ()


class Dropout(nn.Dropout):
    """Applies dropout with masks that agree wherever the ranks' activations do.

    In a Trainer, a mask for `[samples, sequence, ...]` depends on the seed, the step and the
    sample's place in the global batch, and so not on the layout.

    Args:
        sharded: Whether its input is this rank's own heads or columns.
    """

    def __init__(self, p: float, job: Job, *, sharded: bool = False) -> None:
        super().__init__(p)
        self.job = job
        self.sharded = sharded

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0, self.job, self.sharded)

    def masks_drawn(self) -> int:
        return bool(self.p)


def replace_dropouts(model: nn.Module, job: Job) -> None:
    for path, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(path, Dropout(module.p, job).train(module.training))


def dropout(input: Tensor, p: float, job: Job, sharded: bool) -> Tensor:
    if not p:
        return input
    keep = dropout_mask(input.detach(), job.handle, p, sharded)
    return input * keep * (1 / (1 - p) if p < 1 else 0)


@ordered_operator(lambda like, *_: like.new_empty(like.shape, dtype=torch.bool))
def dropout_mask(like: Tensor, handle: int, p: float, sharded: bool) -> Tensor:
    fill = partial(Tensor.bernoulli_, p=1 - p)
    return _draw(like, torch.bool, fill, Job.of(handle), sharded)


@ordered_operator(lambda like, _: like.new_empty(like.shape))
def uniform_noise(like: Tensor, handle: int) -> Tensor:
    """Draw noise from 0 to 1 for a replicated activation. It agrees and repeats as a mask does."""
    return _draw(like, like.dtype, Tensor.uniform_, Job.of(handle), sharded=False)


def _draw(
    like: Tensor, dtype: torch.dtype, fill: Callable[..., object], job: Job, sharded: bool
) -> Tensor:
    generator, shape, start = torch.Generator(like.device), list(like.shape), 0
    is_part = job.current_pass.sequence is not None and not sharded and like.dim() > SEQUENCE
    if is_part:  # of the mask that the whole sequence would get
        parts = sequence_parts(job)
        if shape[SEQUENCE] != parts[job.shard]:
            raise ValueError(
                f"a dropout got {shape}, which is not this rank's part of the sequence: "
                "between two sharded layers, use Dropout(p, job, sharded=True)"
            )
        shape[SEQUENCE], start = sum(parts), sum(parts[: job.shard])
    mask = like.new_empty(shape, dtype=dtype)
    seeded, rows = job.current_pass.seeded, job.current_pass.rows
    lengths = [length for _, length in rows]
    if rows and shape[: SEQUENCE + 1] == [1, sum(lengths)] and like.dim() > 2:
        samples, places = list(mask[0].split(lengths)), [place for place, _ in rows]
    else:
        samples = list(mask) if seeded and like.dim() > 2 else [mask]
        places = [(seeded[1] if seeded else 0) + index for index in range(len(samples))]
    for sample, seed in zip(samples, _next_seeds(job, sharded, places), strict=True):
        fill(sample, generator=generator.manual_seed(seed))
    if not is_part:
        return mask
    part = mask.narrow(SEQUENCE, start, like.shape[SEQUENCE])
    return part.clone(memory_format=torch.contiguous_format)  # a compiler expects no offset


@ordered_operator(lambda tensor, *_: torch.empty_like(tensor))
def seed_device(tensor: Tensor, handle: int, sharded: bool) -> Tensor:
    """Seed the GPU's generator, which is the only one that fused attention can use."""
    # It returns a tensor so that the kernel that takes it cannot run before this.
    job = Job.of(handle)
    (seed,) = _next_seeds(job, sharded, [(job.current_pass.seeded or (0, 0))[1]])
    _seed_gpu(tensor.device, seed)
    return tensor.clone()


@contextmanager
def seeded_pass(
    job: Job, seed: int, first_sample: int, rows: tuple[tuple[int, int], ...] = ()
) -> Iterator[None]:
    """Seed a forward and backward pass over the samples at these `Places` of the global batch."""
    job.current_pass.seeded, job.current_pass.rows = (seed, first_sample), rows
    try:
        with torch.random.fork_rng([job.device] * (job.device.type == "cuda")):
            torch.default_generator.manual_seed(_hash(job.current_pass.seeded))
            _seed_gpu(job.device, _hash(job.current_pass.seeded))
            yield
    finally:
        job.current_pass.seeded, job.current_pass.rows = None, ()


def skip_masks(block: nn.Module, job: Job) -> None:
    """Count the masks of a block that another stage runs, so that cuts do not change later ones."""
    if job.current_pass.seeded:
        if drawn := _masks_of(block):
            torch.default_generator.manual_seed(torch.default_generator.initial_seed() + drawn)
        # Noise that is not ours, as from F.dropout, must not repeat that of the earlier stages.
        _seed_gpu(job.device, int(torch.randint(2**60, (), device="cpu")))


@contextmanager
def counting_masks(block: nn.Module, job: Job) -> Iterator[None]:
    """Warn if a block draws other masks than `skip_masks` counts for it."""
    before = torch.default_generator.initial_seed()
    yield
    drawn = torch.default_generator.initial_seed() - before
    if job.current_pass.seeded and drawn and drawn != _masks_of(block):
        warnings.warn(
            f"a {type(block).__name__} does not draw one mask with each dropout, so masks depend "
            "on the cuts and can repeat between stages: give each use a Dropout of its own",
            stacklevel=1,
        )


def _masks_of(block: nn.Module) -> int:
    return sum(getattr(each, "masks_drawn", int)() for each in block.modules() if each.training)


def _seed_gpu(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _next_seeds(job: Job, sharded: bool, places: list[int]) -> list[int]:
    shard = job.shard if sharded else -1
    if not job.current_pass.seeded:
        return [_hash((int(torch.randint(2**60, (), device="cpu")), job.group, shard))] * len(
            places
        )
    # The generator's seed counts the masks of a pass. It is part of the state that recomputation
    # puts back, and unlike the next number it does not depend on what else has been drawn.
    counter = torch.default_generator.initial_seed()
    torch.default_generator.manual_seed(counter + 1)
    (seed, _), use = job.current_pass.seeded, counter - _hash(job.current_pass.seeded)
    return [_hash((seed, use, place, shard)) for place in places]


def _hash(numbers: tuple[int, ...]) -> int:
    return hash(numbers) % 2**62


seed_device.register_autograd(lambda ctx, gradient: (gradient, None, None))
