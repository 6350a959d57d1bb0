"""How long `ntp-ext simulate` takes, as the faults grow with time and with the cluster.

python benchmarks/simulation.py [--most-days N]

There is no target, but each answer must add up, and have as many GPUs out as the rates imply.
"""

import json
import resource
import subprocess
import sys
import time
from math import isclose
from statistics import mean
from typing import Any

from harness import Count, launch
from rich.console import Console
from rich.table import Table

from ntp_ext.sim import POLICIES, Rates

CASES = [  # GPUs, TP, PP, days
    (100_000, 32, 8, 1),
    (100_000, 32, 8, 91),
    (100_000, 32, 8, 365),
    (100_000, 32, 8, 1460),
    (400_000, 32, 8, 365),
    (100_000, 8, 1, 365),
]


def check(answer: dict[str, Any], gpus: int, days: int) -> None:
    rates, out = Rates(days=days), answer["down_fraction"]
    repair = rates.hardware_share * mean(rates.repair_days)
    repair += (1 - rates.hardware_share) * rates.software_hours / 24
    repair += rates.gpu_mtbf_days / gpus  # a repaired GPU rejoins at the next failure
    noise = (answer["runs"] * rates.expected(gpus)) ** -0.5
    assert isclose(out, repair / rates.gpu_mtbf_days, rel_tol=5 * noise), f"{out} of GPUs are out"
    for name in POLICIES:
        goodput, losses = (answer["policies"][name][key] for key in ("goodput", "losses"))
        assert 0 <= goodput < 1 and isclose(goodput + sum(losses.values()), 1), f"{name} is wrong"


def simulate(*case: int) -> tuple[int, float, float]:
    """Run the command, and return its number of runs, wall seconds and CPU seconds."""
    flags = [f"--{name}={n}" for name, n in zip(("gpus", "tp", "pp", "days"), case, strict=True)]
    began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.check_output(
        [sys.executable, "-m", "ntp_ext", "simulate", "--json", *flags]
    )
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    seconds, answer = time.perf_counter() - began, json.loads(output)
    check(answer, case[0], case[-1])
    return answer["runs"], seconds, used


def main(*, most_days: Count = 1460) -> bool:
    table = Table("GPUs", "TP", "PP", "days", "faults", "seconds", "CPU seconds", "CPU µs a fault")
    table.caption = "in all runs together; the best of three"
    for case in (case for case in CASES if case[-1] <= most_days):
        runs, seconds, used = map(min, zip(*(simulate(*case) for _ in range(3)), strict=True))
        faults = runs * Rates(days=case[-1]).expected(case[0])
        values = f"{faults:,.0f}", f"{seconds:.1f}", f"{used:.1f}", f"{1e6 * used / faults:.1f}"
        table.add_row(*(f"{number:,}" for number in case), *values)
    Console().print(table)
    return True


if __name__ == "__main__":
    launch(main)
