"""An embedding split by rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job, reduce_from_shards
from ntp_ext.layers.sharded import ShardedModule, axes_of
from ntp_ext.plan import Axis, TensorSpec


class VocabParallelEmbedding(ShardedModule):
    """Looks up embeddings whose rows are split over the ranks of a replica.

    To tie an output layer, give a `ColumnParallelLinear` the same axis and assign the weight.

    Args:
        scale: Multiplies the result.
    """

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int | Axis,
        embedding_dim: int,
        job: Job,
        *,
        padding_idx: int | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__(job)
        (self.axis,) = axes_of(num_embeddings)
        plain = nn.Embedding(self.axis.size, embedding_dim, padding_idx)
        self.num_embeddings = self.axis.size
        self.embedding_dim = embedding_dim
        self.padding_idx = plain.padding_idx
        self.scale = scale
        spec = TensorSpec((self.num_embeddings, embedding_dim), (self.axis,))
        self._take("weight", plain.weight, spec)
        self.reshard()

    def reshard(self) -> None:
        rows = self.axis.spans(self.job.degree)[self.job.shard]
        self._start, self._stop = rows.start, rows.stop

    def forward(self, input: Tensor) -> Tensor:
        require_tokens(input, self.num_embeddings)
        start, stop, padding = self._start, self._stop, self.padding_idx
        foreign = (input < start) | (input >= stop)
        found = F.embedding(
            (input - start).masked_fill(foreign, 0),
            self.weight if start < stop else F.pad(self.weight, (0, 0, 0, 1)),
            padding - start if padding is not None and start <= padding < stop else None,
        )
        found = reduce_from_shards(found.masked_fill(foreign.unsqueeze(-1), 0), self.job)
        return found if self.scale is None else found * self.scale

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.num_embeddings}, {self.embedding_dim}"


def require_tokens(tokens: Tensor, vocabulary: int) -> None:
    """Refuse a token outside the vocabulary, which no rank owns and so would count as zero."""
    inside = ((tokens >= 0) & (tokens < vocabulary)).all()
    torch._assert_async(inside, f"a token is outside the vocabulary of {vocabulary}")
