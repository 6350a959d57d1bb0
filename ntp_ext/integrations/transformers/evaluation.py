"""The Trainer's evaluation, shared among the replicas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any

import torch


def evaluate(
    trainer: Any, loop: Callable[[], Any], loss_name: str, is_shared: bool
) -> tuple[Any, Counter[str]]:
    """Run the stock loop, and give all workers the same metrics and the sums of their notes.

    Args:
        is_shared: Whether only the loss is wanted. Then a replica computes some of the batches and
            counts 0 for the others, so that all replicas' means add up to the whole one.
    """
    job, predict, turns = trainer.job, trainer.prediction_step, count()

    def in_turn(*arguments: Any, **options: Any) -> Any:
        if not is_shared or next(turns) % len(job.layout.degrees) == job.replica:
            return predict(*arguments, **options)
        return torch.zeros((), device=job.device), None, None

    trainer.prediction_step = in_turn  # on the instance, so that no subclass can come first
    try:
        with trainer.noting() as notes:
            output = loop()
    finally:
        del trainer.prediction_step
    # Degrees round differently, and all must make one decision about the best model or a stop.
    numbers = {name: value for name, value in output.metrics.items() if type(value) is float}
    speaks = job.shard == 0 and (is_shared or job.replica == 0)
    parts = [part for part in job.gather([numbers, notes] if speaks else None) if part]
    output.metrics.update(parts[0][0])
    if loss_name in parts[0][0]:
        output.metrics[loss_name] = sum(part[loss_name] for part, _ in parts)
    else:
        output.metrics.pop(loss_name, None)  # the batches have no labels
    total: Counter[str] = Counter()
    for _, part in parts:
        total.update(part)
    return output, total
