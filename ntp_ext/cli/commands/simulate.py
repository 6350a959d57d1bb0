"""`ntp-ext simulate`."""

import re
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from ntp_ext.cli.errors import naming_flags, one_line_errors
from ntp_ext.cli.render import answers
from ntp_ext.cli.render.answers import GIB, JsonOption, ModelOption, PlotOption
from ntp_ext.cli.render.goodput import describe, title_of
from ntp_ext.plan.activations import Run
from ntp_ext.plan.memory import Gpu, Memory
from ntp_ext.plan.profile import Profile
from ntp_ext.plan.ranges import require
from ntp_ext.sim import Cluster, Costs, Rates, Replay, Result, Simulation, read_trace
from ntp_ext.sim.goodput import DEFAULT_POLICY
from ntp_ext.textfile import read_text

MAX_FRACTIONS = 32
MAX_TRACE_BYTES = 64 << 20
REPAIR = "{:g}:{:g}".format(*Rates.repair_days)
JOB, FAULTS, COSTS = "Cluster and job", "Faults", "Costs"
RATE_FLAGS = "gpu_mtbf_days", "hardware_share", "repair_days", "software_hours"
TRACE_FLAGS = "trace_nodes", "trace_unit", "node_size"
STALL_FLAGS = (
    "stall_seconds", "restart_seconds", "checkpoint_seconds", "checkpoint_minutes", "step_seconds",
    "rejoin_hours",
)  # fmt: skip


def _option(panel: str, text: str, default: str | bool = True) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=panel)


