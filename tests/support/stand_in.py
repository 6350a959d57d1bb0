"""The stand-in for NCCL on host memory: building it, breaking it and reading its log."""

import ctypes
import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
OLD, NEW = 22809, 22907  # before and since NCCL keeps the order of a peer's messages in a group


def build_library(folder):
    library, source = Path(folder, "libhost_nccl.so"), ROOT / "tests/native/host_nccl.cpp"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-I", ROOT / "csrc"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return str(library)


class HostNccl:
    """The copy that this rank's job uses. Calls to it hold the GIL."""

    def __init__(self, path):
        self._library = ctypes.PyDLL(path)
        self._library.hostTakeLog.restype = ctypes.c_char_p
        self.break_device = self._library.hostBreakDevice
        self.stuck_launch = self._library.hostStuckLaunch

    def note(self, op, **fields):
        self._library.hostNote(json.dumps({"op": op, **fields})[1:-1].encode())

    def take_log(self):
        """What was issued since the last call, in order."""
        return list(map(json.loads, self._library.hostTakeLog().splitlines()))
