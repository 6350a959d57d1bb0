"""What we ask of NCCL, as its stand-in sees it. The functions without `test_` run on the ranks."""

import os
import threading
import time
from collections import Counter, defaultdict
from functools import partial
from itertools import groupby
from unittest import mock

import pytest
import torch
from command import wait_until
from faults import Fault, kill, survive, train
from launch_order import hidden_share, log_backward
from oracle import batches, tiny_model
from ranks import Ranks
from stand_in import NEW, OLD, HostNccl

import ntp_ext
from ntp_ext.comm import CommunicationError, JobFailure
from ntp_ext.comm import nccl as nccl_backend
from ntp_ext.native import executor
from ntp_ext.native import nccl as native_nccl
from ntp_ext.native.build import core
from ntp_ext.plan import Grouping, Layout

HOUR = 3600  # as the job's timeout, so that waiting for it would time the test out
pytestmark = [pytest.mark.timeout(120), pytest.mark.slow]


@pytest.fixture
def ranks(preloaded, host_nccl):
    return Ranks(nccl_path=host_nccl)


def break_the_device(path, words, job):
    """Like a real fault, it shows first as an error of NCCL's, and when CUDA is asked."""
    HostNccl(path).break_device()
    if words:
        stream = mock.Mock(**{"query.side_effect": torch.AcceleratorError(f"CUDA error: {words}")})
        torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, lambda _: stream
    else:
        native_nccl.ABORT_SECONDS = 0.5


def await_the_new_process(job):
    wait_until(lambda: 4 in job.member._news.known, 60, "no new process came")


@pytest.mark.parametrize(
    ("words", "cause"), [("uncorrectable ECC error", "ECC"), ("", "abort did not end")]
)
def test_a_worker_whose_abort_cannot_end_makes_way_for_a_new_one(ranks, words, cause):
    broken = Fault(3, 2, "backward", partial(break_the_device, ranks.nccl_path, words))
    faults = broken, Fault(0, 4, "between", await_the_new_process)
    outcomes = survive(ranks, "2,2", "2,2", *faults, timeout=HOUR)
    assert outcomes.workers == [0, 1, 2, 4]
    assert any("3 lost its GPU" in c and cause in c for c in outcomes[0].changes[0].causes)


def test_an_assert_on_the_device_ends_the_job_though_no_abort_can_end(ranks):
    action = partial(break_the_device, ranks.nccl_path, "device-side assert triggered")
    with pytest.raises(JobFailure, match="device-side assert"):
        ranks("2,2", train, batches(), [Fault(3, 2, "backward", action)], timeout=HOUR)


def abort_two_stuck_groups(job):
    """Rank 1 never joins in, so an abort of either group alone would wait for the other."""
    errors = []

    def wait_in(group):
        with pytest.raises(CommunicationError) as error:
            group.all_reduce(torch.zeros(1))
        errors.append(error)

    if job.rank == 0:
        threads = [threading.Thread(target=wait_in, args=[g]) for g in (job.world, job.tp)]
        for thread in threads:
            thread.start()
        time.sleep(0.3)
        job.abort()
        for thread in threads:
            thread.join()
    job.control.barrier("test")
    job.abort()
    return len(errors), job.member.epoch.stuck


def test_groups_that_are_stuck_together_are_aborted_together(ranks):
    assert ranks("2", abort_two_stuck_groups, timeout=HOUR) == [(2, None), (0, None)]


def launch_behind_a_stuck_kernel(path, job):
    job.member.store.backend.set("stuck", "")
    HostNccl(path).stuck_launch()


def die_once_it_is_stuck(job):
    job.member.store.backend.wait(["stuck"])
    time.sleep(0.2)
    kill(job)


def test_a_death_frees_a_launch_that_holds_the_gil(ranks):
    stuck = Fault(0, 2, "forward", partial(launch_behind_a_stuck_kernel, ranks.nccl_path))
    survive(ranks, "2,2", "2,1", stuck, Fault(3, 2, "forward", die_once_it_is_stuck), timeout=HOUR)


def communicators(job, path):
    """The sizes, roots and channels of those that it makes at the start, and at each change."""
    made, nccl = [], HostNccl(path)

    def note(*_):
        inits = [entry for entry in nccl.take_log() if entry["op"] == "init"]
        made.append([(entry["size"], entry["roots"], entry["channels"]) for entry in inits])

    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = ntp_ext.Trainer(model, torch.optim.SGD(model.parameters()), job, on_change=note)
    note()
    nccl_backend.RANKS_PER_ROOT = 2
    for batch in batches(steps=2):
        if job.worker == 5 and trainer.steps:
            kill(job)
        trainer.step(batch)
    return made


def test_a_recovery_makes_three_communicators_and_large_ones_have_several_roots(ranks):
    ranks = Ranks(nccl_path=ranks.nccl_path, nccl_version=NEW)
    start, recovery = ranks("3,3", communicators, ranks.nccl_path)[3]
    assert start == [(6, 1, 8), (3, 1, 8), (2, 1, 8)]  # world, replica and hub
    assert recovery[1:] == [(5, 3, 8), (2, 1, 8)]  # after the migration's


