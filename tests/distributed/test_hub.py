"""Models from the Hub, which is a server on loopback here."""

import json
import shutil
import time

import pytest
import torch
from command import NTP_EXT, start
from hub import NAME, serve
from huggingface_hub import constants
from oracle import tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.cli.training import demo
from ntp_ext.cli.training.record import Record
from ntp_ext.cli.training.settings import Settings
from ntp_ext.cli.training.source import read_source

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}]


def connect(url, cache, assign=setattr):
    """What HF_ENDPOINT and HF_HUB_CACHE would have set, had they been there at import."""
    assign(constants, "ENDPOINT", url)
    assign(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    assign(constants, "HF_HUB_CACHE", str(cache))
    assign(constants, "HF_HUB_OFFLINE", False)
    assign(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve() as hub:
        connect(hub.url, tmp_path / "cache", monkeypatch.setattr)
        yield hub


@pytest.fixture
def job():
    return ntp_ext.init(device="cpu")


def version(number, **shape):
    model = tiny_model(**shape)
    model.model.norm.weight.data.fill_(number)
    return model


def publish(hub, folder, number=1, ref="main"):
    version(number).save_pretrained(folder / "repo", max_shard_size="4KB")
    return hub.push(folder / "repo", ref)


def loaded_version(job, **options):
    return ntp_ext.from_pretrained(NAME, job, **options).model.norm.weight[0].item()


def settings_of(**given):
    return Settings(**{"model": NAME} | given)


def test_a_branch_that_moves_during_a_load_changes_nothing(hub, tmp_path, job):
    first, second = publish(hub, tmp_path, 1), publish(hub, tmp_path, 2, "next")
    hub.before = lambda *_: hub.refs.update(main=second)
    model = ntp_ext.from_pretrained(NAME, job)
    assert_close(ntp_ext.full_state_dict(model, job), version(1).state_dict())
    assert [each.name for each in tmp_path.glob("cache/*/snapshots/*")] == [first]


def test_a_revision_is_a_branch_or_a_commit_and_a_warm_load_only_lists_it(hub, tmp_path, job):
    old, _ = publish(hub, tmp_path, 1, "old"), publish(hub, tmp_path, 2)
    assert (loaded_version(job, revision="old"), loaded_version(job)) == (1, 2)
    hub.requests.clear()
    assert loaded_version(job, revision=old) == 1
    assert hub.requests == [("GET", "tree", "")]
    with pytest.raises(OSError, match="absent is not a valid git identifier"):
        loaded_version(job, revision="absent")


def test_a_token_a_cache_and_offline_use(hub, tmp_path, job):
    publish(hub, tmp_path)
    hub.token, cache = "made-up", tmp_path / "other"
    with pytest.raises(OSError, match="private"):
        loaded_version(job, token=False)
    assert loaded_version(job, token="made-up", cache_dir=cache) == 1
    hub.token = None
    hub.requests.clear()
    assert loaded_version(job, local_files_only=True, cache_dir=cache) == 1
    with pytest.raises(OSError, match="cached files"):
        loaded_version(job, local_files_only=True)
    with pytest.raises(TypeError, match="revison"):
        loaded_version(job, revison="main")
    assert not hub.requests


def load_in_turns(job, url, caches):
    connect(url, caches / str(job.rank))
    for rank in range(2):
        if job.rank == rank:
            found = loaded_version(job)
        job.control.barrier("turn")
    return found


def test_all_workers_take_the_commit_that_the_first_one_found(hub, tmp_path, ranks):
    publish(hub, tmp_path, 1)
    second = publish(hub, tmp_path, 2, "next")
    hub.before = lambda *_: hub.refs.update(main=second)
    assert ranks("1,1", load_in_turns, hub.url, tmp_path / "hosts") == [1, 1]


def load_and_meet(job, url, caches, is_command):
    connect(url, caches / str(job.rank))
    job.control.barrier("start")
    job.member.epoch.store.timeout, patience = 1, job.member.timeout
    read_source(settings_of(), member=job.member) if is_command else loaded_version(job)
    job.control.barrier("the next meeting")
    job.member.epoch.store.timeout = patience
    return job.rank


@pytest.mark.parametrize("is_command", [False, True])
def test_a_host_with_a_cold_cache_may_take_longer_than_the_timeout(
    hub, tmp_path, ranks, job, is_command
):
    tiny_model().save_pretrained(tmp_path / "repo")
    hub.push(tmp_path / "repo")
    loaded_version(job, cache_dir=tmp_path / "hosts/0")
    slow = "GET", "resolve", "model.safetensors"
    hub.before = lambda *request: time.sleep(3 * (request == slow))
    assert ranks("1,1", load_and_meet, hub.url, tmp_path / "hosts", is_command) == [0, 1]


def test_an_outage_is_not_taken_for_a_missing_file_and_spares_a_warm_cache(
    hub, tmp_path, job, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    demo.tokenizer().save_pretrained(tmp_path / "repo")
    commit = publish(hub, tmp_path)
    hub.before = lambda method, kind, file: 503 * (kind == "tree")
    with pytest.raises(OSError, match=r"no model.safetensors .* Hub did not answer: .*503"):
        loaded_version(job)
    with pytest.raises(ValueError, match=r"no tokenizer.json .* Hub did not answer"):
        read_source(settings_of())
    hub.before = lambda method, kind, file: 403 * (file == "tokenizer_config.json")
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        read_source(settings_of())
    hub.before = lambda *_: None
    read_source(settings_of())
    hub.before = lambda *_: 503
    assert read_source(settings_of(revision=commit)).tokenizer.eos_token == demo.END
    assert loaded_version(job, revision=commit) == 1


def test_only_the_weights_that_are_used_are_downloaded(hub, tmp_path, job):
    folder = tmp_path / "repo"
    version(1).save_pretrained(folder)
    (folder / "original").mkdir()
    for name in "pytorch_model.bin", "original/params.json", "model.gguf":
        torch.save(version(2).state_dict(), folder / name)
    hub.push(folder)
    read_source(settings_of(from_scratch=True))
    assert sorted(hub.downloads()) == ["config.json", "generation_config.json"]
    assert loaded_version(job) == 1
    assert hub.downloads()[2:] == ["model.safetensors"]
    (folder / "model.safetensors").unlink()
    hub.push(folder, "bin")
    hub.requests.clear()
    assert loaded_version(job, revision="bin") == 2
    assert {kind for _, kind, _ in hub.requests} == {
        "resolve",
        "tree",
    }  # no conversion is asked for


def test_a_licence_that_cannot_be_downloaded_is_only_warned_of(hub, tmp_path, job, caplog):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/LICENSE").write_text("Terms")
    publish(hub, tmp_path)
    hub.before = lambda method, kind, file: 403 * (file == "LICENSE")
    assert loaded_version(job) == 1
    assert "exports will lack LICENSE" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors.index.json": b"{}"}, "index.json is cut short or is not an index"),
        ({"adapter_config.json": b"{}"}, "merge it first"),
        ({"adapter_config.json": b"{}", "config.json": None}, "merge it first"),
        ({"config.json": None}, "has no config.json"),
    ],
)
def test_a_repository_that_is_no_plain_model_is_refused(hub, tmp_path, job, files, message):
    commit = publish(hub, tmp_path)
    hub.commits[commit] = {k: v for k, v in (hub.commits[commit] | files).items() if v}
    with pytest.raises(ValueError, match=message):
        loaded_version(job)


def test_a_model_that_transformers_loaded_exports_only_files_that_are_surely_its_own(
    hub, tmp_path, job
):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/LICENSE").write_text("Terms")
    for ref in "main", "old":
        (tmp_path / "repo/README.md").write_text(ref)
        publish(hub, tmp_path, ref=ref)
        loaded_version(job, revision=ref)
    model = AutoModelForCausalLM.from_pretrained(NAME, revision="old", local_files_only=True)
    ntp_ext.parallelize(model, job).save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "Terms"
    assert not (tmp_path / "out/README.md").exists()


def test_a_resume_keeps_its_commit_and_a_folder_has_none(tmp_path):
    commit = "ab" * 20

    def resumed(flags, **given):
        record = Record({"model": NAME} | flags, [], "1", {}, "")
        return record.complete(given).revision

    pinned = {"revision": commit}
    assert resumed(pinned) == resumed(pinned, model=NAME, revision="main") == commit
    assert resumed(pinned, revision=commit[:7]) == commit
    assert resumed({}) is resumed(pinned, model="copy") is None
    with pytest.raises(ValueError, match=f"has --revision {commit}"):
        resumed(pinned, revision="cd" * 20)
    with pytest.raises(ValueError, match="--revision is for a --model on the Hub"):
        read_source(settings_of(model=str(tmp_path), revision="main"))


def test_a_base_model_is_tuned_on_a_chat_resumed_after_a_push_and_exported(hub, tmp_path):
    repo, out, tokenizer = tmp_path / "repo", tmp_path / "out", demo.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(repo)
    tiny_model(vocab=258, eos_token_id=256).save_pretrained(repo)
    (repo / "LICENSE").write_text("Terms")
    (repo / "special_tokens_map.json").write_text(json.dumps({"eos_token": demo.END}))
    commit = hub.push(repo, "v1")
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": CHAT}))
    online = "env", "HF_HUB_OFFLINE=0", f"HF_ENDPOINT={hub.url}", f"HF_HOME={tmp_path}/home"
    online += "HF_HUB_DISABLE_TELEMETRY=1", f"HF_HUB_CACHE={tmp_path}/home/hub"
    flags = f"train --model {NAME} --revision v1 --tp 1 --global-batch 1 --lr 0.03".split()
    flags += "--data", tmp_path / "chat.jsonl", "--out", out, "--export-dtype", "bf16"

    def succeed(*arguments):
        with start(*NTP_EXT, *arguments, within=online) as running:
            status, output = running.finish()
        assert status == 0, output
        return " ".join(output.split())

    assert "does not stop at <|turn|>" in succeed(*flags, "--steps", 1)
    tiny_model(vocab=5).save_pretrained(tmp_path / "other")
    hub.push(tmp_path / "other", "v1")
    shutil.rmtree(tmp_path / "home")
    succeed(*flags, "--steps", 40, "--resume")
    assert json.loads((out / "run.json").read_text())["flags"]["revision"] == commit
    succeed("export", out, tmp_path / "again", "--dtype", "bf16")

    prompt = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    for folder in out / "model", tmp_path / "again":
        assert sorted(f.name for f in folder.iterdir()) == sorted(hub.commits[commit])
        for name in "LICENSE", "tokenizer_config.json", "special_tokens_map.json":
            assert (folder / name).read_bytes() == hub.commits[commit][name]
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [256, 257])
        answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == "High.<|turn|>"
