"""transformers' `Trainer` on a job. Begin at `trainer.py`."""

from ntp_ext.integrations.transformers.process import attach, init
from ntp_ext.integrations.transformers.trainer import Trainer

__all__ = ["Trainer", "attach", "init"]
