"""Reading a run's `metrics.jsonl`, of any release, finished or not."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ntp_ext.metrics.schema import FORMAT, LINES, LayoutLine, StepLine
from ntp_ext.plan import Layout

ADAPTERS: dict[str, TypeAdapter[Any]] = {kind: TypeAdapter(line) for kind, line in LINES.items()}
WANTED = {  # by pydantic's type of error. Any other is that of a count
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "list_type": "a list",
    "dict_type": "an object",
}


@dataclass(slots=True)
class Step:
    """Describes a logged step.

    `at` is in seconds of the run. Lists go by replica, as `replicas` of the change before.
    """

    at: float
    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None
    balancing_loss: float | None
    tokens: float | None
    seconds: float | None
    skipped: bool
    replicas: Sequence[int]
    samples: Sequence[float | None]
    power_limit: Sequence[float | None]
    expert_imbalance: float | None
    metrics: Mapping[str, float | None]
    undone: bool = False

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.seconds and self.tokens is not None else None


@dataclass
class Change:
    """Describes a start, a resume or a new membership. `replicas` are numbered as at the start.

    `tp` lists groups, of which each replica has its number in `stages`.
    """

    at: float
    step: int
    tp: Sequence[int]
    replicas: Sequence[int]
    causes: Sequence[str]
    stall_seconds: float
    moved_bytes: int
    checkpoint: str | None
    undone_steps: int
    redo_seconds: float = 0.0
    stages: Sequence[int] = ()

    @property
    def layout(self) -> Layout:
        return Layout(tuple(self.tp), tuple(self.stages))


@dataclass
class History:
    """Gathers a run's steps, changes and evaluations from the lines of its log.

    `kept` are the steps that stand. The time between a stop and a resume is left out.
    """

    steps: list[Step] = field(default_factory=list)
    kept: list[Step] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    evaluations: dict[int, float | None] = field(default_factory=dict)
    seconds: float = 0.0
    launched: float = 0.0  # the time of day of the last start or resume
    _time: float | None = None
    _stall: float = 0.0  # since the last step, whose own time includes it
    _replica_of: dict[int, int] = field(default_factory=dict)  # by worker

    def add(self, event: Any) -> None:
        """Take in the next line's JSON, unless its event is of an unknown kind."""
        if (kind := str(event["event"])) not in ADAPTERS:
            return
        if kind == "layout" and (version := event.get("format", FORMAT)) != FORMAT:
            raise ValueError(f"it has format {version!r}, and this release reads {FORMAT}")
        event = ADAPTERS[kind].validate_python(event, strict=True)
        time = event["time"]
        is_start = kind == "layout" and not event.get("causes")
        if self._time is not None and not is_start:
            self.seconds += max(time - self._time, 0)  # the writer can move to another clock
        self._time = time
        if kind == "layout":
            self._layout(event, is_start)
        elif kind == "eval":
            self.evaluations[event["step"]] = event["loss"]
        else:
            self._step(event, kind == "redo")

    def _layout(self, event: LayoutLine, is_start: bool) -> None:
        layout = Layout(Layout.of(event["tp"]).degrees, tuple(event.get("stages", ())))
        standing = len(self.kept)
        step = event.get("step", self.kept[-1].step if self.kept else 0)
        while self.kept and self.kept[-1].step > step:
            self.kept.pop().undone = True
        if len(self.kept) < standing:
            self.evaluations = {at: loss for at, loss in self.evaluations.items() if at <= step}
        if is_start:
            self._replica_of.clear()
            self.launched = event["time"]
        stall, checkpoint = event.get("seconds", 0), event.get("checkpoint")
        self._stall += stall
        self.changes.append(
            Change(
                *(self.seconds, step, layout.degrees, self._number_replicas(event, layout)),
                causes=[str(cause) for cause in event.get("causes", [])],
                stall_seconds=stall,
                moved_bytes=event.get("bytes_within", 0) + event.get("bytes_across", 0),
                checkpoint=checkpoint and str(checkpoint),
                undone_steps=standing - len(self.kept),
                stages=layout.stages,
            )
        )

    def _number_replicas(self, event: LayoutLine, layout: Layout) -> list[int]:
        """Number the replicas by their workers, as one that is dropped falls out of the lists."""
        groups = event.get("workers") or event["pids"]
        if type(groups) is not list or len(groups) != len(layout.degrees):
            raise ValueError(f"{json.dumps(groups)[:40]} is not a list of the right length")
        replicas = [
            [worker for group in layout.groups(replica) for worker in groups[group]]
            for replica in range(len(layout.stages))
        ]
        known = [
            next((self._replica_of[w] for w in workers if w in self._replica_of), None)
            for workers in replicas
        ]
        ids: list[int] = []
        for workers, replica_id in zip(replicas, known, strict=True):
            if replica_id is None or replica_id in ids:
                replica_id = ids[-1] + 1 if ids else 0
                while replica_id in known or replica_id in ids:
                    replica_id += 1
            ids.append(replica_id)
            self._replica_of |= dict.fromkeys(workers, replica_id)
        return ids

    def _step(self, event: StepLine, is_redo: bool) -> None:
        if not self.changes:
            raise ValueError("a step comes before any layout")
        number, ids = event["step"], self.changes[-1].replicas
        if self.kept and number <= self.kept[-1].step:
            raise ValueError(f"step {number} comes after step {self.kept[-1].step}")
        replicas, seconds = event.get("replicas", []), event.get("seconds")
        loads = [each.get("expert_load", []) for each in replicas]
        imbalances = [max(load) * len(load) / sum(load) for load in loads if sum(load)]
        samples, power = event.get("samples", []), [each.get("power_limit") for each in replicas]
        step = Step(
            *(self.seconds, number, event.get("loss"), event.get("grad_norm"), event.get("lr")),
            *(event.get("balancing_loss"), event.get("tokens"), seconds),
            skipped=bool(event.get("skipped")),
            replicas=ids,
            # A step whose writer died is logged later, maybe under a layout of other replicas.
            samples=samples if len(samples) == len(ids) else [],
            power_limit=power if len(power) == len(ids) else [],
            expert_imbalance=max(imbalances, default=None),
            metrics=event.get("metrics", {}),
        )
        self.steps.append(step)
        self.kept.append(step)
        if is_redo:
            rollbacks = (change for change in reversed(self.changes) if change.undone_steps)
            next(rollbacks, self.changes[-1]).redo_seconds += max((seconds or 0) - self._stall, 0)
        self._stall = 0.0


def read_history(path: Path) -> History:
    history = History()
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    history.add(json.loads(line))
            except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
                if b"\0" in line:  # as a host's crash leaves them
                    logging.getLogger("ntp_ext").warning(
                        "%s, line %d: left out NUL bytes", path, number
                    )
                elif line.endswith(b"\n"):  # or else it is being written, or its writer died
                    raise ValueError(f"{path}, line {number}: not JSON") from None
            except ValidationError as error:
                raise ValueError(f"{path}, line {number}: {_problem(error)}") from None
            except KeyError as error:
                raise ValueError(f"{path}, line {number}: it has no {error}") from None
            except (TypeError, AttributeError, OverflowError):
                raise ValueError(f"{path}, line {number}: not an event of a run") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not history.changes:
        raise ValueError(f"{path} has no layout line: the run has not begun, or it is no run's log")
    return history


def _problem(error: ValidationError) -> str:
    last = error.errors()[-1]  # a Number fails as a count first
    if last["type"] == "missing":
        return f"it has no {last['loc'][-1]!r}"
    return f"{json.dumps(last['input'])[:40]} is not {WANTED.get(last['type'], 'a count')}"
