"""Megatron Core's GPT model on our layers. The oracle is its stock model on one rank."""

import copy
import dataclasses
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from multiprocessing import forkserver, util
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

if torch.cuda.is_available():  # a machine that is lent for its GPU may lack it
    pytest.importorskip("megatron.core")

import megatron_gpt
from command import wait_until
from faults import Fault, Script
from forked import _fork_helper
from megatron.core.activations import squared_relu
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron_gpt import count_targets
from megatron_on_cpu import one_stock_rank, shims, stock_model
from oracle import assert_copies_identical, assert_same_update, held_by, make_optimizer
from torch.testing import assert_close

import ntp_ext
from ntp_ext.integrations import megatron
from ntp_ext.integrations.megatron import NonuniformGPTModel, options

pytestmark = pytest.mark.filterwarnings("ignore:If you are using transformer_engine")

VOCABULARY, LENGTH, SAMPLES = 23, 7, 5
SIZES = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 19, "num_attention_heads": 4}
EXACT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
ROPE = {"position_embedding_type": "rope"}
TIED = {"share_embeddings_and_output_weights": True}
SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu}
LLAMA = SWIGLU | {
    "num_attention_heads": 6,
    "num_query_groups": 2,
    "kv_channels": 8,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class Case(NamedTuple):
    """`attributes` are set on a finished config, and `ours` on none that the stock model gets."""

    fields: dict
    arguments: dict = {}  # noqa: RUF012
    ours: dict = {}  # noqa: RUF012
    attributes: dict = {}  # noqa: RUF012
    masked: bool = False

    def config(self, **more):
        config = TransformerConfig(**SIZES | EXACT | self.fields)
        vars(config).update(self.attributes | more)
        return config

    def stock(self):
        torch.manual_seed(0)
        return stock_model(self.config(), VOCABULARY, LENGTH, **self.arguments)

    def model(self, job, **more):
        torch.manual_seed(0)
        config = self.config(**self.ours)
        return NonuniformGPTModel(config, job, VOCABULARY, LENGTH, **self.arguments, **more)


GPT = Case(LLAMA, ROPE)
CASES = {
    "gpt-2": Case({}, TIED),
    "llama": GPT,
    "a rank with no head": Case(
        {
            "num_attention_heads": 2,
            "num_query_groups": 1,
            "qk_layernorm": True,
            "ffn_hidden_size": 2,
        },
        ROPE | {"parallel_output": False},
        {"sequence_parallel": True, "tensor_model_parallel_size": 3},
    ),
    "qwen": Case(
        LLAMA | {"add_qkv_bias": True, "qk_layernorm": True, "layernorm_epsilon": 0.01},
        ROPE | TIED | {"rotary_base": 50, "rope_scaling": True, "rope_scaling_factor": 4.0},
        RECOMPUTE,
        masked=True,
    ),
    "part of a head turns": Case(
        {"kv_channels": 12, "rotary_interleaved": True, "no_rope_freq": 2, "softmax_scale": 0.7}
        | {"activation_func": squared_relu, "qk_l2_norm": True, "fp32_residual_connection": True},
        ROPE | {"rotary_percent": 0.5, "seq_len_interpolation_factor": 2.0},
        RECOMPUTE | {"recompute_method": "block", "sequence_parallel": True},
    ),
    "windows and yarn": Case(
        LLAMA
        | {"window_size": (2, 0), "window_attn_skip_freq": 2, "add_bias_linear": True}
        | {"activation_func_clamp_value": 0.3, "glu_linear_offset": 1.0},
        {"position_embedding_type": "yarn"},
        attributes={
            "yarn_rotary_scaling_factor": 4.0,
            "yarn_original_max_position_embeddings": 64,
            "yarn_beta_fast": 8.0,
            "yarn_beta_slow": 1.0,
            "yarn_mscale": 1.0,
            "yarn_mscale_all_dim": 0.0,
            "yarn_correction_range_round_to_int": False,
        },
    ),
    "fusions": Case(
        {"bias_activation_fusion": True, "bias_dropout_fusion": True, "init_method_std": 0.3}
        | {"apply_query_key_layer_scaling": True, "embedding_init_method_std": 0.5},
        {"position_embedding_type": "none"},
        # Megatron's fused loss rounds its gradient to bf16, so it cannot be the oracle.
        {"cross_entropy_loss_fusion": True, "recompute_granularity": "selective"},
    ),
    "own initial weights": Case(
        {"gated_linear_unit": True, "bias_activation_fusion": True}
        | {"init_method": torch.nn.init.xavier_uniform_}
        | {"output_layer_init_method": torch.nn.init.orthogonal_}
        | {"embedding_init_method": torch.nn.init.uniform_}
    ),
}


def batches(steps, masked=False):
    """Samples have different numbers of targets. A mask keeps two documents in each apart."""
    generator, made = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        text = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1), generator=generator)
        is_late = torch.arange(LENGTH) >= torch.randint(LENGTH, (SAMPLES, 1), generator=generator)
        batch = {"tokens": text[:, :-1], "labels": text[:, 1:], "loss_mask": is_late.float()}
        batch["position_ids"] = (torch.arange(LENGTH) + text[:, :1]) % LENGTH
        visible = (is_late[:, None, :, None] == is_late[:, None, None, :]).tril()
        made.append(batch | ({"attention_mask": ~visible} if masked else {}))
    return made


