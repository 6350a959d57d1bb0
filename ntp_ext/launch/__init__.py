"""Starting a job's workers, and supervising them."""

from ntp_ext.launch.start import init

__all__ = ["init"]
