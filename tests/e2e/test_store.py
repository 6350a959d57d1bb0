"""`--store`, where no host is special. Hosts are network namespaces, each with a member of etcd."""

import json
import os
import re
import signal
import time
from contextlib import ExitStack, contextmanager

import network
import pytest
from answers import call
from command import NTP_EXT, agent, events, free_port, run, start, wait_until
from etcd import Cluster
from small_run import assert_equals_one_process
from test_operating import ENDLESS, GENTLE, await_steps

from ntp_ext.control import Address

pytestmark = pytest.mark.slow

PASSWORD = "swordfish"


@contextmanager
def job_on_three_hosts(flags, ranks):
    with network.hosts(3) as hosts, ExitStack() as stack:
        addresses, prefixes = zip(*hosts, strict=True)
        etcd = stack.enter_context(Cluster(hosts=addresses, prefixes=prefixes))
        train = [*flags, *ENDLESS, "--device", "cpu", "--store", etcd.url, "--checkpoint-every", 20]
        agents = [
            stack.enter_context(
                start(*agent(index, 3, count, 29500, addresses[0]), *train, within=prefixes[index])
            )
            for index, count in enumerate(ranks)
        ]
        yield hosts, etcd, agents


def await_layouts(out, count, running):
    wait_until(lambda: len(events(out, "layout")) >= count, 120, running.output())
    await_steps(out, running)


def stop_and_compare(out, host, agents, *layouts):
    for each in agents:
        each.process.terminate()  # as Slurm does
    assert any("is saved in" in output for _, output in [each.finish() for each in agents])
    steps = events(out, "step")[-1]["step"] + 1
    resume = "train", "--out", out, "--resume", "--steps", steps, "--tp", 1
    with start(*NTP_EXT, *resume, within=host.enter) as resumed:
        code, output = resumed.finish()
    assert code == 0, output
    assert_equals_one_process(out, *layouts, [1], steps=steps, lr=GENTLE)


def test_a_job_loses_etcds_leader_in_a_recovery_and_then_its_first_host(flags, tmp_path):
    out = tmp_path / "out"
    with job_on_three_hosts(flags, (1, 2, 1)) as (hosts, etcd, agents):
        await_layouts(out, 1, agents[0])
        leader, (_, (victim, _), (laggard,)) = etcd.leader(), events(out, "layout")[0]["pids"]
        os.kill(laggard, signal.SIGSTOP)  # which holds the recovery open
        os.kill(victim, signal.SIGKILL)
        time.sleep(1)
        etcd.kill(leader)
        os.kill(laggard, signal.SIGCONT)
        await_layouts(out, 2, agents[0])
        etcd.restart(leader)
        wait_until(lambda: "header" in etcd.ask(leader, "kv/range", key="AA=="), 60, "no member")

        agents[0].kill()
        etcd.kill(0)
        await_layouts(out, 3, agents[1])
        stop_and_compare(out, hosts[1], agents[1:], [1, 2, 1], [1, 1, 1], [1, 1])


def test_the_writer_of_the_log_is_cut_off_and_comes_back_to_no_effect(flags, tmp_path):
    out = tmp_path / "out"
    with job_on_three_hosts(flags, (1, 1, 1)) as (hosts, _, agents):
        await_layouts(out, 1, agents[0])
        hosts[0].unplug()
        await_layouts(out, 2, agents[1])
        hosts[0].plug_in()
        family, pid = agents[0].family, events(out, "layout")[0]["pids"][0][0]
        wait_until(lambda: pid not in [each.pid for each in family()], 60, "the worker lives on")
        await_steps(out, agents[1])
        stop_and_compare(out, hosts[1], agents[1:], [1, 1, 1], [1, 1])


def test_an_operator_finds_a_guarded_job_and_no_secret_or_key_stays(flags, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with Cluster(tls=True, password=PASSWORD) as etcd:
        for name, value in etcd.environment.items():
            monkeypatch.setenv(name, value)
        options = "--tp", "2,1", "--device", "cpu", "--store", etcd.url, "--checkpoint-every", 2
        with start(*flags, *ENDLESS, *options) as job:
            await_steps(out, job, more=6)
            began = time.time()
            os.kill(events(out, "layout")[0]["pids"][0][0], signal.SIGKILL)
            await_layouts(out, 2, job)
            status = json.loads(call("status", "--store", etcd.url, "--json")[1])
            assert began < status["death_times"][0] < time.time()
            assert 0 <= status["step_age"] < 60 and not status["at_risk"]
            await_steps(out, job)  # the store can have a step before the log does
            assert status["loss"] in [step["loss"] for step in events(out, "step")]
            assert re.fullmatch(r".*/step-\d+", status["checkpoint"])
            assert call("drain", out, 2)[0] == 0
            assert "one more death goes back to that checkpoint" in call("status", etcd.url)[1]
            with start(*NTP_EXT, "join", out, "--store", etcd.url) as joiner:
                joiner.await_output("is shard")
                job.process.send_signal(signal.SIGINT)
                (code, output), (_, joiners) = job.finish(), joiner.finish()
        assert (code, Address.all_in_etcd(etcd.url)) == (130, []), output
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d.* step ", output, re.MULTILINE), output
    files = [file.read_text() for file in out.rglob("*.json*")]
    assert not any(PASSWORD in text or "client.key" in text for text in [output, joiners, *files])


def test_a_job_that_was_killed_whole_resumes_though_its_keys_are_left(flags, tmp_path, etcd):
    out = tmp_path / "out"
    options = "--tp", "1,1", "--store", etcd.url, "--checkpoint-every", 2, "--heartbeat-timeout", 3
    resume = *NTP_EXT, "train", "--out", out, "--resume"
    with start(*flags, *ENDLESS, "--device", "cpu", *options) as job:
        await_steps(out, job, more=6)
        assert run(*resume)[0] == 2
    assert "no job is running" in call("status", out)[2]
    steps = events(out, "step")[-1]["step"] + 2
    code, output = run(*resume, "--steps", steps)
    assert code == 0, output
    assert events(out, "step")[-1]["step"] == steps


def test_an_etcd_that_is_not_there_is_refused(flags, tmp_path):
    code, output = run(*flags, "--store", f"etcd://127.0.0.1:{(port := free_port())}")
    assert (code, "cannot use the store" in output, str(port) in output) == (2, True, True), output
    assert not (tmp_path / "out").exists()
