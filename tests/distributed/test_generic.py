"""Families with no recipe of their own, against one process, and the check that guards them."""

import json
from functools import partial
from unittest.mock import patch

import pytest
import torch
from answers import answer, call
from faults import Fault, assert_as_if_nothing_happened, train
from oracle import assert_same_update, batches, make_optimizer, tiny_model, train_whole
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import ntp_ext
from ntp_ext import Checkpoints
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manifest import Checkpoint
from ntp_ext.layers import RowParallelLinear
from ntp_ext.layers.sharded import mark_partial
from ntp_ext.models import convert, self_check
from ntp_ext.models.families import whole_modules
from ntp_ext.models.generic import attention
from ntp_ext.models.generic.recipe import generic_recipe
from ntp_ext.models.generic.twin import twin_of
from ntp_ext.models.llama import llama_recipe
from ntp_ext.models.pretrained import meta_model

slow = pytest.mark.slow
EAGER = {"experts_implementation": "eager"}
LATENT = {"q_lora_rank": 10, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
ROUTED = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
DEEPSEEK = {"family": "deepseek_v3", "q": 5, "kv": 5, "v_head_dim": 6, "first_k_dense_replace": 1}
DEEPSEEK |= LATENT | ROUTED | {"moe_intermediate_size": 12}
SINKS = {"family": "gpt_oss", "q": 6, "num_local_experts": 5, "num_experts_per_tok": 2, "ffn": 12}
SINKS |= {"sliding_window": 4}
DELTA = {"family": "qwen3_next", "dim": 8, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 3}
DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "num_experts_per_tok": 2}
DELTA |= {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 10}
DATA = batches(steps=4)


def checked_once(verdict, work, job, *arguments, **options):
    """Spares each rank the check that the test has made."""
    with patch.object(convert, "self_check", lambda *_, **__: verdict):
        return work(job, *arguments, **options)


@pytest.mark.parametrize(
    ("shape", "tp", "modes"),
    [
        (DEEPSEEK, "2/2,3", {"sequence_parallel": True, "recompute": True}),
        pytest.param(SINKS, "4,3", {"sequence_parallel": True}, marks=slow),
        pytest.param(DELTA, "4,1", {"recompute": True}, marks=slow),
    ],
    ids=["latent", "sinks", "delta"],
)
def test_it_equals_one_process_through_a_death(ranks_on_each_device, shape, tp, modes):
    is_split = modes.get("sequence_parallel", False)
    verdict = self_check(tiny_model(**shape), sequence_parallel=is_split, stages="/" in tp)
    assert not verdict.whole
    work, faults = partial(checked_once, verdict, train), [Fault(1, 3, "commit")]
    outcomes = ranks_on_each_device(tp, work, DATA, faults, shape=shape, modes=modes)
    assert_as_if_nothing_happened(outcomes, DATA, shape)


def test_the_generic_recipe_shards_a_llama_as_its_own_does():
    job = ntp_ext.init(device="cpu")
    own, generic = (
        ntp_ext.parallelize(tiny_model("qwen3"), job, recipe=each)
        for each in (llama_recipe, generic_recipe)
    )
    shards = [ntp_ext.layers.sharded.shards_of(each, job) for each in (own, generic)]
    assert {s.name: s.spec for s in shards[0]} == {s.name: s.spec for s in shards[1]}


def load_train_and_export(job, folder):
    model = ntp_ext.from_pretrained(folder / "start", job)
    saves = Checkpoints(folder / "saved", every=2)
    trainer = ntp_ext.Trainer(
        model, make_optimizer("sgd", model), job, max_grad_norm=0.5, checkpoints=saves
    )
    list(trainer.run(DATA[:2]))
    model.save_pretrained(folder / "out")
    return whole_modules(model)


