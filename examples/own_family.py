"""A recipe of your own for a transformers family, here GPT-NeoX, in place of the generic one.

torchrun --nproc-per-node 5 examples/own_family.py 3,2
"""

import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ntp_ext
from ntp_ext.models import Recipe, RotaryAttention, ffn_axis, vocabulary_recipe


def neox_recipe(model: Any, job: ntp_ext.Job, ffn_block: int | None) -> Recipe:
    config, recipe = model.config, vocabulary_recipe(model, job, blocks="gpt_neox.layers")
    hidden, heads = config.hidden_size, config.num_attention_heads
    recipe.replicated.append("gpt_neox.final_layer_norm")
    for index in range(config.num_hidden_layers):
        path, ffn = f"gpt_neox.layers.{index}", ffn_axis(config.intermediate_size, index, ffn_block)
        recipe.sharded[f"{path}.attention"] = RotaryAttention(
            hidden,
            ntp_ext.Heads(heads, heads, hidden // heads, rotation=index),
            job,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            dropout=config.attention_dropout,
            qkv="interleaved",
            names=("query_key_value", "dense"),
        )
        # The MLP's own forward works on shards too, so only its layers are replaced.
        recipe.sharded[f"{path}.mlp.dense_h_to_4h"] = ntp_ext.ColumnParallelLinear(hidden, ffn, job)
        recipe.sharded[f"{path}.mlp.dense_4h_to_h"] = ntp_ext.RowParallelLinear(ffn, hidden, job)
        recipe.replicated.extend([f"{path}.input_layernorm", f"{path}.post_attention_layernorm"])
    return recipe


def main(tp: str) -> None:
    config = AutoConfig.for_model(
        "gpt_neox", vocab_size=101, hidden_size=64, intermediate_size=100,
        num_attention_heads=4, num_hidden_layers=2,
    )  # fmt: skip
    with ntp_ext.init(tp) as job:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        ntp_ext.parallelize(model, job, recipe=neox_recipe, seed=0, sequence_parallel=True)
        trainer = ntp_ext.Trainer(model, torch.optim.AdamW(model.parameters(), lr=3e-3), job)
        starts = torch.randint(101, (30, 10, 1), generator=torch.Generator().manual_seed(0))
        batches = [{"input_ids": (start + 3 * torch.arange(16)) % 101} for start in starts]
        for result in trainer.run(batches):
            if job.rank == 0:
                print(f"step {result.step} loss {result.loss:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
