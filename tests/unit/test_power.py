"""The power controller, through the real pynvml, on the GPUs of tests/native/host_nvml.c."""

import json
import os
import shutil
import threading
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from boosted import BOOST_AND_WAIT, kill_while_boosted
from closed_loop import PAPER, least_boost, simulate
from command import NTP_EXT, run, wait_until
from gpus import NO_PERMISSION, NOT_SUPPORTED, UNKNOWN

from ntp_ext import PowerBoost, PowerController
from ntp_ext.power import ceiling, journal, nvml, restore

SEVEN = [range(7)]


def boost_seven(controller, lag=1.5):
    controller.assign(SEVEN, [lag])
    controller.wait()


def settles_at(gpus, limits):
    wait_until(lambda: gpus.limits == limits, 20, f"the limits did not come to {limits}")


@pytest.mark.parametrize(
    ("card", "watts", "boost", "is_lost", "expected"),
    [
        ("H100", 500, PowerBoost(), True, [542] * 7 + [500]),  # a lost card counts at its minimum
        ("H100", 500, PowerBoost(), False, [542] * 7 + [200]),  # the idle card takes its minimum
        ("H100", 500, PowerBoost(budget=9000), False, [650] * 7 + [200]),
        ("H100", 500, PowerBoost(budget=9000, cap=1.1), True, [550] * 7 + [500]),
        ("H100", 600, PowerBoost(budget=9000), True, [700] * 7 + [600]),
        ("A100", 300, PowerBoost(budget=2550), False, [350] * 7 + [100]),
        ("GB200", 1000, PowerBoost(), True, [1114] * 7 + [1000]),
    ],
)
def test_survivors_get_what_budget_cap_and_card_allow(
    make_gpus, card, watts, boost, is_lost, expected
):
    gpus = make_gpus(8, watts, card)
    with PowerController(boost) as controller:
        controller.wait()
        gpus[7].is_lost = is_lost
        boost_seven(controller)
        assert gpus.limits == expected
        gpus[7].is_lost = False
        controller.assign([range(8)], [1])
        controller.wait()
        assert gpus.limits == [watts] * 8
        assert gpus.journaled == []
    assert gpus.peak <= (boost.budget or 8 * watts)


def test_two_replicas_of_a_domain_share_its_budget_and_other_jobs_are_left_alone(make_gpus):
    gpus = make_gpus(10)
    with PowerController(gpus=range(8)) as controller:
        controller.assign([range(3), range(4, 7)], [1.02, 2])
        controller.wait()
        assert gpus.limits == [516] * 3 + [200] + [650] * 3 + [200, 500, 500]
        controller.assign([range(1, 4), range(4, 8)], [2, 1])
        controller.wait()
        assert gpus.limits == [200] + [600] * 3 + [500] * 6
    assert gpus.peak <= 5000


def test_an_error_in_the_block_puts_the_limits_back(make_gpus):
    gpus = make_gpus()
    with pytest.raises(ZeroDivisionError), PowerController() as controller:
        boost_seven(controller)
        assert gpus.limits[0] > 500
        raise ZeroDivisionError
    assert (gpus.limits, gpus.journaled) == ([500] * 8, [])


@pytest.mark.parametrize("seed", range(3))
def test_the_loop_settles_on_the_least_power_that_keeps_pace(make_gpus, seed):
    gpus = make_gpus(32)
    trace = simulate(gpus, PowerBoost(budget=32 * 650), seed, planned=1.2)
    assert trace.boosts[0] == 1.3  # so it is the feedback that finds the rest
    assert max(trace.times[20:]) <= 1.01
    assert max(trace.boosts[20:]) <= 1.05 * least_boost(PAPER)
    assert sum(a != b for a, b in pairwise(trace.boosts[20:])) <= 2
    assert trace.shares[20:] == [[32] * 4] * 40


def test_samples_make_up_what_the_dead_gpus_share_does_not(make_gpus):
    gpus = make_gpus(32)
    trace = simulate(gpus, PowerBoost(), seed=0, samples=256)
    assert set(trace.boosts) == {520 / 500}
    assert set(trace.times[20:]) == {259 / 256}  # 258 each would leave it 250, which take 259.5
    assert trace.shares[-1][0] < 256
    assert gpus.peak <= 32 * 500


