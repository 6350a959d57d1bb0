"""`ntp-ext simulate`, and the traces that it reads."""

import json
import math

import pytest
from answers import answer, printed, refusal
from command import run
from pytest import approx

from ntp_ext.sim import read_trace
from ntp_ext.sim.traces import Outage

PAPER = "simulate", "--gpus", 32768, "--tp", 32, "--pp", 8
SMALL = "simulate", "--gpus", 64, "--tp", 8
TABLE = "node,start,end,gpus\nn1,0.5,3.25,1\nn2,1.75,2.5,8\nn1,13.5,,2\n"
OUTAGES = [Outage("n1", 0.5, 3.25, 1), Outage("n2", 1.75, 2.5, 8), Outage("n1", 13.5, math.inf, 2)]


def goodputs(*arguments):
    return {name: policy["goodput"] for name, policy in answer(*arguments)["policies"].items()}


def event(node, time, kind, fault_class="GPU"):
    fault = {"Level": "Hardware Failure", "Class": fault_class}
    return {"node_id": node, "event_time": time, "event_type": f"fault_{kind}", "fault_type": fault}


def test_the_papers_results():
    found = goodputs(*PAPER, "--failed-fraction", 0.004)
    assert found["drop"] == approx(0.88, abs=0.005)
    assert 0.97 < found["ntp"] < 0.99 < found["ntp-boost"] < 1
    found = goodputs("simulate", "--tp", 64, "--pp", 1, "--failed-fraction", "0.1%")
    assert found["drop"] == approx(0.999**64, abs=0.001)
    assert found["ntp-fixed"] < found["drop"]


def test_over_time_the_losses_add_up_and_the_seed_decides():
    first, again, other = (
        answer(*PAPER, "--days", 5, "--runs", 5, "--seed", seed) for seed in (1, 1, 2)
    )
    assert first == again
    assert first["policies"] != other["policies"]
    for policy in first["policies"].values():
        assert policy["goodput"] + sum(policy["losses"].values()) == approx(1)
        assert policy["interval"][0] < policy["goodput"] < policy["interval"][1]
        assert policy["losses"]["stalls"] > 0
    assert first["policies"]["restart"]["goodput"] < first["policies"]["drop"]["goodput"]


@pytest.mark.parametrize(
    "flags",
    [
        "--blast-radius 32 --pp 1",
        "--min-tp 32 --pp 1",
        "--memory-limit 235 --pp 1",
        "--memory-limit 30",
        "--blast-radius 32 --memory-limit 31",
        "--min-tp 32 --gpu-memory 42",
    ],
)
def test_ntp_is_no_better_than_dropping_where_nothing_can_shrink_or_be_cut_anew(flags):
    found = goodputs(*PAPER, "--failed-fraction", 0.004, "--runs", 3, *flags.split())
    assert found["ntp"] == found["ntp-boost"] == found["drop"] < 0.9


def test_it_says_whether_the_job_fits_and_which_policy_training_runs():
    moment = "--failed-fraction", 0.001, "--runs", 5
    too_large, fitting = (printed(*PAPER, *moment, "--pp", pp) for pp in (2, 8))
    assert "does not fit" in too_large
    assert "not fit" not in fitting
    assert "ntp-fixed *" in fitting
    # The state alone would fit.
    found = answer(*PAPER, *moment, "--seq-len", 1 << 18)
    assert found["state_bytes"] < found["gpu_bytes"] / 2
    assert not found["fits"]


def test_spare_gpus_in_a_domain_hide_failures():
    flags = "--gpus", 7200, "--domain-size", 72, "--tp", 64, "--failed-fraction", 0.004
    assert set(goodputs("simulate", *flags).values()) == {1}
    assert "800 GPUs are in no replica" in printed("simulate", *flags)


def test_a_sweep_has_each_fractions_own_answer():
    sweep = answer(*SMALL, "--failed-fraction", "0:1:5")["sweep"]
    assert [point["failed_fraction"] for point in sweep] == [0, 0.25, 0.5, 0.75, 1]
    assert sweep[1]["policies"] == answer(*SMALL, "--failed-fraction", "25%")["policies"]
    for point, goodput in (sweep[0], 1), (sweep[-1], 0):
        assert {policy["goodput"] for policy in point["policies"].values()} == {goodput}


