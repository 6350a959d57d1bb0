"""Ending NCCL operations that will never finish.

A queued collective has no timeout of its own, and the host may be blocked behind it anywhere in
torch. Only an abort from another thread gets it going again.
"""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ntp_ext.comm.activity import Mark

POLL_SECONDS = 0.1


class Operation(NamedTuple):
    """Describes a queued communication. It has begun once the compute stream has got to it."""

    name: str
    due: float
    has_begun: Mark
    is_done: Mark


class Watchdog:
    """Calls `abort` if `check` raises, if an operation is overdue, or when Python exits.

    `abort` must call `stop`.

    Attributes:
        failure: Why it aborted.
    """

    def __init__(
        self, check: Callable[[], None], abort: Callable[[], None], timeout: float
    ) -> None:
        self.failure: Exception | None = None
        self._check = check
        self._abort = abort
        self._timeout = timeout
        self._operations: deque[Operation] = deque()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="ntp-watchdog", daemon=True)
        self._thread.start()
        # Left to their destructors, communicators would abort one by one, which can hang.
        atexit.register(abort)

    def watch(self, is_done: Mark, has_begun: Mark = lambda: True, name: str = "") -> None:
        """Start the timeout of an operation, and drop those that have finished."""
        # Asking a GPU can block behind a stuck kernel, so the thread asks only about overdue ones.
        while self._operations and self._operations[0].is_done():
            self._operations.popleft()
        self._operations.append(
            Operation(name, time.monotonic() + self._timeout, has_begun, is_done)
        )

    def unfinished(self) -> list[Operation]:
        return [each for each in self._operations.copy() if not each.is_done()]

    def stop(self) -> None:
        atexit.unregister(self._abort)
        self._stopped.set()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _poll(self) -> None:
        try:
            while not self._stopped.wait(POLL_SECONDS):
                self._check()
                now = time.monotonic()
                if any(now > each.due and not each.is_done() for each in self._operations.copy()):
                    raise TimeoutError(f"a collective took over {self._timeout:g} s")
        except (RuntimeError, TimeoutError) as failure:
            if not self._stopped.is_set():
                self.failure = failure
                logging.getLogger("ntp_ext").warning("aborting NCCL: %s", failure)
                self._abort()
