"""Starting a job and training in it."""

from ntp_ext.runtime.start import init
from ntp_ext.runtime.trainer import StepResult, Trainer

__all__ = ["StepResult", "Trainer", "init"]
