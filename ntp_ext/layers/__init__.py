"""Layers for any degree.

A rank whose shard is empty still builds the same autograd graph as the others. Gradient hooks
and collectives therefore fire in one order on all ranks of a replica, which NCCL needs.
"""

from ntp_ext.layers.attention import ParallelAttention, attend
from ntp_ext.layers.balancing import balancing_loss
from ntp_ext.layers.blocks import configure_blocks
from ntp_ext.layers.dropout import Dropout
from ntp_ext.layers.experts import MixtureOfExperts, ParallelExperts
from ntp_ext.layers.linear import ColumnParallelLinear, RowParallelLinear
from ntp_ext.layers.logits import (
    vocab_parallel_argmax,
    vocab_parallel_entropy,
    vocab_parallel_log_probs,
    vocab_parallel_log_softmax,
    vocab_parallel_logsumexp,
    vocab_parallel_sum,
)
from ntp_ext.layers.loss import vocab_parallel_cross_entropy
from ntp_ext.layers.sharded import mark_partial, shards_of
from ntp_ext.layers.state import full_state_dict, load_full_state_dict
from ntp_ext.layers.vocabulary import VocabParallelEmbedding

__all__ = [
    "ColumnParallelLinear",
    "Dropout",
    "MixtureOfExperts",
    "ParallelAttention",
    "ParallelExperts",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "attend",
    "balancing_loss",
    "configure_blocks",
    "full_state_dict",
    "load_full_state_dict",
    "mark_partial",
    "shards_of",
    "vocab_parallel_argmax",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_entropy",
    "vocab_parallel_log_probs",
    "vocab_parallel_log_softmax",
    "vocab_parallel_logsumexp",
    "vocab_parallel_sum",
]
