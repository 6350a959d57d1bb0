"""Restoring the power limits that dead workers have left changed."""

from __future__ import annotations

import logging
import threading
import time

from ntp_ext.power import restore
from ntp_ext.power.journal import TURN_SECONDS
from ntp_ext.power.limits import CLAIMED, POSTPONED

LINGER_SECONDS = 1  # a killed worker's children hold its claims until they too have died


def restore_power(lower_only: bool, is_final: bool = True) -> bool:
    """Restore limits, and tell whether any is still to be raised. A sick driver cannot hang it."""
    left: list[str] = []

    def attempt() -> None:
        deadline = time.monotonic() + LINGER_SECONDS
        while True:
            try:
                left[:] = restore(lower_only).left
            except OSError as error:
                left[:] = [str(error)]
            if not any(CLAIMED in line for line in left) or time.monotonic() > deadline:
                return
            time.sleep(LINGER_SECONDS / 10)

    thread = threading.Thread(target=attempt, name="ntp-restore-power", daemon=True)
    thread.start()
    thread.join(2 * TURN_SECONDS)
    for line in left if is_final else ():
        if CLAIMED not in line:
            logging.getLogger("ntp_ext").warning("%s: run `ntp-ext power restore` later", line)
    return any(POSTPONED in line for line in left)
