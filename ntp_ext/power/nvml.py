"""The GPUs of this host, through `nvidia-ml-py`. Power is in milliwatts, as in NVML."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import Structure, byref, c_uint8, c_uint32, sizeof
from typing import Any, NamedTuple

NOT_SUPPORTED, NO_PERMISSION, TIMEOUT, NO_FUNCTION, GPU_IS_LOST = 3, 4, 10, 13, 15
XID_EVENT = 0x8
AVERAGE_DRAW, ENFORCED_LIMIT, RECOVERY_ACTION = 185, 190, 230  # ids of fields
MODULE = 1  # a scope of fields
FABRIC_COMPLETED = 3


class NvmlError(RuntimeError):
    """Signals a failed NVML call. `code` is NVML's, or 0 if the binding is missing."""

    def __init__(self, text: str, code: int) -> None:
        super().__init__(text)
        self.code = code


class _FabricInfo(Structure):
    """Mirrors `nvmlGpuFabricInfo_v2_t`, which nvidia-ml-py 12 names and lays out otherwise."""

    _fields_ = (
        ("version", c_uint32),
        ("cluster", c_uint8 * 16),
        ("status", c_uint32),
        ("clique", c_uint32),
        ("state", c_uint8),
        ("health", c_uint32),
    )


class Module(NamedTuple):
    """Holds the power of a Grace CPU and its GPUs, which have a limit in common."""

    draw: int
    limit: int


