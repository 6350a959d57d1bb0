"""What training has made so far, and moving it between workers and to and from disk."""

from ntp_ext.state.checkpoints import Checkpoints
from ntp_ext.state.training import TrainingState

__all__ = ["Checkpoints", "TrainingState"]
