"""Jobs of real processes, each standing for a GPU of tests/native/host_nvml.c."""

import os
import signal
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
from boosted import kill_while_boosted
from command import NTP_EXT, events, run, start, torchrun, wait_until
from faults import Fault, assert_as_if_nothing_happened, kill, survive, train
from gpus import NO_PERMISSION, NOT_SUPPORTED, RESET_REQUIRED, UNKNOWN, open_state
from oracle import batches
from small_run import assert_equals_one_process

from ntp_ext import PowerBoost
from ntp_ext.comm import JobFailure, Refusal
from ntp_ext.control import JobStore, StoreError
from ntp_ext.control.membership import MembershipLog
from ntp_ext.elastic import relocation
from ntp_ext.launch.hardware import watch_gpu
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import WorkerSpec
from ntp_ext.power import health
from ntp_ext.power.health import Monitor, examine
from ntp_ext.power.nvml import Host
from ntp_ext.power.site import find_site
from ntp_ext.power.survey import survey

pytestmark = pytest.mark.slow


def on(gpus, ranks, hosts=()):
    return replace(ranks, nvml=gpus.environment, hosts=hosts)


def cards():
    return open_state(os.environ["NTP_TEST_NVML"]).cards


def report_xid(xid, job):
    """Returns once the job knows, or never if the GPU is out."""
    before = job.member.changed_before
    cards()[job.worker].report(xid)
    wait_until(lambda: job.member.changed_before > before, 60, "the Xid went unnoticed")
    if xid != 94:
        signal.pause()  # as behind a hung GPU


def fall_off_the_bus(job):
    cards()[job.worker].report(79)
    kill(job)  # before its own monitor has seen it


def fall_off_the_bus_in_a_kernel(job):
    cards()[job.worker].report(79)
    raise torch.AcceleratorError("CUDA error: unspecified launch failure")


def train_between_polls(job, *arguments, **options):
    """No monitor looks of its own accord. The outcome has the workers of each whole migration."""
    migrate, crews = relocation.migrate, []

    def note_crew(state, plan, *rest):
        migrate(state, plan, *rest)
        crews.append(sorted(plan.participants))

    with patch.object(health, "POLL_SECONDS", 3600), patch.object(relocation, "migrate", note_crew):
        outcome = train(job, *arguments, **options)
    outcome.crews, outcome.started = crews, job.member.store.numbered()
    return outcome


def stop_listening(job):
    """As if its queries hung in the driver, and its step behind the lost GPU."""
    job.member.site.monitor.stop()
    job.member.store.backend.set(f"deaf/{job.worker}", "")
    signal.pause()


def fall_off_the_bus_beside(deaf, job):
    job.member.store.backend.wait([f"deaf/{deaf}"])
    report_xid(79, job)


