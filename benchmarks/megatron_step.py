"""A Trainer's step on Megatron's GPT model, beside one on the same Llama from transformers.

python benchmarks/megatron_step.py [LAYOUT [MODEL...]] [--most-rounds N]

Both start from the same weights, and must give the same losses and gradient norms.
"""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from harness import Action, Count, Degrees, Row, launch, one_of, publish
from oracle import tiny_model
from ranks import Ranks
from steps import ADAMW, MODELS, time_same_steps

import ntp_ext
from ntp_ext.launch.local import fork_server


def same_gpt(llama: Any, job: ntp_ext.Job, length: int) -> Any:
    # Not at the top, as importing it may touch CUDA, which must wait until the ranks are forked.
    from megatron.core.transformer import TransformerConfig

    from ntp_ext.integrations.megatron import NonuniformGPTModel

    sizes = llama.config
    config = TransformerConfig(
        num_layers=sizes.num_hidden_layers,
        hidden_size=sizes.hidden_size,
        ffn_hidden_size=sizes.intermediate_size,
        num_attention_heads=sizes.num_attention_heads,
        num_query_groups=sizes.num_key_value_heads,
        kv_channels=sizes.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=sizes.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    gpt = NonuniformGPTModel(config, job, sizes.vocab_size, length, position_embedding_type="rope")
    parts = [[llama.model.embed_tokens]]  # of each of the GPT's parameters, in their order
    for layer in llama.model.layers:
        heads, mlp = layer.self_attn, layer.mlp
        parts += [layer.input_layernorm], [heads.q_proj, heads.k_proj, heads.v_proj], [heads.o_proj]
        parts += [layer.post_attention_layernorm], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
    parts += [llama.model.norm], [llama.lm_head]
    weights = (torch.cat([module.weight for module in each]) for each in parts)
    ntp_ext.load_full_state_dict(gpt, job, dict(zip(gpt.state_dict(), weights, strict=True)))
    return gpt


def gpt_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens = batch["input_ids"]
    return model(tokens, None, None, labels=tokens.roll(-1, 1))[:, :-1].sum()


def compare(job: ntp_ext.Job, name: str, most_rounds: int) -> Row:
    shape, length, rounds = MODELS[name]
    llama = tiny_model(**shape)
    tokens = torch.randint(shape["vocab"], (2 * len(job.layout.replicas), length))

    def stepper(model: Any, **objective: Any) -> Action:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        trainer = ntp_ext.Trainer(
            model, optimizer, job, max_grad_norm=1, balance="off", **objective
        )

        def step() -> tuple[float, float]:
            result = trainer.step({"input_ids": tokens})
            return result.loss, result.grad_norm

        return step

    gpt, llama = same_gpt(llama, job, length), ntp_ext.parallelize(llama, job)
    ours = stepper(gpt, loss_fn=gpt_loss, count_fn=lambda batch: batch["input_ids"][:, 1:].numel())
    seconds = time_same_steps([ours, stepper(llama)], min(rounds, most_rounds), job)
    return Row(name, *seconds, at_most=1.05)


def measure(job: ntp_ext.Job, names: list[str], most_rounds: int) -> list[Row]:
    from megatron_on_cpu import shims

    with shims(job.device):
        return [compare(job, name, most_rounds) for name in names]


def main(
    tp: Degrees = "2", *models: Annotated[str, one_of(MODELS)], most_rounds: Count = 61
) -> bool:
    with fork_server(["steps"]):
        rows = Ranks("auto")(tp, measure, list(models or MODELS), most_rounds)[0]
    return publish("megatron_step", f"Time of a step at {tp}, Megatron's GPT over Llama", rows)


if __name__ == "__main__":
    launch(main)
