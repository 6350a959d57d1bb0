"""A user's own script under stock torchrun, on hosts that are processes or network namespaces."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, suppress

import network
import program
import psutil
import pytest
import torch
from command import NTP_EXT, agent, agents, free_port, run, start, wait_until
from oracle import assert_same_update
from torch import nn

pytestmark = pytest.mark.slow

SCRIPT = program.__file__


def await_line(running, worker, layout):
    """Returns the worker's pid."""
    pattern = rf"worker {worker} pid (\d+) at {layout}\n"
    return int(running.await_output(pattern)[1])


def assert_equals_one_process(folder):
    steps, weights = torch.load(folder / "weights.pt")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = program.optimizer_for(model)
    for index in range(steps):
        (program.loss(model, program.batch(index)) / 6).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_update(weights, model.state_dict(), first)


def test_a_script_survives_a_kill_and_a_freeze_and_grows_back(tmp_path):
    port, script = free_port(), [SCRIPT, tmp_path]
    with agents((3, script), (1, [*NTP_EXT, "run", *script]), port=port) as (first, second):
        os.kill(await_line(first, 0, "3,1"), signal.SIGKILL)
        os.kill(await_line(first, 2, "2,1"), signal.SIGSTOP)
        await_line(first, 1, "1,1")
        address = f"127.0.0.1:{port}"
        with start(*NTP_EXT, "join", address, "--replica", 1, "--", *script) as joiner:
            await_line(joiner, 4, "1,2")
            code, output = run(*NTP_EXT, "status", address)
            assert (code, "layout 1,2, launched at 3,1" in output) == (0, True), output
            (tmp_path / "enough").touch()
            outcomes = [each.finish() for each in (first, second, joiner)]
    assert [code for code, _ in outcomes] == [0, 0, 0], outcomes
    assert "going on at 2,1 with step" in outcomes[0][1]
    assert_equals_one_process(tmp_path)


def test_an_exception_ends_every_host_with_its_traceback(tmp_path):
    (tmp_path / "bug").touch()
    with agents((2, [SCRIPT, tmp_path]), (1, [SCRIPT, tmp_path])) as hosts:
        for code, output in (each.finish() for each in hosts):
            assert code != 0
            assert 'KeyError: "a bug of the user\'s"' in output


def test_sigterm_drains_another_host_and_saves_on_the_first(tmp_path):
    with agents((2, [SCRIPT, tmp_path]), (1, [SCRIPT, tmp_path])) as (first, second):
        await_line(second, 2, "2,1")
        second.process.terminate()
        await_line(first, 0, "2")
        second.finish()
        for supervisor in psutil.Process(first.process.pid).children():
            supervisor.terminate()  # as systemd does, and torchrun then repeats it
        first.process.terminate()
        assert "is saved in" in first.finish()[1]
    (saved,) = (tmp_path / "checkpoints").iterdir()
    (tmp_path / "enough").touch()
    assert run(SCRIPT, tmp_path)[0] == 0
    assert torch.load(tmp_path / "weights.pt")[0] == int(saved.name.removeprefix("step-")) + 1
    assert_equals_one_process(tmp_path)


@pytest.mark.parametrize("is_drained", [False, True], ids=["killed", "drained"])
def test_a_job_that_lost_a_host_ends_quietly_on_the_others(tmp_path, is_drained):
    with agents(*[(1, [SCRIPT, tmp_path])] * 3) as (first, slow, lost):
        await_line(lost, 2, "1,1,1")
        for process in [lost.process] if is_drained else lost.family():
            with suppress(psutil.NoSuchProcess):
                process.terminate() if is_drained else process.kill()
        await_line(first, 0, "1,1")
        slow.process.send_signal(signal.SIGSTOP)  # its agent alone
        (tmp_path / "enough").touch()
        wait_until(lambda: len(slow.family()) == 1, 60, "the job did not end")
        with suppress(subprocess.TimeoutExpired):
            first.process.wait(4)
        slow.process.send_signal(signal.SIGCONT)
        for code, output in first.finish(), slow.finish():
            assert (code, "Traceback" in output) == (0, False), output


def test_the_loss_of_the_stores_host_ends_the_others_and_says_so(tmp_path):
    with agents((1, [SCRIPT, tmp_path]), (1, [SCRIPT, tmp_path])) as (first, second):
        await_line(second, 1, "1,1")
        first.kill()
        code, output = second.finish()
    assert code != 0
    assert "lost the job's store" in output


def test_a_host_that_is_cut_off_is_left_behind_and_cannot_come_back(tmp_path):
    with network.hosts(2) as hosts, ExitStack() as stack:
        first, second = (
            stack.enter_context(
                start(*agent(index, 2, 2, 29500, "10.77.0.1"), SCRIPT, tmp_path, within=host.enter)
            )
            for index, host in enumerate(hosts)
        )
        await_line(second, 3, "2,2")
        hosts[1].unplug()
        await_line(first, 0, "2")
        hosts[1].plug_in()
        wait_until(lambda: len(second.family()) <= 3, 60, "the excluded workers live on")
        (tmp_path / "enough").touch()
        code, output = first.finish()
        second.finish()
    assert code == 0, output
    assert "worker 3 went silent with its host" in output
    assert output.count("going on at") == 1, re.sub("worker . pid.*\n", "", output)
    assert_equals_one_process(tmp_path)