class Gpu:
    """Queries one GPU. Methods raise `NvmlError`, except those that can return None instead."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = _call("DeviceGetHandleByIndex", index)
        self.uuid: str = self._ask("GetUUID")
        self.fabric = self._find_fabric()  # its NVLink domain, if that can span hosts

    def __str__(self) -> str:
        return f"GPU {self.index}"

    def name(self) -> str:
        return self._ask("GetName")

    def limit(self) -> int:
        return self._ask("GetPowerManagementLimit")

    def enforced_limit(self) -> int:
        """Return the limit in force, which is below `limit` if a BMC or the like caps the card."""
        return self._ask("GetEnforcedPowerLimit")

    def limit_range(self) -> tuple[int, int]:
        least, most = self._ask("GetPowerManagementLimitConstraints")
        return least, most

    def default_limit(self) -> int:
        """Return the limit after the driver unloads, which on most cards is the maximum."""
        return self._ask_if_able("GetPowerManagementDefaultLimit") or self.limit_range()[1]

    def is_persistent(self) -> bool | None:
        """Tell whether the driver stays loaded when no process uses the card."""
        mode = self._ask_if_able("GetPersistenceMode")
        return None if mode is None else bool(mode)

    def is_mig(self) -> bool:
        try:
            return bool(self._ask("GetMigMode")[0])
        except NvmlError as error:
            if error.code in (NOT_SUPPORTED, NO_FUNCTION):
                return False
            raise

    def module(self) -> Module | None:
        draw, limit = self._field(AVERAGE_DRAW, MODULE), self._field(ENFORCED_LIMIT, MODULE)
        return Module(draw, limit) if draw and limit else None

    def set_limit(self, limit: int) -> None:
        self._ask("SetPowerManagementLimit", limit)

    def draw(self) -> int | None:
        return self._ask_if_able("GetPowerUsage")

    def energy(self) -> int | None:
        """Return the millijoules used since the driver was loaded."""
        return self._ask_if_able("GetTotalEnergyConsumption")

    def clock_events(self) -> int | None:
        bits = self._ask_if_able("GetCurrentClocksEventReasons")
        return self._ask_if_able("GetCurrentClocksThrottleReasons") if bits is None else bits

    def thermal_margin(self) -> int | None:
        """Return the degrees Celsius until it slows down. Before H100, that takes two queries."""
        if (margin := self._ask_if_able("GetMarginTemperature")) is not None:
            return margin
        slowdown = self._ask_if_able("GetTemperatureThreshold", 1)
        now = self._ask_if_able("GetTemperature", 0)
        return None if slowdown is None or now is None else slowdown - now

    def recovery_action(self) -> int | None:
        return self._field(RECOVERY_ACTION)

    def remapping_failed(self) -> bool | None:
        rows = self._ask_if_able("GetRemappedRows")
        return rows and bool(rows[3])

    def query_error(self) -> NvmlError | None:
        try:
            self.limit()
        except NvmlError as error:
            return error
        return None

    def is_lost(self) -> bool:
        return (error := self.query_error()) is not None and error.code == GPU_IS_LOST

    def _field(self, field: int, scope: int = 0) -> int | None:
        fields = self._ask_if_able("GetFieldValues", [(field, scope)])
        return fields[0].value.uiVal if fields and not fields[0].nvmlReturn else None

    def _find_fabric(self) -> str | None:
        info = _FabricInfo(version=2 << 24 | sizeof(_FabricInfo))
        if self._ask_if_able("GetGpuFabricInfoV", byref(info)) is None:
            return None
        is_up = info.state == FABRIC_COMPLETED and not info.status
        cluster = bytes(info.cluster)
        return f"{cluster.hex()}/{info.clique}" if is_up and any(cluster) else None

    @contextmanager
    def xids(self, on_error: Callable[[NvmlError], object]) -> Iterator[Callable[[], list[int]]]:
        """Yield a function that lists the Xids since its last call. Some platforms report none."""
        events = None
        try:
            events = _call("EventSetCreate")
            # Xids alone, as one unsupported kind of event would fail the whole registration.
            self._ask("RegisterEvents", XID_EVENT, events)
        except NvmlError as error:
            on_error(error)

        def take() -> list[int]:
            found = []
            try:
                while events:
                    found.append(_call("EventSetWait_v2", events, 0).eventData)
            except NvmlError as error:
                if error.code not in (TIMEOUT, GPU_IS_LOST):  # any GPU of the host, not this one
                    on_error(error)
            return found

        try:
            yield take
        finally:
            if events:
                with suppress(NvmlError):
                    _call("EventSetFree", events)

    def _ask(self, function: str, *arguments: object) -> Any:
        return _call(f"Device{function}", self._handle, *arguments)

    def _ask_if_able(self, function: str, *arguments: object) -> Any:
        try:
            return self._ask(function, *arguments)
        except NvmlError:
            return None


class Host(NamedTuple):
    """Lists a host's GPUs by NVML's index, which is not CUDA's. The `lost` have not even a UUID."""

    gpus: list[Gpu]
    lost: list[int]

    @classmethod
    def find(cls) -> Host:
        """Find the GPUs one by one, since a look-up by UUID fails if any of them is lost."""
        _call("Init")  # for good: a shutdown would pull it from under other threads
        host = cls([], [])
        for index in range(_call("DeviceGetCount")):
            try:
                host.gpus.append(Gpu(index))
            except NvmlError as error:
                if error.code != NO_PERMISSION:  # that one is another job's
                    host.lost.append(index)
        return host

    def gpu(self, name: int | str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if name in (gpu.index, gpu.uuid)), None)

    def domains(self) -> dict[str | None, list[Gpu]]:
        found: dict[str | None, list[Gpu]] = {}
        for gpu in self.gpus:
            found.setdefault(gpu.fabric, []).append(gpu)
        return found


def _binding() -> Any:
    try:
        import pynvml
    except ImportError:
        raise NvmlError("nvidia-ml-py is not installed", 0) from None
    return pynvml


def _call(function: str, *arguments: object) -> Any:
    binding = _binding()
    if not hasattr(binding, f"nvml{function}"):
        raise NvmlError(f"this nvidia-ml-py has no nvml{function}", NO_FUNCTION)
    try:
        return getattr(binding, f"nvml{function}")(*arguments)
    except binding.NVMLError as error:
        raise NvmlError(str(error), error.value) from None
