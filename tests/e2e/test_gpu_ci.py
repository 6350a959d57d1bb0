"""`.ci/gpu`, with stand-ins for the programs that it starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from command import wait_until
from harness import MISSED

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# A call fails, misses or hangs if its arguments hold the word in that variable. A hang leaves a
# child that ignores signals and has its own session, and a benchmark fails beside any live step.
STAND_IN = f"""#!/bin/bash
[ "$1" = -c ] && echo "GPUs: 1" && exec test "$FAILING" != torch
cd "$HERE"
echo "$@" >>calls
echo "output of ${{0##*/}} $*"
if [[ $1 == benchmarks/* ]]; then flock -n gpu true || exit 9; fi
exec 3>gpu
flock -s 3
case "$*" in
*"$FAILING"*) echo Traceback; exit 1;;
*"$MISSING"*) echo "{MISSED}"; exit 1;;
*"$HANGING"*) trap '' ABRT TERM; setsid sleep 600 & echo $$ $! >hung; exec sleep 600;;
*pytest*) sleep 0.3;;
esac
"""
# The real one, whose limit runs out as soon as the call hangs.
TIMEOUT = f"""#!/bin/bash
echo "$6 $NTP_CI_STEP" >>"$HERE/limits"
if [[ $* == *"$HANGING"* && $EXPIRES ]]; then
  (until [ -s "$HERE/hung" ]; do sleep 0.05; done; kill -ALRM $$) &
fi
exec {shutil.which("timeout")} "$@"
"""


class Ci:
    def __init__(self, folder):
        self.folder = folder
        programs = dict.fromkeys(["python3", "nvidia-smi", "compute-sanitizer"], STAND_IN)
        for name, text in (programs | {"timeout": TIMEOUT}).items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    def start(self, *parts, **script):
        environment = dict.fromkeys(["FAILING", "MISSING", "HANGING"], "nothing") | script
        environment |= {"PATH": f"{self.folder}:{os.environ['PATH']}", "HERE": self.folder}
        command = [ROOT / ".ci/gpu", self.folder / "logs", *parts]
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def run(self, *parts, **script):
        with self.start(*parts, EXPIRES="yes", **script) as process:
            errors = process.communicate(timeout=60)[1]
        return process.returncode, errors

    def read(self, name):
        return file.read_text() if (file := self.folder / name).exists() else ""

    def verdicts(self):
        return dict(re.findall(r"^\|(.+)\|(.+)\|\d*\|$", self.read("logs/report.md"), re.M))

    def hung(self):
        """The processes of the hang that still live."""
        alive = []
        for pid in map(int, self.read("hung").split()):
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@pytest.fixture
def ci(tmp_path):
    yield (ci := Ci(tmp_path))
    for process in ci.hung():
        process.kill()


BEFORE = dict.fromkeys(["gpu", "versions", "build", "doctor"], "passed")
TESTS = dict.fromkeys(["kernels", "scheduler", "operating"], "passed")
FIRST = BEFORE | TESTS | {"benchmark-bandwidth": "passed", "benchmark-one_rank": "passed"}


def test_the_workflows_parts_run_every_gpu_test_and_the_first_part_some(ci):
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    tests = re.findall(
        r"(tests/\w+/\w+\.py)(::\w+)", subprocess.check_output(collect, cwd=ROOT, text=True)
    )
    files = {file for file, _ in tests}
    parts = re.search(r"part: \[(.*)\]", (ROOT / ".github/workflows/ci.yml").read_text())[1]
    assert ci.run(*parts.split(", ")) == (0, "")
    assert set(re.findall(r"-m gpu (\S+)", ci.read("calls"))) == files
    assert ci.run("first") == (0, "")
    assert set(re.findall(r"-m gpu (\S+)", ci.read("calls"))) <= files | set(map("".join, tests))


def test_a_failure_is_named_and_does_not_stop_the_rest(ci):
    status, errors = ci.run(FAILING="test_experts")
    assert status == 1 and "these failed: experts;" in errors and "one_rank.py" in ci.read("calls")
    status, errors = ci.run("modles")
    assert status == 1 and "no part named 'modles'" in errors


def test_the_first_part_reports_the_machine_and_the_tables(ci):
    assert (ci.run("first"), ci.verdicts()) == ((0, ""), FIRST)
    report = ci.read("logs/report.md")
    for output in (
        "nvidia-smi",
        "GPUs: 1",
        "doctor\n`",
        "bandwidth.py --check",
        "one_rank.py --check",
    ):
        assert output in report
    assert "pytest" not in report


def test_the_first_part_fits_ten_minutes_even_if_every_step_hangs(ci):
    ci.run("first")
    limits = {name: int(n) for n, name in re.findall(r"(\d+) \d+/(.+)/", ci.read("limits"))}
    together = [max(limits.pop(name) for name in names) for names in (TESTS, ["versions", "build"])]
    grace = 5  # to end, and for the sweep
    assert sum(seconds + grace for seconds in [*together, *limits.values()]) < 600


def test_a_missed_target_is_told_from_a_crash(ci):
    assert ci.run("first", MISSING="bandwidth", FAILING="one_rank")[0] == 1
    bad = {"benchmark-bandwidth": "MISSED A TARGET", "benchmark-one_rank": "FAILED"}
    assert ci.verdicts() == FIRST | bad
    assert "one_rank.py --check\nTraceback" in ci.read("logs/report.md")
    assert ci.run("first", MISSING="bandwidth")[0] == 1


@pytest.mark.parametrize("step", ["scheduler", "benchmark-bandwidth"])
def test_a_hang_leaves_no_process_and_the_rest_goes_on(ci, step):
    word = step.removeprefix("benchmark-")
    assert ci.run("first", HANGING=word)[0] == 1
    assert ci.verdicts() == FIRST | {step: "TIMED OUT"}
    assert ci.read("hung") and not ci.hung()
    assert f"{word}.py" in ci.read("logs/report.md")


@pytest.mark.parametrize(
    ("failing", "verdicts"),
    [
        ("query-gpu", {"gpu": "FAILED"}),
        ("torch", {"gpu": "passed", "versions": "FAILED", "build": "passed"}),
        ("build_ext", {"gpu": "passed", "versions": "passed", "build": "FAILED"}),
        ("doctor", FIRST | {"doctor": "FAILED"}),
    ],
)
def test_a_bad_start_is_reported_in_place_of_the_last_run(ci, failing, verdicts):
    ci.run("first")
    assert (ci.run("first", FAILING=failing)[0], ci.verdicts()) == (1, verdicts)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
@pytest.mark.parametrize("step", ["scheduler", "benchmark-one_rank"])
def test_a_run_that_is_cut_short_has_its_report(ci, step, number):
    with ci.start("first", HANGING=step.removeprefix("benchmark-")) as process:
        wait_until(lambda: ci.read("hung"), 60, "nothing hung")
        process.send_signal(number)
    assert process.returncode
    assert ci.verdicts().items() >= (BEFORE | {step: "CUT SHORT"}).items()
    assert number == signal.SIGKILL or not ci.hung()