@pytest.mark.parametrize(
    "flags", [("--failed-fraction", "0.02"), ("--failed-fraction", "0.01,0.02"), ("--days", 900)]
)
def test_the_table_and_the_picture_show_the_answer(flags, tmp_path):
    found = answer(*SMALL, *flags)
    text = printed(*SMALL, *flags, "--plot", tmp_path / "goodput.svg")
    for policy in found.get("sweep", [found])[-1]["policies"].values():
        assert f"{policy['goodput']:.2%}" in text
    assert "NTP, elastic batch" in (tmp_path / "goodput.svg").read_text()


def test_it_needs_neither_torch_nor_matplotlib(tmp_path):
    (trace := tmp_path / "faults.csv").write_text(TABLE)
    status, output = run("-X", "importtime", "-m", "ntp_ext", *SMALL, "--trace", trace)
    imported = {line.split("|")[-1].strip() for line in output.splitlines()}
    assert status == 0
    assert imported & {"numpy", "torch", "matplotlib"} == {"numpy"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus 100 --pp 8", "takes 256 GPUs"),
        ("--gpus 0", "--gpus must be from 1"),
        ("--gpus 1000000000", "to 4,194,304"),
        ("--tp 0", "--tp must be"),
        ("--domain-size 8", "does not fit in a domain of 8"),
        ("--pp 101", "100 layers"),
        ("--min-tp 33", "--min-tp must be from 1 to 32"),
        ("--memory-limit 80", "holds 234.4 GiB"),
        ("--spares 1024", "too few domains"),
        ("--failed-fraction 1.5", "from 0 to 1"),
        ("--failed-fraction 0,001", "--failed-fraction takes"),
        ("--failed-fraction nan", "--failed-fraction takes"),
        ("--failed-fraction 0:1:999", "2 to 32 points"),
        ("--failed-fraction 0.1 --stall-seconds 5", "--stall-seconds has no meaning"),
        ("--node-size 4", "without --trace"),
        ("--stall-seconds nan", "--stall-seconds must be"),
        ("--repair-days 5:3", "--repair-days must be"),
        ("--repair-days 3-5", "like 5 or 3:5"),
        ("--days 1e9", "--days must be"),
        ("--gpu-mtbf-days 0.01", "the limit is 2,000,000"),
        ("--runs 9000", "--runs must be"),
        ("--trace nowhere.csv", "cannot read nowhere.csv"),
        ("--plot goodput.doc", "--plot must end in"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in refusal("simulate", *flags.split())


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", "\t"),
        "sep=;\nFaults in May;;;\n;;;\n" + TABLE.replace(",", ";").replace(".", ",") + ";;;\n",
        "Note, GPUs ,End Time,START,Node ID\n"
        '"a, ""b""\nc",1.0,3.25,.5,n1\n,8,2.5,1.75, n2\n,2,,13.5,n1',
        TABLE.replace("n2", "node,start,end,gpus\nn2"),
    ],
)
def test_a_table_reads_as_spreadsheets_save_it(text):
    assert read_trace(text, "trace", 8) == OUTAGES


@pytest.mark.parametrize(
    ("start", "end", "unit"),
    [
        ("2025-01-12 23:00", "2025-01-14T11:00:00", None),
        ("2025-01-13T01:00+02:00", "2025-01-14 11:00:00 UTC", None),
        ("1/12/2025 11:00 PM", "1/14/25 11:00:00 AM", None),
        ("12/01/2025 23:00", "14/01/2025 11:00", None),
        ("01.02.2025 00:00", "02.02.2025 12:00", None),
        ("2025/1/2 12:00 AM", "2025/1/3 12:00 PM", None),
        ("1790000000", "1790129600", "seconds"),
    ],
)
def test_times_of_any_form(start, end, unit):
    (outage,) = read_trace(f"node,start,end\na,{start},{end}", "trace", 8, unit)
    assert outage.end - outage.start == approx(1.5)


def test_a_fault_takes_one_gpu_or_the_node():
    text = "host,start,end,class,gpu\na,0,1,GPU,\na,0,1,gpu.,\na,0,1,Fan,\na,0,1,,\na,0,1,Fan,3"
    taken = [(outage.gpus, outage.gpu) for outage in read_trace(text, "trace", 4)]
    assert taken == [(1, None), (1, None), (4, None), (4, None), (1, 3)]


