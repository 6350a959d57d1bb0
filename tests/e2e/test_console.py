"""A job goes on, and saves, whatever happens to its console."""

import fcntl
import os
import pty
import signal
import subprocess
import sys

import pytest
from command import NTP_EXT, agent, events, free_port, run, start, wait_until

from ntp_ext import __version__

pytestmark = pytest.mark.slow

ENDLESS = "--steps", 10**6, "--lr", 1e-4
FLOOD = """
import os, pathlib, sys
import ntp_ext

with ntp_ext.init(device="cpu") as job:
    for _ in range(2000):
        print("x" * 4000)
        os.write(2, b"y" * 4000)  # as a library in C would
    pathlib.Path(sys.argv[1], str(job.rank)).touch()
"""
RELAYED = """
import os, subprocess, sys
from ntp_ext.console import relayed_console

with relayed_console():
    subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""
LINES = "import os\nfor n in range({}): os.write(1 + n % 2, b'%d\\n' % n)"


def shell(line):
    return ["setsid", "bash", "-o", "pipefail", "-c", line, "-"]


def relayed(program, **streams):
    return subprocess.Popen([sys.executable, "-c", RELAYED, program], **streams)


def assert_stops_with_a_save(job, out, number):
    wait_until(lambda: events(out, "step"), 120, job.output())
    os.killpg(job.process.pid, number)
    status, output = job.finish(linger=30)
    assert (out / f"checkpoints/step-{events(out, 'step')[-1]['step']:08d}").is_dir(), output
    assert len(events(out, "layout")) == 1
    return status


def test_ctrl_c_saves_though_it_ends_the_reader_of_the_output(flags, tmp_path):
    # The shell's own trap keeps it alive to give the status, and every step prints.
    chatty = "--eval-data", tmp_path / "data.jsonl", "--eval-every", 1
    line = 'trap : INT; "$@" 2>&1 | tee /dev/null; exit ${PIPESTATUS[0]}'
    with start(*flags, *ENDLESS, *chatty, "--tp", "2,1", within=shell(line)) as job:
        assert assert_stops_with_a_save(job, tmp_path / "out", signal.SIGINT) == 130


@pytest.mark.parametrize("console", [">/dev/full 2>&1", ">&- 2>&-"], ids=["full", "closed"])
def test_a_run_ends_well_on_a_console_that_takes_nothing(flags, tmp_path, console):
    with start(*flags, "--tp", "1,1", within=shell(f'exec "$@" {console}')) as job:
        assert job.finish() == (0, "")
    assert (len(events(tmp_path / "out", "step")), (tmp_path / "out/model").is_dir()) == (3, True)


def test_a_hang_up_saves(flags, tmp_path):
    with start(*flags, *ENDLESS, "--tp", "2,1", within=["setsid"]) as job:
        assert assert_stops_with_a_save(job, tmp_path / "out", signal.SIGHUP) == 129


def test_under_nohup_a_hang_up_is_nothing_and_a_schedulers_warning_saves(flags, tmp_path):
    out = tmp_path / "out"
    with start(*flags, *ENDLESS, "--tp", "1,1", within=["setsid", "nohup"]) as job:
        wait_until(lambda: events(out, "step"), 120, job.output())
        os.killpg(job.process.pid, signal.SIGHUP)
        later = len(events(out, "step")) + 30
        wait_until(lambda: len(events(out, "step")) > later, 60, "the job stopped")
        assert assert_stops_with_a_save(job, out, signal.SIGUSR1) == 128 + signal.SIGUSR1


def test_a_script_floods_a_console_that_nobody_reads(tmp_path):
    (tmp_path / "flood.py").write_text(FLOOD)
    os.mkfifo(pipe := tmp_path / "console")
    unread = os.open(pipe, os.O_RDWR)
    command = *agent(0, 1, 2, free_port()), tmp_path / "flood.py", tmp_path
    with start(*command, within=shell(f'exec "$@" >{pipe} 2>&1')) as job:
        assert job.finish()[0] == 0
    os.close(unread)
    assert all((tmp_path / rank).exists() for rank in "01")


def test_a_console_that_is_read_gets_everything_in_order():
    process = relayed(LINES.format(50_000), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert list(map(int, process.communicate(timeout=60)[0].split())) == [*range(50_000)]


def test_a_console_that_is_read_late_gets_the_last_words(tmp_path):
    program = f"print('x' * 10**7, 'last', flush=True); open({str(tmp_path / 'done')!r}, 'w')"
    process = relayed(program, stdout=subprocess.PIPE)
    fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
    wait_until((tmp_path / "done").exists, 60, "the program was held up")
    output = process.communicate(timeout=60)[0]
    assert (b"output was dropped" in output, output[-5:]) == (True, b"last\n")


def test_a_terminal_stays_one_and_may_go_away():
    screen, terminal = pty.openpty()
    program = "import os, sys; print(os.isatty(1), flush=True); input(); print('x' * 10**5)"
    process = relayed(program, stdin=subprocess.PIPE, stdout=terminal, stderr=terminal)
    os.close(terminal)
    assert os.read(screen, 4) == b"True"
    os.close(screen)
    process.communicate(b"\n", timeout=60)
    assert process.returncode == 0


def test_the_version_is_shown():
    assert run(*NTP_EXT, "--version") == (0, f"ntp-ext {__version__}\n")
