"""What a step and a change of membership report."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ntp_ext.plan import Layout

ALREADY_TRAINED, ROLLED_BACK = "already trained", "rolled back"


@dataclass(frozen=True)
class ReplicaResult:
    """Says where one replica's step went.

    Attributes:
        compute: Seconds in its forward and backward passes. With stages, in the slowest one's,
            and in one pass through the others.
        sync: Seconds from the end of the slowest replica's until the commit, on this rank.
        wait: Seconds from the end of its own until the end of the slowest replica's.
        power_limit: The mean enforced limit of its GPUs in watts, if NVML tells.
        energy: The joules that they have used since the last step, likewise.
        expert_load: For each rank, the tokens that its experts took, summed over the layers.
    """

    samples: int
    compute: float
    sync: float
    wait: float
    power_limit: float | None = None
    energy: float | None = None
    expert_load: tuple[int, ...] = ()


@dataclass(frozen=True)
class StepResult:
    """Describes a step. It is the same on every rank, but for `replicas`.

    Attributes:
        step: Counts from 1, and includes skipped steps.
        loss: The mean over the global batch's labelled tokens.
        grad_norm: The global norm before clipping.
        tokens: The terms of the loss in the global batch, such as its labelled tokens.
        samples: How many samples each replica took.
        skipped: Why the weights and the learning rate were left alone, if they were.
        lr: That of the optimizer's first group.
        balancing_loss: The routers', without its coefficient, if the model has one. It is
            trained on, but is no part of `loss`.
        replicas: Empty if the step ran no pass, or a failure came before this rank saw it commit.
        metrics: What the attempt has recorded beside the loss, by name.
    """

    step: int
    loss: float
    grad_norm: float
    tokens: int
    samples: tuple[int, ...]
    skipped: str | None = None
    lr: float | None = None
    balancing_loss: float | None = None
    replicas: tuple[ReplicaResult, ...] = field(default=(), compare=False, repr=False)
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def committed(self) -> bool:
        """Tell whether the call made this step, and did not find the job at another."""
        return self.skipped not in (ALREADY_TRAINED, ROLLED_BACK)


@dataclass(frozen=True)
class Change:
    """Describes a job's membership, and how it came about.

    Attributes:
        workers, pids: By rank.
        step: The steps that the job has done.
        last: The result of the last of them. The rank that was to log it may have died.
        causes: Who died, left or joined, and which replica was dropped and why.
        seconds: From the start of the interrupted step until this rank could start it again.
        checkpoint: The one that the state came from, if it did.
        bytes_within, bytes_across: The state that was sent inside domains and between them.
    """

    layout: Layout
    workers: tuple[int, ...]
    pids: tuple[int, ...]
    step: int
    last: StepResult | None = field(default=None, repr=False)
    causes: tuple[str, ...] = ()
    seconds: float = 0.0
    checkpoint: Path | None = None
    bytes_within: int = 0
    bytes_across: int = 0

    @property
    def writer(self) -> int:
        """Name the worker that writes the run's logs: the one that has been in the job longest."""
        return min(self.workers)

    def __str__(self) -> str:
        origin = f" from {self.checkpoint}" if self.checkpoint else ", with no step lost"
        outcome = f"going on at {self.layout} with step {self.step + 1}{origin}"
        moved = (self.bytes_within + self.bytes_across) / 1e6
        cost = f"it cost {self.seconds:.2f} s" + (f" and moved {moved:,.1f} MB" if moved else "")
        return "; ".join([*self.causes, outcome, cost] if self.causes else [outcome])
