"""`ntp-ext plan` on stages and memory, against what real ranks do."""

from collections import Counter
from functools import partial

import pytest
import torch
from answers import answer, printed, refusal
from oracle import batches, tiny_model
from pytest import approx
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoConfig

import ntp_ext
from ntp_ext.cli.profiles import profile_of
from ntp_ext.plan import Layout, forecast
from ntp_ext.plan.memory import _peak
from ntp_ext.plan.schedule import most_in_flight
from ntp_ext.plan.sync import holders_of, plan_staged_sync

LENGTH, SAMPLES = 48, 10
SIZES = {"q": 8, "kv": 2, "dim": 8, "hidden": 64, "ffn": 176, "vocab": 520, "layers": 5}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48, "num_experts": 6}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"n_positions": LENGTH, "resid_pdrop": 0.1},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 6},
    "mistral": {"sliding_window": 16},
    "qwen3": {},
    "gemma2": {},
    "phi3": {},
    "olmo2": {},
}
MODES = [
    {"dtype": dtype, "sequence_parallel": is_split, "recompute": False}
    for dtype in ("fp32", "bf16")
    for is_split in (False, True)
]
LLAMAS = {  # layers, hidden size, heads, FFN
    "70B": (80, 8192, 64, 28672),
    "405B": (126, 16384, 128, 53248),
}


def llama(name):
    keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    sizes = dict(zip(keys, LLAMAS[name], strict=True))
    return AutoConfig.for_model("llama", num_key_value_heads=8, vocab_size=128256, **sizes)


class Meter:
    """Follows the bytes of the storages that autograd holds, apart from the parameters'."""

    def __init__(self, model):
        self.modules, self.uses, self.now, self.peak = list(model.modules()), Counter(), 0, 0

    def count(self, storage, change):
        self.uses[key := storage.data_ptr()] += change
        self.now += change * storage.nbytes() * (self.uses[key] == (change > 0))
        self.peak = max(self.peak, self.now)

    def pack(self, tensor):
        storage = tensor.untyped_storage()
        # Walking the model for each saved tensor would double the time of a forward pass.
        own = (each for module in self.modules for each in module._parameters.values())
        weights = (each.untyped_storage().data_ptr() for each in own if each is not None)
        if storage.data_ptr() in weights:
            return Held(tensor, lambda: None)
        self.count(storage, 1)
        return Held(tensor, partial(self.count, storage, -1))


class Held:
    def __init__(self, tensor, release):
        self.tensor, self.release = tensor.detach(), release

    def __del__(self):
        self.release()


def step(job, shape, dtype, **options):
    model = ntp_ext.parallelize(tiny_model(**shape), job, **options)
    optimizer = torch.optim.SGD(model.parameters())
    compute_dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    trainer = ntp_ext.Trainer(model, optimizer, job, compute_dtype=compute_dtype)
    meter = Meter(model)
    with saved_tensors_hooks(meter.pack, lambda held: held.tensor):
        result = trainer.step(batches(SIZES["vocab"], 1, SAMPLES, LENGTH)[0])
    state = sum(each.numel() for each in model.parameters()) * 16
    return meter.peak, state, list(job.cuts), list(result.samples)


def compare(ranks, folder, family, tp, interleave, mode):
    """The error of each stage's estimate. All else must be exact."""
    shape = {"family": family} | SIZES | FAMILIES[family]
    tiny_model(**shape).config.save_pretrained(folder)
    flags = [f"--{key.replace('_', '-')}" for key, value in mode.items() if value is True]
    flags += ["--tp", tp, "--interleave", interleave, "--dtype", mode["dtype"], "--model", folder]
    plan = answer("plan", *flags, "--global-batch", SAMPLES, "--seq-len", LENGTH)
    # Training plans its first shares by weights alone.
    shares = answer("plan", *flags, "--global-batch", SAMPLES)["batch"]["fixed"]["samples"]
    peaks, states, cuts, samples = zip(
        *ranks(tp, step, shape, interleave=interleave, **mode), strict=True
    )
    assert shares == samples[0] == plan["batch"]["fixed"]["samples"]
    layout, errors = Layout.of(tp), []
    if layout.has_stages:
        assert [tuple(map(tuple, chunks)) for chunks in plan["cuts"]] == cuts[0]
    stages = [stage for replica in plan["replicas"] for stage in replica["stages"]]
    for stage, own in zip(stages, map(layout.ranks, range(len(stages))), strict=True):
        assert stage["state_bytes"] == max(states[rank] for rank in own)
        errors.append(stage["activation_bytes"] / max(peaks[rank] for rank in own) - 1)
    print(family, tp, interleave, mode, *(f"{error:+.1%}" for error in errors))
    return errors


