"""A run of `ntp-ext train` is never spoilt: by a resume, a second launch or its own divergence."""

import json
import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from answers import call
from command import NTP_EXT, events, run, start, wait_until
from oracle import batches, make_optimizer, tiny_model
from small_run import SHAPE, assert_equals_one_process, training_flags
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.checkpoint.manifest import Checkpoint, checkpoints_in, sealed, step_of
from ntp_ext.cli.remote import Remote
from ntp_ext.cli.training import demo
from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.cli.training.record import Record
from ntp_ext.comm import JobFailure
from ntp_ext.state.codec import decode, encode

OWN = {"global_batch": 7, "shuffle": False, "optimizer": "sgd", "lr": 0.1}
FIRST_FLAGS = {*OWN, "model", "data", "steps", "seed", "seq_len", "weight_decay"}  # in every record


def rehearse(**options):
    """The status and the output of a dry run, which checks all that a launch does."""
    flags = Record(options, [], "").arguments()
    status, *output = call("train", "--dry-run", *flags)
    return status, "".join(output)


def strip_note(checkpoint):
    """Make it as the first release did, which knew the last batch by its padded tensors."""
    content = Checkpoint(checkpoint).content
    del content["note"]
    last = decode(content["ledger"]["last"]) | {"batch": 2699848520}
    content["ledger"]["last"] = encode(last, "last")
    (checkpoint / "manifest.json").write_text(sealed(content))


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """Two of three steps, on rows from two files."""
    folder = tmp_path_factory.mktemp("begun")
    flags = training_flags(folder)
    rows = (folder / "data.jsonl").read_text().splitlines(keepends=True)
    (folder / "data.jsonl").write_text("".join(rows[:10]))
    (folder / "more.jsonl").write_text("".join(rows[10:]))
    (folder / "all.jsonl").write_text("".join(rows))
    (folder / "other.jsonl").write_text("".join(reversed(rows)))
    status, output = run(*flags, "--data", folder / "more.jsonl", "--tp", 1, "--steps", 2)
    assert status == 0, output
    return folder


@pytest.fixture
def out(begun, tmp_path):
    """A folder into which only the checkpoints were copied."""
    shutil.copytree(begun / "out/checkpoints", tmp_path / "out/checkpoints")
    return tmp_path / "out"


def test_checkpoints_alone_resume_with_their_own_flags(begun, out):
    shutil.copy(begun / "out/metrics.jsonl", out)
    status, output = run(
        *NTP_EXT, "train", "--out", out, "--resume", "--steps", 3, "--timeout", 1e18
    )
    assert status == 0, output
    assert_equals_one_process(out, [1], [1])
    arguments = RunFolder(out).read_record().arguments()
    assert {f"--data={begun}/data.jsonl", f"--data={begun}/more.jsonl"} < set(arguments)


@pytest.mark.parametrize("has_note", [True, False])
@pytest.mark.parametrize(
    "change",
    [{}, {"lr": 0.2}, {"weight_decay": 0.3}, {"global_batch": 6}, {"shuffle": True}, {"data": 0}],
    ids=str,
)
def test_checkpoints_alone_refuse_another_run(begun, out, change, has_note):
    data = [begun / "data.jsonl", begun / "more.jsonl"] if has_note else [begun / "all.jsonl"]
    if not has_note:
        strip_note(out / "checkpoints/step-00000002")
    options = OWN | {"model": str(begun / "start"), "out": out, "data": data} | change
    options["data"] = options["data"] or [begun / "other.jsonl"]
    status, output = rehearse(resume=True, **options)
    assert (status, "began with" in output) == ((2, True) if change else (0, False)), output


def test_a_checkpoint_under_another_runs_record_is_refused(begun, out):
    record = json.loads((begun / "out/run.json").read_text())
    record["flags"]["lr"] = 0.2
    (out / "run.json").write_text(json.dumps(record))
    status, output = rehearse(resume=True, out=out)
    assert (status, "has --lr 0.1, and cannot go on with 0.2" in output) == (2, True)


def test_a_run_from_before_the_token_rules_keeps_its_tokens(begun, out, tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}')
    record = json.loads((begun / "out/run.json").read_text())
    record["flags"]["data"], record["data_checksum"] = (
        str(data),
        [3100540993, 3100540993, 1647594678],
    )
    record["flags"] = {name: record["flags"][name] for name in FIRST_FLAGS}
    (out / "run.json").write_text(json.dumps(record))
    strip_note(out / "checkpoints/step-00000002")
    status, output = rehearse(resume=True, out=out)
    assert (status, "5« 6 7»" in output, "token rules 1" in output) == (0, True, True), output
    assert "--token-rules=1" in RunFolder(out).read_record().arguments()
    assert "5 6« 7»" in rehearse(model=str(begun / "start"), data=[data])[1]


@pytest.mark.slow
def test_a_second_launch_is_refused_and_status_tells_that_the_first_is_starting(flags, tmp_path):
    folder = RunFolder(tmp_path / "out")
    with start(*flags, "--tp", 1) as first:
        wait_until(folder.is_held, 60, "the folder was not taken")
        first.process.send_signal(signal.SIGSTOP)
        with pytest.raises(JobFailure, match="is starting"):
            Remote(str(folder.path))
        for resume in [], ["--resume"]:
            status, output = run(*flags, *resume)
            assert (status, "another run has the folder" in output) == (2, True), output
        first.process.send_signal(signal.SIGCONT)
        assert first.finish()[0] == 0
    assert_equals_one_process(folder.path, [1])


