"""Splitting a model's own attention by heads, through transformers' attention interface."""

from __future__ import annotations

from collections.abc import Collection
from inspect import unwrap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp_ext.comm import Job
from ntp_ext.layers.attention import AttentionCore, attend_paired, for_each_query
from ntp_ext.models.generic.split import Axes, Resized, Split
from ntp_ext.plan import Axis, Heads

NAME = "ntp_ext"  # in the interface
QUERY_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head"
KV_COUNTS = "num_key_value_heads", "num_kv_heads", "n_kv_heads"
# Any other tensor that a model passes might change the result, as sparse attention's indices do.
IDLE_TENSORS = {"position_ids", "cache_position", "num_items_in_batch", "shift_labels", "labels"}
SINK_FEATURES = 8  # one is needed, and fused kernels want a multiple of this


def uses_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in unwrap(type(module).forward).__code__.co_names


def split_attention(
    plain: Any, columns: Collection[str], row: str, job: Job, turn: int
) -> nn.Module | None:
    """Give each rank its query heads and the KV heads that they read, if the shapes say how."""
    from transformers import AttentionInterface

    widths = {name: getattr(plain, name).out_features for name in columns}
    dim = getattr(plain, "head_dim", None) or getattr(plain, "head_size", None)
    counts = (
        getattr(owner, name, None) for owner in (plain, plain.config) for name in QUERY_COUNTS
    )
    query = kv = next(filter(None, counts), 0)
    if "k_proj" in widths and dim:  # these can differ from layer to layer, and from the config
        kv = widths["k_proj"] // dim
        query = kv * getattr(plain, "num_key_value_groups", widths.get("q_proj", 0) // dim // kv)
    elif "kv_b_proj" not in widths:  # latent attention has a key for each query
        kv = query // getattr(plain, "num_key_value_groups", 1)
    if not kv or query % kv or getattr(plain, row).in_features % query:
        return None

    def by_query(width: int) -> Axis:
        return Axis(width, width // query, turn)

    def by_kv(width: int) -> Axis:
        return Axis(width, width // kv, turn, readers=query // kv)

    axes: dict[str, Axes] = {}
    for name, width in widths.items():
        is_kv = name.startswith(("k_", "v_", "kv_"))
        if name == "qkv_proj" and dim and width == (query + 2 * kv) * dim:
            axes[name] = by_query(query * dim), by_kv(kv * dim), by_kv(kv * dim)
        elif width % (kv if is_kv else query):
            return None
        else:
            axes[name] = (by_kv(width) if is_kv else by_query(width),)
    sizes = dict.fromkeys(QUERY_COUNTS, (by_query(query),)) | dict.fromkeys(KV_COUNTS, (by_kv(kv),))
    own = plain.named_parameters(recurse=False)
    parameters = {name: (by_query(query),) for name, each in own if each.shape == (query,)}
    output = by_query(getattr(plain, row).in_features)
    module: Any = Split.between(plain, job, axes, (row, output), sizes, parameters)
    rate = getattr(plain, "attention_dropout", getattr(plain, "dropout", 0.0))
    module.ntp_heads = AttentionCore(
        *(Heads(query, kv, output.block, turn), job),
        causal=bool(getattr(plain, "is_causal", True)),
        dropout=getattr(rate, "p", rate) or 0.0,
        softcap=getattr(plain, "attn_logit_softcapping", None),
    )
    vars(module.config)["_attn_implementation_internal"] = NAME
    AttentionInterface.register(NAME, _attention)
    return module


def split_delta_net(plain: Any, job: Job, turn: int) -> nn.Module:
    """Split a Gated DeltaNet by key heads, each with its value heads and their convolutions."""

    def by_head(width: int) -> Axes:
        return (Axis(width, width // plain.num_k_heads, turn),)

    channels = *by_head(plain.key_dim), *by_head(plain.key_dim), *by_head(plain.value_dim)
    linears = {name: each for name, each in plain.named_children() if name.startswith("in_proj")}
    columns = {name: by_head(linear.out_features) for name, linear in linears.items()}
    columns |= {"in_proj_qkv": channels} if "in_proj_qkv" in columns else {}
    names = "num_k_heads", "num_v_heads", "key_dim", "value_dim"
    sizes = {name: by_head(getattr(plain, name)) for name in names}
    parameters = dict.fromkeys(("A_log", "dt_bias"), by_head(plain.num_v_heads))
    row = "out_proj", by_head(plain.value_dim)[0]
    module = Split.between(plain, job, columns, row, sizes | {"conv_dim": channels}, parameters)
    sizes = dict.fromkeys(("groups", "in_channels", "out_channels"), channels)
    module.conv1d = Resized.of(
        plain.conv1d, job, sizes, dict.fromkeys(("weight", "bias"), channels)
    )
    return module


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Stand in for transformers' attention functions."""
    for name in others.keys() - IDLE_TENSORS:
        if isinstance(others[name], Tensor):
            raise ValueError(f"its attention takes {name}, which ours does not know")
    heads, mask = module.ntp_heads, attention_mask
    pairing, causal = heads.pairing or [0], heads.causal
    if s_aux is None:
        output = attend_paired(
            query, key, value, pairing, heads.job, mask, causal, dropout, scaling, softcap
        )
        return output.transpose(1, 2).contiguous(), None
    if softcap or not isinstance(mask, Tensor | None):
        raise ValueError("attention sinks go with neither capped scores nor packed rows")

    # A sink is a first key with no value, which a further feature gives the sink's score.
    scale, dim = query.shape[-1] ** -0.5 if scaling is None else scaling, value.shape[-1]
    key, value = (for_each_query(each, pairing, 1) for each in (key, value))
    query, key, value = (
        F.pad(x.to(value.dtype), (0, SINK_FEATURES, 1, 0)) for x in (query, key, value)
    )
    query[..., -1] = torch.ones_like(s_aux[0])
    key[..., 0, -1] = s_aux / scale
    if mask is not None:
        mask = F.pad(mask, (1, 0, 1, 0), value=float(mask.dtype == torch.bool))
    own = list(range(len(pairing)))
    output = attend_paired(query, key, value, own, heads.job, mask, causal, dropout, scale, None)
    return output[..., 1:, :dim].transpose(1, 2).contiguous(), None