@pytest.mark.parametrize(
    ("family", "tp", "interleave", "mode"),
    [
        ("llama", "2/1", 1, MODES[3]),
        pytest.param("llama", "2/1,1", 1, MODES[2], marks=pytest.mark.slow),
        *(
            pytest.param(family, tp, interleave, mode, marks=pytest.mark.slow)
            for index, family in enumerate(FAMILIES)
            for (tp, interleave), mode in zip(
                [("3,1", 1), ("1/2/1", 1), ("2/2", 2)], (MODES * 4)[index:], strict=False
            )
        ),
        *(
            pytest.param(family, "2/2", 1, mode | {"recompute": True}, marks=pytest.mark.slow)
            for family, mode in zip(["llama", "gpt2", "qwen2_moe", "llama"], MODES, strict=True)
        ),
    ],
)
def test_cuts_state_shares_and_activations_are_those_of_real_ranks(
    ranks, tmp_path, family, tp, interleave, mode
):
    assert max(map(abs, compare(ranks, tmp_path, family, tp, interleave, mode))) < 0.15


@pytest.mark.parametrize("interleave", [1, 2, 3])
def test_a_stage_holds_as_many_passes_as_its_schedule_says(interleave):
    for stage, count in ((stage, count) for stage in range(4) for count in range(12)):
        sizes = [torch.ones(1).numpy()] * interleave
        assert _peak(sizes, stage, 4, count) == most_in_flight(stage, 4, count, interleave)


@pytest.mark.parametrize("tp", ["4/4,4/3", "4/4/4,3/4,2", "4/4x18,4/3x2,4"])
def test_traffic_is_that_of_the_busiest_of_all_ranks(tp):
    config = tiny_model(**SIZES | {"hidden": 256, "ffn": 1100}, tie_word_embeddings=True).config
    model, layout = profile_of("small", config), Layout.of(tp)
    specs, cuts = model.tensors, forecast.cuts(model, layout)
    holders = holders_of(specs, cuts)
    buckets = [[i for i, own in enumerate(holders) if own == each] for each in set(holders)]
    ranks = range(layout.world_size)
    plans = (plan_staged_sync(specs, buckets, layout, cuts, rank, 1 << 20) for rank in ranks)
    traffic = forecast.traffic(model, layout)
    assert traffic.ours == approx(max(plan.network_numel for plan in plans), rel=1e-3)
    assert traffic.floor <= traffic.ours


def test_the_bubble_counts_in_the_throughput():
    plan = answer("plan", "--tp", "8x3,4", "--pp", 4, "--micro-batch", 1, "--global-batch", 28)
    assert plan["batch"]["fixed"]["samples"] == [8, 8, 8, 4]
    assert [replica["bubble"] for replica in plan["replicas"]] == approx([3 / 11, 3 / 7])
    assert plan["batch"]["fixed"]["throughput"] == approx((7 + 3) / (2 * (4 + 3)))


@pytest.mark.parametrize("name", ["70B", pytest.param("405B", marks=pytest.mark.slow)])
def test_a_large_llama_does_not_fit_in_a_host_and_the_suggestions_do(name, tmp_path):
    llama(name).save_pretrained(tmp_path)
    job = "plan", "--model", tmp_path, "--seq-len", 8192, "--global-batch", 128
    assert "does not fit" in printed(*job, "--tp", "8x2")
    suggestions = answer(*job, "--tp", "8x2")["suggestions"]
    assert suggestions
    for each in suggestions:
        flags = each["flags"].split()
        assert "not fit" not in printed(*job, *flags)
        flags[3] = int(flags[3]) - 1
        assert not answer(*job, *flags)["fits"]


def test_activations_or_a_reserve_decide_where_the_state_alone_would_fit():
    job = "plan", "--tp", 32, "--pp", 8, "--domain-size", 32, "--seq-len", 16384
    assert not answer(*job)["fits"]
    assert answer(*job, "--recompute", "--sequence-parallel")["fits"]
    assert not answer(*job, "--recompute", "--sequence-parallel", "--reserve", 60)["fits"]


def test_a_group_larger_than_a_domain_is_flagged():
    job = "plan", "--tp", 16, "--gpu-memory", 2000
    assert "does not fit in a domain of 8" in printed(*job)
    assert "not fit" not in printed(*job, "--domain-size", 16)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pp 101", "100 layers, which is too few for 101 stages"),
        ("--tp 8/8 --interleave 51", "too few for 2 stages of 51 chunks"),
        ("--tp 8/8 --pp 3", "names its stages"),
        ("--interleave 0", "--interleave must be"),
        ("--micro-batch 0", "--micro-batch must be"),
        ("--domain-size 0", "--domain-size must be"),
        ("--dtype fp8", "fp32 or bf16"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in refusal("plan", *flags.split())
