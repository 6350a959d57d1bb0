"""One set of tests for every backend. The functions without `test_` run on the ranks."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from ntp_ext.comm import CommunicationError, JobFailure, Refusal, gloo, side_stream
from ntp_ext.comm.gloo import GlooCommunicator
from ntp_ext.comm.watchdog import Watchdog

SPLITS = [3, 3, 2, 2], [0, 7, 0, 3], [2, 2, 2, 2], [0, 0, 0, 0], [300_000, 1, 0, 70_001]


def collectives(job):
    group, rank = job.world, job.rank
    for rows in SPLITS:
        whole = torch.arange(sum(rows) * 3.0, device=job.device).view(-1, 3)
        mine = whole.split(rows)[rank]
        assert torch.equal(group.all_gather(mine, rows), whole)
        assert torch.equal(group.reduce_scatter(whole * (rank + 1), rows), mine * 10)
    for dtype in torch.float32, torch.bfloat16, torch.float64, torch.int64:
        own = torch.tensor([rank, -rank], dtype=dtype, device=job.device)
        assert group.all_reduce(own.clone()).tolist() == [6, -6]
        assert group.all_reduce(own.clone(), "max").tolist() == [3, 0]

    # Around a ring, with several messages per peer: large, empty and small.
    sizes, right, left = (5_000_000, 0, 3, 3), (rank + 1) % 4, (rank - 1) % 4
    out = [torch.full((n,), rank + i / 4, device=job.device) for i, n in enumerate(sizes)]
    back = [torch.zeros_like(message) for message in out]
    group.exchange([(right, m) for m in out], [(left, m) for m in back])
    assert all((message == left + i / 4).all() for i, message in enumerate(back))
    return group.all_gather(
        torch.arange(10, device=job.device).split(SPLITS[0])[rank], SPLITS[0]
    ).cpu()


def test_uneven_collectives_keep_rows_in_order(ranks_on_each_backend):
    assert [rows.tolist() for rows in ranks_on_each_backend("4", collectives)] == [[*range(10)]] * 4


def misuse(job):
    one = torch.zeros(1)
    for call, message in [
        (
            partial(job.world.all_gather, one, [2, 1] if job.rank == 0 else [1, 2]),
            "expected 2 rows",
        ),
        (partial(job.world.reduce_scatter, one, [1]), "for each of 2 ranks"),
        (partial(job.world.exchange, [(job.rank, one)], []), "no peer"),
        (partial(job.world.all_reduce, torch.zeros(4)[::2]), "contiguous"),
        (partial(job.world.all_reduce, one, "mean"), "'sum' or 'max'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    return job.world.all_reduce(one + 1).item()


def test_misuse_is_refused_and_leaves_the_group_usable(ranks):
    assert ranks("2", misuse) == [2, 2]


def ordered_on_a_side_stream(job):
    """On a GPU, a long kernel comes first on each stream, so a missing wait reads stale data."""
    stall = partial(torch.cuda._sleep, 200_000_000) if job.device.type == "cuda" else int
    stream, tensor = side_stream(job.device), torch.zeros(1000, device=job.device)
    job.world.all_reduce(tensor)
    stall()
    tensor += job.rank + 1
    stream.submit(lambda: (stall(), job.world.all_reduce(tensor)))
    stream.join()
    return (tensor * 2).cpu().unique().tolist()


def test_a_side_stream_runs_after_the_caller_and_before_its_join(ranks_on_each_backend):
    assert ranks_on_each_backend("2", ordered_on_a_side_stream) == [[6], [6]]


def test_a_side_stream_reports_its_error_and_drops_later_tasks():
    stream, ran = side_stream(torch.device("cpu")), []
    stream.submit(lambda: 1 / 0)
    stream.submit(lambda: ran.append(True))
    with pytest.raises(ZeroDivisionError):
        stream.join()
    assert not ran


def abort_while_waiting(job, collective):
    """Rank 1 is alive but never joins in. The timeout is far beyond the test's own."""
    tensor = torch.zeros(1000, device=job.device)
    job.world.all_reduce(tensor)
    if job.rank == 0:
        threading.Timer(0.3, job.abort).start()
        with pytest.raises(CommunicationError):
            job.world.all_reduce(tensor) if collective else job.world.exchange([], [(1, tensor)])
            job.wait()
        with pytest.raises(RuntimeError, match="aborted"):
            job.world.all_reduce(tensor)
    job.control.barrier("test")
    job.abort()
    return True


