"""Workers that are alive but stuck are excluded, and those that are only slow are not."""

import ctypes
import logging
import threading
import time
from contextlib import nullcontext
from functools import partial
from logging.handlers import BufferingHandler
from unittest.mock import patch

import pytest
import torch
from command import wait_until
from faults import Fault, assert_as_if_nothing_happened, survive, train
from oracle import batches, make_optimizer, tiny_model
from torch._dynamo.backends.common import aot_autograd

import ntp_ext
from ntp_ext.comm import hangs
from ntp_ext.comm.activity import RECENT_STEPS, Activity, Span, Step
from ntp_ext.comm.epoch import Epoch
from ntp_ext.comm.hangs import BUSY, Observer, culprits
from ntp_ext.comm.watchdog import Watchdog
from ntp_ext.control import JobStore
from ntp_ext.control.stalls import Report, Stall
from ntp_ext.native.pulse import Tripwire
from ntp_ext.plan import Layout

slow = pytest.mark.slow
STILL, WAITING = Report("still"), Report("waiting", "a collective", in_step=True)
TIMEOUT = 1.5


def hang(job):
    time.sleep(3600)


def hang_with_the_gil(job):
    ctypes.PyDLL(None).sleep(3600)


def hang_the_device(job):
    """For about a minute on a GPU, whose host runs on."""
    torch.cuda._sleep(10**11) if job.device.type == "cuda" else hang(job)


def past_the_limit(job):
    return 1.5 * max(TIMEOUT, hangs.STEPS_IN_LIMIT * job.epoch.activity.step.usual)


def dawdle(job):
    time.sleep(past_the_limit(job))


def dawdle_with_the_gil(job):
    ctypes.PyDLL(None).usleep(int(past_the_limit(job) * 1e6))


def assert_named(ranks, tp, final, fault, **options):
    outcomes = survive(ranks, tp, final, fault, hang_timeout=2, **options)
    ((cause, *_),) = (change.causes for change in outcomes[0].changes)
    assert cause.startswith(f"worker {fault.worker} hung: it made no progress for")
    return cause


def test_a_worker_that_hangs_in_forward_is_excluded(ranks):
    cause = assert_named(ranks, "2,1", "1,1", Fault(1, 3, "forward", hang))
    assert cause.endswith("while others waited in a collective and the gradient sync")


@slow
def test_a_device_that_hangs_in_backward_is_excluded(ranks_on_each_backend):
    assert_named(ranks_on_each_backend, "2,1", "1,1", Fault(0, 3, "backward", hang_the_device))


@slow
@pytest.mark.parametrize(
    ("tp", "final", "fault"),
    [
        ("2,1", "1,1", Fault(1, 3, "optimizer", hang)),
        ("2,1", "1,1", Fault(1, 3, "forward", hang_with_the_gil)),
        ("1,1", "1", Fault(0, 3, "forward", hang)),
        ("1/1/1,1/1", "1/1,1/1", Fault(1, 3, "exchange", hang, nth=4)),
    ],
    ids=["optimizer", "gil", "degree 1", "pipeline"],
)
def test_a_hang_anywhere_in_a_step_is_named(ranks, tp, final, fault):
    options = {"micro_batch": 1, "shape": {"layers": 3}} if "/" in tp else {}
    assert_named(ranks, tp, final, fault, **options)


def train_and_listen(job, *arguments, **options):
    logging.getLogger("ntp_ext").addHandler(heard := BufferingHandler(100))
    outcome = train(job, *arguments, hang_timeout=TIMEOUT, **options)
    return outcome, [record.getMessage() for record in heard.buffer]


def assert_nobody_is_excluded(ranks, tp, *faults, steps=4, **options):
    """Returns the warnings."""
    data = batches(steps=steps)
    outcomes, warnings = zip(*ranks(tp, train_and_listen, data, faults, **options), strict=True)
    assert [outcome.changes for outcome in outcomes] == [[]] * Layout.of(tp).world_size
    assert_as_if_nothing_happened(outcomes, data)
    return [text for each in warnings for text in each]


def evaluate_slowly(job):
    job.retry(lambda: job.rank or dawdle(job))


def save_slowly(job):
    with patch(
        "ntp_ext.checkpoint.manager.CheckpointManager.save", lambda _: job.rank or dawdle(job)
    ):
        job.script.elastic.save()


def compile_slowly(part, job):
    def compiler(name, graph, _):
        if name == part:
            dawdle(job)
        return graph

    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=partial(compiler, "forward"), bw_compiler=partial(compiler, "backward")
    )
    loss = torch.compile(lambda x: x.sin().sum(), backend=backend)(torch.ones(2).requires_grad_())
    loss.backward()


def on_all(*fault):
    return [Fault(worker, *fault) for worker in range(2)]


def dawdle_unevenly(job):
    time.sleep(past_the_limit(job) + job.rank * TIMEOUT / 3)


def warm_up_slowly(job):
    time.sleep(2 * TIMEOUT)


@slow
@pytest.mark.parametrize(
    "faults",
    [
        [Fault(1, 1, "forward", warm_up_slowly)],
        [Fault(1, 4, "between", dawdle), *on_all(5, "between", evaluate_slowly)],
        on_all(4, "between", save_slowly),
        [Fault(1, 3, "forward", partial(compile_slowly, "forward"))],
        [Fault(1, 3, "forward", partial(compile_slowly, "backward"))],
        on_all(3, "forward", dawdle_unevenly),
    ],
    ids=["first step", "data and evaluation", "save", "compile", "lazy compile", "all ranks"],
)
def test_what_is_only_slow_excludes_nobody(ranks, tmp_path, faults):
    options = {"steps": 5, "checkpoints": ntp_ext.Checkpoints(tmp_path)}
    assert assert_nobody_is_excluded(ranks, "1,1", *faults, **options) == []