def await_limits(expected, job):
    limits = lambda: [card.limit // 1000 for card in cards()[: len(expected)]]  # noqa: E731
    wait_until(lambda: limits() == expected, 60, f"the limits did not come to {expected}")


def crash(job):
    raise KeyError("a bug")


@pytest.mark.parametrize(
    ("xid", "fatal"),
    [
        *((xid, True) for xid in (46, 48, 62, 64, 74, 79, 95, 119, 120, 140, 158)),
        (94, False),
        *((xid, None) for xid in (13, 31, 43, 45, 63, 92)),
    ],
)
def test_an_xid_is_fatal_a_warning_or_harmless(make_gpus, caplog, xid, fatal):
    gpus, heard = make_gpus(2), []
    monitor = Monitor(Host.find().gpus[0], heard.append)
    gpus[1].is_lost = True  # a neighbour's loss shows in this GPU's wait for events too
    gpus[0].report(xid)
    gpus[0].report(xid)
    before = monitor.energy
    wait_until(lambda: heard or monitor.energy > before + 2 * gpus[0].draw, 60, "it is stuck")
    monitor.stop()
    assert [(each.fatal, f"Xid {xid}," in each.text) for each in heard] == (
        [] if fatal is None else [(fatal, True)]
    )
    assert caplog.text.count(f"GPU 0: Xid {xid},") == (xid in (63, 92))


@pytest.mark.parametrize(
    ("field", "value", "fatal"),
    [("is_lost", 1, True), ("recovery_action", 1, True), ("recovery_action", 4, False),
     ("recovery_action", 2, True), ("remapping_failed", 1, True), ("read_error", 999, None),
     ("read_error", RESET_REQUIRED, True), ("is_old", 1, None)],
)  # fmt: skip
def test_the_drivers_verdict_counts_and_its_silence_does_not(make_gpus, field, value, fatal):
    gpus = make_gpus(1)
    (gpu,) = Host.find().gpus
    setattr(gpus[0], field, value)
    assert getattr(examine(gpu), "fatal", None) == fatal


@pytest.mark.parametrize(
    ("error", "fatal", "warnings"),
    [(UNKNOWN, True, 0), (11, True, 0), (NOT_SUPPORTED, False, 0), (NO_PERMISSION, False, 1)],
)
def test_a_gpu_that_keeps_failing_queries_is_broken(make_gpus, caplog, error, fatal, warnings):
    gpus, heard = make_gpus(1), []
    with patch.object(health, "POLL_SECONDS", 3600):
        monitor = Monitor(Host.find().gpus[0], heard.append)
        for each in [0, *[error] * (health.FAILED_POLLS - 1)] * 2:
            gpus[0].read_error = each
            assert monitor.check()
        assert [monitor.check(), monitor.check()] == [not fatal] * 2
        monitor.stop()
    assert (len(heard), len(caplog.messages)) == (fatal, warnings)
    (card,) = survey(Host.find(), PowerBoost(), dead=())
    for text in card.health, find_site(0, None).fault:
        assert ("GPU 0: it does not answer" in str(text)) == fatal


@pytest.mark.parametrize(
    ("gap", "words"),
    [
        ("uuid", "NVML does not know GPU GPU-slice, which may be a MIG slice"),
        ("driver", "no GPU health checks, as it cannot reach NVML"),
        ("register_error", "NVML does not report the Xids of GPU 0 (Unknown Error)"),
        ("wait_error", "NVML does not report the Xids of GPU 0 (Unknown Error)"),
        ("off", None),
        ("none", None),
    ],
)
def test_a_job_says_once_that_it_cannot_watch_its_gpus(make_gpus, caplog, gap, words):
    gpus, store = make_gpus(2), JobStore.in_memory()
    for card in gpus.cards:
        card.register_error = UNKNOWN * (gap == "register_error")
        card.wait_error = UNKNOWN * (gap == "wait_error")
    os.environ["NTP_EXT_NVML"] = "off" if gap == "off" else "auto"
    if gap == "driver":
        del os.environ["NTP_TEST_NVML"]
    for worker in range(2):
        site = find_site(worker, ["GPU-slice" if gap == "uuid" else c.uuid for c in gpus.cards])
        watch_gpu(Mock(site=site, worker=worker, store=store, log=MembershipLog(store)))
        if site.monitor:
            site.monitor.stop()
    assert [words in message for message in caplog.messages] == [True] * bool(words)


def test_domains_are_found_with_a_binding_that_has_other_names_for_its_structs(
    make_gpus, monkeypatch
):
    import pynvml

    for name in [name for name in vars(pynvml) if name.startswith("c_nvmlGpuFabricInfo")]:
        monkeypatch.delattr(pynvml, name)
    make_gpus(4, hosts=2)[1].clique = 7
    assert [gpu.fabric for gpu in Host.find().gpus] == [f"{'ab' * 16}/{n}" for n in (1, 7)]


def test_a_worker_finds_its_gpu_by_uuid_and_does_not_double_up_for_a_lost_one(make_gpus):
    gpus = make_gpus(4)
    gpus[1].is_lost = True
    sites = [find_site(rank, [gpus[n].uuid for n in (3, 0, 2)]) for rank in range(4)]
    assert [site.gpu and site.gpu.index for site in sites] == [3, 0, 2, None]
    assert [site.fault for site in sites] == [None] * 3 + ["GPU 1: lost to the driver"]
    os.environ["NTP_EXT_NVML"] = "auto"
    assert find_site(0, None).gpu is None and find_site(0, [gpus[0].uuid]).gpu


@pytest.mark.parametrize(
    ("victim", "final", "limits"),
    [(4, "3,2", [500, 500, 500, 650, 200, 650]), (0, "2,3", [200, 650, 650, 500, 500, 500])],
)
def test_a_broken_gpu_shrinks_the_replica_and_the_survivors_get_its_power(
    ranks, make_gpus, victim, final, limits
):
    """Worker 0 is the one that controls the power."""
    gpus = make_gpus(6)
    faults = (
        Fault(victim, 2, "backward", partial(report_xid, 48)),
        Fault(1, 2, "shrunken", partial(await_limits, limits)),
    )
    (outcome, *_) = survive(
        on(gpus, ranks), "3,3", final, *faults, shape={"q": 6, "hidden": 24}, power=PowerBoost()
    )
    assert (
        f"worker {victim} lost its GPU (GPU {victim}: Xid 48, a double-bit ECC error)"
        in outcome.changes[0].causes
    )
    assert outcome.results[0].replicas[1].power_limit == 500
    assert (gpus.limits, gpus.journaled) == ([500] * 6, [])
    assert gpus.peak <= 3000


def test_only_the_stage_that_has_shrunk_gets_the_power(ranks, make_gpus):
    gpus, limits = make_gpus(8), [500, 500, 500, 500, 650, 200, 500, 500]
    faults = (
        Fault(5, 2, "backward", partial(report_xid, 48)),
        Fault(2, 2, "shrunken", partial(await_limits, limits)),
    )
    (outcome, *_) = survive(on(gpus, ranks), "2/2,2/2", "2/2,1/2", *faults, power=PowerBoost())
    assert [each.power_limit for each in outcome.results[0].replicas] == [500, 500]
    assert (gpus.limits, gpus.journaled) == ([500] * 8, [])


@pytest.mark.parametrize(
    ("fall", "is_old"),
    [(fall_off_the_bus, False), (fall_off_the_bus, True), (fall_off_the_bus_in_a_kernel, False)],
    ids=["killed", "old driver", "sticky"],
)
def test_a_host_that_loses_a_gpu_gives_no_state_and_gets_no_new_worker(
    ranks, make_gpus, fall, is_old
):
    """Workers 2 and 3 share that host. Worker 1 must fetch what it lacks from worker 0."""
    gpus, data = make_gpus(4, hosts=2), batches(steps=3)
    for card in gpus.cards:
        card.is_old = is_old
    hosts = tuple(divmod(worker, 2) for worker in range(4))
    outcomes = on(gpus, ranks, hosts)(
        "1,2,1", train_between_polls, data, [Fault(3, 2, action=fall)]
    )
    assert outcomes.workers == [0, 1]
    for outcome in outcomes:
        assert [str(change.layout) for change in outcome.changes] == ["1,1"]
        assert (outcome.crews, outcome.started) == ([[0, 1]], {0, 1, 2, 3})
    assert_as_if_nothing_happened(outcomes, data)


def test_the_worker_that_sees_xid_79_excludes_its_stuck_neighbours(ranks, make_gpus):
    faults = (
        Fault(1, 2, "between", stop_listening),
        Fault(2, 2, "between", partial(fall_off_the_bus_beside, 1)),
    )
    gpus = make_gpus(3)
    gpus[1].host = gpus[2].host = 1
    (outcome,) = survive(on(gpus, ranks, ((0, 0), (1, 0), (1, 1))), "1,2", "1", *faults)
    cause = "is on a host that needs a reboot (GPU 1: Xid 79, fallen off the bus)"
    assert outcome.changes[0].causes[:2] == (f"worker 1 {cause}", f"worker 2 {cause}")


def test_no_worker_starts_on_a_host_that_needs_a_reboot(make_gpus):
    gpus = make_gpus(4, hosts=2)
    gpus[1].report(79)
    assert find_site(0, None).fault == "GPU 0: the driver asks for a reboot"
    assert all(card.dead for card in survey(Host.find(), PowerBoost(), dead=()))
    os.environ["NTP_TEST_HOST"] = "1"
    assert find_site(0, None).fault is None


def test_a_warning_drains_a_worker_with_no_step_redone(ranks, make_gpus):
    gpus = make_gpus(3)
    fault = Fault(1, 3, "backward", partial(report_xid, 94))
    for outcome in survive(on(gpus, ranks), "3", "2", fault):
        assert [step for step, _ in outcome.forwards] == [1, 2, 3, 4, 5]
        assert "worker 1 has a failing GPU (GPU 1: Xid 94" in outcome.changes[0].causes[0]
    assert gpus.state.changes == 0


def test_a_domain_of_several_hosts_is_one_replica_with_one_budget(ranks, make_gpus):
    """Workers 0, 1, 4 and 5 share a rack, and the one that controls its first host dies."""
    gpus, data = make_gpus(8, hosts=4), batches(steps=4)
    for card in gpus.cards:
        card.clique, card.set_microseconds = 1 + card.host % 2, 15_000
    boosted = [200, 600, 500, 500, 600, 600, 500, 500]
    faults = Fault(0, 2), Fault(2, 2, "shrunken", partial(await_limits, boosted))
    hosts = tuple(divmod(worker, 2) for worker in range(8))
    outcomes = on(gpus, ranks, hosts)(8, train, data, faults, power=PowerBoost())
    assert outcomes[0].changes[0].workers == (1, 4, 5, 2, 3, 6, 7)
    assert_as_if_nothing_happened(outcomes, data)
    assert (gpus.limits, gpus.journaled) == ([500] * 8, [])
    assert gpus.peak <= 4000


@pytest.mark.parametrize("ending", [crash, kill], ids=["error", "kill"])
def test_limits_go_back_when_the_job_fails(ranks, make_gpus, ending):
    gpus = make_gpus(4)
    boosted = Fault(0, 2, "shrunken", partial(await_limits, [500, 500, 650, 200]))
    endings = (Fault(worker, 3, "between", ending, optional=True) for worker in range(3))
    faults = Fault(3, 2), boosted, *endings  # the first error ends the others too
    with pytest.raises(RuntimeError, match=r"a bug|killed"):
        on(gpus, ranks)("2,2", train, batches(), faults, power=PowerBoost())
    assert (gpus.limits, gpus[2].highest, gpus.journaled) == ([500] * 4, 650_000, [])
    assert gpus.peak <= 2000


@pytest.mark.parametrize(("clique", "parked"), [(0, 500), (1, 200)])
def test_a_supervisor_that_loses_the_store_raises_only_what_no_other_host_has_borrowed(
    make_gpus, caplog, clique, parked
):
    gpus = make_gpus()
    kill_while_boosted(gpus)
    for card in gpus.cards:
        card.clique = clique
    (store := JobStore.in_memory()).backend.set("launched", "0")

    def spawn(*_):
        raise StoreError("the connection was reset")

    with pytest.raises(JobFailure, match="lost the job's store"):
        Supervisor(store, spawn, has_store=False, grace=1).run([WorkerSpec(None, 0, 0)])
    assert gpus.limits == [500] * 7 + [parked]
    assert ("run `ntp-ext power restore`" in caplog.text) == bool(clique)


def test_a_job_with_no_sound_gpu_is_refused(ranks, make_gpus):
    gpus = make_gpus(2)
    gpus[0].recovery_action = gpus[1].is_lost = 1
    with pytest.raises(Refusal, match=r"no replica has enough sound GPUs; .* asks for a reset"):
        on(gpus, ranks)("1,1", train, batches())


def test_a_kill_raises_the_limits_and_a_rejoin_or_restore_puts_them_back(
    flags, make_gpus, tmp_path
):
    gpus, out = make_gpus(4), tmp_path / "out"

    def kill_and_await_boost():
        os.kill(events(out, "layout")[-1]["pids"][1][1], signal.SIGKILL)
        wait_until(lambda: gpus.limits[2] > 500 and gpus.limits[3] == 200, 60, "no boost")

    more = "--tp 2,2 --steps 1000000 --global-batch 64 --power-budget 2000 --lr 0"
    with start(*flags, *more.split()) as job:
        wait_until(lambda: events(out, "step"), 120, "it did not start")
        kill_and_await_boost()
        with start(*NTP_EXT, "join", out) as joiner:
            joiner.await_output("the layout is 2,2")
            wait_until(lambda: gpus.limits == [500] * 4, 60, "the limits stayed")
            kill_and_await_boost()
            for process in (family := job.family()):
                process.suspend()
            for process in family:
                process.kill()
            wait_until(lambda: not job.family(), 60, "it did not die")
    assert gpus.limits != [500] * 4
    assert run(*NTP_EXT, "power", "restore")[0] == 0
    assert (gpus.limits, gpus.journaled) == ([500] * 4, [])
    assert gpus.peak <= 2000
    replicas = [replica for step in events(out, "step") for replica in step["replicas"]]
    assert {500} <= {replica["power_limit"] for replica in replicas}
    assert 0 < sum(replica["energy"] for replica in replicas) <= sum(c.energy for c in gpus) / 1000


def test_without_tp_the_command_takes_the_sound_gpus_and_says_once_why_it_cannot_boost(
    flags, make_gpus, tmp_path
):
    gpus = make_gpus(4)
    gpus[0].recovery_action = 1
    for card in gpus.cards:
        card.set_error = NO_PERMISSION
    status, output = run(*flags, "--power-boost")
    assert status == 0, output
    assert "worker 0 is left out (GPU 0: the driver asks for a reset)" in output
    assert output.count("no power boost") == 1
    assert_equals_one_process(tmp_path / "out", [3])


def test_under_torchrun_a_host_with_a_lost_gpu_is_a_smaller_replica(flags, make_gpus, tmp_path):
    make_gpus(2)[1].is_lost = True
    ends = torchrun((2, flags), (1, flags))
    assert [status for status, _ in ends] == [0, 0], "".join(output for _, output in ends)
    assert_equals_one_process(tmp_path / "out", [1, 1])