@pytest.mark.timeout(120)
@pytest.mark.parametrize("collective", [False, True])
def test_abort_ends_a_wait_on_a_live_peer(ranks_on_each_backend, collective):
    assert ranks_on_each_backend("2", abort_while_waiting, collective, timeout=3600) == [True] * 2


def test_a_failed_round_keeps_gloos_group_until_each_of_its_reductions_has_ended():
    """Else its destructor would wait for one that is stuck, on the thread that is to recover."""
    works = [Mock(**{"wait.side_effect": RuntimeError("connection closed")}) for _ in range(3)]
    hub = GlooCommunicator(Mock(timeout=60), "hub", 0, 2)
    hub._group = Mock(**{"allreduce.side_effect": works})
    nothing, reductions = np.zeros((0, 3), int), np.array([[1, at, 1] for at in range(3)])
    rounds = [Mock(sends=nothing, receives=nothing, reductions=reductions)]
    courier = gloo._Courier(hub, hub, rounds, torch.zeros(3))
    courier(0)
    courier.settle()
    GlooCommunicator.abort_together([hub])
    assert [work.wait.call_count for work in works] == [1, 1, 1]


def never_arrive(job):
    tensor = job.world.all_reduce(torch.zeros(1, device=job.device))
    if job.rank == 1:
        time.sleep(3600)
    job.world.all_reduce(tensor).item()  # on a GPU, this blocks where only the watchdog helps
    job.wait()


@pytest.mark.slow
def test_a_peer_that_never_arrives_is_a_timeout(ranks_on_each_backend):
    with pytest.raises(JobFailure, match=r"(?i)timed out|took over"):
        seconds = 30 if ranks_on_each_backend.device == "cuda" else 3  # enough to connect
        ranks_on_each_backend("2", never_arrive, timeout=seconds)


@pytest.mark.parametrize("fault", ["overdue", "error"])
def test_the_watchdog_aborts_on_a_fault_and_not_before(fault):
    aborted, broken, patrols = threading.Event(), threading.Event(), threading.Semaphore(0)

    def check():
        patrols.release()
        if broken.is_set():
            raise RuntimeError("remote process exited")

    watchdog = Watchdog(check, aborted.set, timeout=0.01)
    watchdog.watch(lambda: True)
    assert all(patrols.acquire(timeout=30) for _ in range(3))
    assert not aborted.is_set()
    broken.set() if fault == "error" else watchdog.watch(lambda: False)
    assert aborted.wait(30)
    assert ("remote" if fault == "error" else "took over") in str(watchdog.failure)
    watchdog.stop()
    watchdog.join()


def die(job, pids):
    (pids / str(os.getpid())).touch()
    job.control.barrier("test")
    if job.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    job.world.all_reduce(torch.zeros(1, device=job.device))
    job.wait()


def test_a_death_is_named_and_ends_the_other_ranks(ranks_on_each_backend, tmp_path):
    with pytest.raises(JobFailure, match=r"worker 2 .* killed by signal 9"):
        ranks_on_each_backend("2,1", die, tmp_path)
    assert [psutil.pid_exists(int(pid.name)) for pid in tmp_path.iterdir()] == [False] * 3


def fail_slowly(job):
    if job.rank == 2:
        job.abort()
        time.sleep(0.5)
        raise OSError("no space left on device")
    job.world.all_reduce(torch.zeros(1))


def test_the_cause_is_reported_and_not_its_echo_on_other_ranks(ranks):
    with pytest.raises(JobFailure, match=r"(?s)worker 2 failed.*no space left"):
        ranks("2,1", fail_slowly)


def refusals(job):
    control = job.control
    control.agree("test", {"same": [1, 2]})
    with pytest.raises(Refusal) as disagreement:
        control.agree("test", {"same": 1, "lr": 0.2 if control.rank == 2 else 0.1})
    with pytest.raises(Refusal) as failure, control.all_or_none("test"):
        if control.rank == 1:
            raise ValueError("no such file")
    return str(disagreement.value), str(failure.value)


def test_all_ranks_refuse_alike(ranks):
    expected = "ranks disagree on lr: rank 0 has 0.1, rank 2 has 0.2", "no such file"
    assert ranks("3", refusals) == [expected] * 3


def scheduling_policies(job):
    threads = Path("/proc/self/task").iterdir()
    # torch 2.11 leaves the socket threads unnamed, but names the workers that start with them.
    loops = [each for each in threads if "gloo" in (each / "comm").read_text()]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(each.name)) for each in loops}


def test_gloos_socket_threads_preempt_nobody_and_the_callers_policy_stays(ranks):
    assert ranks("2", scheduling_policies) == [(os.sched_getscheduler(0), {os.SCHED_BATCH})] * 2
