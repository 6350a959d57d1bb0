"""From a launcher's environment to a `Job`."""

from __future__ import annotations

import math
import multiprocessing
import os
import warnings

import torch
import torch.distributed as dist

from ntp_ext.comm import Backend, Job, Member
from ntp_ext.control import JobStore, Status
from ntp_ext.control.etcd import parse_url
from ntp_ext.control.heartbeats import (
    HEARTBEAT_TIMEOUT,
    check_heartbeat_timeout,
    patience_for,
    set_heartbeat_timeout,
)
from ntp_ext.control.rendezvous import Rendezvous
from ntp_ext.control.store import FOREVER
from ntp_ext.launch.hardware import form_layout, inspect_gpu, watch_gpu
from ntp_ext.launch.torchrun import become_supervisor, has_launcher, local_rank
from ntp_ext.launch.worker import WORKER_SPEC, WorkerSpec
from ntp_ext.native import Nccl, load_kernels
from ntp_ext.plan import Layout, Policy
from ntp_ext.plan.layout import Degrees, check_pp

TIMEOUT = 600.0
LEAST_TIMEOUT = 0.01


def init(
    tp: Degrees | None = None,
    *,
    pp: int | None = None,
    interleave: int = 1,
    device: str = "auto",
    timeout: float = TIMEOUT,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    supervise: bool = True,
    store: str | None = None,
) -> Job:
    """Join the job that torchrun started. A process on its own is a job of one rank.

    torch.distributed's default process group is neither needed nor touched.

    Args:
        tp: The degree of each replica, such as `[4, 3]`, or of each of its stages, such as
            `"4/4,4/3"`. By default, one group for each NVLink domain, which is a host unless NVML
            says otherwise. A rank whose GPU is unhealthy is left out, and exits here.
        pp: Give every replica so many stages.
        interleave: The chunks of layers in a stage. More shrink the bubble, and send more.
        device: "cpu", "cuda", or "auto" for CUDA wherever torch sees a GPU.
        timeout: Seconds to wait for a rank that is alive, in a collective or a meeting.
        heartbeat_timeout: Seconds after which a frozen worker or a silent host counts as dead.
        supervise: torchrun ends all workers when one dies. So this process becomes a supervisor,
            and runs the program again, from the top, as its child. Without, a death ends the job.
        store: `etcd://HOST:PORT,...`, with which the job survives the loss of any host. By
            default the job's store is on its first host.
    """
    if store is not None:
        parse_url(store)
    timeout = usable_timeout(timeout)
    check_heartbeat_timeout(heartbeat_timeout)
    if supervise and lacks_supervisor():
        if obstacle := _obstacle_to_running_again():
            warnings.warn(
                f"this job cannot survive a death, as {obstacle}. Start it with "
                "`torchrun ... -m ntp_ext run SCRIPT`, or pass supervise=False",
                stacklevel=2,
            )
        else:
            become_supervisor(store)
    member = enter(timeout)
    with member.control.all_or_none("init"):
        if store and has_launcher() and not member.store.is_etcd:
            raise ValueError(
                "an etcd needs supervisors that know of it: start the job with "
                f"`torchrun ... -m ntp_ext run --store {store} SCRIPT`"
            )
    return start_job(member, tp, device, heartbeat_timeout, None, pp, interleave)


def usable_timeout(seconds: float, name: str = "the timeout") -> float:
    """Refuse a timeout in which no store answers, and cut one that no clock can count."""
    if not LEAST_TIMEOUT <= seconds < math.inf:
        raise ValueError(
            f"{name} must be a positive number of seconds, {LEAST_TIMEOUT} at least, not {seconds}"
        )
    return min(seconds, FOREVER)


def lacks_supervisor() -> bool:
    return has_launcher() and WORKER_SPEC not in os.environ


def enter(timeout: float) -> Member:
    if taken := WorkerSpec.take():
        spec, pulse = taken
        return spec.report(pulse, timeout)
    if not has_launcher():
        return Member(JobStore.in_memory(), 0, 0, timeout)
    meeting = Rendezvous(timeout)
    member = Member(meeting.store, meeting.worker, local_rank(), timeout)
    member.enlist()
    return member


def start_job(
    member: Member,
    tp: Layout | Degrees | None,
    device: str,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    policy: Policy | None = None,
    pp: int | None = None,
    interleave: int = 1,
) -> Job:
    control = member.control
    member.set_patience(patience_for(heartbeat_timeout))
    with control.all_or_none("init"):
        layout = None if tp is None else Layout.of(tp, pp)
        check_pp(1 if pp is None else pp)
        if type(interleave) is not int or interleave < 1:
            raise ValueError(f"interleave must be a positive whole number, not {interleave!r}")
        kind = device_type(device)
        inspect_gpu(member, kind)
    settings = {"the device": kind, "heartbeat_timeout": float(heartbeat_timeout)}
    stages = {"pp": None if layout else pp, "interleave": interleave}
    control.agree("init", {"the layout": layout and str(layout), **stages, **settings})
    if member.joiner:
        layout = Layout.of(Status.wait_for(member.store).launched)
    elif control.rank == 0:
        set_heartbeat_timeout(member.store, heartbeat_timeout)
    with control.all_or_none("init"):
        if layout and layout.world_size != control.size and not member.joiner:
            raise ValueError(
                f"layout {layout} needs {layout.world_size} ranks, "
                f"but the job has {control.size}: start that many with torchrun"
            )
    if not (layout and member.joiner):
        layout = form_layout(member, layout, policy or Policy(), pp)
    with member.control.all_or_none("init"):
        place = torch.device("cpu") if kind == "cpu" else _select_gpu(member.local_rank)
        load_kernels(place)
    watch_gpu(member)
    if kind == "cpu":
        return Job(member, layout, Backend(place), interleave)
    _allow_shared_gpu(member, place)
    return Job(member, layout, Backend(place, Nccl()), interleave)


def device_type(choice: str) -> str:
    if choice not in ("auto", "cpu", "cuda"):
        raise ValueError(f"the device must be auto, cpu or cuda, not {choice!r}")
    if choice != "cpu" and torch.cuda.is_available():
        return "cuda"
    if choice == "cuda":
        raise ValueError("the device is cuda, but torch sees no GPU")
    return "cpu"


def _obstacle_to_running_again() -> str | None:
    if dist.is_initialized():
        return "torch.distributed was started before init"
    if multiprocessing.parent_process() is not None:
        return "init was called in a child of multiprocessing"
    return None


def _select_gpu(local_rank: int) -> torch.device:
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _allow_shared_gpu(member: Member, device: torch.device) -> None:
    """Make NCCL take ranks that share a GPU for different hosts, as it would refuse them."""
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    member.store.register_gpu(uuid, member.worker)
    member.control.barrier("init")
    member.log.refresh()
    sharing = sorted(member.store.workers_on([uuid]) & member.log.live | {member.worker})
    if len(sharing) > 1:
        if member.joiner and member.site.host.lost:  # CUDA has numbered the rest anew
            raise ValueError(
                f"this host has lost a GPU, and local rank {member.local_rank} is now the GPU of "
                f"worker {sharing[0]}"
            )
        os.environ["NCCL_HOSTID"] = f"{uuid}-{member.worker}"
        if member.worker == sharing[0] or member.joiner:
            message = f"workers {sharing} share one GPU, which is correct but slow"
            warnings.warn(message, stacklevel=4)
