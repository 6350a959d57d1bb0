"""From a launcher's environment to a `Job`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise

import torch
import torch.distributed as dist

from ntp_ext.comm import Assembly, Job
from ntp_ext.native import Nccl, load_kernels
from ntp_ext.plan import Layout

TIMEOUT = 600.0


def init(
    tp: Sequence[int] | str | None = None, *, device: str = "auto", timeout: float = TIMEOUT
) -> Job:
    """Join the job that torchrun started. A process on its own is a job of one rank.

    torch.distributed's default process group is neither needed nor touched.

    Args:
        tp: The degree of each replica, such as `[4, 3]`. By default, one replica per host.
        device: "cpu", "cuda", or "auto" for CUDA wherever torch sees a GPU.
        timeout: Seconds to wait for another rank before raising.
    """
    return start_job(assemble(timeout), tp, device)


def has_launcher() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def assemble(timeout: float) -> Assembly:
    if not 0 < timeout < math.inf:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
    if not has_launcher():
        return Assembly(dist.HashStore(), 0, 1, 0, timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    # torchrun's store outlives a restart of its workers, and a process may start several jobs.
    store = dist.PrefixStore(f"ntp_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store = dist.PrefixStore(str(store.add(f"jobs of rank {rank}", 1)), store)
    return Assembly(store, rank, size, int(os.environ.get("LOCAL_RANK", 0)), timeout)


def start_job(assembly: Assembly, tp: Layout | Sequence[int] | str | None, device: str) -> Job:
    with assembly.all_or_none("init"):
        layout = None if tp is None else Layout.of(tp)
        kind = device_type(device)
    assembly.agree("init", {"the layout": layout and str(layout), "the device": kind})
    layout = layout or _replica_per_host(assembly)
    with assembly.all_or_none("init"):
        if layout.world_size != assembly.size:
            raise ValueError(
                f"layout {layout} needs {layout.world_size} ranks, "
                f"but the job has {assembly.size}: start that many with torchrun"
            )
        place = torch.device("cpu") if kind == "cpu" else _select_gpu(assembly.local_rank)
        load_kernels(place)
    if kind == "cpu":
        return Job(assembly, layout, place)
    _allow_shared_gpu(assembly, place)
    return Job(assembly, layout, place, Nccl())


def device_type(choice: str) -> str:
    if choice not in ("auto", "cpu", "cuda"):
        raise ValueError(f"the device must be auto, cpu or cuda, not {choice!r}")
    if choice != "cpu" and torch.cuda.is_available():
        return "cuda"
    if choice == "cuda":
        raise ValueError("the device is cuda, but torch sees no GPU")
    return "cpu"


def _replica_per_host(assembly: Assembly) -> Layout:
    firsts = assembly.collect("init", "hosts", assembly.rank if assembly.local_rank == 0 else None)
    return Layout(tuple(stop - start for start, stop in pairwise([*firsts, assembly.size])))


def _select_gpu(local_rank: int) -> torch.device:
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _allow_shared_gpu(assembly: Assembly, device: torch.device) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    sharing = assembly.collect("init", uuid, assembly.rank)
    if len(sharing) > 1:
        os.environ["NCCL_HOSTID"] = f"{uuid}-{assembly.rank}"
        if assembly.rank == sharing[0]:
            warnings.warn(f"ranks {sharing} share one GPU, which is correct but slow", stacklevel=4)
