"""What a model family has to say about itself."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ntp_ext.plan import Axis


class Recipe(NamedTuple):
    """The parallel version of a model, by module path. Parameter names must stay as they are.

    Attributes:
        sharded: Modules to put in place of the model's. They are built on the meta device.
        replicated: Modules that stay, and that every rank runs whole.
        vocabulary: The axis of the logits.
    """

    sharded: dict[str, nn.Module]
    replicated: list[str]
    vocabulary: Axis


def default_block(size: int) -> int:
    """Up to 64 features, which suits matrix units, but few enough to leave 128 blocks to share."""
    return max(block for block in (1, 2, 4, 8, 16, 32, 64) if block == 1 or size >= 128 * block)
