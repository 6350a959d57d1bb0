"""What training has made so far, and moving it between workers."""

from importlib import import_module
from typing import Any

from ntp_ext.state.chain import ChainedOptimizer
from ntp_ext.state.training import TrainingState

__all__ = ["ChainedOptimizer", "Checkpoints", "TrainingState"]


def __getattr__(name: str) -> Any:
    """Import a released name late, as its package imports this one."""
    if name == "Checkpoints":
        return import_module(f"{__name__}.checkpoints").Checkpoints
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
