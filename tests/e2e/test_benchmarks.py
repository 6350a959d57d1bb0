"""Each benchmark and rival at a tiny size, for the checks that it makes. Nothing is timed."""

import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from math import nan
from unittest.mock import patch

import bandwidth
import pytest
import torch
from command import run
from harness import MIB, MISSED, ROOT, Count, Degrees, Row, launch, publish
from oracle import tiny_model

from ntp_ext.cli.training import demo

pytestmark = pytest.mark.slow

SOURCES = {file.stem: file.read_text() for file in sorted(ROOT.glob("benchmarks/*.py"))}
IMPORTED = set(re.findall(r"^(?:from|import) (\w+)", "".join(SOURCES.values()), re.M))
PROGRAMS = [name for name, text in SOURCES.items() if "__main__" in text or name not in IMPORTED]
TINY = {  # each program's arguments, in a folder that holds a tiny `model`
    "balance": "--steps 2 --sample-ms 1",
    "bandwidth": "--mib 1 --rounds 1",
    "boost": "1",
    "control": "--few 16 --many 24 --deaths 1",
    "curves": "curves.png 4 2 8 --model model --tp 2,2",
    "data_size": "--mib 1 --rounds 1",
    "experts": "2 --tokens 16 --hidden 8 --length 8 --rounds 1",
    "families": "--sample 4 --seed 3",
    "generic": "2,1 3M --most-rounds 1",
    "host": "2,1 --layers 2",
    "latency": "3,2 --most-mib 1 --rounds 1",
    "megatron_step": "1 3M --most-rounds 1",
    "memory": "2,1 tiny --copies 1",
    "network": "1000 --cases 1 --rounds 1 --shrink 12",
    "nvrx_step": "1 --rounds 1 --seconds 0.1",
    "one_rank": "tiny --rounds 1",
    "optimizer": "3 3M --most-rounds 1 --layouts 1",
    "packing": "--longest 32 --rounds 1 --steps 2 --token-us 1",
    "parity": "model 2,1",
    "pipeline": "--model 3M --most-rounds 1 --sleep-ms 1 --cases 2",
    "planning": "--models 1 --layouts 1",
    "recovery": "restart memory --repeats 1 --tp 1,2",
    "simulation": "--most-days 1",
    "soak": "3 --settle 1",
    "steps": "2,2 3M --most-rounds 1",
    "transformers_step": "1 3M --most-rounds 1",
}
MORE = {
    "stages": ("soak", "4 --tp 2/1,2/1 --interleave 2 --settle 1"),
    "torchft": ("recovery", "torchft --repeats 1 --tp 2,2 --heartbeat-ms 2000"),
    "etcd": ("soak", "2 24 --tp 2,2 --etcd 1"),  # this seed begins with the first host's loss
}
ISOLATED = {"control", "network"}  # in network namespaces of their own
# These change their process for good. The rest run in this one, and share its imports.
OWN_PROCESS = {"bandwidth", "families", "one_rank", *ISOLATED}


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_OUT", str(tmp_path))


@pytest.fixture
def exit_of(monkeypatch):
    def call(action, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *arguments])
        with pytest.raises(SystemExit) as stop:
            action()
        return stop.value.code

    return call


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_program_has_a_smoke_test_and_takes_check(name, exit_of, capsys):
    assert name in TINY
    assert "launch(main)" in SOURCES[name]  # or asking for help would run it
    path = str(ROOT / f"benchmarks/{name}.py")
    assert exit_of(lambda: runpy.run_path(path, run_name="__main__"), "--help") == 0
    assert "[--check]" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "line"), [*TINY.items(), *MORE.values()], ids=[*TINY, *MORE])
def test_a_benchmark_finds_itself_and_its_rival_right(
    name, line, tmp_path, preloaded, monkeypatch, exit_of, capfd
):
    if name in ISOLATED and subprocess.run("unshare -Urn tc qdisc", shell=True).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    if "torchft" in line and not find_spec("torchft"):
        pytest.skip("needs torchft")
    for part in tiny_model(vocab=demo.BYTES + 1), demo.tokenizer():
        part.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    arguments = "--check", *line.split()
    if name in OWN_PROCESS:
        status, output = run(ROOT / f"benchmarks/{name}.py", *arguments)
        assert status == (MISSED in output), output
    else:
        program = import_module(name)
        monkeypatch.setattr(program, "fork_server", nullcontext, raising=False)
        with patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            status = exit_of(lambda: launch(program.main), *arguments)
        output = capfd.readouterr().out
        assert status in (0, MISSED), output
    assert "--etcd" not in line or "with the first" in output, output
    # At this size a target may go either way, but the status must say what the output does.
    assert bool(status) == ("missed" in output.replace(MISSED, "")), output


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (bandwidth.ctypes, "memmove", "the plain copy gave"),
        (bandwidth.SegmentTable, "copy", "copy gave"),
        (torch, "gather", "gather gave"),
    ],
)
def test_work_that_stops_after_its_first_call_is_caught(monkeypatch, owner, name, message):
    calls = [getattr(owner, name)]
    monkeypatch.setattr(owner, name, lambda *a, **k: calls and calls.pop()(*a, **k))
    with pytest.raises(AssertionError, match=f"^{message} a wrong result"):
        list(bandwidth.bandwidths(torch.device("cpu"), MIB, rounds=1))
        bandwidth.small_segments(torch.device("cpu"), rounds=1)


def test_a_ratio_is_the_median_of_its_pairs(tmp_path, capsys):
    times = [1, 8, 3], [2, 4, 1]
    slow, fast = Row("slow", *times, at_most=1.9), Row("fast", *times, at_least=2)
    assert publish("x", "", [fast, Row("free", *times)])
    assert not publish("x", "", [slow, fast])
    assert json.loads((tmp_path / "x.json").read_text())["rows"][0]["quartiles"] == [1.25, 2, 2.5]
    table = capsys.readouterr().out
    assert "1.9: missed" in table and "2: met" in table and (tmp_path / "x.png").exists()


@pytest.mark.parametrize("target", [{"at_most": 1}, {"at_least": 1}, {}], ids=str)
def test_a_ratio_that_is_not_a_number_is_a_miss(target):
    assert not publish("x", "", [Row("", [1, nan, 1], [1, 1, 1], **target)])


def test_the_signature_is_the_command_line(exit_of, capsys):
    def main(count: Count = 1, *layouts: Degrees, some_rate: float = 0.5):
        print((count, layouts, some_rate))
        return count == 1

    def command(line):
        return exit_of(lambda: launch(main), *line.split()), "".join(capsys.readouterr())

    assert command("--check") == (0, "(1, (), 0.5)\n")
    assert command("2 4,3 --some-rate 2 8") == (0, "(2, ('4,3', '8'), 2.0)\n")
    assert command("2 --check")[0] == MISSED
    refusals = {"0": "count: 0 is not positive", "x": "count: ", "1 4,x": "malformed layout '4,x'"}
    for line, message in (refusals | {"--chek": "unrecognized"}).items():
        status, output = command(line)
        assert status == 2 and message in output
