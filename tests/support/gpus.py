"""GPUs for the real pynvml to find: the state behind tests/native/host_nvml.c."""

import ctypes
import mmap
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

CARDS = {"A100": (100, 400), "H100": (200, 700), "B200": (200, 1000), "GB200": (200, 1200)}
UNKNOWN, NO_PERMISSION, NOT_SUPPORTED, RESET_REQUIRED = 999, 4, 3, 16
FIELDS = """number host clique least most limit outside_cap draw energy clock_events is_old is_lost
recovery_action remapping_failed read_error set_error sets_despite_error set_microseconds
default_limit is_persistent is_mig module_limit cpu_draw ignores_sets register_error wait_error
highest xid_count"""


class Card(ctypes.Structure):
    _fields_ = (*((n, ctypes.c_uint32) for n in FIELDS.split()), ("xids", ctypes.c_uint32 * 16))

    @property
    def uuid(self):
        return f"GPU-00000000-0000-0000-0000-{self.number:012}"

    @property
    def enforced(self):
        return min(self.limit, self.outside_cap or self.limit)

    def reset(self):
        """As when the driver unloads."""
        self.limit = self.default_limit

    def report(self, xid):
        self.xids[self.xid_count] = xid
        self.xid_count += 1
        self.is_lost |= xid == 79


class State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("count", "lock", "changes")),
        *((name, ctypes.c_uint32) for name in ("peak", "enforced_peak")),
        ("cards", Card * 256),
    )


def build_library(folder):
    source, library = Path(__file__).parents[1] / "native/host_nvml.c", folder / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-shared", "-fPIC", source, "-o", library], check=True
    )
    return library


def open_state(path):
    with Path(path).open("r+b") as file:
        return State.from_buffer(mmap.mmap(file.fileno(), 0))


class Gpus:
    """`count` cards that a site has capped at `watts`. With several hosts, they are one domain."""

    def __init__(self, library, folder, count=8, watts=500, card="H100", hosts=1):
        (folder / "state").write_bytes(bytes(State(count)))
        self.state, self.journal = open_state(folder / "state"), folder / "journal"
        self.cards, (least, most) = self.state.cards[:count], CARDS[card]
        for number, each in enumerate(self.cards):
            each.number, each.host, each.clique = number, number * hosts // count, hosts > 1
            each.least, each.most, each.limit = 1000 * least, 1000 * most, 1000 * watts
            each.draw, each.is_old = 300_000, card == "A100"
            each.default_limit, each.is_persistent = each.most, True
        self.environment = {
            "NTP_TEST_NVML": str(folder / "state"),
            "NTP_TEST_HOST": "0",
            "NTP_EXT_NVML": "on",
            "NTP_EXT_POWER_JOURNAL": str(self.journal),
            "LD_LIBRARY_PATH": f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        }

    def __getitem__(self, index):
        return self.cards[index]

    @property
    def limits(self):
        return [card.limit / 1000 for card in self.cards]

    @property
    def peak(self):
        return self.state.peak / 1000

    @property
    def journaled(self):
        return sorted(path.stem for path in self.journal.glob("*.json"))


def use(environment):
    """By its path, as the real library may be loaded already, and must never be reached."""
    import pynvml

    os.environ.update(environment)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    folder = environment["LD_LIBRARY_PATH"].split(":")[0]
    pynvml.nvmlLib = ctypes.CDLL(f"{folder}/libnvidia-ml.so.1")
    pynvml._nvmlGetFunctionPointer_cache = {}


@contextmanager
def using(environment):
    import pynvml

    with (
        patch.dict(os.environ),
        patch.multiple(pynvml, nvmlLib=None, _nvmlGetFunctionPointer_cache={}),
    ):
        use(environment)
        yield
