"""What an export keeps of its source, and the type of its weights."""

import json
import shutil

import pytest
import torch
from oracle import batches, tiny_model
from safetensors.torch import load_file
from test_families import FAMILIES
from test_loading import KNOWN, set_fields
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ntp_ext
from ntp_ext.cli.commands.export import export
from ntp_ext.cli.training import demo
from ntp_ext.cli.training.source import stop_at
from ntp_ext.comm import Refusal

SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
KEPT = {
    "LICENSE": "Terms",
    "generation_config.json": '{"temperature":0.6, "eos_token_id":[1,2], "own_key":1}',
    "additional_chat_templates/tools.jinja": "{{ tools }}",
}
LEFT = ".gitattributes", "optimizer.pt", "trainer_state.json", "model.gguf", "original/params.json"
LOADERS = {
    "ours": ntp_ext.from_pretrained,
    "theirs": lambda path, job: ntp_ext.parallelize(
        AutoModelForCausalLM.from_pretrained(path), job
    ),
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def job():
    return ntp_ext.init(device="cpu")


@pytest.fixture
def source(tmp_path):
    """A folder as transformers 4 wrote them."""
    folder = tmp_path / "source"
    tiny_model().bfloat16().save_pretrained(folder)
    demo.tokenizer().save_pretrained(folder)
    config = config_in(folder) | {"rope_theta": 500000, "rope_scaling": SCALING, "own_key": [1]}
    config |= {"torch_dtype": config.pop("dtype"), "transformers_version": "4.43.0"}
    del config["rope_parameters"]
    for name, text in (
        KEPT | dict.fromkeys(LEFT, "") | {"config.json": json.dumps(config)}
    ).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("loader", LOADERS)
def test_the_sources_files_and_keys_carry_over_as_they_were(source, tmp_path, job, loader):
    LOADERS[loader](source, job).save_pretrained(out := tmp_path / "out")
    assert config_in(out) == config_in(source) | {"torch_dtype": "float32"}
    same = [*KEPT, "tokenizer.json", "tokenizer_config.json"]
    found = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert found == {*same, "config.json", "model.safetensors"}
    for name in same:
        assert (out / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("family", KNOWN)
def test_no_family_changes_its_config_by_being_sharded_and_run(tmp_path, job, family):
    tiny_model(family, **FAMILIES[family]).save_pretrained(tmp_path)
    set_fields(tmp_path)
    model = ntp_ext.from_pretrained(tmp_path, job)
    model(**batches()[0])
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == (tmp_path / "config.json").read_text()


def test_what_the_program_changed_is_written_in_the_sources_terms(source, tmp_path, job):
    config = AutoConfig.from_pretrained(source)
    config.rope_parameters |= {"rope_theta": 7.0, "factor": 2.0}
    del config.own_key
    model = AutoModelForCausalLM.from_pretrained(source, config=config)
    model.resize_token_embeddings(30, mean_resizing=False)
    model.generation_config.eos_token_id = 29
    ntp_ext.parallelize(model, job).save_pretrained(out := tmp_path / "out")
    changed = {"vocab_size": 30, "rope_theta": 7.0, "rope_scaling": SCALING | {"factor": 2.0}}
    expected = config_in(source) | changed | {"torch_dtype": "float32"}
    del expected["own_key"]
    assert config_in(out) == expected
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation == {"temperature": 0.6, "eos_token_id": 29, "own_key": 1}


def test_a_key_that_would_undo_a_change_is_not_carried_over(tmp_path, job):
    tiny_model("gpt2").save_pretrained(tmp_path)
    set_fields(tmp_path, num_hidden_layers=2)  # another name for n_layer, which it overrides
    config = AutoConfig.from_pretrained(tmp_path)
    config.n_layer = 1
    model = ntp_ext.parallelize(AutoModelForCausalLM.from_config(config), job)
    model.save_pretrained(tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").n_layer == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_a_tokenizer_that_the_program_saves_is_the_one_that_loads(source, tmp_path, job, is_first):
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {"256": {"content": demo.END, "special": True}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": demo.END}))
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"eos_token": "<|turn|>"})
    model = ntp_ext.from_pretrained(source, job)
    for part in (tokenizer, model) if is_first else (model, tokenizer):
        part.save_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<|turn|>"


def export_as(job, source, target, dtype):
    model = ntp_ext.from_pretrained(source, job)
    model.save_pretrained(target, dtype=dtype)
    return model.dtype


def test_a_bf16_source_comes_back_bit_for_bit(source, tmp_path, ranks):
    out = tmp_path / "out"
    assert ranks("2,1", export_as, source, out, torch.bfloat16) == [torch.float32] * 3
    saved, original = (load_file(folder / "model.safetensors") for folder in (out, source))
    assert_close(saved, original, rtol=0, atol=0)
    assert config_in(out) == config_in(source)


def test_a_type_that_cannot_hold_the_weights_is_refused_on_all_ranks(tmp_path, ranks, job):
    plain, out = tiny_model(), tmp_path / "out"
    plain.model.embed_tokens.weight.data[0, 0] = 1e5
    plain.save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"embed_tokens.weight has values that are too large"):
        ranks("2,1", export_as, tmp_path, out, "float16")
    with pytest.raises(ValueError, match=r"must be fp32 or bf16 or fp16, not torch.int8"):
        export_as(job, tmp_path, out, torch.int8)
    assert not out.exists()


def test_a_checkpoint_exports_in_the_sources_terms_when_that_is_gone(source, tmp_path, job):
    model, config = ntp_ext.from_pretrained(source, job), config_in(source)
    shutil.rmtree(source)
    checkpoints = ntp_ext.Checkpoints(tmp_path / "run")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = ntp_ext.Trainer(model, optimizer, job, checkpoints=checkpoints)
    trainer.step(batches()[0])
    trainer.save()
    out = tmp_path / "out"
    export(tmp_path / "run", out, dtype="fp16")
    assert config_in(out) == config | {"torch_dtype": "float16"}
    expected = {name: t.half() for name, t in ntp_ext.full_state_dict(model, job).items()}
    assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ends", "turn_ends", "expected"),
    [(2, [], 2), (2, [2], 2), ([5, 2], [2], [5, 2]), (5, [3, 5], [5, 3]), (None, [3], [9, 3])],
)
def test_the_end_of_a_turn_is_added_only_where_it_is_missing(ends, turn_ends, expected):
    model = tiny_model(eos_token_id=9)
    model.generation_config.eos_token_id = ends
    notice = stop_at(turn_ends, model, demo.tokenizer())
    assert (model.generation_config.eos_token_id, model.config.eos_token_id) == (expected, 9)
    assert bool(notice) == (expected != ends)
