"""Keeping a console that is closed, full or unread from harming a job.

A supervisor stands between its workers and the console. It reads all that they write at once, and
passes on as much as the console takes.
"""

from __future__ import annotations

import logging
import os
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

RELAYED = "NTP_EXT_RELAYED"  # in the environment of a supervisor's descendants
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
STANDARD = 1, 2
BACKLOG_BYTES = 1 << 22
PATIENCE_SECONDS = 2.0  # at the end, for a console that takes nothing more
DROPPED = b"\n[output was dropped here, as the console did not take it]\n"


def time_of_day(when: float | None = None) -> str:
    return time.strftime(TIME_FORMAT, time.localtime(when))


def stamp_warnings() -> None:
    """Begin this process's warnings with the time, unless a person is watching them."""
    logger = logging.getLogger("ntp_ext")
    if not os.isatty(2) and not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", TIME_FORMAT))


def is_relayed() -> bool:
    return RELAYED in os.environ


@contextmanager
def relayed_console() -> Iterator[None]:
    """Send the output of this process, and of those that it starts, through a relay."""
    if is_relayed():
        yield
        return
    # The number of a stream that was closed would go to the next file or socket.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= max(STANDARD):
        os.set_inheritable(spare, True)
    os.close(spare)
    # One relay for both keeps their lines in order.
    groups = [STANDARD] if os.path.sameopenfile(*STANDARD) else [(each,) for each in STANDARD]
    with ExitStack() as stack:
        for descriptors in groups:
            stack.callback(_Relay(descriptors).close)
        os.environ[RELAYED] = "1"
        stack.callback(os.environ.pop, RELAYED)
        yield


class _Relay:
    def __init__(self, descriptors: tuple[int, ...]) -> None:
        _flush()
        self._consoles = {descriptor: os.dup(descriptor) for descriptor in descriptors}
        self._console = os.dup(descriptors[0])
        self._backlog = bytearray()
        self._changed = threading.Condition()
        self._ended = False
        self._source, inlet = _terminal_like(self._console) or os.pipe()
        for descriptor in descriptors:
            os.dup2(inlet, descriptor)
        os.close(inlet)
        self._last_write = time.monotonic()
        self._writer = threading.Thread(target=self._write, name="ntp-console", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="ntp-console-reader", daemon=True).start()

    def close(self) -> None:
        """Give the console back, and wait for as long as it goes on taking the backlog."""
        _flush()
        for descriptor, console in self._consoles.items():
            os.dup2(console, descriptor)
            os.close(console)
        self._last_write = time.monotonic()
        while self._writer.is_alive() and time.monotonic() < self._last_write + PATIENCE_SECONDS:
            self._writer.join(PATIENCE_SECONDS / 10)

    def _read(self) -> None:
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(self._source, 1 << 16):
                with self._changed:
                    self._backlog += chunk
                    if len(self._backlog) > BACKLOG_BYTES:  # the last words matter most
                        self._backlog[: BACKLOG_BYTES // 2] = DROPPED
                    self._changed.notify()
        os.close(self._source)
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _write(self) -> None:
        while chunk := self._take():
            with suppress(OSError):  # a disk that is full now may have room for the next
                while chunk:
                    select.select([], [self._console], [])  # it may be shared and non-blocking
                    chunk = chunk[os.write(self._console, chunk) :]
                    self._last_write = time.monotonic()
        os.close(self._console)

    def _take(self) -> bytes:
        """Take whole lines off the backlog, few enough that no other process's come between."""
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._ended)
            size = self._backlog.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
            chunk, self._backlog[:size] = bytes(self._backlog[:size]), b""
        return chunk


def _terminal_like(console: int) -> tuple[int, int] | None:
    """Open a terminal of the console's size if it is one, so that progress bars stay."""
    with suppress(termios.error, OSError):
        size = termios.tcgetwinsize(console)
        source, inlet = os.openpty()
        tty.setraw(inlet)
        termios.tcsetwinsize(inlet, size)
        return source, inlet
    return None


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, AttributeError):  # Python has None for one that was closed
            stream.flush()
