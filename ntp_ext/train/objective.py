"""The Trainer's objective, which by default is next-token prediction by a transformers model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ntp_ext.comm import Refusal
from ntp_ext.comm.transfers import on_host, upload
from ntp_ext.data.batch import Batch
from ntp_ext.layers.loss import IGNORED

LossFn = Callable[[Any, Batch], Tensor | tuple[Tensor, Mapping[str, Any]] | Mapping[str, Any]]


def choose_objective(
    model: Any,
    loss_fn: LossFn | None,
    count_fn: Callable[[Batch], int] | None,
) -> tuple[LossFn, Callable[[Batch], int]]:
    if loss_fn and count_fn:
        return loss_fn, count_fn
    if loss_fn or count_fn or not hasattr(model, "get_input_embeddings"):
        raise ValueError("a model or a loss of your own needs both loss_fn and count_fn")
    vocabulary = model.get_input_embeddings().num_embeddings
    positions = getattr(getattr(model, "config", None), "n_positions", None)  # learnt ones
    return causal_lm_loss, partial(count_targets, vocabulary, positions)


def loss_and_metrics(returned: Any) -> dict[str, Tensor]:
    """Name what a `loss_fn` has returned."""
    match returned:
        case Tensor():
            return {"loss": returned}
        case (Tensor() as loss, Mapping() as metrics):
            return {**metrics, "loss": loss}
        case {"loss": Tensor()}:
            return dict(returned)
    raise ValueError(
        f"loss_fn returned a {type(returned).__name__}: return the summed loss as a tensor, "
        "alone or with a mapping of other sums"
    )


def causal_lm_loss(model: Any, batch: Batch) -> Tensor:
    if "labels" not in batch and "attention_mask" in batch:
        # On the host, where the model will look at them to choose its mask.
        labels = _labels({name: on_host(batch[name]) for name in ("input_ids", "attention_mask")})
        batch = {**batch, "labels": upload(labels, batch["input_ids"].device)}
    loss: Tensor = model(**{**batch, "labels": _labels(batch)}, num_items_in_batch=1).loss
    return loss


def count_targets(vocabulary: int, positions: int | None, batch: Batch) -> int:
    """Count the labelled tokens. Every rank sees the global batch, so all refuse a bad one."""
    if not isinstance(batch, Mapping):
        raise ValueError(
            "a batch that is not a mapping with input_ids needs a loss_fn and a count_fn"
        )
    if "input_ids" not in batch:
        raise ValueError(f"the batch needs input_ids, and has only {list(batch)}")
    tokens, labels = batch["input_ids"], _labels(batch)
    if tokens.dim() != 2 or labels.shape != tokens.shape:
        raise ValueError(
            "input_ids and labels must both be [samples, length], "
            f"not {tuple(tokens.shape)} and {tuple(labels.shape)}"
        )
    if positions and tokens.shape[1] > positions and "position_ids" not in batch:
        raise Refusal(
            f"samples are {tokens.shape[1]} tokens long, and the model has {positions} positions"
        )
    targets = batch.get("shift_labels", labels[:, 1:])
    for name, ids in ("input_ids", tokens), ("labels", targets.where(targets != IGNORED, 0)):
        for sample, position in ((ids < 0) | (ids >= vocabulary)).nonzero()[:1].tolist():
            raise ValueError(
                f"sample {sample} has {int(ids[sample, position])} in its {name}, "
                f"outside the vocabulary of {vocabulary}"
            )
    return int((targets != IGNORED).sum())


def _labels(batch: Batch) -> Tensor:
    if "labels" in batch:
        return batch["labels"]
    tokens, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is None:
        return tokens
    if mask.shape != tokens.shape:
        raise ValueError("a batch whose attention_mask is not [samples, length] needs labels")
    # Padding is no target, and neither is the first token after it.
    return tokens.masked_fill((mask == 0) | (mask.roll(1, dims=-1) == 0), IGNORED)
