"""Training through faults with the job's store in etcd, and through faults of etcd."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import torch
from etcd import Cluster
from faults import Fault, assert_as_if_nothing_happened, drain, survive, train, warm_up
from oracle import batches
from ranks import Ranks
from test_hangs import hang

from ntp_ext import Checkpoints, Elastic
from ntp_ext.comm import JobFailure, Member
from ntp_ext.control import Address
from ntp_ext.control.membership import Event
from ntp_ext.launch.start import start_job

slow = pytest.mark.slow


def send(number, pids, job):
    for pid in pids:
        os.kill(pid, number)


def test_a_job_loses_its_first_worker_and_grows_back(etcd):
    faults = Fault(0, 2, "backward"), Fault(2, 5, "between", drain)
    survive(Ranks(etcd=etcd.url), "2,1/1", "2,1", *faults, joins=[3], data=batches(steps=6))


@slow
@pytest.mark.parametrize("phase", ["quorum", "fetch", "connect"])
def test_etcds_leader_can_die_at_any_point_of_a_recovery(phase):
    with Cluster(3) as etcd:
        leader = etcd.processes[etcd.leader()]
        faults = Fault(0, 3), Fault(1, 3, phase, partial(send, signal.SIGKILL, [leader.pid]))
        survive(Ranks(etcd=etcd.url), "3,2", "2,2", *faults)
        assert leader.wait(1) == -signal.SIGKILL


@slow
def test_two_jobs_in_one_etcd_do_not_meet(etcd):
    ranks = Ranks(etcd=etcd.url)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(ranks, "2,1", train, batches(steps=5))
        survive(ranks, "2,1", "1,1", Fault(0, 2))
    assert [outcome.changes for outcome in other.result()] == [[]] * 3
    assert_as_if_nothing_happened(other.result(), batches(steps=5))


def freeze_for(seconds, pids, job):
    send(signal.SIGSTOP, pids, job)
    thaw = f"(sleep {seconds}; kill -CONT {' '.join(map(str, pids))}) &"
    subprocess.run(thaw, shell=True, check=True)


@slow
def test_a_death_waits_for_etcd_to_have_a_quorum_again():
    with Cluster(3) as etcd:
        pids = [process.pid for process in etcd.processes.values()]
        faults = Fault(1, 2, "between", partial(freeze_for, 4, pids[:2])), Fault(1, 2)
        survive(Ranks(etcd=etcd.url), "2,2", "1,2", *faults)


def train_and_save(job, steps, folder, faults=(), **options):
    checkpoints = Checkpoints(folder, every=10**6)
    return train(job, batches(steps=steps), faults, checkpoints=checkpoints, **options)


@slow
def test_a_job_whose_etcd_stays_away_saves_and_stops(ranks, tmp_path):
    with Cluster(3) as etcd:
        pids = [process.pid for process in etcd.processes.values()]
        lose_quorum = [Fault(0, 2, "between", partial(send, signal.SIGKILL, pids[:2]))]
        with pytest.raises(JobFailure, match=r"store|etcd"), patch("ranks._assert_all_fired"):
            options = {"heartbeat": 3, "pause": 1}
            Ranks(etcd=etcd.url)("2,1", train_and_save, 40, tmp_path, lose_quorum, **options)
    (saved,) = tmp_path.iterdir()
    steps = int(saved.name.removeprefix("step-"))
    outcomes = ranks("2", train_and_save, steps + 1, tmp_path)
    assert len(outcomes[0].results) == 1 < steps
    assert_as_if_nothing_happened(outcomes, batches(steps=steps + 1))


@slow
def test_a_worker_that_hangs_is_excluded(etcd):
    survive(Ranks(etcd=etcd.url), "2,1", "1,1", Fault(0, 3, "forward", hang), hang_timeout=2)


def test_a_schedule_that_is_a_step_behind_is_not_saved(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"checkpoints": Checkpoints(tmp_path), "state": {"schedule": warm_up(optimizer)}}
    with Cluster() as etcd, pytest.raises(JobFailure, match="the loop was in mid-turn"):
        store = Address.in_etcd(etcd.url, "127.0.0.1", 0, 1).connect(20)
        with start_job(Member(store, 0, 0, 20), None, "cpu", heartbeat_timeout=3) as job:
            elastic = Elastic(model, optimizer, job, **options)
            for _ in elastic.loop(2):
                elastic.step(lambda _: model(torch.ones(2)).sum().backward())
                etcd.kill(0)
                job.member.set_patience(1)
                job.retry(lambda: None)
    assert not list(tmp_path.iterdir())


def outlive_the_keys(job):
    job.member.store.backend.revoke()
    time.sleep(3600)


def test_no_worker_outlives_the_jobs_keys(etcd):
    with pytest.raises(JobFailure, match="keys are gone"), patch("ranks._assert_all_fired"):
        Ranks(etcd=etcd.url)("1", outlive_the_keys, heartbeat=3)


def regroup(job):
    job.member.log.post(Event("regroup", job.worker, epoch=job.member.epoch.number))


def count_keys(job, steps, folder):
    faults = [Fault(0, step, "between", regroup) for step in range(2, steps // 2 + 1)]
    train(job, batches(steps=steps), faults, checkpoints=Checkpoints(folder, every=1))
    keys = job.member.log.store.backend.list_keys()
    return job.member.epoch.number, sum(not key.startswith("log/") for key in keys)


@slow
@pytest.mark.parametrize("in_etcd", [False, True])
def test_only_the_log_grows_with_steps_checkpoints_and_epochs(etcd, tmp_path, in_etcd):
    ranks = Ranks(etcd=etcd.url if in_etcd else None)
    (_, few), (epochs, many) = (ranks("2,1", count_keys, n, tmp_path / str(n))[0] for n in (4, 44))
    assert epochs >= 10 and 0 < many < few + epochs