def call(model, batch, **more):
    return model(batch["tokens"], batch["position_ids"], batch.get("attention_mask"), **more)


def summed_loss(model, batch):
    return (call(model, batch, labels=batch["labels"]) * batch["loss_mask"]).sum()


def weights_of(stock):
    return {name: each.clone() for name, each in stock.state_dict().items() if each is not None}


def assert_identical(got, expected):
    assert_close(got, expected, rtol=0, atol=0)


class Run(NamedTuple):
    seeded: dict
    start: dict
    logits: torch.Tensor
    figures: list
    end: dict


def run_stock(case, steps, optimizer="sgd"):
    with one_stock_rank():
        model, data, figures = case.stock(), batches(steps, case.masked), []
        seeded, optimizer = weights_of(model), make_optimizer(optimizer, model)
        for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        start, logits = weights_of(model), call(model, data[0]).detach()
        model.output_layer.gather_output = False  # its loss has no gradient for gathered logits
        for batch in data:
            (loss := summed_loss(model, batch) / count_targets(batch)).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            figures.append((loss.item(), norm.item()))
        return Run(seeded, start, logits, figures, weights_of(model))


def trainer_for(model, job, optimizer="sgd", **more):
    objective = {"loss_fn": summed_loss, "count_fn": count_targets, "max_grad_norm": 0.5}
    return ntp_ext.Trainer(model, make_optimizer(optimizer, model), job, **objective, **more)


def _serve_forks():
    """Make this process, which has imported Megatron, the one that ranks are forked from."""
    forkserver._forkserver.__init__()
    with patch.object(util, "spawnv_passfds", _fork_helper):
        forkserver.ensure_running()


def _shimmed(job, work, *arguments, **more):
    with shims(job.device):
        return work(job, *arguments, **more)


@pytest.fixture(scope="module")
def launch(preloaded):
    """Runs `work` on `ranks`, which then need not take seconds each to import Megatron."""
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, _serve_forks) as pool:

        def run(ranks, tp, work, *arguments, **more):
            action = partial(ranks, tp, _shimmed, work, *arguments, **more)
            # Importing it may touch CUDA, which a process must not do before it forks.
            return action() if torch.cuda.is_available() else pool.submit(action).result()

        yield run


@pytest.fixture
def job():
    with ntp_ext.init(device="cpu") as job, shims(job.device):
        yield job


def run_cases(job, starts):
    runs = {}
    for name, start in starts.items():
        model, data = CASES[name].model(job), batches(2, CASES[name].masked)
        seeded = model.stock_state_dict()
        model.load_stock_state_dict(start)
        start = model.stock_state_dict()
        first = {key: value.to(job.device) for key, value in data[0].items()}
        logits = call(model, first, runtime_gather_output=True).detach()
        own = model.vocabulary.spans(job.degree)[job.shard]
        expected = logits[..., own.start : own.stop] if model.parallel_output else logits
        assert_identical(call(model, first), expected)
        figures = [(each.loss, each.grad_norm) for each in trainer_for(model, job).run(data)]
        runs[name] = Run(seeded, start, logits.cpu(), figures, model.stock_state_dict())
    return runs


def test_every_kind_of_model_equals_the_stock_one(launch, ranks_on_each_device):
    expected = {name: run_stock(case, 2) for name, case in CASES.items()}
    starts = {name: run.start for name, run in expected.items()}
    for runs in launch(ranks_on_each_device, "3", run_cases, starts):
        for name, stock in expected.items():
            print(name)  # the last one is that which failed
            assert_identical(runs[name][:2], stock[:2])
            assert_close(runs[name].logits, stock.logits, rtol=0, atol=1e-5)
            assert_close(runs[name].figures, stock.figures, rtol=1e-5, atol=0)
            assert_same_update(runs[name].end, stock.end, stock.start)


