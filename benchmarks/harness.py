"""What the benchmarks share: a command line, timing rivals in turns, and publishing the ratios."""

import argparse
import inspect
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NoReturn, get_args

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import ntp_ext
from ntp_ext.plan import Layout

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests/support"))  # for its ranks and small models

Action = Callable[[], object]
MIB = 1 << 20
MISSED = "error: a target was missed"  # .ci/gpu tells a miss from a crash by this line


def _positive(number: int) -> None:
    if number < 1:
        raise ValueError(f"{number} is not positive")


def one_of(names: Collection[str]) -> Callable[[str], None]:
    def check(name: str) -> None:
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")

    return check


Count = Annotated[int, _positive]
Degrees = Annotated[str, Layout.of]


@dataclass(frozen=True)
class Row:
    """Holds our measurements and the rival's, in pairs taken one right after the other."""

    name: str
    ours: Sequence[float]
    rival: Sequence[float]
    unit: str = "s"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def quartiles(self) -> list[float]:
        return np.percentile(np.divide(self.ours, self.rival), [25, 50, 75]).tolist()

    @property
    def met(self) -> bool:
        """Tell whether the median ratio is on target. NaN never is, even with no target."""
        least = -np.inf if self.at_least is None else self.at_least
        return least <= self.quartiles[1] <= (np.inf if self.at_most is None else self.at_most)

    @property
    def verdict(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = ", ".join(f"{words} {n:g}" for words, n in bounds.items() if n is not None)
        if self.met:
            return target and f"{target}: met"
        return f"{target or 'a number'}: missed"


def launch(main: Callable[..., bool]) -> NoReturn:
    """Call `main` with the command line's arguments, and exit.

    Its parameters, `*rest` included, are positional arguments, and those after a `*` are options.
    `Annotated[type, check]` refuses a value for which `check` raises a ValueError.
    `main` returns whether its targets are met, and raises if a result is wrong.
    """
    parser = argparse.ArgumentParser(
        description=main.__globals__["__doc__"],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parameters = inspect.signature(main).parameters
    for name, each in parameters.items():
        spec: dict[str, Any] = {"type": partial(_parse, each.annotation)}
        if each.default is not each.empty:
            spec |= {"default": each.default, "help": f"default: {each.default}"}
        if each.kind is each.KEYWORD_ONLY:
            parser.add_argument(f"--{name.replace('_', '-')}", **spec)
        elif each.kind is each.VAR_POSITIONAL:
            parser.add_argument(name, nargs="*", default=[], **spec)
        else:
            parser.add_argument(name, nargs="?" if "default" in spec else None, **spec)
    values = vars(parser.parse_intermixed_args())
    check, call = values.pop("check"), inspect.signature(main).bind_partial()
    call.arguments.update(values)
    met = main(*call.args, **call.kwargs)
    sys.exit(MISSED if check and not met else 0)


def _parse(annotation: Any, text: str) -> Any:
    kind, *checks = get_args(annotation) or [annotation]
    try:
        value = kind(text)
        for check in checks:
            check(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    return value


def in_turns(
    actions: Sequence[Action], rounds: int, job: ntp_ext.Job | None = None, repeats: int = 1
) -> list[list[float]]:
    """Time each action in each round. The order rotates, and a first round warms up."""
    samples: list[list[float]] = [[] for _ in actions]
    for turn in range(rounds + 1):
        for index in np.roll(range(len(actions)), turn):
            samples[index].append(_seconds(actions[index], repeats, job))
    return [each[1:] for each in samples]


def now() -> float:
    """Read the clock once any GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(action: Action, repeats: int, job: ntp_ext.Job | None) -> float:
    """Time `action` from the first rank's start to the last one's end, all on one host."""
    if job:
        job.confirm(job.world)
    began = now()
    for _ in range(repeats):
        action()
    ends = torch.tensor([-began, now()], dtype=torch.float64)
    if job:
        ends = job.world.all_reduce(ends.to(job.device), "max")
    return ends.sum().item() / repeats


def train_through_a_kill(name: str, text: str, flags: str, folder: str) -> list[dict[str, Any]]:
    """Run `ntp-ext train` into `folder`/run, check that a worker died, and return the steps."""
    data, out = Path(folder, "text.txt"), Path(folder, "run")
    data.write_text(text, "utf-8")
    command = [sys.executable, "-m", "ntp_ext", "train", "--model", name, *flags.split()]
    subprocess.run([*command, "--data", data, "--out", out], check=True)
    events = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    before, *_, after = (sum(event["tp"]) for event in events if event["event"] == "layout")
    assert after == before - 1, "no worker was killed"
    return [event for event in events if event["event"] == "step"]


def publish(name: str, title: str, rows: Sequence[Row]) -> bool:
    """Print a table, and return whether all targets are met.

    NAME.json and NAME.png go to $BENCHMARK_OUT, or else to build/benchmarks.
    """
    folder, machine = Path(os.environ.get("BENCHMARK_OUT", ROOT / "build/benchmarks")), _machine()
    table = Table("", "ours", "rival", "ratio", "quartiles", "target", title=title, caption=machine)
    for row in rows:
        low, ratio, high = row.quartiles
        medians = (f"{median(each):.4g} {row.unit}" for each in (row.ours, row.rival))
        table.add_row(row.name, *medians, f"{ratio:.3f}", f"{low:.3f} to {high:.3f}", row.verdict)
    Console(width=130).print(table)
    folder.mkdir(parents=True, exist_ok=True)
    records = [asdict(row) | {"quartiles": row.quartiles, "met": row.met} for row in rows]
    content = {"title": title, "machine": machine, "rows": records}
    (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    _plot(folder / f"{name}.png", f"{title}\n{machine}", rows)
    return all(row.met for row in rows)


def _plot(picture: Path, title: str, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.28 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    low, ratio, high = np.transpose([row.quartiles for row in rows])
    colors = ["C0" if row.met else "C1" for row in rows]
    axes.barh(places, ratio, xerr=[ratio - low, high - ratio], color=colors)
    targets = [row.at_most or row.at_least or np.nan for row in rows]
    axes.plot(targets, places, "k|", markersize=16, label="target")
    axes.axvline(1, color="0.6", linewidth=0.8)
    axes.set_yticks(places, [row.name for row in rows])
    axes.set(xlabel="ours over the rival's: median and quartiles", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower right", frameon=False)
    figure.savefig(picture, dpi=110)


def _machine() -> str:
    if torch.cuda.is_available():
        where = f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()}"
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        where = (
            f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
        )
    return f"{where}, torch {torch.__version__}"
