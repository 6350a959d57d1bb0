"""The model, and its weights' way to and from a stock one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import fields
from typing import Any, NoReturn

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

import ntp_ext
from ntp_ext.integrations.megatron.layers import (
    QKV,
    STOCK_QKV,
    Embedding,
    Norm,
    OutputLayer,
    layer_spec,
)
from ntp_ext.integrations.megatron.options import check

# Megatron's own code sees one rank that holds everything, and leaves the rest to our layers.
ONE_RANK = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "sequence_parallel": False,
    "recompute_granularity": None,
    "use_cpu_initialization": True,
    "perform_initialization": False,
}
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# Parts of names: ours, and then the stock model's.
LOCAL_NAMES = {
    f".{QKV}.": f".{STOCK_QKV}.",
    ".q_norm.": ".q_layernorm.",
    ".k_norm.": ".k_layernorm.",
}
ENGINE_NAMES = LOCAL_NAMES | {
    ".input_layernorm.": f".self_attention.{STOCK_QKV}.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}


class NonuniformGPTModel(GPTModel):  # type: ignore[misc]
    """Is Megatron's `GPTModel` at any degrees, with the job in place of the layer spec.

    A seed gives the weights that it gives the stock model with `use_cpu_initialization`.

    Args:
        compile: As for `ntp_ext.configure_blocks`.
        arguments: The rest of `GPTModel`'s. Any that cannot be honoured is refused, as is any
            such field of `config`.

    Attributes:
        vocabulary: The axis of the logits, for the `vocab_parallel_` functions.
        config: A copy of the one given, with no parallelism or recomputation of Megatron's.
    """

    def __init__(
        self,
        config: TransformerConfig,
        job: ntp_ext.Job,
        vocab_size: int,
        max_sequence_length: int,
        *,
        compile: bool = False,
        **arguments: Any,
    ) -> None:
        check(config, arguments, job)
        one_rank, spec = copy(config), layer_spec(config, job)
        vars(one_rank).update(ONE_RANK)
        no_groups = dict.fromkeys(field.name for field in fields(ProcessGroupCollection))
        arguments["pg_collection"] = ProcessGroupCollection(**no_groups)
        self.job, self.vocabulary = job, ntp_ext.ffn_axis(vocab_size, 0, None)
        with torch.device("meta"):
            super().__init__(one_rank, spec, vocab_size, max_sequence_length, **arguments)
            # No spec reaches these two.
            positions = max_sequence_length * (self.position_embedding_type == "learned_absolute")
            self.embedding = Embedding(config, self.vocabulary, positions, job)
            self.output_layer = OutputLayer(config.hidden_size, self.vocabulary, job, bias=False)
        self._tie()
        self._configure_layers(config, compile)
        ntp_ext.cut_into_stages(self, self.decoder.layers, job)
        for module in self.modules():
            if list(module.parameters(recurse=False)):  # the rotary tables are real already
                module.to_empty(device=job.device, recurse=False)
        self._tie()
        self._initialize(config)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        decoder_input: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        runtime_gather_output: bool | None = None,
        loss_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """Give each token's loss if there are `labels`, and otherwise the logits.

        As in Megatron, a dense model has no use for `loss_mask` and `padding_mask`.
        """
        config, mask = self.config, attention_mask
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"ntp_ext cannot honour Megatron's {', '.join(given)}")
        if mask is not None and (mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1):
            raise ValueError(
                "attention_mask must be None, or [batch, 1, queries, keys] and True where hidden, "
                f"not {mask.dtype} of {list(mask.shape)}"
            )
        if mask is not None and config.window_size:
            raise ValueError("a window_size replaces the attention_mask, so pass None for that")
        if runtime_gather_output is None:
            runtime_gather_output = not self.parallel_output
        gathers = runtime_gather_output and labels is None
        dtype = config.autocast_dtype if config.enable_autocast else config.params_dtype
        is_bf16 = config.bf16 or torch.bfloat16 in (dtype, config.params_dtype)
        with torch.autocast(self.job.device.type, torch.bfloat16) if is_bf16 else nullcontext():
            return super().forward(
                input_ids, position_ids, mask, decoder_input, labels, runtime_gather_output=gathers
            )

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Give `[batch, sequence]` losses for this rank's `[sequence, batch, tokens]` logits."""
        return ntp_ext.vocab_parallel_cross_entropy(
            logits.transpose(0, 1), labels, self.vocabulary, self.job, reduction="none"
        )

    def stock_state_dict(self, *, transformer_engine: bool = False) -> dict[str, Tensor]:
        """Return the state dict of a stock model on one rank. All ranks of a replica call this.

        Args:
            transformer_engine: Name the norms as its layer spec does, and not as the local one.
        """
        state = ntp_ext.full_state_dict(self, self.job)
        if self.share_embeddings_and_output_weights:
            del state[OUTPUT]
        names, rows = ENGINE_NAMES if transformer_engine else LOCAL_NAMES, self._rows().argsort()
        stock = {}
        for name in list(state):
            tensor = state.pop(name).to(self.config.params_dtype)
            stock[_renamed(name, names)] = tensor[rows] if QKV in name else tensor
        return stock

    def load_stock_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load, strictly, the state dict of a stock model on one rank. Do so before training."""
        names = {stock: ours for ours, stock in reversed(ENGINE_NAMES.items())}
        rows, own = self._rows(), {}
        for stock, tensor in state.items():
            name = _renamed(stock, names)
            is_grouped = QKV in name and STOCK_QKV in stock
            if not name.endswith("._extra_state"):  # which only FP8 has a use for
                # A wrong size is left for the loader to name.
                own[name] = tensor[rows] if is_grouped and len(tensor) == len(rows) else tensor
        is_tied = self.share_embeddings_and_output_weights and EMBEDDING in own
        if is_tied and not torch.equal(own.setdefault(OUTPUT, own[EMBEDDING]), own[EMBEDDING]):
            raise ValueError(f"{OUTPUT} differs from the embedding, which this model shares")
        ntp_ext.load_full_state_dict(self, self.job, own)

    def sharded_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse Megatron's checkpoints, which would take each rank's shard for the whole."""
        raise ValueError(
            "Megatron's checkpoints cannot hold these shards: use ntp_ext.Checkpoints, "
            "or stock_state_dict"
        )

    state_dict_for_save_checkpoint = sharded_state_dict

    def _rows(self) -> Tensor:
        """Give the stock row of each of our QKV rows. Megatron keeps each query group together."""
        groups, dim = self.config.num_query_groups, self.config.kv_channels
        widths = [self.config.num_attention_heads // groups * dim, dim, dim]
        stock = torch.arange(groups * sum(widths), device="cpu").view(groups, -1)
        return torch.cat([part.flatten() for part in stock.split(widths, 1)])

    def _tie(self) -> None:
        if self.share_embeddings_and_output_weights:
            self.output_layer.weight = self.embedding.word_embeddings.weight

    def _configure_layers(self, config: TransformerConfig, compile: bool) -> None:
        # Selective recomputation is of the scores, which fused attention does not keep anyway.
        layers, recomputed = list(self.decoder.layers), 0
        if config.recompute_granularity == "full":
            is_block = config.recompute_method == "block"
            recomputed = config.recompute_num_layers if is_block else len(layers)
        for part, recompute in (layers[:recomputed], True), (layers[recomputed:], False):
            ntp_ext.configure_blocks(
                part,
                self.job,
                sequence_parallel=config.sequence_parallel,
                recompute=recompute,
                compile=compile,
            )

    @torch.no_grad()
    def _initialize(self, config: TransformerConfig) -> None:
        """Draw each matrix whole, in the stock model's order, and keep this rank's shard."""
        for name, parameter in self.named_parameters():
            is_norm = isinstance(self.get_submodule(name.rpartition(".")[0]), Norm)
            is_gain = is_norm and name.endswith("weight")
            parameter.fill_(is_gain and not config.layernorm_zero_centered_gamma)
        if not config.perform_initialization:
            return

        def draw(module: Any, method: Any, *shape: int, rows: Any = ...) -> None:
            weight = torch.empty(shape or (module.out_features, module.in_features), device="cpu")
            method(weight)
            state = {"weight": weight[rows]}
            if getattr(module, "bias", None) is not None:
                state["bias"] = weight.new_zeros(len(weight))
            ntp_ext.load_full_state_dict(module, self.job, state)

        embed, hidden = config.embedding_init_method, config.hidden_size
        draw(self.embedding.word_embeddings, embed, self.vocab_size, hidden)
        if (positions := self.embedding.position_embeddings) is not None:
            # The stock model's has torch's initial weights first.
            draw(
                positions, lambda weight: embed(weight.normal_()), self.max_sequence_length, hidden
            )
        for layer in self.decoder.layers:
            draw(layer.self_attention.linear_proj, config.output_layer_init_method)
            draw(getattr(layer.self_attention, QKV), config.init_method, rows=self._rows())
            draw(layer.mlp.linear_fc1, config.init_method)
            draw(layer.mlp.linear_fc2, config.output_layer_init_method)
        if not self.share_embeddings_and_output_weights:
            draw(self.output_layer, config.init_method)


def _renamed(name: str, parts: Mapping[str, str]) -> str:
    """Replace the first of `parts` that a name has."""
    return next((name.replace(old, new) for old, new in parts.items() if old in name), name)
