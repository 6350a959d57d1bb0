"""What a Trainer tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ntp_ext.plan import Layout

ALREADY_TRAINED = "already trained"


@dataclass(frozen=True)
class StepResult:
    """The same on every rank.

    Attributes:
        step: Counts from 1, and includes skipped steps.
        loss: The mean over the global batch's labelled tokens.
        grad_norm: The global norm before clipping.
        tokens: Labelled tokens in the global batch.
        samples: How many samples each replica took.
        skipped: Why the weights and the learning rate were left alone, if they were.
    """

    step: int
    loss: float
    grad_norm: float
    tokens: int
    samples: tuple[int, ...]
    skipped: str | None = None


@dataclass(frozen=True)
class Change:
    """A job's membership, and how it came about.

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

    def __str__(self) -> str:
        origin = f" from {self.checkpoint}" if self.checkpoint else ", with no step lost"
        outcome = f"going on at {self.layout} with step {self.step + 1}{origin}"
        moved = (self.bytes_within + self.bytes_across) / 1e6
        cost = f"it cost {self.seconds:.2f} s" + (f" and moved {moved:,.1f} MB" if moved else "")
        return "; ".join([*self.causes, outcome, cost] if self.causes else [outcome])


class RolledBack(RuntimeError):
    """The job went back to a checkpoint. `Trainer.run` catches this, and goes back in the data."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"the job went back to its checkpoint of step {step}, and needs the batches from there "
            "on: give trainer.run a function of the first index, or start the job again"
        )
