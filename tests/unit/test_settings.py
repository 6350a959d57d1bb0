"""The settings of `ntp-ext train`, from flags, a config file and `run.json`. No rank starts."""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from answers import printed, refusal
from command import run

from ntp_ext.cli.training import start
from ntp_ext.cli.training.declaration import flag
from ntp_ext.cli.training.record import Record
from ntp_ext.cli.training.settings import SETTINGS, Settings

ROOT = Path(__file__).parents[2]
CONFIG = """\
[run]
tp = [2, 1]

[data]
data = "a.txt"
seq-len = 32
shuffle = false

[optimizer]
lr = 1

[pace]
power_budget = 2000
"""
FLAGS = "--tp 2,1 --data a.txt --seq-len 32 --no-shuffle --lr 1 --power-budget 2000"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(flags="", config=None, encoding="utf-8"):
    """What a launch would train with."""
    arguments = flags.split()
    if config is not None:
        Path("c.toml").write_bytes(config.encode(encoding))
        arguments += "--config", "c.toml"
    with patch.object(start, "start_training", return_value=0) as launch:
        printed("train", "--out", "out", *arguments)
    return launch.call_args.args[0]


def record_of(settings):
    Path("out").mkdir(exist_ok=True)
    content = {"flags": settings.recorded(), "data_checksum": [], "layout": "2,1"}
    Path("out/run.json").write_text(json.dumps({"format": 1} | content))
    return Record.of(content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 4,x", "malformed layout '4,x'"),
        ("--tp=", "malformed layout ''"),
        ("--tp 1000,1000", "one host takes at most"),
        ("--steps 0", "--steps must be from 1 to 1e+18, not 0"),
        ("--seq-len 1", "--seq-len"),
        ("--global-batch 1000000000000", "--global-batch"),
        ("--lr nan", "--lr"),
        ("--max-grad-norm -1", "--max-grad-norm must be at least 0, not -1.0"),
        ("--memory-limit 0", "--memory-limit must be positive, not 0.0"),
        ("--optimizer adafactor", "--optimizer must be adamw or sgd"),
        ("--dtype fp16", "--dtype"),
        ("--device tpu", "the device must be"),
        ("--inject-failure x", "takes STEP or STEP:WORKER"),
        ("--inject-failure 251", "the run has no step 251"),
        ("--inject-failure 3:7", "the workers are 0 to 6"),
        ("--on-failure ignore", "--on-failure"),
        ("--heartbeat-timeout 0", "--heartbeat-timeout"),
        ("--hang-timeout 0.5", "--hang-timeout must be 0 or at least 1"),
        ("--keep 0", "--keep"),
        ("--timeout 1e-300", "--timeout"),
        ("--resume", "--resume needs"),
        ("--out earlier", "already holds a run's metrics.jsonl"),
        ("--out earlier/metrics.jsonl/x", "not a writable folder"),
        ("--config nowhere.toml", "cannot read nowhere.toml"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(tmp_path, flags, message):
    Path("earlier").mkdir()
    Path("earlier/metrics.jsonl").write_text("kept")
    assert message in refusal("train", *flags.split())
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["kept"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (3e-3, 64, 250)),
        ("--model m", (2e-5, 256, 250)),
        ("--model m --from-scratch --data d", (3e-4, 256, None)),
        ("--lr 2e-5 --seq-len 256 --data d --steps 3", (2e-5, 256, 3)),
    ],
)
def test_some_defaults_follow_the_model_and_the_data(flags, expected):
    settings = settings_of(flags)
    assert (settings.lr, settings.seq_len, settings.steps) == expected


@pytest.mark.parametrize(
    ("config", "encoding"),
    [
        (CONFIG, "utf-8"),
        (CONFIG.replace("\n", "\r\n"), "utf-8-sig"),
        (CONFIG, "utf-16"),
        (CONFIG.replace("[2, 1]", '"2,1"').replace('"a.txt"', '["a.txt"]'), "utf-8"),
        (CONFIG.replace("seq-len", "seq_len").replace("power_budget", "power-budget"), "utf-8"),
    ],
    ids=range(5),
)
def test_a_config_gives_what_its_flags_would(config, encoding):
    assert repr(settings_of("", config, encoding)) == repr(settings_of(FLAGS))  # 1.0, and not 1


