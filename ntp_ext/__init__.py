"""Nonuniform tensor parallelism: data-parallel replicas of different tensor-parallel degrees."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ntp_ext.checkpoint import Checkpoints
    from ntp_ext.comm import Job
    from ntp_ext.elastic import Attempt, Elastic, MicroBatches
    from ntp_ext.errors import RolledBack
    from ntp_ext.launch import init, supervise
    from ntp_ext.layers import (
        ColumnParallelLinear,
        Dropout,
        MixtureOfExperts,
        ParallelAttention,
        RowParallelLinear,
        VocabParallelEmbedding,
        configure_blocks,
        full_state_dict,
        load_full_state_dict,
        vocab_parallel_argmax,
        vocab_parallel_cross_entropy,
        vocab_parallel_entropy,
        vocab_parallel_log_probs,
        vocab_parallel_log_softmax,
        vocab_parallel_logsumexp,
        vocab_parallel_sum,
    )
    from ntp_ext.metrics import Change, Metrics, StepResult
    from ntp_ext.models import ffn_axis, from_pretrained, parallelize
    from ntp_ext.pipeline import cut_into_stages, forward_backward
    from ntp_ext.plan import Axis, Heads, Policy
    from ntp_ext.power import PowerBoost, PowerController
    from ntp_ext.reshard import ReshardScheduler
    from ntp_ext.state import ChainedOptimizer
    from ntp_ext.train import Trainer, pack

__version__ = "0.1.0"

__all__ = [
    "Attempt",
    "Axis",
    "ChainedOptimizer",
    "Change",
    "Checkpoints",
    "ColumnParallelLinear",
    "Dropout",
    "Elastic",
    "Heads",
    "Job",
    "Metrics",
    "MicroBatches",
    "MixtureOfExperts",
    "ParallelAttention",
    "Policy",
    "PowerBoost",
    "PowerController",
    "ReshardScheduler",
    "RolledBack",
    "RowParallelLinear",
    "StepResult",
    "Trainer",
    "VocabParallelEmbedding",
    "configure_blocks",
    "cut_into_stages",
    "ffn_axis",
    "forward_backward",
    "from_pretrained",
    "full_state_dict",
    "init",
    "load_full_state_dict",
    "pack",
    "parallelize",
    "supervise",
    "vocab_parallel_argmax",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_entropy",
    "vocab_parallel_log_probs",
    "vocab_parallel_log_softmax",
    "vocab_parallel_logsumexp",
    "vocab_parallel_sum",
]
# Those that need no torch come first. The layers import dynamo, which takes as long again, and a
# process that `init` turns into a supervisor has no use for them.
_PACKAGES = (
    *("plan", "power", "metrics", "comm", "native", "launch", "layers", "pipeline", "models"),
    *("reshard", "checkpoint", "state", "elastic", "train", "runtime"),
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the planners and `ntp-ext --help` do not wait for torch."""
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    for package in _PACKAGES if name in __all__ else ():
        module = import_module(f"{__name__}.{package}")
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
