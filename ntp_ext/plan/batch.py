"""Sharing a global batch among replicas of different speeds."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from ntp_ext.plan.tensor import TensorSpec

PASSES_PER_STAGE = 4  # by default, which keeps a pipeline's bubble under a fifth of its step


def split_batch(samples: int, speeds: Sequence[float]) -> list[range]:
    """Choose each replica's samples so that the last replica to finish does so soonest."""
    if not speeds or not all(0 < speed < math.inf for speed in speeds):
        raise ValueError(f"replica speeds must be positive and finite, not {list(speeds)}")
    total = sum(speeds)
    counts = [int(samples * speed / total) for speed in speeds]
    next_finish = [((counts[replica] + 1) / speed, replica) for replica, speed in enumerate(speeds)]
    heapq.heapify(next_finish)
    for _ in range(samples - sum(counts)):
        _, replica = next_finish[0]
        counts[replica] += 1
        heapq.heapreplace(next_finish, ((counts[replica] + 1) / speeds[replica], replica))
    return [range(*edges) for edges in pairwise(accumulate(counts, initial=0))]


def shrink_batch(quotas: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """Choose how much of its quota each replica takes, for the most samples a second.

    Each takes at least what it can do while the fastest does a full quota, and one sample.
    """
    busy = [speed for quota, speed in zip(quotas, speeds, strict=True) if quota]
    earliest = max(max(quotas) / max(busy), 1 / min(busy))
    counts = [min(q, int(earliest * speed + 1e-9)) for q, speed in zip(quotas, speeds, strict=True)]
    later = sorted(
        (count / speed, replica)
        for replica, (quota, speed) in enumerate(zip(quotas, speeds, strict=True))
        for count in range(counts[replica] + 1, quota + 1)
    )
    taken = sum(counts)
    rates = [taken / earliest, *((taken + n) / end for n, (end, _) in enumerate(later, 1))]
    for _, replica in later[: max(range(len(rates)), key=lambda n: (rates[n], n))]:
        counts[replica] += 1
    return counts


def micro_batch_size(share: int, usual_share: int, stages: int) -> int:
    """Cut a share evenly, into pieces no larger than those of the replica's `usual_share`."""
    most = max(usual_share // (1 if stages == 1 else PASSES_PER_STAGE * stages), 1)
    return math.ceil(share / math.ceil(share / most)) if share else 1


def busiest_work(matrices: Iterable[tuple[TensorSpec, float]], degree: int) -> float:
    """Count a token's multiplications, if each product waits for the rank with most of it.

    Args:
        matrices: Each with the share of all tokens that meets it.
    """
    return sum(
        usage * (spec.row_numel * spec.most_rows(degree) or spec.numel) for spec, usage in matrices
    )
