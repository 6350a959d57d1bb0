"""`ntp-ext report`, on logs from the real writer."""

import base64
import json
import os
from html.parser import HTMLParser
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from answers import answer, printed, refusal
from command import run
from pytest import approx

from ntp_ext.cli.render.pictures import run_picture
from ntp_ext.metrics import Change, ReplicaResult, StepResult
from ntp_ext.metrics.history import read_history
from ntp_ext.metrics.log import MetricsLog
from ntp_ext.plan import Layout

HOSTILE = "<script>alert(1)</script> [bold]$x_^$ &amp;"
RELEASED = {  # the keys that the first release wrote
    *("event", "time", "format", "tp", "pids", "workers", "step", "causes", "seconds"),
    *("checkpoint", "bytes_within", "bytes_across", "loss", "grad_norm", "tokens", "samples"),
    "skipped",
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def log(tmp_path):
    """A line each second: a shrink, a drop with a rollback, and a rejoin of all new workers."""
    (folder := tmp_path / "<b>run").mkdir()
    writer = MetricsLog(path := folder / "metrics.jsonl")

    def change(crews, step, *causes, **more):
        layout, workers = Layout.of(list(map(len, crews))), tuple(np.concatenate(crews).tolist())
        writer.layout(Change(layout, workers, workers, step, causes=causes, **more))

    def steps(numbers, samples, stall=0, offset=0):
        for step in numbers:
            replicas = tuple(ReplicaResult(n, 0.5, 0, 0, 700 - n, 1, (1, 3)) for n in samples)
            loss = 10 - step + offset
            result = StepResult(step, loss, 1, 100, samples, None, step / 100, 2, replicas)
            writer.step(result, 1 + stall * (step == numbers[0]))

    with patch("time.time", count(1000).__next__):
        change([[0, 1], [2, 3], [4, 5]], 0)
        steps([1, 2], (4, 4, 4))
        change([[0, 1], [3], [4, 5]], 2, HOSTILE, seconds=0.5, bytes_across=3_000_000)
        steps([3, 4], (5, 2, 5), stall=0.5, offset=90)
        writer.evaluation(4, 99)
        change([[0, 1], [4, 5]], 2, "worker 3 died", seconds=2, checkpoint=Path("step-2"))
        steps([3, 4, 5], (7, 5), stall=2)
        change([[0, 1], [6, 7], [4, 5]], 5, "workers joined", seconds=0.25)
        steps([6], (4, 4, 4), stall=0.25)
        writer.evaluation(6, 4.5)
    return path


def rewrite(log, edit):
    events = [json.loads(line) for line in log.read_text().splitlines()]
    log.write_text("".join(json.dumps(event) + "\n" for event in edit(events)))


def test_each_change_has_its_cost_and_undone_steps_do_not_count(log):
    report = answer("report", log.parent)
    costs = [(c["stall_seconds"], c["undone_steps"], c["redo_seconds"]) for c in report["changes"]]
    assert costs == [(0, 0, 0), (0.5, 0, 0), (2, 2, 2), (0.25, 0, 0)]
    assert report["lost_seconds"] == json.loads(log.read_text().splitlines()[-2])["lost"]
    assert [change["replicas"] for change in report["changes"][2:]] == [[0, 2], [0, 1, 2]]
    assert (report["steps"], report["tokens"], report["seconds"]) == (6, 600, 13)
    assert (report["first_loss"], report["last_loss"]) == (9, 4)
    assert report["evaluations"] == [{"step": 6, "loss": 4.5}]
    assert not report["finished"]
    (log.parent / "model").mkdir()
    (config := log.parent / "model/config.json").touch()
    assert answer("report", log)["finished"]
    os.utime(config, (999, 999))
    assert not answer("report", log)["finished"]


def test_the_picture_has_each_replica_in_its_own_row(log):
    panels = {axes.get_title("left"): axes for axes in run_picture(read_history(log)).axes}

    def at(title, second):
        table = panels[title].images[0].get_array()
        return table[:, int(second / 13 * table.shape[1])].filled(0).tolist()

    degrees = [at("Degree of each replica", second) for second in (1, 4, 8, 12)]
    assert degrees == [[2, 2, 2], [2, 1, 2], [2, 0, 2], [2, 2, 2]]
    assert at("Samples of each replica", 8.5) == [7, 0, 5]
    assert at("Power limit of each replica, W", 4.5) == [695, 698, 695]
    trained, undone = (line.get_ydata() for line in panels["Loss"].lines[:2])
    assert trained[~np.isnan(trained)].tolist() == [9, 8, 7, 6, 5, 4]
    assert undone[~np.isnan(undone)].tolist() == [97, 96]
    assert {"Learning rate", "Balancing loss", "Tokens a second"} < set(panels)


def test_the_page_is_self_contained_and_users_text_stays_text(log):
    assert HOSTILE in printed("report", log.parent)
    page = Page(log.with_name("report.html"))
    assert HOSTILE in page.text
    assert "<b>run" in page.text
    assert not page.tags & {"script", "b", "link"}
    (source,) = page.sources
    assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"


def test_the_first_releases_log_gives_the_same_costs(log):
    expected = answer("report", log) | {"evaluations": []}
    rewrite(
        log,
        lambda events: [
            {key: event[key] for key in event.keys() & RELEASED}
            for event in events
            if event["event"] != "eval"
        ],
    )
    found = answer("report", log)
    assert found["seconds"] == 12
    for key in expected.keys() - {"seconds", "tokens_per_second"}:
        assert found[key] == expected[key], key


@pytest.mark.parametrize(("lines", "steps"), [(1, 0), (6, 4), (8, 2), (9, 3)])
def test_a_run_that_stopped_in_the_middle_of_a_line(log, lines, steps):
    text = log.read_text().splitlines(keepends=True)
    log.write_text(cut := "".join(text[:lines]) + text[lines][:40])
    assert answer("report", log)["steps"] == steps
    assert log.read_text() == cut


def test_the_time_until_a_resume_is_left_out_and_unknown_events_are_ignored(log):
    rewrite(
        log,
        lambda events: [
            *events,
            {"event": "weather"},
            events[0] | {"time": 9000, "step": 6, "checkpoint": "step-6"},
            events[1] | {"time": 9002, "step": 7, "loss": None, "seconds": None, "replicas": []},
        ],
    )
    report = answer("report", log)
    assert (report["steps"], report["seconds"], report["last_loss"]) == (7, 15, 4)
    assert report["tokens_per_second"] == approx(700 / 15)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "line 1: it has format 2"),
        ('"step": 2, "loss": 8', '"step": 2 "loss": 8', "line 3: not JSON"),
        ('"loss": 8', '"loss": "8"', 'line 3: "8" is not a finite number'),
        ('"step": 2, "loss": 8', '"step": 1, "loss": 8', "line 3: step 1 comes after step 1"),
        ('"loss": 8', '"loss": NaN', "line 3: NaN is not a finite number"),
        ('"loss": 8', '"loss": true', "line 3: true is not a finite number"),
        ('"loss": 8', '"metrics": {"kl": "8"}', 'line 3: "8" is not a finite number'),
        ('"step": 2, "loss": 8', '"step": 2.0, "loss": 8', "line 3: 2.0 is not a count"),
        ('"bytes_within": 0', '"bytes_within": -1', "line 1: -1 is not a count"),
        ('"tp": [2, 2, 2]', '"tp": [2, 2]', "line 1: malformed layout"),
        ('"workers": [', '"workers": [[9], ', "is not a list of the right length"),
        ('"tp"', '"pt"', "line 1: it has no 'tp'"),
        ('"event": "layout"', '"event": "other"', "line 2: a step comes before any layout"),
        ('"event": "', '"event": "other', "has no layout line"),
    ],
)
def test_a_damaged_log_is_refused_by_line(log, old, new, cause):
    log.write_text(log.read_text().replace(old, new))
    assert cause in refusal("report", log)


def test_a_loops_own_metrics_are_shown_as_they_last_stood(log):
    writer = MetricsLog(log)
    writer.step(StepResult(7, 1, 1, 1, (1,), metrics={"kl": 0.5, HOSTILE: 2, "z": 1}), 1)
    writer.step(StepResult(8, 1, 1, 1, (1,), metrics={"kl": 0.25, "z": np.nan}), 1)
    writer.step(StepResult(9, 1, 1, 1, (1,), "non-finite gradient", metrics={"kl": 9}), 1)
    assert answer("report", log)["last_metrics"] == {"kl": 0.25, HOSTILE: 2, "z": None}
    page = Page(log.with_name("report.html"))
    assert "last kl0.25" in page.text
    assert "script" not in page.tags


def test_the_log_is_written_without_pydantic():
    status, output = run("-c", "import sys, ntp_ext.metrics; print('pydantic' in sys.modules)")
    assert (status, output) == (0, "False\n")


def test_only_a_run_is_read_and_only_a_page_is_written(log, tmp_path):
    assert "neither a run's folder" in refusal("report", tmp_path)
    assert "--out must end in .html" in refusal("report", log, "--out", log)
