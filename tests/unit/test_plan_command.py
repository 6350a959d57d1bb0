"""`ntp-ext plan`, against what real ranks do."""

import pytest
import torch
from answers import answer, printed, refusal
from oracle import batches, tiny_model
from pytest import approx
from transformers import AutoConfig

import ntp_ext
from ntp_ext.cli.profiles import profile_of
from ntp_ext.layers.sharded import shards_of
from ntp_ext.plan import Layout, choose_grouping, fill_buckets, forecast, plan_sync
from ntp_ext.plan.batch import busiest_work

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_experts": 5}
FAMILIES = {
    "llama": {"q": 6, "hidden": 24, "tie_word_embeddings": True},
    "gpt2": {},
    "phi3": {"q": 6, "hidden": 24},
    "olmo2": {"q": 6, "hidden": 24},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 11},
}
LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
}


@pytest.fixture
def llama(tmp_path):
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder := tmp_path / "[red]$a_^$")
    return folder


def one_step(job, shape):
    model = ntp_ext.parallelize(tiny_model(**shape), job)
    optimizer = torch.optim.AdamW(model.parameters())
    result = ntp_ext.Trainer(model, optimizer, job).step(batches(samples=23)[0])
    state = [
        tensor for each in optimizer.state.values() for tensor in each.values() if tensor.dim()
    ]
    state += [tensor for each in model.parameters() for tensor in (each, each)]  # and its gradient
    rows = {name: spec.rows(job.degree, job.shard) for name, _, spec in shards_of(model, job)}
    return sum(tensor.nbytes for tensor in state), list(result.samples), rows


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_is_what_real_ranks_hold_and_take(ranks, family, tmp_path):
    shape = {"family": family} | FAMILIES[family]
    (model := tiny_model(**shape)).config.save_pretrained(tmp_path)
    plan = answer("plan", "--model", tmp_path, "--tp", "3,2", "--global-batch", 23, "--layer", 1)
    assert plan["model"]["parameters"] == model.num_parameters()
    shards = [shard for degree in plan["degrees"] for shard in degree["shards"]]
    for shard, (state, samples, rows) in zip(shards, ranks("3,2", one_step, shape), strict=True):
        assert shard["state_bytes"] == state
        assert plan["batch"]["fixed"]["samples"] == samples
        of_layer = [own for name, own in rows.items() if ".1." in name or "embed" in name]
        of_layer += [rows.get("transformer.wte.weight", [])]
        for name, (start, stop) in shard["holds"].items():
            unit = 4 if name.endswith("heads") else 1
            # A fused weight's later parts are offset by the earlier ones.
            offset = 0 if name != "kv_heads" else {"gpt2": 16, "phi3": 24}.get(family, 0)
            span = range(offset + start * unit, offset + stop * unit)
            assert any(span in own for own in of_layer), name


@pytest.mark.parametrize("degrees", [[4, 4, 3], [4] * 20 + [3, 3, 2], [4] * 70 + [3] * 3 + [2]])
def test_traffic_is_that_of_the_busiest_of_all_ranks_with_real_buckets(degrees):
    sizes = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 1100}
    model = profile_of("small", AutoConfig.for_model("llama", **LLAMA_8B | sizes))
    layout, specs = Layout.of(degrees), model.tensors
    buckets = fill_buckets(specs, reversed(range(len(specs))), 4, 1 << 24)
    grouping = choose_grouping(layout)
    plans = (plan_sync(specs, buckets, grouping, r, 1 << 22) for r in range(layout.world_size))
    traffic = forecast.traffic(model, layout)
    assert traffic.ours == approx(max(plan.network_numel for plan in plans), rel=1e-3)
    assert traffic.floor <= traffic.ours < traffic.paper


