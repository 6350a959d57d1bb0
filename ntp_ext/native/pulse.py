"""A sign of life that does not depend on the interpreter."""

import os

from ntp_ext.native.build import core

PULSE_SECONDS = 0.1


def start_pulse(socket: int) -> None:
    """Keep writing to `socket`, and end this process as soon as the other end is closed."""
    os.set_inheritable(socket, False)
    core.start_pulse(socket, round(PULSE_SECONDS * 1000))
