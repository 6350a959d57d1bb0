"""From a checkpoint to a plain model, in one process."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ntp_ext.checkpoint.manifest import Checkpoint
from ntp_ext.models.export import ModelFolder
from ntp_ext.state.codec import decode, dtype_of


def export_model(
    checkpoint: Checkpoint,
    folder: Path,
    max_shard_size: int | str = "2GB",
    dtype: torch.dtype | str | None = None,
    side_files: Mapping[str, bytes] = {},
) -> None:
    """Write a checkpoint's model, one tensor at a time. If that fails, `folder` stays as it was."""
    weights = {key: facts for key, facts in checkpoint.tensors.items() if facts["weight"]}
    buffers = decode(checkpoint.content["ledger"]["buffers"])

    def blank(key: str, device: str) -> Tensor:
        facts = weights[key]
        return torch.empty(facts["shape"], dtype=dtype_of(facts["dtype"]), device=device)

    def plain(key: str, tensor: Tensor) -> Tensor:
        return tensor.T if weights[key]["transposed"] else tensor

    def read(key: str) -> Tensor:
        if key in buffers:
            return buffers[key]
        tensor = blank(key, "cpu")
        checkpoint.read(key, [range(tensor.numel())], tensor.view(-1))
        return plain(key, tensor)

    if any("stripes" in facts for facts in weights.values()):
        dtype = dtype or torch.float32  # these are masters, and the config may say bf16
    blanks = {key: plain(key, blank(key, "meta")) for key in weights} | buffers
    target = ModelFolder(folder, blanks, checkpoint.content["model_files"], max_shard_size, dtype)
    with target.tidy():
        target.start(side_files)
        for name in chain(*target.files.values()):
            target.write(name, target.compose(name, read))
        target.publish()
