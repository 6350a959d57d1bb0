"""`ntp-ext`, from the outside."""

import shutil
from pathlib import Path

import pytest
import torch
from answers import answer
from command import NTP_EXT, events, run, torchrun
from small_run import assert_equals_one_process
from transformers import AutoModelForCausalLM, AutoTokenizer

from ntp_ext.cli.training import demo

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_training_equals_one_process(flags, tmp_path, device):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the current folder')")
    command = ["-P", *flags, "--tp", "4,3", "--micro-batch", 2, "--device", device.type]
    status, output = run(*command, cwd=tmp_path)
    assert status == 0, output
    assert_equals_one_process(tmp_path / "out", [4, 3])


@pytest.mark.slow
def test_under_torchrun_each_host_is_a_replica_and_may_have_a_config(flags, tmp_path):
    (config := tmp_path / "train.toml").write_text("[optimizer]\nlr = 0.1")
    at = flags.index("--lr")
    outcomes = torchrun((2, [*flags[:at], *flags[at + 2 :], "--config", config]), (1, flags))
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert_equals_one_process(tmp_path / "out", [2, 1])


@pytest.mark.slow
def test_hosts_that_disagree_each_say_so_once(flags, tmp_path):
    for status, output in torchrun((2, flags), (1, [*flags, "--lr", 0.2])):
        assert status != 0
        assert output.count("ranks disagree on --lr: rank 0 has 0.1, rank 2 has 0.2") == 1
    assert not (tmp_path / "out").exists()


def test_the_demo_learns_and_exports_its_tokenizer(tmp_path):
    out = tmp_path / "[bold]run :smile:"
    status, output = run(*NTP_EXT, "train", "--steps", 30, "--out", out)
    assert status == 0, output
    assert "tokens/s" in output
    assert str(out) in output
    assert events(out, "layout")[0]["tp"] == [4, 3]
    losses = [step["loss"] for step in events(out, "step")]
    assert losses[-1] < losses[0] - 2
    tokens = AutoTokenizer.from_pretrained(out / "model")(
        "the value of the name", return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    assert model(**tokens, labels=tokens["input_ids"]).loss < losses[0] - 2


def test_non_finite_steps_are_logged_as_strict_json(flags, tmp_path):
    status, output = run(*flags, "--tp", "2,1", "--lr", 1e18)
    assert status == 0, output
    assert "step 3 skipped: non-finite gradient" in output
    assert "may be ruined" in output
    step = events(tmp_path / "out", "step")[2]
    assert (step["skipped"], step["grad_norm"]) == ("non-finite gradient", None)


def test_ranks_refuse_damaged_weights_once(flags, tmp_path):
    weights = tmp_path / "start/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    status, output = run(*flags, "--tp", "2,1", "--device", "cpu")
    assert status == 2
    assert output.startswith("error: cannot load the weights")
    assert output.count("\n") == 1
    assert not (tmp_path / "out").exists()


def other_family(folder):
    (folder / "start/config.json").write_text('{"model_type": "resnet"}')


def not_causal(folder):
    (folder / "start/config.json").write_text('{"model_type": "llama", "is_causal": false}')


def stray_token(folder):
    with (folder / "data.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 23]}\n')


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (other_family, "the model family 'resnet' has no causal language model"),
        (not_causal, "has is_causal off"),
        (stray_token, "data.jsonl, line 22: token 23 is outside the vocabulary of 23"),
        (lambda folder: (folder / "data.jsonl").unlink(), "data.jsonl: No such file"),
        (lambda folder: shutil.rmtree(folder / "start"), "start does not exist"),
    ],
)
def test_bad_files_are_refused_in_one_line(flags, tmp_path, spoil, message):
    spoil(tmp_path)
    status, output = run(*flags)
    assert (status, output.count("\n")) == (2, 1), output
    assert message in output
    assert not (tmp_path / "out").exists()


def test_doctor_reports_the_build_and_the_machine(device):
    status, output = run(*NTP_EXT, "doctor")
    assert status == 0, output
    assert torch.__version__ in output
    assert ("CUDA kernels and NCCL" in output) == torch.cuda.is_available()


@pytest.mark.slow
def test_the_example_with_its_own_model_learns():
    ((status, output),) = torchrun((3, [EXAMPLES / "own_model.py", "2,1"]))
    assert status == 0, output
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_the_example_of_elastic_learns_and_can_be_reported(tmp_path):
    ((status, output),) = torchrun((3, [EXAMPLES / "own_loop.py", "2,1", tmp_path, 100]))
    assert status == 0, output
    report = answer("report", tmp_path)
    assert (report["steps"], report["last_loss"] < report["first_loss"] / 2) == (100, True)


@pytest.mark.slow
def test_the_fine_tuning_example_saves_a_model(tmp_path):
    config, tokenizer = demo.config(), demo.tokenizer()
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text(demo.text()[:4000])
    arguments = ["2,1", tmp_path / "start", tmp_path / "text", tmp_path / "end"]
    ((status, output),) = torchrun((3, [EXAMPLES / "fine_tune.py", *arguments]))
    assert status == 0, output
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("start", "end"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "end")
    tokens = tokenizer(demo.text()[:200], return_tensors="pt")["input_ids"]
    assert after(tokens, labels=tokens).loss < before(tokens, labels=tokens).loss