@pytest.mark.parametrize(("event", "first"), [(0x20, 575), (0x40, 575), (0x80, 500), (0x4, 650)])
def test_heat_or_a_power_brake_on_one_gpu_lowers_its_whole_replica(make_gpus, event, first):
    gpus = make_gpus(card="A100" if event == 0x40 else "H100")
    for card in gpus.cards:
        card.least, card.most = 200_000, 700_000
    with patch.object(ceiling, "REACTION_SECONDS", 60), PowerController(PowerBoost(9000)) as power:
        boost_seven(power)
        gpus[2].clock_events = event
        boost_seven(power)
        assert gpus.limits[:7] == [first] * 7
        gpus[2].clock_events = 0
        boost_seven(power)
        assert gpus.limits[:7] == [first] * 7
        with patch.object(ceiling, "COOL_DOWN_SECONDS", 0):
            settles_at(gpus, [650] * 7 + [200])


def test_it_goes_by_the_enforced_limit(make_gpus):
    gpus = make_gpus()
    gpus[3].outside_cap = 520_000
    with PowerController() as controller:
        boost_seven(controller)
        assert controller.boosts == [(1.04, False)]
        settles_at(gpus, [520] * 7 + [200])


def test_a_limit_that_the_site_sets_meanwhile_stands(make_gpus):
    gpus = make_gpus()
    with PowerController() as controller:
        boost_seven(controller)
        for card in gpus.cards:
            card.limit = 400_000
        boost_seven(controller)
        assert gpus.limits == [428] * 7 + [200]
    assert gpus.limits == [400] * 8


def test_no_call_waits_for_the_driver(make_gpus):
    gpus, held, free = make_gpus(), threading.Event(), threading.Event()
    set_limit = nvml.Gpu.set_limit

    def stuck(*arguments):
        held.set()
        assert free.wait(60)
        set_limit(*arguments)

    with patch.object(nvml.Gpu, "set_limit", stuck), PowerController() as controller:
        assert held.wait(60)
        controller.assign(SEVEN, [1.5])
        controller.observe([1.5])
        assert gpus.limits == [500] * 8
        free.set()
        settles_at(gpus, [542] * 7 + [200])


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("permission", "Insufficient Permissions), which takes root"),
        ("support", "Not Supported"),
        ("headroom", "at its maximum of 700 W"),
        ("outside", "held to 450 W from outside"),
        ("budget", "add up to 4,000 W, of 3,000 W allowed"),
        ("driver", "Driver Not Loaded"),
        ("journal", "Not a directory"),
    ],
)
def test_an_obstacle_is_told_once_and_changes_nothing(make_gpus, caplog, obstacle, words):
    gpus = make_gpus(watts=700 if obstacle == "headroom" else 500)
    for card in gpus.cards:
        card.set_error = {"permission": NO_PERMISSION, "support": NOT_SUPPORTED}.get(obstacle, 0)
        card.outside_cap = 450_000 * (obstacle == "outside")
    if obstacle == "driver":
        del os.environ["NTP_TEST_NVML"]
    if obstacle == "journal":
        os.environ[journal.FOLDER] = f"{__file__}/journal"
    with PowerController(PowerBoost(3000 if obstacle == "budget" else None)) as controller:
        for _ in range(3):
            boost_seven(controller)
            controller.observe([1.2])
    (message,) = caplog.messages
    assert words in message
    assert gpus.state.changes == 0


def test_bad_arguments_are_refused(make_gpus):
    gpus = make_gpus()
    for options in {"budget": 0}, {"budget": float("nan")}, {"cap": 0.9}, {"cap": 30}:
        with pytest.raises(ValueError, match=next(iter(options))):
            PowerBoost(**options)
    with pytest.raises(ValueError, match="no working GPU 8"):
        PowerController(gpus=[8])
    with (
        PowerController() as controller,
        pytest.raises(ValueError, match="a positive lag for each"),
    ):
        controller.assign(SEVEN, [float("nan")])
    gpus[0].clique = 5
    with pytest.raises(ValueError, match="several NVLink domains"):
        PowerController()


def test_a_program_that_forgets_to_close_still_puts_the_limits_back(make_gpus):
    gpus = make_gpus()
    assert run("-c", BOOST_AND_WAIT, 0) == (0, "boosted False\n")
    assert (gpus.limits, gpus[0].highest) == ([500] * 8, 542_000)