def simulate(
    context: typer.Context,
    gpus: Annotated[int, _option(JOB, "In the cluster, spares included.")] = 32768,
    domain_size: Annotated[int | None, _option(JOB, "GPUs in an NVLink domain.", "--tp")] = None,
    tp: Annotated[int, _option(JOB, "A healthy replica's degree.")] = 32,
    pp: Annotated[int, _option(JOB, "Pipeline stages in a replica.")] = Cluster.pp,
    model: ModelOption = None,
    local_batch: Annotated[int, _option(JOB, "Samples for a replica.")] = Cluster.local_batch,
    seq_len: Annotated[int, _option(JOB, "Tokens in a sample.")] = Cluster.seq_len,
    row_lengths: Annotated[
        str | None, _option(JOB, "Samples are packed rows, log-uniform in FROM:TO tokens.")
    ] = None,
    min_tp: Annotated[int, _option(JOB, "A group below this degree idles.")] = Costs.min_tp,
    gpu_memory: Annotated[float, _option(JOB, "GiB that a GPU has.")] = 80,
    optimizer_copies: Annotated[
        int, _option(JOB, "Domains that keep the optimizer's state.", "all replicas")
    ] = Cluster.optimizer_copies,
    weight_dtype: Annotated[str, _option(JOB, "fp32, or bf16 with masters.")] = "fp32",
    memory_limit: Annotated[
        float | None, _option(JOB, "GiB of state for a rank.", "what the activations leave")
    ] = None,
    spares: Annotated[
        int | None, _option(JOB, "Domains that the policy 'spares' holds back.", "the best")
    ] = None,
    failed_fraction: Annotated[
        str | None, _option(FAULTS, "Of the GPUs: 0.004, 0.4%, a list, or FROM:TO:POINTS.")
    ] = None,
    trace: Annotated[Path | None, _option(FAULTS, "Faults to replay, in JSON or CSV.")] = None,
    trace_nodes: Annotated[
        int | None, _option(FAULTS, "Nodes that the trace watched.", "the cluster's")
    ] = None,
    trace_unit: Annotated[
        str | None, _option(FAULTS, "Of its numbers: days, hours, minutes or seconds.", "days")
    ] = None,
    node_size: Annotated[int, _option(FAULTS, "GPUs in one of its nodes.")] = 8,
    days: Annotated[
        float | None, _option(FAULTS, "Time to simulate.", f"{Rates.days:g}, or the trace's")
    ] = None,
    gpu_mtbf_days: Annotated[
        float, _option(FAULTS, "Mean time between one GPU's failures.", "Llama 3's 2,112")
    ] = Rates.gpu_mtbf_days,
    hardware_share: Annotated[float, _option(FAULTS, "Of failures.")] = Rates.hardware_share,
    repair_days: Annotated[str, _option(FAULTS, "For hardware: DAYS or FROM:TO.")] = REPAIR,
    software_hours: Annotated[float, _option(FAULTS, "To mend the rest.")] = Rates.software_hours,
    blast_radius: Annotated[int, _option(FAULTS, "GPUs that go out together.")] = 1,
    stall_seconds: Annotated[float, _option(COSTS, "For a live change.")] = Costs.stall_seconds,
    restart_seconds: Annotated[float, _option(COSTS, "For a restart.")] = Costs.restart_seconds,
    checkpoint_seconds: Annotated[
        float, _option(COSTS, "That a checkpoint stalls training.")
    ] = Costs.checkpoint_seconds,
    checkpoint_minutes: Annotated[
        float | None, _option(COSTS, "Between checkpoints.", "the best")
    ] = None,
    step_seconds: Annotated[
        float | None, _option(COSTS, "For a healthy step.", "at 400 TFLOP/s a GPU")
    ] = None,
    rejoin_hours: Annotated[
        float, _option(COSTS, "That a repaired GPU waits for a failure's stall to rejoin in.")
    ] = Costs.rejoin_hours,
    boost_cap: Annotated[
        float, _option(COSTS, "On a GPU's power, as a multiple.")
    ] = Costs.boost_cap,
    boost_budget: Annotated[
        float | None, _option(COSTS, "On a group's power, as a multiple of a healthy one's.")
    ] = None,
    speed_exponent: Annotated[
        float, _option(COSTS, "Speed goes as power to this.")
    ] = Costs.speed_exponent,
    interleave: Annotated[
        int | None, _option(COSTS, "Chunks of layers in a pipeline stage.", "one for each layer")
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(help="To average.", show_default="20, or up to 1,000 at a fraction"),
    ] = None,
    seed: Annotated[int, typer.Option(help="For the faults.")] = 0,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a cluster's goodput under each policy, over time or at a failed fraction."""
    with one_line_errors(), naming_flags(context, unit="trace_unit"):
        answers.check_plot(plot)
        _refuse_unused_flags(context)
        size = tp if domain_size is None else domain_size
        state, lengths = (optimizer_copies, weight_dtype), _read_lengths(row_lengths)
        cluster = Cluster(gpus, size, tp, pp, local_batch, seq_len, *state, lengths)
        costs = Costs(**{field.name: context.params[field.name] for field in fields(Costs)})
        fractions: list[float] = []
        source: Rates | Replay | None = None
        if failed_fraction is not None:
            fractions = _read_fractions(failed_fraction)
            faults: dict[str, Any] = {"source": "fraction"}
        elif trace:
            source, faults = _read_replay(trace, trace_nodes, trace_unit, node_size, days, cluster)
        else:
            days, repair = Rates.days if days is None else days, _read_range(repair_days)
            rates = Rates(days, gpu_mtbf_days, hardware_share, repair, software_hours)
            source, faults = rates, {"source": "rates"} | asdict(rates)
        profile = answers.load_profile(model)
        memory = _memory(profile, cluster, interleave or 1, gpu_memory, memory_limit)

        simulation = Simulation(cluster, profile, costs, blast_radius, seed, memory["room_bytes"])
        results = [simulation.at_fraction(fraction, runs) for fraction in fractions]
        results += [simulation.over_time(source, runs)] if source else []
        points = [_point(*each) for each in zip_longest(results, fractions)]
        pacing = simulation.pacing
        costs = replace(costs, interleave=pacing.interleave, min_tp=pacing.least)
        answer = {
            "model": {"name": profile.name, "parameters": profile.parameters},
            "cluster": asdict(cluster)
            | {name: getattr(cluster, name) for name in ("domains", "replicas", "idle_gpus")},
            "costs": asdict(costs) | {"step_seconds": pacing.step_seconds},
            "faults": faults | {"blast_radius": blast_radius, "seed": seed},
            "default_policy": DEFAULT_POLICY,
            **memory,
        } | (points[0] if len(points) == 1 else {"sweep": points})
        if plot:
            from ntp_ext.cli.render.pictures import goodput_picture, save

            save(goodput_picture(title_of(answer), points, results[0]), plot)
    if as_json:
        answers.print_json(answer)
    else:
        answers.print_parts(describe(answer, points))


def _refuse_unused_flags(context: typer.Context) -> None:
    """Refuse a flag that changes nothing, or the result would pass for its answer."""
    unused: Sequence[str]
    if context.params["failed_fraction"] is not None:
        unused = "trace", "days", *RATE_FLAGS, *TRACE_FLAGS, *STALL_FLAGS
        why = "with --failed-fraction, which is a moment between failures"
    elif context.params["trace"]:
        unused, why = RATE_FLAGS, "with --trace"
    else:
        unused, why = TRACE_FLAGS, "without --trace"
    for name in unused:
        if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT":
            raise ValueError(f"--{name.replace('_', '-')} has no meaning {why}")


def _read_fractions(text: str) -> list[float]:
    def fraction(field: str) -> float:
        # With a leading zero, it is the second half of a decimal comma.
        if not re.fullmatch(
            r"((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)? ?%?", field := field.strip()
        ):
            raise ValueError(
                f"--failed-fraction takes 0.004, 0.4%, 0.001,0.002 or 0:0.01:11, not {text!r}"
            )
        value = float(field.removesuffix("%")) / (100 if "%" in field else 1)
        require("failed_fraction", value, 0, 1)
        return value

    if not (sweep := re.fullmatch(r"([^:]*):([^:]*):\s*(\d{1,9})\s*", text)):
        fractions = [fraction(field) for field in text.split(",")]
    elif 2 <= (count := int(sweep[3])) <= MAX_FRACTIONS:
        low, high = fraction(sweep[1]), fraction(sweep[2])
        fractions = [round(low + (high - low) * i / (count - 1), 15) for i in range(count)]
    else:
        fractions = []
    if not 0 < len(fractions) <= MAX_FRACTIONS:
        raise ValueError(f"a sweep of --failed-fraction takes 2 to {MAX_FRACTIONS} points")
    return sorted(set(fractions))


def _read_lengths(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())):
        raise ValueError(f"--row-lengths must be like 64:16384, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _read_range(text: str) -> tuple[float, float]:
    low, _, high = text.partition(":")
    try:
        return float(low), float(high or low)
    except ValueError:
        raise ValueError(f"--repair-days must be like 5 or 3:5, not {text!r}") from None


def _read_replay(
    path: Path, nodes: int | None, unit: str | None, size: int, days: float | None, cluster: Cluster
) -> tuple[Replay, dict[str, Any]]:
    if path.is_file() and path.stat().st_size > MAX_TRACE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TRACE_BYTES >> 20} MiB for a trace")
    outages = read_trace(read_text(path), str(path), size, unit)
    replay = Replay(outages, -(-cluster.size // size) if nodes is None else nodes, size, days)
    names = "days", "faults", "whole_node_faults", "failed_nodes", "nodes"
    facts = {name: getattr(replay, name) for name in names}
    return replay, {"source": "trace", "node_size": size} | facts


def _memory(
    profile: Profile, cluster: Cluster, interleave: int, gpu_memory: float, limit: float | None
) -> dict[str, Any]:
    """Say whether a healthy job fits at its leanest, and how much room its state has."""
    require("gpu_memory", gpu_memory, 0, 1 << 20)
    run = Run(cluster.seq_len, sequence_parallel=True, recompute=True, interleave=interleave)
    gpu, width = Gpu(gpu_memory * GIB), cluster.state_width
    stages = Memory(profile, run, width).stages([cluster.tp] * cluster.pp, cluster.local_batch, 1)
    fits, state = gpu.fits(stages), max(stage.state_bytes for stage in stages)
    # A stage has what its own activations leave, so the fullest has at least what it holds.
    room = int(max(min(map(gpu.room, stages)), state)) if fits else None
    if limit is not None:
        require("memory_limit", limit, 0, 1 << 20)
        if (even := max(profile.held(cluster.tp)) * width / cluster.pp / GIB) > limit:
            raise ValueError(
                f"a healthy rank holds {even:,.1f} GiB, and --memory-limit is {limit:g}"
            )
        room = int(limit * GIB)
    sizes = {"state_bytes": state, "need_bytes": max(map(gpu.need, stages)), "room_bytes": room}
    return {"fits": fits, "gpu_bytes": int(gpu.memory)} | sizes


def _point(result: Result, fraction: float | None) -> dict[str, Any]:
    policies = {
        name: outcome._asdict() | {"losses": outcome.losses._asdict()}
        for name, outcome in result.policies.items()
    }
    policies["spares"]["held_back"] = result.held_back
    return {
        "failed_fraction": fraction,
        "down_fraction": result.down_fraction,
        "runs": result.runs,
        "policies": policies,
    }