def train(job, case, start, steps, faults=(), joins_at=None, **more):
    model, log = case.model(job), job.member.log
    model.load_stock_state_dict(start)
    script, changes = Script(job, faults), []
    for layer in model.decoder.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: script.reach("forward"))
    model.decoder.layers[0].mlp.linear_fc1.weight.register_hook(lambda _: script.reach("backward"))
    trainer = trainer_for(model, job, "adamw", on_change=changes.append, **more)
    script.elastic = trainer._elastic
    if job.worker >= log.launched:
        wait_until(lambda: log.store.wait_for("steps") >= joins_at, 60, "the job is stuck")

    def source(first):
        for index, batch in list(enumerate(batches(steps)))[first:]:
            if index == joins_at:
                wait_until(lambda: log.launched in job.member._news.known, 60, "nobody joined")
            yield batch

    figures = {each.step: (each.loss, each.grad_norm) for each in trainer.run(source)}
    copies = figures[steps], ntp_ext.full_state_dict(model, job), held_by(model, job)
    return [str(each.layout) for each in changes], figures, model.stock_state_dict(), copies


def assert_equals_stock(outcomes, stock):
    assert outcomes.status == 0
    for _, figures, weights, _ in outcomes:
        expected = {step: stock.figures[step - 1] for step in figures}
        assert_close(figures, expected, rtol=1e-5, atol=0)
        assert_same_update(weights, stock.end, stock.start)
    assert_copies_identical([copies for *_, copies in outcomes])


def test_gpt_at_3_2_through_a_kill_equals_the_stock_model(launch, ranks_on_each_backend):
    stock = run_stock(GPT, 4, "adamw")
    kill = Fault(1, 3, "backward")
    outcomes = launch(ranks_on_each_backend, "3,2", train, GPT, stock.start, 4, [kill])
    assert outcomes.workers == [0, 2, 3, 4]
    for layouts, figures, *_ in outcomes:
        assert (layouts, list(figures)) == (["2,2"], [1, 2, 3, 4])
    assert_equals_stock(outcomes, stock)


@pytest.mark.slow
def test_a_kill_a_join_and_a_resume_at_another_layout(launch, ranks, tmp_path):
    case = CASES["gpt-2"]
    more = {"checkpoints": ntp_ext.Checkpoints(tmp_path, every=4), "optimizer_copies": 2}
    stock = run_stock(case, 4, "adamw")
    outcomes = launch(
        ranks, "2,1", train, case, stock.start, 4, [Fault(0, 2)], 2, joiners=1, **more
    )
    assert outcomes[0][0] == ["1,1", "2,1"]
    assert_equals_stock(outcomes, stock)
    outcomes = launch(ranks, "3", train, case, stock.start, 6, checkpoints=more["checkpoints"])
    assert list(outcomes[0][1]) == [5, 6]
    assert_equals_stock(outcomes, run_stock(case, 6, "adamw"))


@pytest.mark.slow
def test_stages_through_the_loss_of_one(launch, ranks):
    ours = RECOMPUTE | {"sequence_parallel": True, "pipeline_model_parallel_size": 2}
    case = Case(LLAMA | {"num_layers": 3}, TIED, ours)
    stock = run_stock(case, 3, "adamw")
    outcomes = launch(ranks, "2/1,1/1", train, case, stock.start, 3, [Fault(4, 2)])
    assert outcomes[0][0] == ["2/1,1"]
    assert_equals_stock(outcomes, stock)


def test_dropout_does_not_depend_on_the_layout(launch, ranks, job):
    case = Case(LLAMA | {"hidden_dropout": 0.2}, ROPE, RECOMPUTE | {"sequence_parallel": True})
    stock = run_stock(GPT, 2, "adamw")
    _, figures, weights, _ = train(job, case._replace(ours={}), stock.start, 2)
    assert figures[1] != pytest.approx(stock.figures[0], rel=1e-3)
    alone = stock._replace(figures=list(figures.values()), end=weights)
    assert_equals_stock(launch(ranks, "2/1,1/1", train, case, stock.start, 2), alone)


@pytest.mark.parametrize(("name", "count"), [("hidden_dropout", 5), ("attention_dropout", 2)])
def test_dropout_is_where_megatron_has_it_and_only_in_training(job, name, count):
    model, (batch,) = Case(LLAMA | {name: 0.25}, ROPE).model(job), batches(1)
    masks = sys.modules["ntp_ext.layers.dropout"]
    with patch.object(masks, "dropout_mask", wraps=masks.dropout_mask) as draws:
        call(model, batch)
        assert_identical(call(model.eval(), batch), call(GPT.model(job), batch))
    assert [each.args[2] for each in draws.call_args_list] == [0.25] * count


