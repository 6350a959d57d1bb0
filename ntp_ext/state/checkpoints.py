"""The released home of `Checkpoints`, which is defined in `ntp_ext.checkpoint`."""

from ntp_ext.checkpoint import Checkpoints

__all__ = ["Checkpoints"]