def test_a_diverged_run_stops_and_keeps_a_sound_checkpoint(flags, tmp_path):
    wild = "--lr 1 --weight-decay 100 --checkpoint-every 1 --keep 1"  # weights grow 99-fold a step
    status, output = run(*flags, *wild.split(), "--steps", 200, "--tp", "1,1")
    steps = events(tmp_path / "out", "step")
    *_, before, last = (step["step"] for step in steps if not step["skipped"])
    assert (status, len(steps)) == (1, last + 5), output
    sound = tmp_path / f"out/checkpoints/step-{before:08d}"
    assert (sound.is_dir(), output.count(f"ntp-ext export {sound} ")) == (True, 1), output
    assert not (tmp_path / "out/model").exists()


def test_a_save_waits_for_a_finite_gradient(tmp_path):
    with ntp_ext.init(device="cpu") as job:
        model = ntp_ext.parallelize(tiny_model(), job)
        checkpoints = ntp_ext.Checkpoints(tmp_path, every=3, keep=9)
        trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job, checkpoints=checkpoints)
        model.lm_head.weight.register_hook(lambda g: g * math.nan if 2 <= trainer.steps < 4 else g)
        counts = [trainer.non_finite_steps for _ in trainer.run(batches(steps=6))]
    assert counts == [0, 0, 1, 2, 0, 0]
    assert list(map(step_of, checkpoints_in(tmp_path))) == [6, 5]


def test_a_dry_run_shows_what_is_learnt_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = demo.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer.save_pretrained("model")
    AutoModelForCausalLM.from_config(demo.config()).save_pretrained("model")
    chat = [{"role": "user", "content": "[b]\x1b[2J\n"}, {"role": "assistant", "content": "Zoë."}]
    Path("a.jsonl").write_text(json.dumps({"messages": chat, "id": 1}))
    options = {"model": "model", "data": [Path("a.jsonl")]}
    status, output = rehearse(**options)
    assert status == 0, output
    assert "1 sample, 32 tokens, of which 6 are learnt" in output
    assert '"id" ignored' in output
    assert r"[user][b]\x1b[2J\n<|end|>[assistant]«Zoë.<|end|>»" in output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.jsonl", "model"]
    Path("model/model.safetensors").write_bytes(b"cut")
    status, output = rehearse(**options)
    assert (status, "cannot load the weights" in output) == (2, True)


def test_a_rows_loss_is_its_own_under_a_rope_that_depends_on_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    shape = SHAPE | {"family": "llama", "hidden": 24, "max_position_embeddings": 64}
    model = tiny_model(**shape, rope_parameters=rope, initializer_range=0.5)
    model.save_pretrained(tmp_path / "start")
    rows = [torch.randint(23, (1, length)) for length in (70, 200)]
    lines = (json.dumps({"input_ids": row[0].tolist()}) for row in rows)
    (data := tmp_path / "data.jsonl").write_text("\n".join(lines))
    paths = "--model", tmp_path / "start", "--data", data, "--eval-data", data
    rest = ["--tp", "1", "--global-batch", "1", "--no-shuffle", "--lr", "0", "--dtype", "fp32"]
    status, output = run(*NTP_EXT, "train", *paths, *rest, "--out", tmp_path / "out")
    assert status == 0, output
    alone = [model(row, labels=row).loss.item() for row in rows]
    assert [step["loss"] for step in events(tmp_path / "out", "step")] == pytest.approx(alone, 1e-5)
    held_out = (69 * alone[0] + 199 * alone[1]) / 268
    assert events(tmp_path / "out", "eval")[0]["loss"] == pytest.approx(held_out, 1e-5)


@pytest.mark.slow
def test_muon_with_sharded_bf16_state_goes_through_a_kill_and_resumes_with_neither(flags, tmp_path):
    out, muon = (
        tmp_path / "out",
        ["--optimizer", "muon", "--lr", "0.02", "--dtype", "bf16", "--steps"],
    )
    sharded = [
        "--tp",
        "2,1,1",
        "--optimizer-copies",
        "2",
        "--weight-dtype",
        "bf16",
        "--inject-failure",
        "3:0",
    ]
    plain = ["--tp", "1", "--optimizer-copies", "0", "--weight-dtype", "fp32"]
    for more in [5, *sharded], [9, "--resume", *plain], [9, *plain, "--out", tmp_path / "alone"]:
        status, output = run(*flags, *muon, *more)
        assert status == 0, output
    assert [layout["tp"] for layout in events(out, "layout")] == [[2, 1, 1], [1, 1, 1], [1]]
    ours, alone = ([s["loss"] for s in events(each, "step")] for each in (out, tmp_path / "alone"))
    assert ours == pytest.approx(alone, rel=0.01)  # of bf16
    assert alone[6] < 0.95 * alone[0]  # on the same batch