def test_the_figures_of_an_8b_model(llama):
    plan = answer("plan", "--model", llama / "config.json", "--tp", "8,8,8,7")
    assert plan["model"]["parameters"] == 8_030_261_248
    full, small = plan["degrees"]
    # For a layer's queries, KV heads and FFN blocks, and then the vocabulary's blocks.
    work = [
        32 * (2 * 128 * q + 2 * 128 * kv + 3 * 64 * ffn) + 64 * vocabulary
        for q, kv, ffn, vocabulary in [(4, 1, 28, 251), (5, 2, 32, 287)]
    ]
    assert (full["lag"], small["lag"]) == approx((1, work[1] / work[0]))
    assert small["power"] ** 0.6 == approx(small["lag"])
    sent = plan["sync_bytes"]
    assert sent["healthy"] == approx(4 * 8_030_261_248 / 8 * 1.5, rel=1e-3)
    assert (sent["floor"] / sent["healthy"], sent["paper"] / sent["healthy"]) == approx(
        (32 / 31, 8 / 7), rel=5e-3
    )
    assert plan["batch"]["drop-elastic"] == {"samples": [8, 8, 8, 0], "throughput": 0.75}
    longer = answer("plan", "--model", llama, "--tp", "8,7", "--seq-len", 1 << 20)
    assert longer["degrees"][1]["lag"] == approx(5 / 4, abs=0.005)


@pytest.mark.parametrize("degree", [1, 3, 7, 11, 40])
def test_work_is_what_the_trainer_plans_with(degree):
    sizes = {"num_hidden_layers": 5, "intermediate_size": 8200}  # the last block is short
    model = profile_of("odd", AutoConfig.for_model("llama", **LLAMA_8B | sizes))
    assert model.work(degree) == busiest_work(model.matrices, degree)


def test_the_lowest_degree_fits_and_the_next_does_not(llama):
    plan = answer("plan", "--model", llama, "--tp", "5,4", "--gpu-memory", 40, "--reserve", 14)
    five, four = (max(s["state_bytes"] for s in each["shards"]) for each in plan["degrees"])
    assert five <= 26 << 30 < four
    assert plan["lowest_degree"] == 5
    assert "No degree up to 576 fits" in printed("plan", "--tp", "2", "--gpu-memory", 1)


def test_a_name_stays_text_in_the_table_and_the_picture(llama, tmp_path):
    text = printed("plan", "--model", llama, "--plot", tmp_path / "plan.svg")
    assert str(llama) in text
    assert str(llama) in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 8,0", "malformed layout"),
        ("--tp 300,299", "the limit is 512"),
        pytest.param("--tp 8" + ",8" * 20000, "the limit is 16,384", id="long"),
        ("--global-batch 0", "--global-batch must be"),
        ("--reserve 90", "--reserve must be from 0 to 80"),
        ("--layer 100", "--layer must be from 0 to 99"),
        ("--optimizer lion", "adamw or sgd"),
        ("--model ./nowhere", "does not exist"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in refusal("plan", *flags.split())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"model_type": "t5"}', "has no causal language model"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "1 to 1,024"),
        ('{"model_type": "llama", "num_key_value_heads": 5}', "multiple of KV heads"),
        ('{"model_type": "lla', "cannot load the config"),
    ],
)
def test_bad_configs_are_refused(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(config)
    assert cause in refusal("plan", "--model", tmp_path)


def test_a_sharded_optimizer_counts_at_its_own_size():
    def state(*flags):
        return answer("plan", "--tp", "8x16", *flags)["replicas"][0]["stages"][0]["state_bytes"]

    two = "--optimizer-copies", 2
    sizes = state(*two), state(*two, "--weight-dtype", "bf16")
    assert [16 * size / state() for size in sizes] == approx([9, 7.5])
    assert "bf16 needs --optimizer-copies" in refusal("plan", "--weight-dtype", "bf16")
    whole, sharded = (answer("simulate", "--failed-fraction", 0, *flags) for flags in ((), two))
    assert sharded["state_bytes"] < 0.51 * whole["state_bytes"]