BF16 = Case(LLAMA | {"bf16": True, "params_dtype": torch.bfloat16, "qk_layernorm": True}, ROPE)


def test_bf16_weights_go_both_ways_exactly_and_it_computes_in_bf16(job):
    (batch,) = batches(1)
    with one_stock_rank():
        stock = BF16.stock().bfloat16()  # as Megatron's Float16Module does
        weights, logits = weights_of(stock), call(stock, batch)
    model = BF16.model(job)
    assert_identical(model.stock_state_dict(), weights)
    model.load_stock_state_dict(weights)
    assert_identical(model.stock_state_dict(), weights)
    assert_close(call(model, batch), logits, rtol=0, atol=2**-6 * logits.abs().max().item())
    autocast = Case(LLAMA | {"enable_autocast": True, "autocast_dtype": torch.bfloat16}, ROPE)
    assert call(autocast.model(job), batch).dtype == torch.bfloat16


@pytest.mark.slow
def test_bf16_weights_with_a_sharded_optimizer_through_a_kill(launch, ranks_on_each_device):
    stock = run_stock(Case(LLAMA | {"qk_layernorm": True}, ROPE), 3, "adamw")
    case = BF16._replace(ours={"fp32_residual_connection": True})
    more = {"optimizer_copies": 2} | dict.fromkeys(
        ("compute_dtype", "weight_dtype"), torch.bfloat16
    )
    outcomes = launch(
        ranks_on_each_device, "2,1", train, case, stock.start, 3, [Fault(1, 2)], **more
    )
    for layouts, figures, *_ in outcomes:
        assert layouts == ["1,1"]
        assert_close(list(figures.values()), stock.figures, rtol=2**-6, atol=0)


