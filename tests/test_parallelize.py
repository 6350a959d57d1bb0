"""What `parallelize` keeps of a transformers model, refuses, and exports."""

import pytest
import torch
from oracle import batches, tiny_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import ntp_ext
from ntp_ext import parallelize
from ntp_ext.comm import Refusal


def export(job, folder, shape, **options):
    parallelize(tiny_model(**shape), job).save_pretrained(folder, **options)


def assert_loads_as(folder, expected):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_an_export_has_no_padding(ranks, tmp_path, tied):
    shape = {"vocab": 13, "tie_word_embeddings": tied}
    ranks("2", export, tmp_path, shape)
    model = assert_loads_as(tmp_path, tiny_model(**shape))
    assert len(model.lm_head.weight) == 13
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_an_export_in_many_files_replaces_an_older_model(ranks, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    shape = {"family": "qwen3", "q": 6, "attention_bias": True}
    ranks("5,2", export, tmp_path, shape, max_file_bytes=4000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_loads_as(tmp_path, tiny_model(**shape))


def test_a_failed_export_raises_on_all_ranks(ranks, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="cannot save the model"):
        ranks("2,1", export, tmp_path / "file/model", {})


def ffn_blocks(job):
    model = parallelize(tiny_model(ffn=256, layers=6), job, ffn_block=64)
    return [len(layer.mlp.up_proj.weight) / 64 for layer in model.model.layers]


def test_ffn_blocks_even_out_over_layers(ranks):
    assert ranks("3", ffn_blocks) == [[2, 1, 1, 2, 1, 1], [1, 2, 1, 1, 2, 1], [1, 1, 2, 1, 1, 2]]


def loss_and_logits(job):
    output = parallelize(tiny_model(), job)(**batches()[0])
    return output.loss.item(), output.logits.detach()


def test_the_model_is_called_as_before_and_keeps_its_logits_split(ranks):
    losses, logits = zip(*ranks("3", loss_and_logits), strict=True)
    expected = tiny_model()(**batches()[0])
    assert losses == pytest.approx([expected.loss.item()] * 3)
    assert_close(torch.cat(logits, -1), expected.logits)


@pytest.fixture
def job():
    return ntp_ext.init(device="cpu")


def test_names_and_ties_stay_and_weights_become_fp32(job):
    plain = tiny_model("qwen3", tie_word_embeddings=True).bfloat16()
    names = [name for name, _ in plain.named_parameters()]
    model = parallelize(plain, job)
    assert [name for name, _ in model.named_parameters()] == names
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_generation_is_refused(job):
    with pytest.raises(ValueError, match="cannot generate"):
        parallelize(tiny_model(), job).generate(torch.tensor([[1]]))


def with_extra(path):
    model = tiny_model()
    model.get_submodule(path).extra = nn.Parameter(torch.ones(4))
    return model


def with_module(path, module):
    model = tiny_model()
    model.set_submodule(path, module)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "Linear is not a transformers model"),
        (
            lambda: AutoModelForCausalLM.from_config(
                AutoConfig.for_model("bloom", vocab_size=9, hidden_size=8, n_layer=1)
            ),
            "model family 'bloom'",
        ),
        (lambda: AutoModel.from_config(tiny_model().config), "not a causal language model"),
        (lambda: with_extra("model"), r"parameter model\.extra"),
        (lambda: with_extra("model.layers.1.self_attn"), r"layers\.1\.self_attn\.extra"),
        (lambda: tiny_model(hidden_act="prelu"), r"act_fn\.weight"),
        (lambda: with_module("lm_head", nn.Linear(16, 23)), r"lm_head\.bias"),
        (
            lambda: with_module("model.layers.0.mlp.up_proj", nn.Sequential()),
            "up_proj, a Sequential",
        ),
        (lambda: tiny_model().to("meta"), "meta device"),
        (lambda: parallelize(tiny_model(), ntp_ext.init(device="cpu")), "already parallelized"),
    ],
)
def test_what_has_no_known_sharding_is_refused_untouched(job, make, message):
    model = make()
    before = list(map(id, model.parameters()))
    with pytest.raises(ValueError, match=message):
        parallelize(model, job)
    assert list(map(id, model.parameters())) == before
