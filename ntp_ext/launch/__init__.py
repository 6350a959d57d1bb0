"""Starting a job's workers, and supervising them."""

from ntp_ext.launch.start import init
from ntp_ext.launch.torchrun import supervise

__all__ = ["init", "supervise"]