@pytest.mark.slow
def test_each_layer_compiles_into_one_graph(job):
    case, (batch,) = CASES["windows and yarn"], batches(1)
    with patch.object(torch, "compile", partial(torch.compile, backend="eager")):
        model = case.model(job, compile=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("default"):
        assert_close(call(model, batch), call(case.model(job), batch))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2


@pytest.mark.parametrize("name", ["gpt-2", "qwen"])
def test_a_stock_model_loads_our_weights_strictly_and_never_in_our_order(job, name):
    model = CASES[name].model(job)
    for parameter in model.parameters():
        parameter.data.normal_()
    with one_stock_rank():
        stock = CASES[name].stock()
    stock.load_state_dict(weights := model.stock_state_dict(), strict=True)
    assert_identical(weights_of(stock), weights)
    model = CASES[name]._replace(ours={"perform_initialization": False}).model(job)
    assert not model.output_layer.weight.any()
    model.load_stock_state_dict(stock.state_dict())
    assert_identical(copy.deepcopy(model).stock_state_dict(), weights)
    with pytest.raises(RuntimeError, match="qkv_proj"):
        stock.load_state_dict(ntp_ext.full_state_dict(model, job))
    with pytest.raises(RuntimeError, match="linear_qkv"):
        ntp_ext.load_full_state_dict(model, job, weights)


def test_norms_can_have_transformer_engines_names(job):
    model, expected = CASES["gpt-2"].model(job), {}
    for parameter in model.parameters():
        parameter.data.normal_()
    for name, tensor in model.stock_state_dict().items():
        for pair in get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map.items():
            name = name.replace(*pair)
        expected[name] = tensor
    assert_identical(model.stock_state_dict(transformer_engine=True), expected)
    (other := CASES["gpt-2"].model(job)).load_stock_state_dict(expected)
    assert_identical(other.state_dict(), model.state_dict())


def test_a_centred_gain_is_one_less(job):
    case, (batch,) = Case({"qk_layernorm": True}), batches(1)
    stock = run_stock(case, 1)

    def centred(state):
        return {name: each - float("norm.weight" in name) for name, each in state.items()}

    model = case._replace(ours={"layernorm_zero_centered_gamma": True}).model(job)
    assert_identical(model.stock_state_dict(), centred(stock.seeded))
    model.load_stock_state_dict(centred(stock.start))
    assert_close(call(model, batch), stock.logits)


def test_weights_of_another_model_are_refused(job):
    model = CASES["gpt-2"].model(job)
    weights, qkv = model.stock_state_dict(), "decoder.layers.0.self_attention.linear_qkv.weight"
    for change, message in (
        ({qkv: weights[qkv].repeat(2, 1)}, r"has shape \(96, 16\)"),
        ({"output_layer.weight": torch.zeros(VOCABULARY, 16)}, "differs from the embedding"),
        ({"mtp.weight": torch.zeros(1)}, "Unexpected"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            model.load_stock_state_dict(weights | change)
    with pytest.raises(RuntimeError, match="Missing"):
        model.load_stock_state_dict({qkv: weights[qkv]})


def test_every_field_that_is_not_listed_is_refused_by_name(job):
    listed = {*options.HONOURED.split(), *options.SAME_RESULT.split()}
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    assert all(name in names or name.startswith("yarn_") for name in listed)
    for name in [*names - listed, "rotary_base"]:
        with pytest.raises(ValueError, match=rf"Megatron's {name}\b[^;]*$"):
            GPT._replace(ours={name: "other"}).model(job)
    with pytest.raises(ValueError, match="multi_latent_attention=True"):
        NonuniformGPTModel(MLATransformerConfig(**SIZES), job, VOCABULARY, LENGTH)


@pytest.mark.parametrize(
    ("name", "value", "fields"),
    [
        ("tensor_model_parallel_size", 2, {}),
        ("params_dtype", torch.float16, {}),
        ("activation_func", partial(torch.softmax, dim=-1), {}),
        ("activation_func", F.glu, {}),
        ("activation_func", torch.nn.PReLU(), {}),
        ("activation_func_clamp_value", 1.0, {"bias_activation_fusion": True}),
        ("window_size", (-1, 0), {}),
        ("recompute_modules", ["mlp"], {"recompute_granularity": "selective"}),
        ("recompute_num_layers", 2, RECOMPUTE),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(job, name, value, fields):
    with pytest.raises(ValueError, match=f"Megatron's {name}"):
        Case(fields, ours={name: value}).model(job)


def test_arguments_and_calls_that_cannot_be_honoured_are_refused(job):
    for name, value in {
        "pre_process": False,
        "post_process": False,
        "fp16_lm_cross_entropy": True,
        "position_embedding_type": "mrope",
        "mtp_block_spec": object(),
        "pg_collection": object(),
        "vp_stage": 0,
        "misspelt": 1,
    }.items():
        with pytest.raises(ValueError, match=f"Megatron's {name}"):
            Case({}, {name: value}).model(job)
    model, (batch,) = GPT.model(job, pre_process=True), batches(1, masked=True)
    for name in "inference_context", "inference_params", "packed_seq_params", "extra_block_kwargs":
        call(model, batch, **{name: None})
        with pytest.raises(ValueError, match=name):
            call(model, batch, **{name: object()})
    for mask in batch["attention_mask"].float(), batch["attention_mask"][:, 0, 0]:
        with pytest.raises(ValueError, match="attention_mask must be"):
            call(model, batch | {"attention_mask": mask})
    with pytest.raises(ValueError, match="window_size"):
        call(CASES["windows and yarn"].model(job), batch)
    for method in model.sharded_state_dict, model.state_dict_for_save_checkpoint:
        with pytest.raises(ValueError, match="stock_state_dict"):
            method()


@pytest.mark.parametrize("version", ["0.15.3", "0.17.0", metadata.PackageNotFoundError()], ids=repr)
def test_another_version_is_refused(version):
    found = version if isinstance(version, str) else "none"
    refusal = pytest.raises(ImportError, match=f"found {found}: pip install")
    with patch.object(metadata, "version", side_effect=[version]), refusal:
        runpy.run_path(megatron.__file__)


def test_the_example_learns_and_writes_a_stock_model(tmp_path, monkeypatch, device):
    monkeypatch.setattr(sys, "argv", ["megatron_gpt.py", "1", str(tmp_path), "40"])
    with patch.object(ntp_ext, "init", partial(ntp_ext.init, device=device.type)):  # and no shim
        runpy.run_path(megatron_gpt.__file__, run_name="__main__")
    with one_stock_rank():
        sizes = megatron_gpt.VOCABULARY, megatron_gpt.LENGTH
        positions = ROPE if device.type == "cuda" else {}
        stock = stock_model(copy.copy(megatron_gpt.CONFIG), *sizes, **positions).eval()
        stock.load_state_dict(torch.load(tmp_path / "model.pt"))
        batch = megatron_gpt.batch_at(1000)
        assert torch.equal(call(stock, batch).argmax(-1), batch["labels"])