@slow
def test_a_data_stall_that_holds_the_gil_excludes_nobody(ranks):
    assert_nobody_is_excluded(ranks, "1,1", Fault(1, 4, "between", dawdle_with_the_gil))


def own_loop(job, has_batch):
    model = ntp_ext.parallelize(tiny_model(), job)
    elastic = ntp_ext.Elastic(model, make_optimizer("sgd", model), job, hang_timeout=TIMEOUT)
    (batch,) = batches(steps=1)

    def backward(attempt):
        if job.rank and elastic.steps == 2:
            with attempt.untimed() if has_batch else nullcontext():
                dawdle(job)
        model(batch["input_ids"]).logits.mean().backward()

    for _ in elastic.loop(4):
        elastic.step(backward, batch if has_batch else None)
    return job.member.log.deaths()


@slow
@pytest.mark.parametrize("has_batch", [True, False], ids=["untimed", "no batch"])
def test_a_loop_may_read_its_data_inside_a_step(ranks, has_batch):
    assert ranks("1,1", own_loop, has_batch) == [[], []]


def stand_until_warned(job):
    store = job.member.store.backend
    wait_until(lambda: store.check(["warned"]), 60, "nobody warned")
    time.sleep(TIMEOUT)  # for a second warning to come


def pass_warnings_on(job):
    store = job.member.store.clone().backend
    logging.getLogger("ntp_ext").addFilter(lambda _: store.set("warned", "") or True)


@slow
def test_a_whole_group_that_stands_still_gets_one_warning(ranks):
    faults = [Fault(worker, 1, "between", pass_warnings_on) for worker in range(4)]
    faults += on_all(3, "forward", stand_until_warned)
    (warning,) = assert_nobody_is_excluded(ranks, "2,2", *faults)
    assert "workers [0, 1] stand still, [] do not answer" in warning


@pytest.mark.parametrize(
    ("tp", "reports", "expected"),
    [
        ("2,2", [STILL, WAITING, WAITING, STILL], [0, 3]),
        ("1,1,1", [STILL, STILL, WAITING], []),
        ("2,2", [STILL, None, WAITING, WAITING], [0]),
        ("2,2", [WAITING, None, WAITING, WAITING], [1]),
        ("2,2", [WAITING, None, None, WAITING], []),
        ("1,1", [WAITING._replace(in_step=False), None], []),
        ("1,1", [WAITING, WAITING], []),
    ],
)
def test_only_a_clear_culprit_is_named(tp, reports, expected):
    known = {rank: report for rank, report in enumerate(reports) if report}
    assert culprits(known, Layout.of(tp)) == expected


@pytest.fixture
def epoch():
    return Epoch(JobStore.in_memory(), 0, 60, Tripwire())


def look(epoch, step):
    return Observer(epoch, step, patience=0).look()


@pytest.mark.parametrize(
    ("reached", "expected"),
    [(0, STILL), (1, BUSY), (2, STILL), (3, WAITING), (4, STILL), (5, BUSY)],
    ids=["forward", "untimed", "backward", "collective", "optimizer", "between steps"],
)
def test_a_gpu_is_judged_by_its_stream_and_not_by_its_host(epoch, reached, expected):
    """The host has queued the step and the next opening, and is blocked in one more call."""
    events = [lambda index=index: index < reached for index in range(7)]
    epoch._watchdog = watchdog = Watchdog(lambda: None, epoch.abort, timeout=600)
    watchdog.watch(events[3], events[2], "a collective")
    watchdog.watch(events[6], events[5], "a collective")
    step = Step(work=Span(has_ended=events[4]), excuses=[Span(events[0], events[1])])
    with epoch.activity.waiting("an exchange"):
        report = look(epoch, step)
    epoch.abort()
    assert report == expected


def test_a_rank_in_a_meeting_waits(epoch):
    meeting = threading.Thread(target=epoch.store.read, args=["key"])
    meeting.start()
    expected = Report("waiting", "a meeting in the store", in_step=True)
    wait_until(lambda: look(epoch, Step(work=Span())) == expected, 30, "it was not seen")
    epoch.store.pin("key", b"")
    meeting.join()


def test_a_rank_reports_once_a_step_is_late_and_is_busy_while_it_moves(epoch):
    with patch.object(hangs, "time") as clock:
        clock.monotonic.return_value = 0
        observer, reports = Observer(epoch, Step(work=Span(), began=0), patience=20), []
        for clock.monotonic.return_value, epoch.activity.moves in (19, 0), (20, 1), (40, 1):
            reports.append(observer.look())
    assert reports == [None, BUSY, STILL]


def test_the_usual_time_forgets_the_first_step_and_old_ones():
    activity, usual = Activity(), []
    for took in 0, 100, 2, 9, *[1] * RECENT_STEPS:
        activity.open(took, has_batch=True)
        usual.append(activity.step.usual)
    assert usual == [float("inf"), 100, 2, *[9] * RECENT_STEPS, 1]


def test_a_stall_has_one_judge_and_leaves_no_key():
    store = JobStore.in_memory()
    keys = store.backend.num_keys()
    first, second = (Stall(store, 0, 1, rank) for rank in (1, 0))
    for stall, report in (first, BUSY), (second, STILL), (second, STILL), (first, WAITING):
        stall.report(report)
    assert (first.is_judge, second.is_judge) == (True, False)
    assert first.read() == [(1, BUSY), (0, STILL), (1, WAITING)]
    first.clear()
    second.report(BUSY)
    second.clear()
    assert store.backend.num_keys() == keys
