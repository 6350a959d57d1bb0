"""Families beyond Llama, sequence parallelism and recomputation, each against one process."""

from itertools import pairwise

import pytest
import torch
from faults import Fault, survive
from oracle import batches, check_parity, tiny_model, train_sharded, train_whole
from own_family import neox_recipe
from torch import nn
from torch.testing import assert_close

import ntp_ext
from ntp_ext import Heads, ParallelAttention
from ntp_ext.models.llama import llama_recipe

pytestmark = pytest.mark.slow

FAMILIES = {
    "gpt2": {"q": 4, "scale_attn_by_inverse_layer_idx": True},
    "phi3": {"q": 6, "hidden": 24, "partial_rotary_factor": 0.5, "sliding_window": 4},
    "gemma2": {
        "q": 6,
        "hidden": 24,
        "sliding_window": 3,
        "attn_logit_softcapping": 0.3,
        "final_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 1,
    },
    "olmo2": {"q": 6, "hidden": 24, "attention_bias": True},
    "qwen3": {"q": 6, "attention_bias": True},
    "gpt_neox": {"q": 4, "hidden": 32, "dim": 8},
}
LEAN = {"sequence_parallel": True, "recompute": True}


def shape_and_modes(family, modes):
    recipe = {"recipe": neox_recipe} if family == "gpt_neox" else {}
    return {"shape": {"family": family} | FAMILIES[family], "modes": recipe | modes}


