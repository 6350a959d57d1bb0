"""What the driver, the BMC and other users do to power limits, and what is said about it."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
from gpus import NOT_SUPPORTED, RESET_REQUIRED, UNKNOWN
from test_power import boost_seven
from typer.testing import CliRunner

from ntp_ext import PowerBoost, PowerController
from ntp_ext.cli.commands.power import app
from ntp_ext.power import journal, restore
from ntp_ext.power.budget import Ledger
from ntp_ext.power.governor import Governor
from ntp_ext.power.nvml import Host
from ntp_ext.power.survey import survey

BOOSTED = [542] * 7 + [200]


class Rounds:
    """A governor whose rounds the test takes, one by one. GPU 7 is the one that fails."""

    def __init__(self, gpus, budget=None):
        self.gpus, self.told, self.journal, host = gpus, {}, journal.Journal(), Host.find()
        self.governor = Governor(
            host.gpus, PowerBoost(budget), self.journal, Ledger(), self.told.setdefault, host.lost
        )
        self.governor.ours = {gpu.uuid for gpu in host.gpus}
        self.take(working=8)

    def take(self, rounds=1, working=7):
        replica = [card.uuid for card in self.gpus.cards[:working]]
        for _ in range(rounds):
            self.governor.adjust([replica], [1.3 if working < 8 else 1], 0)
        return self.gpus.limits


def abandon_a_boost(gpus):
    rounds = Rounds(gpus)
    assert rounds.take() == BOOSTED
    rounds.journal.release()


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def dry_run(budget=None):
    return [card.would_set for card in survey(Host.find(), PowerBoost(budget), [7])]


@pytest.mark.parametrize("default", [700, 600])
def test_restore_puts_the_cap_back_after_the_driver_has_unloaded(make_gpus, default):
    gpus = make_gpus()
    abandon_a_boost(gpus)
    for card in gpus.cards:
        card.default_limit = 1000 * default
        card.reset()
    gpus[1].limit = 650_000
    assert "GPU 0 was found at 500 W" in command()[1]
    status, output = command("restore")
    assert (status, gpus.limits, gpus.journaled) == (0, [500, 650] + [500] * 6, [])
    assert f"GPU 7 is back from {default} W to 500 W" in output
    assert "GPU 1 stays at 650 W, as it has been given that" in output


@pytest.mark.parametrize("card", [0, 7])
@pytest.mark.parametrize("is_boosted", [False, True])
def test_a_gpu_that_is_reset_during_a_job_gets_its_cap_back(make_gpus, caplog, card, is_boosted):
    gpus = make_gpus()
    with PowerController() as controller:
        boost_seven(controller, 1.5 if is_boosted else 1)
        gpus[card].reset()
        boost_seven(controller)
        assert gpus.limits == BOOSTED
    assert (gpus.limits, gpus.journaled) == ([500] * 8, [])
    (message,) = caplog.messages
    assert f"GPU {card} was reset to its default of 700 W" in message


def test_a_reset_that_cannot_be_undone_yet_is_written_down(make_gpus):
    rounds = Rounds(gpus := make_gpus())
    gpus[3].reset()
    gpus[3].set_error = UNKNOWN
    rounds.take(working=8)
    rounds.journal.release()
    assert "cannot set GPU 3 back to 500 W" in restore().left[0]
    gpus[3].set_error = 0
    assert restore() == (["GPU 3 is back from 700 W to 500 W"], [])


def test_a_cap_that_will_not_last_is_no_success(make_gpus):
    gpus, words = make_gpus(), "GPU 2 loses its cap of 500 W once no process uses it"
    gpus[2].is_persistent = False
    assert words in command()[1]
    rounds = Rounds(gpus)
    assert rounds.take() == BOOSTED
    assert [words in text for text in rounds.told.values()] == [True]
    rounds.journal.release()
    status, output = command("restore")
    assert (status, words in output, gpus.limits) == (1, True, [500] * 8)
    gpus[2].reset()
    gpus[2].is_persistent = True
    assert command("restore") == (0, "GPU 2 is back from 700 W to 500 W\n")


@pytest.mark.parametrize("is_boosted", [False, True])
@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("read_error", RESET_REQUIRED, "cannot read the limit of GPU 7 (GPU requires restart)"),
        ("read_error", UNKNOWN, "cannot read the limit of GPU 7 (Unknown Error)"),
        ("read_error", NOT_SUPPORTED, "cannot read the limit of GPU 7 (Not Supported)"),
        ("set_error", UNKNOWN, "cannot set the limit of GPU 7 (Unknown Error)"),
        ("ignores_sets", 1, "GPU 7 does not take"),
    ],
)
def test_a_call_that_keeps_failing_is_told_once(make_gpus, caplog, field, value, words, is_boosted):
    gpus = make_gpus()
    with PowerController() as controller:
        boost_seven(controller, 1.5 if is_boosted else 1)
        setattr(gpus[7], field, value)
        for _ in range(4):
            boost_seven(controller, 1 if is_boosted and field != "read_error" else 1.5)
        assert gpus.limits[:7] == [500] * 7
        setattr(gpus[7], field, 0)
    (message,) = caplog.messages
    assert message.startswith("no power boost") and words in message


def test_a_call_that_fails_once_is_not_told_and_one_that_leaves_a_boost_says_so(make_gpus):
    rounds = Rounds(gpus := make_gpus(), budget=9000)
    for error in UNKNOWN, 0, UNKNOWN:
        gpus[7].read_error = error
        rounds.take()
    assert not rounds.told
    assert rounds.take()[:7] == [650] * 7
    assert rounds.told["failure"].startswith("the power boost may fall short, as it cannot read")
    assert dry_run(9000) == [500] * 7 + [None]  # a new job would not know what it takes


@pytest.fixture
def become(tmp_path):
    """Makes this process root or a user, with the journal that each has by default."""

    def switch(user):
        os.environ.pop(journal.FOLDER, None)
        geteuid.return_value = user

    with (
        patch.dict(os.environ, HOME=str(tmp_path / "home"), SUDO_USER=""),
        patch.object(journal, "ROOTS_FOLDER", str(tmp_path / "run")),
        patch.object(os, "geteuid") as geteuid,
    ):
        yield switch


@pytest.mark.parametrize(("job", "operator"), [(0, 1000), (1000, 0)])
def test_limits_in_another_users_journal_are_not_passed_over(
    become, make_gpus, caplog, job, operator
):
    gpus = make_gpus()
    become(job)
    abandon_a_boost(gpus)
    advice = f"restore with {journal.FOLDER}={journal.Journal().folder}"
    become(operator)
    status, output = command("restore")
    assert (status, advice in output, gpus.limits) == (1, True, BOOSTED)
    assert f"nothing was restored from {journal.Journal().folder}" in output
    assert advice in command()[1]
    shown = json.loads(command("--json")[1])
    assert advice in shown["warnings"][0] and shown["gpus"][0]["found"] == 500
    PowerController().close()
    assert advice in caplog.text
    with patch.object(journal, "_boot", lambda: "the next"):
        assert command("restore")[0] == 0
    become(job)
    assert (command("restore")[0], gpus.limits) == (0, [500] * 8)


@pytest.mark.parametrize("user", [0, 1000])
def test_a_journal_that_cannot_be_read_is_not_taken_for_empty(become, make_gpus, user):
    make_gpus()
    become(user)
    with patch.object(Path, "iterdir", side_effect=PermissionError(13, "Permission denied")):
        status, output = command("restore")
    assert (status, "Permission denied" in output) == (1, True)


def test_cards_that_a_bmc_holds_are_promised_nothing(make_gpus):
    gpus = make_gpus(watts=600)
    for card in gpus.cards:
        card.outside_cap = 500_000
    assert "no card has headroom" in command()[1]
    assert dry_run() == Rounds(gpus).take(3) == [600] * 8


@pytest.mark.parametrize(("held", "survivors"), [(7, 514), (0, 500)])
def test_a_dead_gpu_lends_only_what_a_bmc_let_it_have(make_gpus, held, survivors):
    gpus = make_gpus()
    gpus[held].outside_cap = 300_000
    promised, rounds = dry_run(), Rounds(gpus)
    assert rounds.take(3) == promised and promised[:7] == [survivors] * 7
    gpus[7].is_lost = True
    assert rounds.take(2) == promised
    gpus[7].is_lost = False
    assert rounds.take(working=8) == [500] * 8
    assert gpus.state.enforced_peak <= 3_800_000
    gpus[held].outside_cap = 0  # a cap that has passed costs the budget nothing
    rounds.take(working=8)
    rounds.governor.adjust([[card.uuid for card in gpus.cards[:7]]], [1.3], 100)
    assert gpus.limits == BOOSTED


def test_a_boost_ends_where_a_module_is_full(make_gpus):
    gpus = make_gpus(watts=1000, card="GB200")
    for card in gpus.cards:
        card.draw, card.cpu_draw, card.module_limit = 1_200_000, 300_000, 2_400_000
    assert "the module of GPU 0 draws 2,300 W of 2,400 W" in command()[1]
    rounds = Rounds(gpus)
    assert rounds.take(2) == [1050] * 7 + [200]
    assert rounds.take(working=8) == [1000] * 8 and not rounds.told
    rounds.journal.release()
    gpus[0].cpu_draw = gpus[1].cpu_draw = 500_000
    rounds = Rounds(gpus)
    assert dry_run() == rounds.take(2) == [1000] * 8
    assert "is at its limit of 2,400 W" in rounds.told["headroom"]


def test_a_hardware_slowdown_ends_the_boost_unless_it_is_brief(make_gpus):
    rounds = Rounds(gpus := make_gpus())
    for events in 0, 0x8, 0, 0x8:
        gpus[2].clock_events = events
        assert rounds.take() == BOOSTED
    assert rounds.take() == [500] * 8
    assert "GPU 2 is slowed" in command()[1]


@pytest.mark.parametrize(("budget", "survivors"), [(None, 500), (4000, 542)])
def test_a_gpu_that_was_lost_before_the_job_takes_its_minimum(make_gpus, budget, survivors):
    gpus = make_gpus()
    gpus[7].is_lost = True
    with PowerController(PowerBoost(budget)) as controller:
        promised = dry_run(budget)
        boost_seven(controller)
        assert gpus.limits[:7] == promised[:7] == [survivors] * 7
    assert gpus.limits == [500] * 8


@pytest.mark.parametrize(("shared", "survivors"), [(0, 500), (7, 550)])
def test_a_card_in_mig_mode_keeps_its_limit(make_gpus, shared, survivors):
    gpus = make_gpus()
    gpus[shared].is_mig = True
    promised, rounds = dry_run(4350), Rounds(gpus, 4350)
    assert rounds.take(2) == promised == [survivors] * 7 + [500]
    assert gpus[shared].highest == 0
    assert f"GPU {shared} is in MIG mode" in rounds.told["mig"]
