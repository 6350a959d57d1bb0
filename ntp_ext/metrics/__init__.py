"""What a run reports: results, `metrics.jsonl` and TensorBoard's events. It needs no torch."""

from ntp_ext.metrics.recorder import Metrics
from ntp_ext.metrics.results import Change, ReplicaResult, StepResult

__all__ = ["Change", "Metrics", "ReplicaResult", "StepResult"]
