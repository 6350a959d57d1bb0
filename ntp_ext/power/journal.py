"""The limits that were found, written down before any is changed: a file for each GPU."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

FORMAT = 1
FOLDER = "NTP_EXT_POWER_JOURNAL"  # in the environment
ROOTS_FOLDER = "/run/ntp_ext/power"
TURN_SECONDS = 10
ROUNDING = 1000  # milliwatts by which a driver may read a limit back differently


class Entry(NamedTuple):
    """Records one GPU's limit as found, and its latest change.

    Attributes:
        found: The limit to put back, in milliwatts.
        limits: The limit before and after the latest change, which may or may not have been made.
        boot: Limits do not outlive a reboot.
    """

    found: int
    limits: tuple[int, ...]
    boot: str

    def explains(self, limit: int) -> bool:
        """Tell whether `limit` is ours, and not one that the driver or someone else set since."""
        ours = self.found, *self.limits
        return self.is_current and any(abs(limit - own) < ROUNDING for own in ours)

    @property
    def is_current(self) -> bool:
        return self.boot == _boot()


class Journal:
    """Stores the entries. Locks end with their process, so one that can be claimed is orphaned."""

    def __init__(self, folder: str | None = None) -> None:
        default = _users_folder() if os.geteuid() else ROOTS_FOLDER
        self.folder = Path(folder or os.environ.get(FOLDER) or default).absolute()
        self._claims: dict[str, IO[bytes]] = {}

    @property
    def is_roots(self) -> bool:
        return self.folder == Path(ROOTS_FOLDER)

    def others(self) -> list[Journal]:
        """Return the journals of jobs started with sudo, or without it, unlike this one."""
        folders = ROOTS_FOLDER, _users_folder(os.environ.get("SUDO_USER", ""))
        own = os.path.realpath(self.folder)
        return [Journal(folder) for folder in folders if os.path.realpath(folder) != own]

    def uuids(self) -> list[str]:
        try:  # not `glob`, to which a folder that it may not read is empty
            return sorted(path.stem for path in self.folder.iterdir() if path.match("GPU-*.json"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def current(self, uuid: str) -> Entry | None:
        """Return a GPU's entry, unless that is from another boot or host."""
        entry = self.read(uuid)
        return entry if entry and entry.is_current else None

    def read(self, uuid: str) -> Entry | None:
        path = self._path(uuid)
        try:
            content = json.loads(path.read_bytes())
            if (version := content["format"]) == FORMAT:
                entry = Entry(content["found"], tuple(content["limits"]), content["boot"])
                if not all(type(n) is int and 0 < n < 2**32 for n in (entry.found, *entry.limits)):
                    raise ValueError
                return entry
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ValueError(
                f"{path} is cut short or is not a power journal: set that GPU's limit with "
                "nvidia-smi, and delete the file"
            ) from None
        raise ValueError(f"{path} has format {version!r}, and this release reads {FORMAT}")

    def write(self, uuid: str, found: int, limits: tuple[int, ...]) -> None:
        draft = self.folder / f".{uuid}"
        draft.write_text(json.dumps({"format": FORMAT} | Entry(found, limits, _boot())._asdict()))
        draft.replace(self._path(uuid))

    def erase(self, uuid: str) -> None:
        self._path(uuid).unlink(missing_ok=True)

    def claim(self, uuid: str) -> bool:
        """Become the one that may change this GPU's limit, unless another process is."""
        if uuid not in self._claims and (lock := self._lock(uuid)):
            self._claims[uuid] = lock
        return uuid in self._claims

    def release(self) -> None:
        while self._claims:
            _unlock(self._claims.popitem()[1])

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the lock under which one process reads this host's limits and acts on their sum."""
        deadline = time.monotonic() + TURN_SECONDS
        while not (lock := self._lock(f"host-{_boot()}")):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held {self.folder} for {TURN_SECONDS} s")
            time.sleep(0.01)
        try:
            yield
        finally:
            _unlock(lock)

    def _path(self, uuid: str) -> Path:
        return self.folder / f"{uuid}.json"

    def _lock(self, name: str) -> IO[bytes] | None:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = (self.folder / f"{name}.lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock


def _users_folder(user: str = "") -> str:
    # Not `Path.expanduser`, which raises for a user with no home, as in many containers.
    return os.path.expanduser(f"~{user}/.local/state/ntp_ext/power")  # noqa: PTH111


def _unlock(lock: IO[bytes]) -> None:
    with lock:
        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough once the process has forked


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