def test_restore_lowers_first_and_keeps_what_it_cannot_reach(make_gpus):
    gpus = make_gpus()
    kill_while_boosted(gpus)
    assert "GPU 0 was found at 500 W" in run(*NTP_EXT, "power")[1]
    gpus[0].set_error, gpus[1].is_lost, gpus[2].limit = UNKNOWN, True, 300_000
    status, output = run(*NTP_EXT, "power", "restore")
    assert (status, gpus.limits) == (1, [542, 542, 300, 500, 500, 500, 500, 200])
    for words in "cannot set GPU 0 back to 500 W", "out of reach", "GPU 2 stays at 300 W":
        assert words in output
    gpus[0].set_error = gpus[1].is_lost = 0
    gpus[7].clique = 1
    assert run(*NTP_EXT, "power", "restore", "--lower-only")[0] == 0
    assert gpus.limits == [500, 500, 300, 500, 500, 500, 500, 200]
    assert run(*NTP_EXT, "power", "restore") == (0, "GPU 7 is back from 200 W to 500 W\n")
    assert run(*NTP_EXT, "power", "restore") == (0, f"nothing to restore from {gpus.journal}\n")
    assert gpus.peak <= 4000


def test_the_next_controller_adopts_what_a_killed_one_found(make_gpus):
    gpus = make_gpus()
    kill_while_boosted(gpus)
    with PowerController(PowerBoost(budget=9000)) as controller:
        boost_seven(controller)
        assert gpus.limits[0] == 650
    assert (gpus.limits, gpus.journaled) == ([500] * 8, [])


@pytest.mark.parametrize("same_boot", [True, False])
def test_a_journal_of_format_1_is_restored_unless_the_host_has_rebooted(make_gpus, same_boot):
    gpus = make_gpus(1, watts=542)
    shutil.copytree(Path(__file__).parents[1] / "support/stored/power-1", gpus.journal)
    with patch.object(journal, "_boot", lambda: "the stored boot" if same_boot else "another"):
        assert restore().left == []
    assert (gpus.limits, gpus.journaled) == ([500 if same_boot else 542], [])


@pytest.mark.parametrize(
    "text", ["", '{"format": 1, "found": 50', "[]", '{"format": 2}', "FOUND -1", "FOUND true"]
)
def test_a_damaged_entry_is_named_and_kept_and_the_rest_are_restored(make_gpus, text):
    gpus = make_gpus()
    kill_while_boosted(gpus)
    path = gpus.journal / f"{gpus[0].uuid}.json"
    path.write_text(path.read_text().replace(": 500000", text[5:]) if "FOUND" in text else text)
    assert str(path) in restore().left[0]
    assert (gpus.limits[:7], gpus.journaled[0]) == ([542] + [500] * 6, gpus[0].uuid)


def test_the_command_shows_the_cards_and_a_dry_run(make_gpus):
    gpus = make_gpus(4, 300, "A100")
    gpus[1].outside_cap = 290_000
    status, output = run(*NTP_EXT, "power", "--dead", 0, "--power-budget", 1300)
    assert status == 0
    assert " ".join(output.splitlines()[2].split()) == (
        "1 Test [b]GPU 300 W 290 W 0 W 290 W 25 °C 300 W"
    )
    assert "GPU 1 is held to 290 W from outside" in output
    gpus[1].outside_cap = 0
    gpus[2].recovery_action, gpus[2].is_old, gpus[3].is_lost = 1, False, True
    cards = json.loads(run(*NTP_EXT, "power", "--json")[1])["gpus"]
    assert [card["would_set"] for card in cards] == [390, 390, 100, None]
    assert [card["thermal_margin"] for card in cards] == [25, 25, 30, None]
    assert [card["health"] for card in cards[2:]] == [
        "GPU 2: the driver asks for a reset",
        "GPU 3: lost to the driver",
    ]
    assert (gpus[0].highest, gpus.journal.exists()) == (0, False)
    assert run(*NTP_EXT, "power", "--dead", 9) == (2, "error: this host has no GPU 9\n")
    del os.environ["NTP_TEST_NVML"]
    assert run(*NTP_EXT, "power") == (1, "error: cannot reach NVML (Driver Not Loaded)\n")


@pytest.mark.gpu
def test_a_real_gpu_can_be_read():
    pytest.importorskip("pynvml")
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    (card,) = (
        c for c in json.loads(run(*NTP_EXT, "power", "--json")[1])["gpus"] if c["uuid"] == uuid
    )
    assert card["draw"] > 0 and card["enforced"] <= card["limit"]
    assert card["thermal_margin"] > 0 and card["health"] is None
