"""Models that are built on the meta device, and never whole on any rank."""

import json
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
from oracle import batches, tiny_model
from safetensors.torch import load_file, save_file
from test_experts import MIXTRAL
from test_families import FAMILIES
from test_hub import settings_of
from test_parallelize import assert_loads_as
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.cli.profiles import read_profile
from ntp_ext.cli.training import source
from ntp_ext.models import export, weights, writer

KNOWN = [family for family in FAMILIES if family != "gpt_neox"]


def load_and_save(job, source, target):
    """Also counts the whole tensors that are alive whenever another is made."""
    alive, most = weakref.WeakSet(), 0

    def watch(original):
        def watched(*arguments):
            nonlocal most
            most = max(most, len(alive))
            alive.add(tensor := original(*arguments))
            return tensor

        return watched

    with (
        patch.object(weights.SavedWeights, "read", watch(weights.SavedWeights.read)),
        patch.object(export, "joined", watch(export.joined)),
        patch.object(writer, "PIECE_BYTES", 100),
    ):
        model = ntp_ext.from_pretrained(source, job)
        model.save_pretrained(target, max_shard_size="20KB")
    return model(**batches()[0]).loss.item(), most


@pytest.mark.parametrize("family", KNOWN)
def test_sharded_bf16_files_go_in_and_out_a_tensor_at_a_time(ranks, tmp_path, family):
    plain = tiny_model(family, **FAMILIES[family])
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    plain.generation_config.max_new_tokens = 77
    plain.save_pretrained(tmp_path / "in", max_shard_size="2KB")
    outcomes = ranks("3,1", load_and_save, tmp_path / "in", tmp_path / "out")
    assert outcomes == [(pytest.approx(plain.float()(**batches()[0]).loss.item(), 1e-5), 0)] * 4
    assert assert_loads_as(tmp_path / "out", plain).generation_config.max_new_tokens == 77


def from_seed(job, family, seed):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(family))
    ntp_ext.parallelize(model, job, seed=seed)
    return ntp_ext.full_state_dict(model, job), model(**batches()[0]).loss.item()


def config_of(family):
    return tiny_model(family, **FAMILIES[family], ffn=300, pad_token_id=3).config


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2"])
def test_a_seed_gives_the_familys_own_initial_weights_at_every_layout(ranks, family):
    (state, loss), *others = ranks("1,3,4", from_seed, family, 0)
    for other, _ in others:
        assert_close(other, state, rtol=0, atol=0)
    plain = AutoModelForCausalLM.from_config(config_of(family)).eval()
    for name, tensor in plain.state_dict().items():
        assert state[name].std() == pytest.approx(tensor.std(), rel=0.25), name
        assert torch.equal(state[name] == 0, tensor == 0), name
    plain.load_state_dict(state)
    assert plain(**batches()[0]).loss.item() == pytest.approx(loss, 1e-5)
    random = [tensor.flatten()[0].item() for tensor in state.values() if tensor.dim() == 2]
    assert len(set(random)) >= len(random) - 1  # but for a tied pair
    other, _ = from_seed(ntp_ext.init(device="cpu"), family, 1)
    assert not torch.equal(other["lm_head.weight"], state["lm_head.weight"])


@pytest.fixture
def edited(tmp_path):
    def load(edit, **shape):
        tiny_model(**shape).save_pretrained(tmp_path)
        file = tmp_path / "model.safetensors"
        save_file(edit(load_file(file)), file, {"format": "pt"})
        job = ntp_ext.init(device="cpu")
        return ntp_ext.full_state_dict(ntp_ext.from_pretrained(tmp_path, job), job)

    return load


def test_gpt2_as_it_was_published_has_no_prefix_and_old_buffers(edited):
    def as_published(tensors):
        old = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
        return {name.removeprefix("transformer."): t for name, t in tensors.items()} | old

    assert_close(edited(as_published, family="gpt2"), tiny_model("gpt2").state_dict())


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tied_weight_that_is_saved_twice_stays_tied_only_if_the_two_are_equal(edited, offset):
    name = "model.embed_tokens.weight"
    state = edited(lambda t: t | {"lm_head.weight": t[name] + offset}, tie_word_embeddings=True)
    assert torch.equal(state["lm_head.weight"], state[name] + offset)
    assert (state["lm_head.weight"] is state[name]) == (not offset)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t | {"model.extra": torch.ones(1)}, "no known sharding: model.extra"),
        (lambda t: t | {"model.norm.weight": torch.ones(1)}, "another shape .* model.norm.weight"),
        (lambda t: {k: t[k] for k in t if "lm_head" not in k}, "lacks the parameter lm_head"),
        (lambda t: t | {"norm.weight": torch.ones(16)}, "has model.norm.weight twice"),
        (lambda t: t | {"model.norm.weight": torch.ones(16).char()}, "model.norm.weight as I8"),
    ],
)
def test_files_that_do_not_fit_are_refused(edited, edit, message):
    with pytest.raises(ValueError, match=message):
        edited(edit)


