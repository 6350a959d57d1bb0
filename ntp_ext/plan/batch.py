"""Sharing a global batch among replicas of different speeds."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise


def split_batch(samples: int, speeds: Sequence[float]) -> list[range]:
    """Each replica's samples, chosen so that the last replica to finish does so soonest."""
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
