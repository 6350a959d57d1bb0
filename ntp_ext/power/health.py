"""Whether a GPU can go on, and a thread that keeps asking."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ntp_ext.power.nvml import NOT_SUPPORTED, Gpu, NvmlError

POLL_SECONDS = 0.25
FAILED_POLLS = 8  # in a row, as a busy driver can fail a query of a sound GPU
PATIENCE_SECONDS = 2  # for a thread that may be stuck in a sick driver
UNSEEN = ", so a fault may show only as a CUDA error or a timeout"


class GpuFault(NamedTuple):
    """Describes what is wrong with a GPU.

    Attributes:
        fatal: If not, the GPU can still finish a step and hand over its state.
        whole_host: Whether no GPU of its host can be trusted until a reboot.
    """

    fatal: bool
    text: str
    whole_host: bool = False

    def after(self, lead: str) -> GpuFault:
        return self._replace(text=lead + self.text)


# A GPU that is lost while in use breaks the driver's memory manager, which its whole host shares.
LOST = GpuFault(True, "lost to the driver", whole_host=True)
# Any other Xid is the application's (13, 31, 43, 45), or shows in the driver's recovery action.
XIDS = {
    46: GpuFault(True, "stopped processing"),
    48: GpuFault(True, "a double-bit ECC error"),
    62: GpuFault(True, "a halted micro-controller"),
    64: GpuFault(True, "a memory row that cannot be remapped"),
    74: GpuFault(True, "an NVLink error"),
    79: GpuFault(True, "fallen off the bus", whole_host=True),
    94: GpuFault(False, "a contained memory error"),
    95: GpuFault(True, "an uncontained memory error"),
    119: GpuFault(True, "a GSP timeout"),
    120: GpuFault(True, "a GSP error"),
    140: GpuFault(True, "an unrecovered ECC error"),
    158: GpuFault(True, "a fatal timeout"),
}
# These Xids are for the operator. The GPU works as before.
NOTICES = {
    63: "a memory row to remap at the next reset",
    92: "a high rate of single-bit ECC errors",
}
RECOVERY_ACTIONS = {
    1: GpuFault(True, "a reset"),
    2: GpuFault(True, "a reboot", whole_host=True),
    3: GpuFault(False, "its peer traffic to be drained"),
    4: GpuFault(False, "a drain and a reset"),
    5: GpuFault(False, "its IMEX domain to be recovered"),
    6: GpuFault(True, "a reset of its bus"),
    7: GpuFault(True, "a reboot", whole_host=True),
}
# Of NVML's errors. The others are about the caller or the software, and not about the GPU.
RESET_REQUIRED = 16
GPU_ERRORS = {8, 11, 28, 999}  # its power cables, its interrupts, not found, unknown


def examine(gpu: Gpu, xids: Iterable[int] = (), neighbours: Iterable[Gpu] = ()) -> GpuFault | None:
    """Return the worst fault of a GPU, or of the host that it shares with `neighbours`."""
    # Xids first: the queries can hang on the very fault that an Xid announces.
    found = [XIDS[xid].after(f"{gpu}: Xid {xid}, ") for xid in xids if xid in XIDS]
    if not any(fault.fatal for fault in found):
        if gpu.remapping_failed():
            found.append(XIDS[64].after(f"{gpu}: "))
        if (action := gpu.recovery_action()) and action in RECOVERY_ACTIONS:
            found.append(RECOVERY_ACTIONS[action].after(f"{gpu}: the driver asks for "))
        if (error := gpu.query_error()) and error.code == RESET_REQUIRED:
            found.append(RECOVERY_ACTIONS[1].after(f"{gpu}: the driver asks for "))
        suspects = [gpu, *neighbours] if action is None else [gpu]  # an old driver has no verdict
        found += [LOST.after(f"{each}: ") for each in suspects if each.is_lost()]
    return max(found, key=lambda fault: (fault.fatal, fault.whole_host), default=None)


def unresponsive(gpu: Gpu) -> GpuFault | None:
    """Return the fault of a GPU that fails a plain query. Unlike `examine`'s, it may pass."""
    if (error := gpu.query_error()) and error.code in GPU_ERRORS:
        return GpuFault(True, f"{gpu}: it does not answer ({error})")
    return None


class Monitor:
    """Reads a GPU on a thread, so that no step waits for the driver.

    Args:
        report: Called once for a warning, and once for a fatal fault.
        neighbours: The other GPUs of its host.
        warn: Gets a sentence, once, if it cannot see all of the GPU's faults.

    Attributes:
        limit, energy: The latest enforced limit and energy counter, in NVML's units, or None.
    """

    def __init__(
        self,
        gpu: Gpu,
        report: Callable[[GpuFault], object],
        neighbours: Sequence[Gpu] = (),
        warn: Callable[[str], object] | None = None,
    ) -> None:
        self.gpu = gpu
        self.limit: int | None = None
        self.energy: int | None = None
        self._report = report
        self._neighbours = neighbours
        self._reported: set[bool] = set()  # by `GpuFault.fatal`
        self._logged: set[int] = set()
        self._warn = warn or logging.getLogger("ntp_ext").warning
        self._has_warned = False
        self._failed_polls = 0
        self._stopped = False
        self._requests: SimpleQueue[threading.Event] = SimpleQueue()
        self._thread = threading.Thread(target=self._watch, name="ntp-gpu-monitor", daemon=True)
        self._thread.start()
        self.check()  # so that it listens for Xids from here on

    def check(self) -> bool:
        """Take a reading now, and return False if anything fatal has been reported."""
        self._requests.put(done := threading.Event())
        if self._thread.is_alive():
            done.wait(PATIENCE_SECONDS)
        return True not in self._reported

    def stop(self) -> None:
        self._stopped = True
        self._requests.put(threading.Event())
        self._thread.join(PATIENCE_SECONDS)

    def _watch(self) -> None:
        with self.gpu.xids(partial(self._miss, "Xids")) as new_xids:
            while not self._stopped:
                done = threading.Event()
                with suppress(Empty):
                    done = self._requests.get(timeout=POLL_SECONDS)
                if not self._stopped and True not in self._reported:
                    self._read(new_xids())
                done.set()

    def _read(self, xids: Sequence[int]) -> None:
        for xid in sorted((NOTICES.keys() - self._logged) & set(xids)):
            self._logged.add(xid)
            logging.getLogger("ntp_ext").warning("%s: Xid %d, %s", self.gpu, xid, NOTICES[xid])
        fault = examine(self.gpu, xids, self._neighbours)
        if not (fault and fault.fatal):
            fault = self._poll() or fault
        if fault and fault.fatal not in self._reported:
            self._report(fault)
            self._reported.add(fault.fatal)
        if not (fault and fault.fatal):
            with suppress(NvmlError):
                self.energy, self.limit = self.gpu.energy(), self.gpu.enforced_limit()

    def _poll(self) -> GpuFault | None:
        error = self.gpu.query_error()
        self._failed_polls = self._failed_polls + 1 if error else 0
        if not error or error.code == NOT_SUPPORTED or self._failed_polls < FAILED_POLLS:
            return None
        if error.code not in GPU_ERRORS:
            self._miss("state", error)
        return unresponsive(self.gpu)

    def _miss(self, what: str, error: NvmlError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"NVML does not report the {what} of {self.gpu} ({error}){UNSEEN}")
