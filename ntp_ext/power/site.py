"""Which GPU a worker has, and what state that is in."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace

from ntp_ext.power.health import Monitor, examine, unresponsive
from ntp_ext.power.nvml import Gpu, Host, NvmlError

MODE = "NTP_EXT_NVML"  # in the environment


@dataclass
class Site:
    """Describes a worker's GPU and its host, as NVML sees them.

    Attributes:
        obstacle: Why there is no `gpu`, if there is none.
        uses_nvml: Whether there should be one.
        fault: Why the worker should not start.
        left_out: The UUIDs of the job's GPUs that were unfit at launch.
    """

    host: Host = field(default_factory=lambda: Host([], []))
    gpu: Gpu | None = None
    obstacle: str = "the job does not use NVML"
    fault: str | None = None
    monitor: Monitor | None = None
    left_out: tuple[str, ...] = ()
    uses_nvml: bool = False

    @property
    def uuid(self) -> str | None:
        return self.gpu.uuid if self.gpu else None

    @property
    def domain(self) -> str | None:
        return self.gpu.fabric if self.gpu else None

    def is_usable(self) -> bool:
        """Tell whether a fresh reading finds nothing fatal, which the monitor would report."""
        return not self.monitor or self.monitor.check()


def nvml_mode() -> str:
    if (mode := os.environ.get(MODE) or "auto") not in ("auto", "on", "off"):
        raise ValueError(f"{MODE} must be auto, on or off, not {mode!r}")
    return mode


def find_site(local_rank: int, cuda_uuids: list[str] | None) -> Site:
    """Find a worker's GPU. On CPU, `cuda_uuids` is None and it has one only if the user says so."""
    if nvml_mode() == "off":
        return Site(obstacle=f"{MODE} is off")
    if cuda_uuids is None and nvml_mode() == "auto":
        return Site(obstacle=f"the job is on CPU and {MODE} is not on")
    return replace(_look_up(local_rank, cuda_uuids), uses_nvml=True)


def _look_up(local_rank: int, cuda_uuids: list[str] | None) -> Site:
    try:
        host = Host.find()
    except NvmlError as error:
        return Site(obstacle=f"it cannot reach NVML ({error})")
    names = cuda_uuids or visible_gpus(host)
    if not names:
        return Site(obstacle="NVML has no GPU")
    name = names[local_rank % len(names)]
    # CUDA does not count a lost GPU, so the last local ranks would share one with the first.
    if name in host.lost or (cuda_uuids and 0 <= local_rank - len(names) < len(host.lost)):
        lost = name if name in host.lost else host.lost[local_rank - len(names)]
        return Site(host, fault=f"GPU {lost}: lost to the driver")
    if not (gpu := host.gpu(name)):
        return Site(host, obstacle=f"NVML does not know GPU {name}, which may be a MIG slice")
    fault = examine(gpu) or unresponsive(gpu)
    return Site(host, gpu, fault=fault.text if fault else None)


def visible_gpus(host: Host) -> list[int | str]:
    """List what CUDA would number from 0, if it numbered as NVML does."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [*sorted([*(gpu.index for gpu in host.gpus), *host.lost])]
    return [int(name) if name.isdecimal() else name for name in names.replace(",", " ").split()]
