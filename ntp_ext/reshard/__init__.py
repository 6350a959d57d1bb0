"""Summing gradients over replicas of different degrees, behind the backward pass."""

from ntp_ext.reshard.scheduler import ReshardScheduler, SyncResult

__all__ = ["ReshardScheduler", "SyncResult"]
