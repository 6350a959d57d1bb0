"""Starting on the GPUs that are sound, and telling the job when one no longer is."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from ntp_ext.comm import Member, Refusal
from ntp_ext.control import StoreError
from ntp_ext.control.membership import Event, MembershipLog
from ntp_ext.plan import Layout, Place, Policy
from ntp_ext.plan.domains import Arrival, domains_of, form_replicas
from ntp_ext.power.health import UNSEEN, GpuFault, Monitor
from ntp_ext.power.nvml import Host, NvmlError
from ntp_ext.power.site import find_site, nvml_mode, visible_gpus


def count_gpus(device_type: str) -> int:
    """Count the GPUs that this host's workers would take, without starting CUDA."""
    if device_type == "cuda":
        return torch.cuda.device_count()
    try:
        return len(visible_gpus(Host.find())) if nvml_mode() == "on" else 0
    except NvmlError:
        return 0


def inspect_gpu(member: Member, device_type: str) -> None:
    """Look up this worker's GPU without making a CUDA context, which a sick one may not bear."""
    uuids = None
    if device_type == "cuda":
        torch.cuda.init()  # until then torch has NVML's count, in which lost GPUs are
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        uuids = [f"GPU-{device.uuid}" for device in devices]
    member.site = site = find_site(member.local_rank, uuids)
    if site.fault and member.joiner:
        advice = "Choose another with --gpu, or another host"
        raise ValueError(f"this worker cannot join on {site.fault}. {advice}")


def form_layout(
    member: Member, layout: Layout | None, policy: Policy, pp: int | None = None
) -> Layout:
    """Make `member.control` the workers that are fit, replica by replica. The others exit."""
    site, everyone = member.site, member.control
    own = Arrival(member.local_rank, site.uuid, site.domain, site.fault)
    arrivals = [Arrival(*fields) for fields in everyone.gather("init", own)]
    try:
        replicas = form_replicas(arrivals, layout, policy, pp)
    except ValueError as error:  # on all ranks alike
        raise Refusal(str(error)) from None
    groups = [group for replica in replicas for group in replica]
    workers = [worker for group in groups for worker in group]
    unfit = [each for each in arrivals if each.fault]
    if not replicas:
        raise Refusal(f"no replica has enough sound GPUs; one has {unfit[0].fault}")
    if member.worker not in workers:
        news = f"is left out ({site.fault or 'the policy drops what is left of its replica'})"
        logging.getLogger("ntp_ext").warning("worker %d %s", member.worker, news)
        member.move_to(Place(None))
        member.post("left", news)
    if unfit:
        everyone.barrier("init")  # so that no quorum waits for them
    if not member.is_active:
        member.leave("left")
        raise SystemExit(0)
    site.left_out = tuple(each.gpu for each in unfit if each.gpu)
    member.control = member.group_of(workers, "fit")
    if member.control.rank == 0:
        _warn_of_spans(groups, domains_of(arrivals))
    return Layout.of([list(map(len, replica)) for replica in replicas])


def _warn_of_spans(groups: list[list[int]], domains: list[object]) -> None:
    if wide := [group for group in groups if len({domains[worker] for worker in group}) > 1]:
        logging.getLogger("ntp_ext").warning(
            "the group of workers %d to %d spans NVLink domains%s, so its tensor-parallel traffic "
            "crosses the network. Give a replica a stage in each domain instead, as in 8/8",
            *(wide[0][0], wide[0][-1], f", as do {len(wide) - 1:,} more" * (len(wide) > 1)),
        )


def watch_gpu(member: Member) -> None:
    """Start the monitor of this worker's GPU, or say why it has none."""
    site = member.site
    if gpu := site.gpu:
        # The monitor's own, as the main thread may be stuck in a call to the store.
        log = MembershipLog(member.store.clone())
        log.store.register_gpu(gpu.uuid, member.worker)
        report = partial(_report, log, member.worker, site.host)
        neighbours = [each for each in site.host.gpus if each is not gpu]
        site.monitor = Monitor(gpu, report, neighbours, partial(_warn, log, member.worker))
        member.on_leaving("monitor", site.monitor.stop)
    elif site.uses_nvml:
        _warn(member.log, member.worker, f"no GPU health checks, as {site.obstacle}{UNSEEN}")


def _warn(log: MembershipLog, worker: int, text: str) -> None:
    """Warn for the job's first worker only, as its hosts are mostly alike."""
    with suppress(StoreError):
        if log.store.is_first("unwatched GPUs"):
            logging.getLogger("ntp_ext").warning("worker %d: %s", worker, text)


def _report(log: MembershipLog, worker: int, host: Host, fault: GpuFault) -> None:
    """Drain or exclude `worker`, or exclude all on its host, whose own monitors may be stuck."""
    news = "lost its GPU" if fault.fatal else "has a failing GPU"
    others: set[int] = set()
    if fault.whole_host:
        news = "is on a host that needs a reboot"
        others = log.store.workers_on(gpu.uuid for gpu in host.gpus) - {worker}
    event = Event("died" if fault.fatal else "drain", worker, f"{news} ({fault.text})")
    logging.getLogger("ntp_ext").warning("%s", event)
    for each in [*sorted(others), worker]:  # its own death ends this process
        log.post(replace(event, worker=each))