@pytest.mark.parametrize(("tp", "modes"), [("4,1", {}), ("7,2", LEAN)], ids=["plain", "lean"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_one_process(ranks, family, tp, modes):
    """At degree 7 some ranks have no head."""
    data = batches()
    data[1]["attention_mask"] = (torch.arange(9) >= torch.arange(7)[:, None] % 3).long()
    data[1]["labels"][:, :3] = -100
    check_parity(ranks, tp, data=data, **shape_and_modes(family, modes))


@pytest.mark.parametrize("length", [2, 7, 10])
def test_sequence_parallelism_takes_any_length(ranks_on_each_backend, length):
    shape = {"q": 6, "hidden": 24, "attention_bias": True, "mlp_bias": True}
    data = batches(length=length)
    modes = {"sequence_parallel": True}
    check_parity(ranks_on_each_backend, "4,3", shape, data, modes=modes, micro_batch=3)


def lengths_seen(job):
    model, seen = ntp_ext.parallelize(tiny_model(), job, sequence_parallel=True), []
    norm = model.model.layers[1].input_layernorm
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    return model(torch.ones(2, 10, dtype=torch.long)).logits.shape[1], *seen


def test_a_sequence_is_split_unevenly_and_not_padded(ranks):
    assert ranks("4,3", lengths_seen) == [(10, n) for n in (3, 3, 2, 2, 4, 3, 3)]


def two_passes_then_backward(job, by_transformers):
    model = tiny_model()
    if job:
        ntp_ext.parallelize(model, job, sequence_parallel=True, recompute=not by_transformers)
        scheduler = ntp_ext.ReshardScheduler(model, job)
    if by_transformers:
        model.gradient_checkpointing_enable()
    sum(model(**batches(length=length)[0]).loss for length in (5, 9)).backward()
    return scheduler.finish().grad_norm if job else nn.utils.clip_grad_norm_(model.parameters(), 1)


@pytest.mark.parametrize("by_transformers", [False, True])
def test_recomputation_remembers_the_length_of_its_own_pass(ranks, by_transformers):
    expected = [two_passes_then_backward(None, False).item()] * 3
    assert ranks("3", two_passes_then_backward, by_transformers) == pytest.approx(expected, 1e-5)


def saved_bytes(job, modes):
    model, saved = ntp_ext.parallelize(tiny_model(layers=8), job, **modes), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**batches(length=32)[0]).loss
    return loss.item(), sum(size for address, size in saved.items() if address not in weights)


def test_each_mode_keeps_fewer_activations(ranks):
    modes = {}, {"sequence_parallel": True}, {"recompute": True}, LEAN
    losses, sizes = zip(*(ranks("4", saved_bytes, each)[0] for each in modes), strict=True)
    assert losses == pytest.approx([losses[0]] * 4)
    assert all(smaller < 0.8 * larger for larger, smaller in pairwise(sizes))


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma2", "olmo2"])
def test_a_lean_family_survives_a_death_and_a_join(ranks, family):
    options = shape_and_modes(family, LEAN)
    survive(ranks, "3,3", "3,3", Fault(4, 2, "backward"), joins=[3], **options)


def test_bf16_with_every_mode_stays_near_one_process(ranks_on_each_backend):
    shape, data = shape_and_modes("olmo2", {})["shape"], batches()
    options = {"compute_dtype": torch.bfloat16, "sync": {"wire_dtype": torch.bfloat16}}
    outcomes = ranks_on_each_backend(
        "3,2", train_sharded, shape, data, "sgd", modes=LEAN, **options
    )
    results, weights, _ = outcomes[0]
    figures = [figure for result in results for figure in (result.loss, result.grad_norm)]
    exact = train_whole(tiny_model(**shape), data)
    assert figures == pytest.approx(exact, rel=2**-5) and figures != pytest.approx(exact, rel=1e-5)
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


def fused_attention(job, qkv):
    """The plain module has torch's own layout, which is in blocks."""
    torch.manual_seed(0)
    plain, input = nn.MultiheadAttention(16, 4, batch_first=True), torch.randn(2, 5, 16)
    plain.in_proj_bias.data.normal_()
    state = {f"o_proj.{name}": tensor for name, tensor in plain.out_proj.state_dict().items()}
    for name, tensor in ("weight", plain.in_proj_weight), ("bias", plain.in_proj_bias):
        by_head = tensor.unflatten(0, (3, 4, 4)).transpose(0, 1).flatten(0, 2)
        state[f"qkv_proj.{name}"] = by_head if qkv == "interleaved" else tensor
    options = {"qkv_bias": True, "out_bias": True, "causal": False}
    layer = ParallelAttention(16, Heads(4, 4, 4), job, qkv=qkv, **options)
    ntp_ext.load_full_state_dict(layer, job, state)
    assert_close(layer(input), plain(input, input, input)[0])
    return len(layer.qkv_proj.weight) // 12


@pytest.mark.parametrize("qkv", ["block", "interleaved"])
def test_both_fused_layouts_equal_torchs_attention(ranks, qkv):
    assert ranks("3", fused_attention, qkv) == [2, 1, 1]


def test_a_config_that_other_models_share_is_left_alone():
    config = (model := tiny_model("gemma2")).config
    ntp_ext.parallelize(model, ntp_ext.init(device="cpu"))
    assert config._attn_implementation == "eager" and model.model.config is model.config


def test_a_recipe_takes_a_scaled_embedding_of_any_family():
    plain, model = (tiny_model("gemma") for _ in range(2))
    ntp_ext.parallelize(model, ntp_ext.init(device="cpu"), recipe=llama_recipe)
    assert_close(model(**batches()[0]).loss, plain(**batches()[0]).loss)


def test_what_cannot_be_right_is_refused():
    job = ntp_ext.init(device="cpu")
    for heads, qkv in (Heads(4, 4, 4), "by group"), (Heads(4, 2, 4), "interleaved"):
        with pytest.raises(ValueError, match="interleaved"):
            ParallelAttention(16, heads, job, qkv=qkv)
    with pytest.raises(ValueError, match="gives all tokens"):
        ntp_ext.configure_blocks([ntp_ext.VocabParallelEmbedding(3, 3, job)], job, **LEAN)
    model = ntp_ext.parallelize(tiny_model("gpt2"), job, **LEAN)
    with pytest.raises(ValueError, match="part of the hidden states"):
        model(torch.ones(1, 3, dtype=torch.long), output_hidden_states=True)
    with pytest.raises(ValueError, match="17 tokens long, and the model has 16 positions"):
        ntp_ext.Trainer(model, torch.optim.SGD(model.parameters()), job).step(batches(length=17)[0])
    with pytest.raises(ValueError, match="set is_causal in the config"):
        model(torch.ones(1, 3, dtype=torch.long), is_causal=False)
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        ntp_ext.parallelize(tiny_model("gemma2", use_bidirectional_attention=True), job)
    with pytest.raises(ValueError, match="crossattention"):
        ntp_ext.parallelize(tiny_model("gpt2", add_cross_attention=True), job)