def settings(job, path):
    channels = {entry["channels"] for entry in HostNccl(path).take_log() if entry["op"] == "init"}
    return channels, os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"], os.environ["NCCL_PXN_DISABLE"]


@pytest.mark.parametrize(("version", "channels"), [(OLD, -(2**31)), (NEW, 8)])
def test_channels_are_asked_for_only_where_ranks_agree_on_them(ranks, version, channels):
    ranks = Ranks(nccl_path=ranks.nccl_path, nccl_version=version)
    assert ranks("2", settings, ranks.nccl_path) == [({channels}, "1", "1")] * 2


def messages_in_groups(job, path):
    nccl, peer, tensors = HostNccl(path), 1 - job.rank, torch.arange(6.0).split(1)
    nccl.take_log()
    job.world.exchange([(peer, t) for t in tensors[:3]], [(peer, t) for t in tensors[3:]])
    return [len(entry["sends"]) for entry in nccl.take_log()], torch.cat(tensors[3:]).tolist()


@pytest.mark.parametrize(("version", "groups"), [(OLD, [1, 1, 1]), (NEW, [3])])
def test_a_peers_messages_share_a_group_only_where_that_is_safe(ranks, version, groups):
    ranks = Ranks(nccl_path=ranks.nccl_path, nccl_version=version)
    assert ranks("2", messages_in_groups, ranks.nccl_path) == [(groups, [0, 1, 2])] * 2


def test_an_older_nccl_trains_through_a_death(ranks):
    survive(Ranks(nccl_path=ranks.nccl_path, nccl_version=OLD), "3,3", "3,2", Fault(4, 3, "sync"))


def paced_and_not(job, path, sequence_parallel):
    shape = {"q": 6, "kv": 6, "hidden": 24, "ffn": 96, "layers": 32}
    model = ntp_ext.parallelize(tiny_model(**shape), job, sequence_parallel=sequence_parallel)
    return [log_backward(job, path, model, {"bucket_bytes": 24000}, on) for on in (True, False)]


def most_in_a_row(log):
    issued = [entry["op"] for entry in log[: log.index({"op": "finish"})] if "comm" in entry]
    runs = [(op, len(list(run))) for op, run in groupby(issued)]
    return max(count for op, count in runs[:-1] if op == "exchange")


@pytest.mark.parametrize(("sequence_parallel", "version"), [(False, OLD), (True, NEW)])
def test_rounds_are_spread_over_the_collectives_and_so_hidden(ranks, sequence_parallel, version):
    ranks = Ranks(nccl_path=ranks.nccl_path, nccl_version=version)
    logs = ranks("3,2", paced_and_not, ranks.nccl_path, sequence_parallel)
    paced, at_once = zip(*logs, strict=True)
    assert max(map(most_in_a_row, paced)) <= 2 < max(map(most_in_a_row, at_once))
    (hidden, whole), (less, _) = (hidden_share(logs, Layout.of("3,2")) for logs in (paced, at_once))
    assert less < hidden and 0.85 <= hidden / whole < 1


KERNELS, EXCHANGE, HUB = 1, 2, 3


def on_fake_streams(job, path):
    nccl = HostNccl(path)

    def launch(arguments, stream):
        nccl.note("kernel", stream=stream)
        core.combine_cpu(arguments)

    device = core.Device(launch, lambda first, then: nccl.note("order", first=first, stream=then))
    model = ntp_ext.ColumnParallelLinear(64, 64, job, bias=False)
    grouping = Grouping(job.layout, ((0, 1), (2,)), hub=True)
    with mock.patch.object(executor, "_device", return_value=(device, [KERNELS, EXCHANGE, HUB])):
        scheduler = ntp_ext.ReshardScheduler(model, job, bucket_bytes=4096, grouping=grouping)
    nccl.take_log()
    model.weight.sum().backward()
    scheduler.finish(figures=lambda: nccl.note("commit") or ())
    assert (model.weight.grad == 3).all()
    log = nccl.take_log()
    rounds = ntp_ext.plan.schedule_rounds(scheduler._plan).rounds
    return log[: log.index({"op": "commit"})], rounds


def test_kernels_run_beside_a_rounds_messages_and_wait_for_those_of_the_last(ranks):
    for log, rounds in ranks("2,2,1", on_fake_streams, ranks.nccl_path):
        # For each stream, how much of each stream's work is known to be done before its next.
        knows, issued = defaultdict(Counter), defaultdict(list)
        for entry in log:
            stream = entry["stream"]
            if entry["op"] == "order":
                knows[stream] |= knows[entry["first"]]
            else:
                issued[stream].append(knows[stream].copy())
                knows[stream][stream] += 1
        done = Counter()
        for each in rounds:
            done[KERNELS] += len(each.before)
            earlier = done.copy()
            for stream, rows in (EXCHANGE, [*each.sends, *each.receives]), (HUB, each.reductions):
                if len(rows):
                    assert issued[stream][done[stream]][KERNELS] == done[KERNELS]
                    done[stream] += 1
            for waited in issued[KERNELS][done[KERNELS] :][: len(each.after)]:
                assert (waited[EXCHANGE], waited[HUB]) == (earlier[EXCHANGE], earlier[HUB])
            done[KERNELS] += len(each.after)
        assert knows[0] == done and done[EXCHANGE]  # the caller waits for all