def test_a_vision_model_trains_its_text_and_exports_all_under_the_published_keys(ranks, tmp_path):
    text = tiny_model(**DELTA).config.to_dict() | {"model_type": "qwen3_5_moe_text"}
    text["rope_parameters"] |= {"mrope_section": [1, 0, 0]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    plain = AutoModelForImageTextToText.from_config(config, **EAGER)
    plain.save_pretrained(tmp_path / "start")
    start = {name: each.clone() for name, each in plain.state_dict().items()}
    work = partial(checked_once, self_check(plain), load_train_and_export)
    assert "model.visual is whole on every rank" in "".join(ranks("2,1", work, tmp_path)[0])
    train_whole(plain, DATA[:2])
    export_model(Checkpoint(tmp_path / "saved/step-00000002"), tmp_path / "exported")
    for out in tmp_path / "out", tmp_path / "exported":
        saved, source = (
            load_file(each / "model.safetensors") for each in (out, tmp_path / "start")
        )
        assert saved.keys() == source.keys()
        assert_same_update(type(plain).from_pretrained(out).state_dict(), plain.state_dict(), start)


def forgets_to_sum_a_norm(model, job, ffn_block):
    recipe = llama_recipe(model, job, ffn_block)
    recipe.sharded["model.layers.1.self_attn"].k_norm.tensor_specs = {}
    recipe.replicated.append("model.layers.1.self_attn.k_norm")
    return recipe


def sums_a_bias_twice(model, job, ffn_block):
    recipe = llama_recipe(model, job, ffn_block)
    mark_partial(recipe.sharded["model.layers.0.mlp"])
    return recipe


def doubles_the_scores(model, job, ffn_block):
    recipe = llama_recipe(model, job, ffn_block)
    recipe.sharded["model.layers.1.self_attn"].scale *= 2
    return recipe


@pytest.mark.parametrize(
    ("shape", "recipe", "message"),
    [
        ({"family": "qwen3"}, forgets_to_sum_a_norm, "gradient of model.layers.1.self_attn.k_norm"),
        ({"mlp_bias": True}, sums_a_bias_twice, "gradient of model.layers.0.mlp.down_proj.bias"),
        ({}, doubles_the_scores, "output of model.layers.1.self_attn differs"),
    ],
)
def test_a_planted_mistake_is_caught_and_named(shape, recipe, message):
    self_check(tiny_model(**shape), llama_recipe)
    with pytest.raises(ValueError, match=message):
        self_check(tiny_model(**shape), recipe)


def test_a_mistake_in_the_generic_recipe_is_a_refusal_that_changes_nothing():
    model, state = tiny_model("granite"), torch.get_rng_state()
    one_head = lambda kv, pairing, dim: kv.narrow(dim, 0, 1)  # noqa: E731
    real = attention.attend_paired
    wrong = lambda q, k, v, *rest: real(q, k, one_head(v, None, 1).expand_as(v), *rest)  # noqa: E731
    refusal = pytest.raises(ValueError, match=r"output of model\.layers\.1\.self_attn differs")
    with patch.object(attention, "attend_paired", wrong), refusal:
        ntp_ext.parallelize(model, ntp_ext.init(device="cpu"))
    assert not any(isinstance(each, RowParallelLinear) for each in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_what_cannot_be_split_runs_whole_and_plan_and_doctor_say_so(tmp_path):
    (model := tiny_model("bitnet")).config.save_pretrained(tmp_path)  # it has norms across shards
    assert self_check(model).whole.keys() == {"BitNetAttention", "BitNetMLP"}
    assert "model.layers is whole on every rank" in answer("plan", "--model", tmp_path)["whole"][0]
    status, report, _ = call("doctor", "--model", tmp_path)
    assert status == 0
    assert "cannot split  BitNetMLP" in report and "not with      --sequence-parallel" in report


def test_a_models_own_dropout_on_shards_leaves_its_module_whole():
    assert not self_check(tiny_model("starcoder2")).whole
    assert "Starcoder2MLP" in self_check(tiny_model("starcoder2", residual_dropout=0.1)).whole


def test_rows_are_packed_only_if_the_check_found_that_they_stay_apart():
    job, batch = ntp_ext.init(device="cpu"), DATA[0] | {"attention_mask": torch.ones(7, 9).long()}
    model = ntp_ext.parallelize(tiny_model(**DEEPSEEK), job)
    result = ntp_ext.Trainer(model, make_optimizer("sgd", model), job).step(ntp_ext.pack(batch))
    expected = train_whole(tiny_model(**DEEPSEEK), [batch])
    assert [result.loss, result.grad_norm] == pytest.approx(expected, rel=1e-4)
    model = ntp_ext.parallelize(tiny_model(**DELTA), job)  # whose state runs on through the rows
    own = {"loss_fn": lambda model, rows: model(**rows).loss, "count_fn": len}
    with pytest.raises(ValueError, match="cannot be packed"):
        ntp_ext.Trainer(model, make_optimizer("sgd", model), job, **own).step(ntp_ext.pack(batch))


def count_calls(block, *_):
    block.calls += 1


def test_models_that_could_not_be_right_are_refused():
    sees_ahead = AutoConfig.for_model("bert", hidden_size=8, num_attention_heads=2)
    with pytest.raises(ValueError, match="see later ones"):
        self_check(meta_model(sees_ahead))
    changed = tiny_model("granite")
    changed.model.layers[0].mlp.up_proj = torch.nn.Sequential(torch.nn.Linear(16, 19))
    with pytest.raises(ValueError, match="does not give all its modules"):
        self_check(changed)

    class Counting(type(changed)):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].register_buffer("calls", torch.zeros(()))
            self.model.layers[0].register_forward_hook(count_calls)

    with pytest.raises(ValueError, match=r"changes its buffer model\.layers\.0\.calls"):
        self_check(Counting(changed.config))


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"])
def test_the_twin_of_a_huge_model_is_small_and_has_each_kind_of_layer(family):
    huge = meta_model(AutoConfig.for_model(family))
    twin = twin_of(huge)
    assert twin.num_parameters() < 2e6 < 2e9 < huge.num_parameters()
    assert {*map(type, twin.modules())} == {*map(type, huge.modules())}


REMOTE = """
from pathlib import Path
from transformers import GraniteConfig, GraniteForCausalLM

Path({mark!r}).touch()

class OwnConfig(GraniteConfig):
    model_type = "own"

class OwnForCausalLM(GraniteForCausalLM):
    config_class = OwnConfig
"""


def loss_of_remote(job, folder):
    with patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules")):
        with pytest.raises(ValueError, match="runs only with trust_remote_code"):
            ntp_ext.from_pretrained(folder / "model", job)
        assert not (folder / "ran").exists()
        model = ntp_ext.from_pretrained(folder / "model", job, trust_remote_code=True)
    model.save_pretrained(folder / "out")
    return model(**DATA[0]).loss.item()


def test_remote_code_runs_only_when_it_is_trusted(ranks, tmp_path):
    (plain := tiny_model("granite")).save_pretrained(folder := tmp_path / "model")
    (folder / "own.py").write_text(REMOTE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    assert ranks("1", loss_of_remote, tmp_path) == [pytest.approx(plain(**DATA[0]).loss.item())]
    assert (tmp_path / "ran").exists() and (tmp_path / "out/own.py").exists()
