"""What `parallelize` keeps of a transformers model, refuses, and exports."""

import copy

import pytest
import torch
from oracle import batches, tiny_model, train_whole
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
    ranks("5,2", export, tmp_path, shape, max_shard_size="4KB", safe_serialization=True)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_loads_as(tmp_path, tiny_model(**shape))


def test_a_failed_export_raises_on_all_ranks(ranks, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="cannot save the model"):
        ranks("2,1", export, tmp_path / "file/model", {})


def export_from_rank_zero(job, folder):
    if job.rank == 0:
        export(job, folder, {})


def test_an_export_on_one_rank_says_that_all_must_call_it(ranks, tmp_path):
    with pytest.raises(Refusal, match="rank 0 has save_pretrained, rank 1 has close"):
        ranks("2", export_from_rank_zero, tmp_path)


def checkpointed_norm(job, reentrant):
    """With its embedding frozen, reentrant checkpointing depends on a hook there."""
    model = tiny_model()
    model.model.embed_tokens.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3)
    if job is None:
        return train_whole(model, batches(steps=1))[1]
    optimizer = torch.optim.SGD(parallelize(model, job).parameters())
    return ntp_ext.Trainer(model, optimizer, job).step(batches()[0]).grad_norm


@pytest.mark.parametrize("reentrant", [False, True])
def test_forward_hooks_and_checkpointing_carry_over(ranks, reentrant):
    expected = [checkpointed_norm(None, reentrant)] * 5
    assert ranks("3,2", checkpointed_norm, reentrant) == pytest.approx(expected, rel=1e-5)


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


def test_at_degree_one_state_dicts_are_the_plain_models(job):
    model, plain = parallelize(tiny_model(ffn=16), job), tiny_model(ffn=16)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    model.load_state_dict(plain.state_dict())
    assert_close(model(**batches()[0]).loss, plain(**batches()[0]).loss)


def test_a_deep_copy_is_a_model_of_its_own(job, tmp_path):
    model = parallelize(tiny_model(), job)
    trainer = ntp_ext.Trainer(model, torch.optim.SGD(model.parameters(), lr=1), job)
    reference = copy.deepcopy(model)
    trainer.step(batches()[0])
    reference.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, tiny_model())


def changed(path, change):
    model = tiny_model()
    change(model.get_submodule(path))
    return model


def with_extra(path):
    return changed(path, lambda module: setattr(module, "extra", nn.Parameter(torch.ones(4))))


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
                AutoConfig.for_model("bart", vocab_size=9, d_model=16, decoder_layers=1)
            ),
            "model family 'bart' fails the self-check",
        ),
        (lambda: AutoModel.from_config(tiny_model().config), "not a causal language model"),
        (lambda: with_extra("model"), r"parameter model\.extra"),
        (lambda: with_extra("model.layers.1.self_attn"), r"layers\.1\.self_attn\.extra"),
        (lambda: tiny_model(hidden_act="prelu"), r"act_fn\.weight"),
        (
            lambda: with_module("model.layers.0.mlp.up_proj", nn.Sequential()),
            "up_proj, a Sequential",
        ),
        (
            lambda: changed("lm_head", lambda m: m.register_forward_hook(print)),
            "lm_head has a hook",
        ),
        (lambda: changed("lm_head", lambda m: m.weight.register_hook(print)), "weight has a hook"),
        (lambda: changed("model.layers.0.mlp", lambda m: setattr(m, "forward", abs)), "forward is"),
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
