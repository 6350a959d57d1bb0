"""What a model family has to say about itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ntp_ext.comm import Job
from ntp_ext.layers import ColumnParallelLinear, VocabParallelEmbedding
from ntp_ext.plan import Axis


class Recipe(NamedTuple):
    """Describes a model's parallel version, by module path. Parameter names must not change.

    Attributes:
        sharded: Modules to put in place of the model's. They are built on the meta device.
            A dropout between two sharded layers belongs here, as `Dropout(sharded=True)`.
        replicated: Modules that every rank runs whole, but for any `sharded` within them.
        vocabulary: The axis of the logits.
        blocks: The list of blocks, for `configure_blocks`.
    """

    sharded: dict[str, nn.Module]
    replicated: list[str]
    vocabulary: Axis
    blocks: str = "model.layers"


Family = Callable[[Any, Job, int | None], Recipe]  # from the model, the job and `ffn_block`


def vocabulary_recipe(model: Any, job: Job, blocks: str) -> Recipe:
    """Start a recipe with the embedding and the output layer."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    scale = getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", None))
    is_plain = isinstance(head, nn.Linear) and isinstance(embedding, nn.Embedding)
    if not is_plain or any(embedding.children()):
        raise ValueError("no known sharding for its embedding or its output layer")
    paths = {module: path for path, module in model.named_modules()}
    size, hidden = embedding.num_embeddings, embedding.embedding_dim
    vocabulary = Axis(size, default_block(size))
    outputs = Axis(head.out_features, default_block(head.out_features))
    sharded: dict[str, nn.Module] = {
        paths[embedding]: VocabParallelEmbedding(
            vocabulary,
            hidden,
            job,
            padding_idx=embedding.padding_idx,
            scale=scale,
        ),
        paths[head]: ColumnParallelLinear(
            head.in_features, outputs, job, bias=head.bias is not None
        ),
    }
    return Recipe(sharded, [], outputs, blocks)


def ffn_axis(width: int, index: int, ffn_block: int | None) -> Axis:
    """Return the axis of layer `index`'s FFN, in blocks of `ffn_block` or a default size."""
    return Axis(width, default_block(width) if ffn_block is None else ffn_block, rotation=index)


def default_block(size: int) -> int:
    """Choose up to 64 features, which suits matrix units, but leave 128 blocks to share."""
    return max(block for block in (1, 2, 4, 8, 16, 32, 64) if block == 1 or size >= 128 * block)
