"""The lines of `metrics.jsonl`, as `log` writes them and `history` reads them.

A key that is not `Required` may be missing from an older log.
"""

from typing import Annotated, Required, TypeVar

from typing_extensions import TypedDict  # before Python 3.12, pydantic takes no other

FORMAT = 1


class _Rule:
    """Tells pydantic how to check a value, without the writer having to import it."""

    def __init__(self, **schema: object) -> None:
        self._schema = schema

    def __get_pydantic_core_schema__(self, *_: object) -> dict[str, object]:
        return dict(self._schema)


T = TypeVar("T")
Unchecked = Annotated[T, _Rule(type="any")]  # the reader has its own rule for it, or none
Count = Annotated[int, _Rule(type="int", ge=0, lt=1 << 63)]
Number = Count | Annotated[float, _Rule(type="float", allow_inf_nan=False)]


class Line(TypedDict, total=False):
    event: Required[str]
    time: Required[Number]


class LayoutLine(Line, total=False):
    format: Unchecked[int]
    tp: Required[Unchecked[list[int]]]
    stages: list[Count]
    pids: Unchecked[list[list[int]]]
    workers: Unchecked[list[list[int]]]
    step: Count
    causes: list[Unchecked[str]]
    seconds: Number
    checkpoint: Unchecked[str | None]
    bytes_within: Count
    bytes_across: Count
    lost: Unchecked[float]


class ReplicaEntry(TypedDict, total=False):
    """Names those fields of a `ReplicaResult` that are read. All of them are written."""

    power_limit: Number | None
    expert_load: list[Number]


class StepLine(Line, total=False):
    step: Required[Count]
    loss: Number | None
    grad_norm: Number | None
    lr: Number | None
    balancing_loss: Number | None
    tokens: Number | None
    samples: list[Number | None]
    seconds: Number | None
    skipped: Unchecked[str | None]
    replicas: list[ReplicaEntry]
    lost: Unchecked[float]
    metrics: dict[str, Number | None]


class EvalLine(Line):
    step: Count
    loss: Number | None


LINES = {"layout": LayoutLine, "step": StepLine, "redo": StepLine, "eval": EvalLine}