def test_a_missing_or_cut_file_is_named(tmp_path):
    job = ntp_ext.init(device="cpu")
    tiny_model().save_pretrained(tmp_path, max_shard_size="4KB")
    index = tmp_path / "model.safetensors.index.json"
    file = tmp_path / min(json.loads(index.read_text())["weight_map"].values())
    file.write_bytes(file.read_bytes()[:-1])
    for damage, named in (tuple, file), (file.unlink, file), (lambda: index.write_text("{"), index):
        damage()
        with pytest.raises(ValueError, match=named.name):
            ntp_ext.from_pretrained(tmp_path, job)


def loaded_state(folder):
    job = ntp_ext.init(device="cpu")
    return ntp_ext.full_state_dict(ntp_ext.from_pretrained(folder, job), job)


def set_fields(folder, **fields):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_torchs_files_are_mapped_and_read_a_tensor_at_a_time(ranks, tmp_path, family):
    plain = tiny_model(family, **FAMILIES[family])
    plain.config.save_pretrained(tmp_path)
    state = plain.state_dict()
    places = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    outcomes = ranks("2", load_and_save, tmp_path, tmp_path / "out")
    assert outcomes == [(pytest.approx(plain(**batches()[0]).loss.item(), 1e-5), 0)] * 2
    assert_loads_as(tmp_path / "out", plain)
    assert not list(tmp_path.glob("out/*.bin*"))
    with patch.object(torch, "load", wraps=torch.load) as load:
        loaded_state(tmp_path)
    assert {call.kwargs["mmap"] for call in load.call_args_list} == {True}


@pytest.mark.parametrize("is_zip", [True, False])
def test_weights_in_torchs_older_format_still_load(tmp_path, is_zip):
    plain, file = tiny_model(), tmp_path / "pytorch_model.bin"
    plain.config.save_pretrained(tmp_path)
    save = partial(torch.save, f=file, _use_new_zipfile_serialization=is_zip)
    save(state := plain.state_dict())
    narrow, code = (torch.float8_e4m3fn, "F8_E4M3") if is_zip else (torch.int8, "I8")
    assert_close(loaded_state(tmp_path), state)
    for damage, message in (
        (lambda: file.write_bytes(file.read_bytes()[:-99]), "cannot load the weights of .*bin: ."),
        (lambda: save({k: t.to(narrow) for k, t in state.items()}), f"as {code}"),
        (lambda: save({"model": state}), "not a state dict"),
        (file.unlink, "has none of model.safetensors"),
    ):
        damage()
        with pytest.raises(ValueError, match=message):
            loaded_state(tmp_path)


def test_a_config_may_name_the_file_of_weights_and_an_export_does_not(tmp_path):
    job, plain = ntp_ext.init(device="cpu"), tiny_model()
    plain.save_pretrained(tmp_path)
    plain.model.norm.weight.data += 1
    save_file(plain.state_dict(), tmp_path / "ema.safetensors", {"format": "pt"})
    set_fields(tmp_path, transformers_weights="ema.safetensors")
    assert_loads_as(tmp_path, plain)
    ntp_ext.from_pretrained(tmp_path, job).save_pretrained(tmp_path / "out")
    assert_loads_as(tmp_path / "out", plain)
    set_fields(tmp_path / "out", transformers_weights="../ema.safetensors")
    with pytest.raises(ValueError, match="outside its folder"):
        loaded_state(tmp_path / "out")


@pytest.mark.parametrize("has_base", [True, False])
def test_a_folder_with_an_adapter_is_refused(tmp_path, has_base):
    if has_base:
        tiny_model().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    for load in loaded_state, source.read_config:
        with pytest.raises(ValueError, match="merge it first"):
            load(str(tmp_path))


def test_generation_settings_in_an_old_config_are_kept(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    set_fields(tmp_path, do_sample=True, temperature=0.3, max_length=77)
    ntp_ext.from_pretrained(tmp_path, ntp_ext.init(device="cpu")).save_pretrained(tmp_path / "out")
    kept = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert (kept.temperature, kept.max_length) == (0.3, 77)
    assert kept == AutoModelForCausalLM.from_pretrained(tmp_path).generation_config


def test_kernels_that_a_config_asks_for_need_not_be_installed(tmp_path):
    (plain := tiny_model(**MIXTRAL)).save_pretrained(tmp_path)
    set_fields(tmp_path, attn_implementation="flash_attention_2", experts_implementation="other")
    assert_close(loaded_state(tmp_path), plain.state_dict())
    assert read_profile(str(tmp_path)).attention


@pytest.mark.parametrize(
    ("is_installed", "message"),
    [(False, "needs `pip install sentencepiece protobuf`"), (True, "sentencepiece cannot read")],
)
def test_a_tokenizer_model_that_does_not_load_names_sentencepiece(tmp_path, is_installed, message):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\x0a\x0e\x0a\x05<unk>")
    with (
        patch.object(source, "find_spec", lambda _: is_installed),
        pytest.raises(ValueError, match=f"cannot load the tokenizer .*{message}"),
    ):
        source.read_source(settings_of(model=str(tmp_path)))
