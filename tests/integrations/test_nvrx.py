"""Jobs under NVRx's own ft_launcher, with its rank monitors, on loopback."""

import os
import re
import signal
import sys
import time
from copy import deepcopy
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import program
import psutil
import pytest
import torch
from command import NTP_EXT, events, free_port, run, start, wait_until
from nvidia_resiliency_ext.fault_tolerance import FaultToleranceConfig
from oracle import assert_same_update
from small_run import assert_equals_one_process
from torch import nn

from ntp_ext.integrations import nvrx

pytestmark = pytest.mark.slow

SCRIPT = *NTP_EXT, "run", "--nvrx", Path(__file__).with_name("nvrx_job.py")
SILENCE = 12  # seconds, after which NVRx kills a rank
RESTART = "will restart worker group"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Lets the script import `program`, and clears away a killed launcher's sockets."""
    monkeypatch.setenv("PYTHONPATH", str(Path(program.__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("TORCH_ELASTIC_WORKER_IDENTICAL", "0")  # or NVRx 0.6 takes hosts for alike
    with TemporaryDirectory() as folder:  # a socket's path must be short
        monkeypatch.setenv("TMPDIR", folder)
        yield


def ft_launcher(*arguments, ranks=1, host=1, hosts=1, port=None, silence=SILENCE):
    """Hosts take their ranks in the order of their addresses."""
    flags = (
        f"--nnodes {hosts} --nproc-per-node {ranks} --max-restarts 3 --monitor-interval 0.5 "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port or free_port()} "
        f"--rdzv-conf is_host={host == 1} --local-addr 127.0.0.{host} "
        f"--ft-rank-heartbeat-timeout {silence} --ft-workload-check-interval 0.5"
    )
    return start(Path(sys.executable).with_name("ft_launcher"), *flags.split(), *arguments)


def pid_of(launcher, line):
    return int(launcher.await_output(rf"{line} in pid (\d+)\n")[1])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_kill_restarts_nothing_and_the_loss_of_the_last_copy_restarts_once(tmp_path):
    job, place = (*SCRIPT, tmp_path), {"hosts": 2, "port": free_port()}
    unchecked = "--ft-node-health-check-interval", "inf"
    with ft_launcher(*unchecked, *job, ranks=2, **place) as first:
        with ft_launcher(*job, host=2, **place) as second:
            os.kill(pid_of(first, "worker 0 at 2,1"), signal.SIGKILL)
            last = pid_of(first, "worker 1 at 1,1")
            time.sleep(SILENCE + 2)
            (tmp_path / "evaluate").touch()
            pid_of(first, "evaluating")
            time.sleep(SILENCE + 2)
            (tmp_path / "evaluate").unlink()
            second.process.terminate()
            pid_of(first, "worker 1 at 1")
            assert RESTART not in first.output() + second.finish()[1]
        wait_until(lambda: any(tmp_path.glob("checkpoints/step-*")), 60, "nothing was saved")
        os.kill(last, signal.SIGKILL)
        first.await_output(RESTART)
        (tmp_path / "enough").touch()
        # A new host, whose launcher has counted no restart.
        with ft_launcher(*job, host=3, **place) as third:
            (status, output), (other, _) = first.finish(), third.finish()
    assert (status, other, output.count(RESTART)) == (0, 0, 1), output
    assert "the job did not recover from that" in output
    assert "FT timeout" not in output and "health check restarts" not in output

    steps, weights = torch.load(tmp_path / "weights.pt")
    resumed = int(re.findall(r"begins after step (\d+)", output)[-1])
    assert steps - 1 == resumed > 0
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
    before, optimizer = deepcopy(model.state_dict()), program.optimizer_for(model)
    for batch in map(program.batch, range(steps)):
        optimizer.zero_grad()
        program.loss(model, batch).div(len(batch["x"])).backward()
        optimizer.step()
    assert_same_update(weights, model.state_dict(), before)


def test_a_stuck_job_is_restarted_with_no_orphan_and_a_refusal_is_not(tmp_path):
    (tmp_path / "stuck").touch()
    with ft_launcher(*SCRIPT, tmp_path, silence=4) as launcher:
        stuck = pid_of(launcher, "begins after step 0")
        (tmp_path / "stuck early").touch()
        early = pid_of(launcher, "stuck before init")
        (tmp_path / "bad flag").touch()
        psutil.Process(early).parent().kill()  # as NVRx does
        status, output = launcher.finish()
    assert is_gone(stuck) and is_gone(early)
    assert "Did not get subsequent heartbeat" in output
    assert "--ft-node-health-check-interval inf" in output
    refusals = 1 if nvrx._release() < (0, 6) else 2  # which then use up the restarts
    assert (status, output.count("error: worker 0 exited with status 2")) == (1, refusals), output


def test_the_command_resumes_after_a_restart_and_saves_when_its_launcher_dies(flags, tmp_path):
    out, rest = tmp_path / "out", "--resume --nvrx --checkpoint-every 2 --steps 99999 --device cpu"
    with ft_launcher(*flags, *rest.split(), silence=600) as launcher:
        wait_until(lambda: any(out.glob("checkpoints/step-*")), 120, "nothing was saved")
        os.kill(events(out, "layout")[0]["pids"][0][0], signal.SIGKILL)
        launcher.await_output("resumed from")
        wait_until(lambda: len(events(out, "layout")) == 2, 60, "the job did not go on")
        worker = psutil.Process(events(out, "layout")[1]["pids"][0][0])
        ours = worker.pid, worker.ppid()
        launcher.process.kill()
        steps = int(launcher.await_output(r"step (\d+) is saved in")[1]) + 1
        wait_until(lambda: all(map(is_gone, ours)), 60, "the job outlived its launcher")
    status, output = run(*flags, "--resume", "--steps", steps, "--tp", 1)
    assert status == 0, output
    assert_equals_one_process(out, [1], [1], [1], steps=steps)


def test_a_timeout_that_would_end_a_healthy_job_is_refused():
    settings = FaultToleranceConfig(rank_out_of_section_timeout=60)
    with pytest.raises(ValueError, match="opens no sections"):
        nvrx._review(settings)


@pytest.mark.parametrize("command", [("run", "--nvrx", "script.py"), ("train", "--nvrx")])
def test_heartbeats_need_the_launcher(command, tmp_path):
    refusal = "error: --nvrx is for a job that NVRx's ft_launcher starts\n"
    assert run(*NTP_EXT, *command, cwd=tmp_path) == (2, refusal)


def test_the_command_needs_a_resume_for_a_restart(flags):
    status, output = run(*flags, "--nvrx", "--dry-run")
    assert (status, "--nvrx needs --resume" in output) == (2, True), output


@pytest.mark.parametrize(
    ("found", "message"),
    [(metadata.PackageNotFoundError, "pip install"), (["0.3.0"], "0.4.1 or later, not 0.3.0")],
)
def test_a_missing_or_old_nvrx_is_named(found, message):
    with patch.object(metadata, "version", side_effect=found), pytest.raises(ValueError) as error:
        nvrx.supervise(["script.py"])
    assert message in str(error.value)
