"""The all-reduce that ends a step, and gives all ranks the same facts about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor

from ntp_ext.comm import Job
from ntp_ext.comm.transfers import download, upload

Terms = Mapping[str, Sequence[Tensor | float]]
Sums = dict[str, tuple[float, ...]]


def sum_over_ranks(terms: Terms, job: Job) -> Sums:
    """Sum named lists of numbers over the job. If this returns on any rank, all sums are sound."""
    flat = [term for each in terms.values() for term in each]
    # Reading a tensor here, or assigning a number there, would make the host wait.
    known = [0 if isinstance(term, Tensor) else term for term in flat]
    sums = upload(torch.tensor(known, dtype=torch.float64, device="cpu"), job.device)
    for index, term in enumerate(flat):
        if isinstance(term, Tensor):
            sums[index] = term.detach()
    sums = download(job.world.all_reduce(sums))
    job.confirm(job.world)
    values = iter(sums.tolist())
    return {name: tuple(islice(values, len(each))) for name, each in terms.items()}
