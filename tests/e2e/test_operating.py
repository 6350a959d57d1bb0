"""`ntp-ext train` as its operator meets it: deaths, signals, resumes and the other commands."""

import json
import os
import signal
from functools import partial

import pytest
import torch
import typer
from command import NTP_EXT, events, run, start, wait_until
from small_run import assert_equals_one_process
from transformers import AutoModelForCausalLM

from ntp_ext.cli.commands.drain import drain
from ntp_ext.cli.commands.export import export
from ntp_ext.cli.commands.join import join
from ntp_ext.cli.commands.status import status
from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.metrics import Change, Metrics, StepResult
from ntp_ext.metrics.log import MetricsLog
from ntp_ext.metrics.recorder import Recorder
from ntp_ext.plan import Layout

GENTLE = 1e-4  # a learning rate at which rounding does not add up over any number of steps
ENDLESS = "--steps", 10**6, "--lr", GENTLE


def await_steps(out, running, more=2):
    wanted = len(events(out, "step")) + more
    wait_until(lambda: len(events(out, "step")) >= wanted, 120, running.output())


def refusal(capsys, command, *arguments, **options):
    with pytest.raises(typer.Exit) as stop:
        command(*arguments, **options)
    return stop.value.exit_code, capsys.readouterr().err


@pytest.fixture(autouse=True)
def keep_ctrl_c():
    """The commands reset it."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


def test_an_injected_failure_of_the_log_writer_says_what_it_cost(flags, tmp_path, device):
    code, output = run(*flags, "--tp", "3,2", "--inject-failure", "2:0", "--device", device.type)
    assert code == 0, output
    assert "going on at 2,2 with step 2, with no step lost; it cost" in output
    assert_equals_one_process(tmp_path / "out", [3, 2], [2, 2])
    first, last = (layout["pids"] for layout in events(tmp_path / "out", "layout"))
    assert last == [first[0][1:], first[1]]


@pytest.mark.slow
def test_a_day_in_the_life_of_a_run(flags, tmp_path, capsys):
    out = tmp_path / "out"
    with start(*flags, *ENDLESS, "--tp", "2,2", "--device", "cpu") as job:
        await_steps(out, job)
        for process in job.family():
            listening = [c for c in process.net_connections() if c.status == "LISTEN"]
            assert {each.laddr.ip for each in listening} <= {"127.0.0.1"}
        os.kill(events(out, "layout")[0]["pids"][1][0], signal.SIGKILL)
        wait_until(lambda: len(events(out, "layout")) == 2, 60, "no recovery")
        await_steps(out, job)
        status(str(out), as_json=True)
        state = json.loads(capsys.readouterr().out)
        assert (state["tp"], [each["worker"] for each in state["workers"]]) == ("2,1", [0, 1, 3])
        assert "worker 2 (pid" in state["deaths"][0]

        with pytest.raises(ValueError, match="still going"):  # a launch that checked too early
            RunFolder(out).claim(RunFolder(out).read_record(), resume=True)
        assert "workers 0, 1, 3 cannot leave" in refusal(capsys, drain, str(out), [0, 1, 3])[1]
        assert "has no worker 2" in refusal(capsys, drain, str(out), [2])[1]
        assert "--replica must be" in refusal(capsys, join, str(out), replica=2)[1]
        with start(*NTP_EXT, "join", out) as joiner:
            joiner.await_output("is shard 1 of replica 1")
            await_steps(out, job)
            drain(str(out), [0])
            assert capsys.readouterr().out == "worker 0 left, and the layout is 1,2\n"
            await_steps(out, job)
            job.process.send_signal(signal.SIGINT)
            code, output = job.finish()
            assert (code, joiner.finish()[0]) == (130, 130), output
    last = events(out, "step")[-1]["step"]
    assert f"step {last} is saved in" in output
    assert refusal(capsys, status, str(out)) == (1, f"error: no job is running at {out}\n")

    code, output = run(*flags, "--resume")
    assert (code, "has --lr 0.0001, and cannot go on with 0.1" in output) == (2, True)
    code, output = run(*NTP_EXT, "train", "--out", out, "--steps", last + 2, "--tp", 3, "--resume")
    assert code == 0, output
    layouts = [2, 2], [2, 1], [2, 1], [2, 2], [1, 2], [3]
    assert_equals_one_process(out, *layouts, steps=last + 2, lr=GENTLE)

    export(out, tmp_path / "exported")
    final, exported = map(
        AutoModelForCausalLM.from_pretrained, (out / "model", tmp_path / "exported")
    )
    torch.testing.assert_close(exported.state_dict(), final.state_dict(), rtol=0, atol=0)
    older, newer = sorted((out / "checkpoints").glob("step-*"))
    (newer / "rank-00001.safetensors").unlink()
    code, message = refusal(capsys, export, out, tmp_path / "second")
    assert (code, f"Try the older {older}" in message) == (2, True)
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
@pytest.mark.slow
def test_a_signal_to_every_process_saves_and_leaves_none(flags, tmp_path, number):
    out = tmp_path / "out"
    with start(*flags, *ENDLESS, "--tp", "2,1", within=["setsid"]) as job:
        await_steps(out, job)
        os.killpg(job.process.pid, number)
        code, output = job.finish()
    assert (code, "Traceback" in output) == (128 + number, False), output
    assert (out / f"checkpoints/step-{events(out, 'step')[-1]['step']:08d}").is_dir()


@pytest.mark.slow
def test_a_worker_that_comes_too_late_says_so(flags, tmp_path):
    with start(*flags, *ENDLESS, "--tp", "1") as job:
        await_steps(tmp_path / "out", job)
        with start(*NTP_EXT, "join", tmp_path / "out", "--", "-c", "while 1: pass") as joiner:
            wait_until(lambda: len(joiner.family()) == 2, 60, "no worker was started")
            job.process.terminate()
            assert joiner.finish()[1].splitlines()[1:] == [
                "worker 1 ended before it had joined the job"
            ]
        assert job.finish()[0] == 143


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_command(flags, tmp_path):
    with start(*flags, *ENDLESS, "--tp", "2,1") as job:
        await_steps(tmp_path / "out", job)
        job.process.kill()
        assert job.finish(linger=30)[0] == -signal.SIGKILL


def test_a_run_that_loses_its_only_copy_fails_and_names_it(flags):
    code, output = run(*flags, "--tp", "2", "--inject-failure", 2)
    assert code == 1
    assert "no worker holds rows 12 to 22 of model.embed_tokens.weight" in output


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("{", "cut short"), ('{"format": 2}', "has format 2")],
)
def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "run.json").write_text(content)
    code, text = refusal(capsys, status, str(tmp_path))
    assert (code, message in text) == (2, True)


def test_the_log_has_each_step_once_whichever_writer_dies(tmp_path):
    result = partial(StepResult, loss=1.0, grad_norm=1.0, tokens=1, samples=(1,))

    def writer(at):
        log = Recorder(Metrics(tmp_path), worker=0)
        log.layout(Change(Layout.of("1"), (0,), (1,), at, result(at) if at else None))
        return log

    writer(at=0).step(result(1), 0.1)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"event": "step", "ti')
    log = writer(at=2)  # the first died in the line of step 2
    log.step(result(2), 0.1)
    log.step(result(3), 0.1)
    log = writer(at=1)  # back to a checkpoint
    for step in 2, 3, 4:
        log.step(result(step), 0.1)
    assert [event["step"] for event in events(tmp_path, "step")] == [1, 2, 3, 4]
    assert [event["step"] for event in events(tmp_path, "redo")] == [2, 3]


@pytest.mark.parametrize(
    "damage",
    [b"\0" * 99, b"\0" * 99 + b"\n", b'{"event": "step", "st\0\0\0, "lost": 0.0}\n', b"\xff\n[]\n"],
)
def test_a_log_with_a_damaged_end_goes_on_and_is_named(tmp_path, caplog, damage):
    result = partial(StepResult, loss=1.0, grad_norm=1.0, tokens=1, samples=(1,))
    for at in 0, 1:
        log = MetricsLog(path := tmp_path / "metrics.jsonl")
        log.layout(Change(Layout.of("1"), (0,), (1,), 0, seconds=2.0))
        for step in range(1, at + 2):
            log.step(result(step), 0.0)
        path.write_bytes(path.read_bytes() + damage * (not at))
    assert [(e["step"], e["lost"]) for e in events(tmp_path, "step")] == [(1, 2.0), (2, 4.0)]
    assert str(path) in caplog.text


@pytest.mark.parametrize("successor", [0, 1], ids=["resumed", "shrunken"])
def test_a_writer_that_wakes_after_another_took_over_writes_nothing(tmp_path, successor):
    old = MetricsLog(path := tmp_path / "metrics.jsonl")
    old.layout(Change(Layout.of("1,1"), (0, 1), (1, 2), 0))
    MetricsLog(path).layout(Change(Layout.of("1"), (successor,), (3,), 0))
    before, result = path.read_bytes(), StepResult(1, 1.0, 1.0, 1, (1,))
    assert (old.step(result, 0.1), old.evaluation(1, 1.0)) == (False, False)
    assert path.read_bytes() == before