def test_events_pair_by_node_and_class_in_any_order():
    events = [
        *(event("a", 1, "start"), event("a", 2, "start", "Fan"), event("a", 3, "end", "Fan")),
        *(event("b", 4, "end"), event("b", 4, "start"), event("a", 5, "end"), event(7, 6, "start")),
    ]
    expected = {Outage("a", 1, 5, 1), Outage("a", 2, 3, 8), Outage("b", 4, 4, 1)}
    for text in json.dumps(events, indent=4), "\n".join(map(json.dumps, reversed(events))):
        assert set(read_trace(text, "trace", 8)) == {*expected, Outage("7", 6, math.inf, 1)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "line 1: found neither"),
        ("node,start,end,host\n", "line 1: two columns give the node"),
        ("node,start,end\n", "has no fault"),
        (TABLE + "n3,4", "line 5: 2 fields"),
        (TABLE + "n3,4,5,5,1", "line 5: 5 fields"),
        (TABLE + "n3,5,4,1", "line 5: it ends at 4, before"),
        (TABLE + ",4,5,1", "line 5: the node is empty"),
        (TABLE + "n3,4,5,9", "line 5: gpus must be a whole number from 1 to 8 at this --node-size"),
        (TABLE + "n3,4,nan,1", "line 5: 'nan' is no time"),
        (TABLE + 'n3,4,"5,5",1', "line 5: '5,5' has another decimal mark"),
        (TABLE + '"n3,4,5,1\nn4,4,5,1', "line 5: not CSV"),
        (TABLE + "node,end,start", "line 5: a second header"),
        ("node;start;end\na;900;1.200", "line 2: '1.200' may have decimals or thousands"),
        ('node,start,end\na,900,"1,200"', "line 2: '1,200' may have decimals or thousands"),
        ("node,start,end\na,1/2/2025,3/2/2025", "line 2: '1/2/2025' may have the day or the month"),
        ("node,start,end\na,13/1/2025,\nb,1/14/2025,", "line 3: '1/14/2025' is no time"),
        ("node,start,end\na,2025-01-01,2025-01-02T00:00Z", "must have a time zone if"),
        ("node,start,end\na,1790000000,1790000100", "line 2: 1790000000.0 is no time in days"),
        ("node,start,end\na,1790000000,", "is no time in days: see --trace-unit"),
        ("node,start,end\na,0,5000", "covers 5,000 days"),
        ("node,start,end\n" + "".join(f"{n},0,1\n" for n in range(9)), "names 9 nodes"),
        (f"[\n{json.dumps(event('a', 1, 'start'))},\n", "line 3: not JSON"),
        (json.dumps([event("a", 1, "start"), event("b", 2, "end")], indent=1), "line 11: node 'b'"),
        (json.dumps([event("a", "1", "start")]), '"event_time" must be a number'),
        (json.dumps([event("a", math.nan, "start")]), "nan is no time"),
        (json.dumps([event("a", 1, "begin")]), '"event_type" must be'),
        ("[{}]", 'needs a "node_id"'),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_malformed_trace_is_refused_by_line(text, cause, tmp_path):
    (trace := tmp_path / "trace").write_text(text)
    assert cause in refusal(*SMALL, "--trace", trace)


def test_a_trace_in_utf_16_gives_the_figures_that_its_rows_imply(tmp_path):
    (trace := tmp_path / "faults.csv").write_text(TABLE.replace("\n", "\r\n"), encoding="utf-16")
    found = answer(*SMALL, "--trace", trace, "--days", 20, "--rejoin-hours", 0)
    assert found["down_fraction"] == approx((2.75 + 8 * 0.75 + 2 * 7) / 20 / 64)
    drop = found["policies"]["drop"]
    assert drop["losses"]["capacity"] == approx((2.75 + 0.75 + 7) / 20 / 8)
    assert drop["losses"]["stalls"] == approx(180 / 86400 * (7 + 6 + 7 + 8 + 7) / 8 / 20)
    assert drop["spare_domains"] == 2
