"""`ntp-ext train` with stages, and the commands around it."""

import json
import os
import signal

import pytest
from answers import call
from command import NTP_EXT, events, run, start, torchrun, wait_until
from small_run import assert_equals_one_process
from test_operating import ENDLESS, GENTLE, await_steps
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

slow = pytest.mark.slow


@slow
def test_a_run_loses_a_stage_gets_it_back_and_resumes_without_stages(flags, tmp_path):
    out = tmp_path / "out"
    with start(*flags, *ENDLESS, "--tp", "1x2", "--pp", 2, "--device", "cpu") as job:
        await_steps(out, job)
        os.kill(events(out, "layout")[0]["pids"][1][0], signal.SIGKILL)
        wait_until(lambda: len(events(out, "layout")) == 2, 60, "no recovery")
        await_steps(out, job)
        workers = json.loads(call("status", out, "--json")[1])["workers"]
        places = [
            [each[key] for key in ("replica", "stage", "group", "layers")] for each in workers
        ]
        assert places == [[0, 0, 0, [[0, 2]]], [1, 0, 2, [[0, 1]]], [1, 1, 3, [[1, 2]]]]
        assert "layout 1,1/1, launched at 1/1,1/1" in call("status", out)[1]
        assert "pass --group" in call("join", out, "--replica", 0)[2]
        with start(*NTP_EXT, "join", out, "--group", 1) as joiner:
            joiner.await_output("is shard 0 of stage 1 of replica 0")
            await_steps(out, job)
            job.process.send_signal(signal.SIGINT)
            code, output = job.finish()
            assert (code, joiner.finish()[0]) == (130, 130), output
    assert "a replica at 1/1 has layers 0 / 1" in output

    last = events(out, "step")[-1]["step"]
    for steps, more in (last + 1, ()), (last + 2, ("--tp", 3)):
        code, output = run(*NTP_EXT, "train", "--out", out, "--resume", "--steps", steps, *more)
        assert code == 0, output
        if not more:
            assert call("export", out, tmp_path / "exported")[0] == 0
            folders = out / "model", tmp_path / "exported"
            models = map(AutoModelForCausalLM.from_pretrained, folders)
            assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)
    layouts = [1] * 4, [1] * 3, [1] * 4, [1] * 4, [3]
    assert_equals_one_process(out, *layouts, steps=last + 2, lr=GENTLE)
    assert [each["stages"] for each in events(out, "layout")] == [
        [2, 2],
        [1, 2],
        [2, 2],
        [2, 2],
        [1],
    ]
    code, report, _ = call("report", out)
    assert (code, " 1,1/1 " in report) == (0, True)
    changes = json.loads(call("report", out, "--json")[1])["changes"]
    assert [change["replicas"] for change in changes] == [[0, 1]] * 4 + [[0]]


@slow
def test_under_torchrun_each_host_is_a_stage(flags, tmp_path):
    arguments = [*flags, "--pp", 2, "--device", "cpu"]
    for code, output in torchrun((2, arguments), (1, arguments)):
        assert code == 0 and "spans" not in output, output
    assert_equals_one_process(tmp_path / "out", [2, 1])
    assert events(tmp_path / "out", "layout")[0]["stages"] == [2]


@slow
def test_a_group_over_two_hosts_gets_a_warning_and_trains(flags, tmp_path):
    arguments = [*flags, "--tp", 2, "--device", "cpu"]
    (first, output), (second, _) = torchrun((1, arguments), (1, arguments))
    assert (first, second, output.count("workers 0 to 1 spans NVLink domains")) == (0, 0, 1)
    assert_equals_one_process(tmp_path / "out", [2])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--tp 1,1/1/1", "2 layers, which is too few for 3 stages"),
        ("--tp 1 --pp 2 --interleave 2", "too few for 2 stages of 2 chunks each"),
        ("--tp 1/1,1 --pp 2", "names its stages"),
        ("--tp 1/", "malformed layout"),
        ("--tp 8/8x64", "one host takes at most"),
    ],
)
def test_stages_that_cannot_be_are_refused_before_any_rank_starts(flags, tmp_path, more, words):
    code, output = run(*flags, *more.split())
    assert (code, words in output, (tmp_path / "out").exists()) == (2, True, False), output
