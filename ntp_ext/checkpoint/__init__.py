"""Saving the training state, and loading it at any layout."""

from ntp_ext.checkpoint.manager import CheckpointManager, Checkpoints

__all__ = ["CheckpointManager", "Checkpoints"]
