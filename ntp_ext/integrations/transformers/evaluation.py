"""The Trainer's evaluation, shared among the replicas."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

import torch


def evaluate(
    trainer: Any, loop: Callable[[], Any], loss_name: str, is_shared: bool
) -> tuple[Any, Counter[str]]:
    """Run the stock loop, and give all workers the same metrics and the sums of their notes.

    Args:
        is_shared: Whether only the loss is wanted. Then replicas take the batches in turns.
    """
    job, predict, turns = trainer.job, trainer.prediction_step, count()
    losses = [torch.empty(0, device=job.device)]

    def in_turn(*arguments: Any, **options: Any) -> Any:
        if is_shared and next(turns) % len(job.layout.degrees) != job.replica:
            return None, None, None
        with trainer.guard.watching():
            loss, *rest = predict(*arguments, **options)
        if loss is not None:  # once for each sample, as the stock loop weighs it
            losses.append(trainer.gather_function(loss.repeat(trainer.args.eval_batch_size)))
        return loss, *rest

    trainer.prediction_step = in_turn  # on the instance, so that no subclass can come first
    try:
        with trainer.noting() as notes:
            output = loop()
    finally:
        del trainer.prediction_step
    own = torch.cat(losses).double()
    finite = own[own.isfinite()] if trainer.args.logging_nan_inf_filter else own
    sums = {"samples": len(own), "finite": len(finite), "loss": finite.sum().item()}
    # Degrees round differently, and all must make one decision about the best model or a stop.
    numbers = {name: value for name, value in output.metrics.items() if type(value) is float}
    speaks = job.shard == 0 and (is_shared or job.replica == 0)
    parts = [part for part in job.gather([numbers, sums, notes] if speaks else None) if part]
    all_numbers, all_sums, all_notes = zip(*parts, strict=True)
    output.metrics.update(all_numbers[0])
    if (total := _added(all_sums))["samples"]:
        output.metrics[loss_name] = total["loss"] / total["finite"] if total["finite"] else math.nan
    return output, _added(all_notes)


def _added(parts: Iterable[Mapping[str, Any]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total