def test_a_config_expands_the_home_folder():
    settings = settings_of(config='model.model = "~/m"\ndata.data = ["~/a", "b"]')
    assert settings.model == str(Path.home() / "m")
    assert settings.data == (Path.home() / "a", Path("b"))


def test_flags_override_a_config_even_with_their_defaults():
    found = settings_of("--shuffle --data b.txt --no-power-boost", CONFIG)
    assert found == replace(
        settings_of(FLAGS), shuffle=True, data=(Path("b.txt"),), power_boost=False
    )


def test_a_config_overrides_a_resumed_runs_flags_as_a_flag_would():
    record_of(settings_of("--keep 7 --min-tp 2 --eval-every 9 --lr 0.5"))
    config = "run.resume = true\nfailures = {keep = 2, min_tp = 3}\npace.power_budget = 9"
    found = settings_of("--min-tp 1", config)
    assert (found.lr, found.eval_every, found.keep, found.min_tp) == (0.5, 9, 2, 1)
    assert found.power_boost
    Path("out/metrics.jsonl").touch()
    Path("c.toml").write_text('run = {out = "out", resume = true}\noptimizer.lr = 0.2')
    assert "has --lr 0.5, and cannot go on with 0.2" in refusal("train", "--config", "c.toml")


def test_a_worker_that_joins_gets_the_settings_without_the_config():
    settings = settings_of(config=CONFIG)
    joiner = settings_of(" ".join(record_of(settings).arguments()))
    assert joiner == replace(settings, data=(Path("a.txt").absolute(),))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[optimiser]", "c.toml: unknown table 'optimiser': the nearest is [optimizer]"),
        ("[run]\nwarmup = 1", "unknown key 'warmup': the nearest is warmup_steps, in [optimizer]"),
        ("[data]\nno-shuffle = true", "the nearest is shuffle, in [data]"),
        ("[data]\ntoken_rules = 1", "unknown key 'token_rules'"),
        ("[run]\nlr = 1", "lr belongs in the table [optimizer]"),
        ('model = "m"', "model belongs in the table [model]"),
        ("[data]\nseq_len = 8\nseq-len = 9", "[data] has seq_len twice"),
        ("[run]\nsteps = 1.5", "steps must be a whole number, not 1.5"),
        ("[run]\nsteps = true", "steps must be a whole number, not true"),
        ("[run]\nsteps = [1]", "steps must be a whole number, not [1]"),
        ("[run]\nout = 2025-01-31", "out must be a string"),
        ("[run]\nresume = 1", "resume must be true or false, not 1"),
        ("[run]\ntp = [4, true]", "malformed layout"),
        ("[run]\ntp = 4", "as in [4]"),
        ("[run]\ntp = 4.3", "tp must be a string, not 4.3"),
        ('[optimizer]\nlr = "1e-3"', 'lr must be a number, not "1e-3"'),
        ("[optimizer]\nlr = true", "lr must be a number, not true"),
        ('[data]\ndata = ["a", 1]', "data must be a string or a list of strings"),
        ("[run]\nsteps = 0", "--steps must be from 1"),
        ("[run]\n\nsteps: 3", "at line 3"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, message):
    Path("c.toml").write_text(config)
    assert message in refusal("train", "--config", "c.toml")


def test_the_example_config_passes_a_dry_run():
    output = printed("train", "--config", ROOT / "examples/train.toml", "--dry-run")
    assert "at layout 4,3" in output
    assert "100 steps of 14 samples" in output


def test_the_help_has_whole_names_at_80_columns_and_needs_no_torch(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, output = run("-X", "importtime", "-m", "ntp_ext", "train", "--help")
    assert status == 0
    assert "torch" not in {line.split("|")[-1].strip() for line in output.splitlines()}
    shown = set(re.findall(r"^│ (--[a-z-]+) ", output, re.MULTILINE))
    assert shown >= {flag(name) for name, each in SETTINGS.items() if each.help}
    assert "--no-decay-norms-and-biases" in shown


def test_each_setting_is_in_one_group():
    assert sum(len(group.__dataclass_fields__) for group in Settings.__bases__) == len(SETTINGS)
