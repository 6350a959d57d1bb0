"""`ntp-ext plan`."""

from collections import Counter
from dataclasses import asdict
from math import ceil
from typing import Annotated, Any

import typer

from ntp_ext.cli.errors import naming_flags, one_line_errors
from ntp_ext.cli.render import answers
from ntp_ext.cli.render.answers import GIB, JsonOption, ModelOption, PlotOption
from ntp_ext.cli.render.plan import describe
from ntp_ext.cli.training.settings import DTYPES, SEQ_LEN
from ntp_ext.plan import Layout, forecast
from ntp_ext.plan.activations import Run
from ntp_ext.plan.memory import Footprint, Gpu, Memory, suggest
from ntp_ext.plan.place import Chunks
from ntp_ext.plan.profile import MAX_DEGREE, MOMENT_BYTES, Profile, state_width
from ntp_ext.plan.ranges import require
from ntp_ext.plan.stages import check_stages

MAX_GROUPS = 16384
MAX_SHARDS = 512  # of all distinct degrees together, each of which is planned
MAX_BATCH = 1 << 22
LOCAL_BATCH = 8
GRADIENT_BYTES = 4


def plan(
    context: typer.Context,
    tp: Annotated[
        str, typer.Option(help="Each replica's degree, as 8,7 or 8x64, or its stages', as 8/8,8/7.")
    ] = "8,8,7",
    pp: Annotated[int | None, typer.Option(help="Give each replica so many stages.")] = None,
    interleave: Annotated[int, typer.Option(help="Chunks of layers in a stage.")] = 1,
    model: ModelOption = None,
    global_batch: Annotated[
        int | None, typer.Option(help="Samples in a step.", show_default=f"{LOCAL_BATCH} a replica")
    ] = None,
    micro_batch: Annotated[
        int | None, typer.Option(help="The most samples in a pass.", show_default="as in training")
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option(
            help="Tokens in a sample. If given, speeds count attention's scores too.",
            show_default=f"{SEQ_LEN}, as in training",
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of the computation: bf16 or fp32.")] = "bf16",
    sequence_parallel: Annotated[
        bool, typer.Option(help="Split activations between layers by token.")
    ] = False,
    recompute: Annotated[bool, typer.Option(help="Run each block again in backward.")] = False,
    optimizer: Annotated[str, typer.Option(help="adamw, sgd or muon.")] = "adamw",
    optimizer_copies: Annotated[
        int, typer.Option(help="Domains that keep its state.", show_default="all replicas")
    ] = 0,
    weight_dtype: Annotated[str, typer.Option(help="fp32, or bf16 with masters.")] = "fp32",
    gpu_memory: Annotated[float, typer.Option(help="GiB that a GPU has.")] = 80,
    reserve: Annotated[
        float | None,
        typer.Option(help="GiB of that for activations and the rest, if more than is estimated."),
    ] = None,
    domain_size: Annotated[int, typer.Option(help="GPUs in an NVLink domain.")] = 8,
    layer: Annotated[int, typer.Option(help="The layer whose shards are listed.")] = 0,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what training would do at a layout: shards, stages, memory, shares, traffic, power."""
    with one_line_errors(), naming_flags(context):
        answers.check_plot(plot)
        layout = _read_layout(tp, pp)
        samples = LOCAL_BATCH * len(layout.stages) if global_batch is None else global_batch
        require("global_batch", samples, 1, MAX_BATCH)
        require("micro_batch", 1 if micro_batch is None else micro_batch, 1, MAX_BATCH)
        require("seq_len", 1 if seq_len is None else seq_len, 1, 1 << 24)
        require("interleave", interleave, 1, 1 << 20)
        require("gpu_memory", gpu_memory, 0, 1 << 20)
        require("reserve", reserve or 0, 0, gpu_memory)
        require("domain_size", domain_size, 1, MAX_DEGREE)
        for flag, value, choices in (
            ("optimizer", optimizer, MOMENT_BYTES),
            ("dtype", dtype, DTYPES),
        ):
            if value not in choices:
                raise ValueError(f"--{flag} must be {' or '.join(choices)}, not {value!r}")
        profile = answers.load_profile(model)
        require("layer", layer, 0, profile.layers - 1)
        check_stages(profile.layers, max(layout.stages), interleave)

        run = Run(seq_len or SEQ_LEN, dtype, sequence_parallel, recompute, interleave, micro_batch)
        gpu = Gpu(gpu_memory * GIB, (reserve or 0) * GIB)
        width = state_width(optimizer, len(layout.stages), optimizer_copies, weight_dtype)
        room = gpu.memory - (gpu.memory / 4 if reserve is None else gpu.reserve)
        cuts = forecast.cuts(profile, layout, interleave)
        lags = forecast.lags(profile, layout, interleave, seq_len or 0)
        splits = forecast.splits(layout, lags, samples, run)
        sent = forecast.traffic(profile, layout, interleave)._asdict()
        groups = set(zip(layout.degrees, cuts, strict=True))
        replicas = _replicas(Memory(profile, run, width), gpu, layout, lags, splits["fixed"])
        fits = all(stage["fits"] for replica in replicas for stage in replica["stages"])
        spans = max(layout.degrees) > domain_size
        share = -(-samples // len(layout.stages))
        others = suggest(profile, run, width, gpu, domain_size, share) if spans or not fits else ()
        answer = {
            "model": {"name": profile.name, "parameters": profile.parameters},
            "whole": profile.whole,
            "tp": layout.degrees,
            "stages": layout.stages,
            "cuts": cuts,
            "layer": layer,
            "degrees": [
                {"degree": degree, "replicas": layout.degrees.count(degree), **speed._asdict()}
                | {"shards": _shards(profile, degree, groups, layer, width)}
                for degree, speed in forecast.speeds(profile, layout, seq_len or 0).items()
            ],
            "run": asdict(run),
            "replicas": replicas,
            "global_batch": samples,
            "batch": {
                name: {"samples": split.samples, "throughput": split.throughput}
                for name, split in splits.items()
            },
            "sync_bytes": {name: round(GRADIENT_BYTES * numel) for name, numel in sent.items()},
            "room_bytes": int(room),
            "lowest_degree": profile.lowest_degree(room / width),
            "gpu_bytes": int(gpu.memory),
            "fits": fits,
            "domain_size": domain_size,
            "spans_domains": spans,
            "suggestions": [
                {"flags": _flags(row, len(layout.stages), other), "gpus_per_replica": sum(row)}
                | {"need_bytes": max(map(gpu.need, stages))}
                for row, other, stages in others
            ],
        }
        if plot:
            from ntp_ext.cli.render.pictures import plan_picture, save

            save(plan_picture(answer), plot)
    if as_json:
        answers.print_json(answer)
    else:
        answers.print_parts(describe(answer))


def _read_layout(text: str, pp: int | None) -> Layout:
    layout = Layout.of(text, pp)
    for count, limit, what in (
        (len(layout.degrees), MAX_GROUPS, "groups" if layout.has_stages else "replicas"),
        (sum(set(layout.degrees)), MAX_SHARDS, "shards of distinct degrees"),
    ):
        if count > limit:
            raise ValueError(f"--tp has {count:,} {what}, and the limit is {limit:,}")
    return layout


def _shards(
    profile: Profile, degree: int, groups: set[tuple[int, Chunks]], layer: int, width: float
) -> list[dict[str, Any]]:
    """Describe each shard of a degree, in the stage where it has the most parameters."""
    held = {cut.name: cut.held(degree) for cut in profile.cuts[layer]}
    stages = [profile.held(degree, chunks) for own, chunks in groups if own == degree]
    return [
        {
            "holds": {name: [own[shard].start, own[shard].stop] for name, own in held.items()},
            "parameters": numel,
            "state_bytes": ceil(numel * width),
        }
        for shard, numel in enumerate(map(max, zip(*stages, strict=True)))
    ]


def _replicas(
    memory: Memory, gpu: Gpu, layout: Layout, lags: list[float], split: forecast.Split
) -> list[dict[str, Any]]:
    """Describe each kind of replica, by its degrees and its share of the batch."""

    def stage(each: Footprint) -> dict[str, Any]:
        return each._asdict() | {"need_bytes": gpu.need(each), "fits": gpu.fits([each])}

    kinds = Counter(zip(layout.replicas, lags, split.samples, split.micro_batches, strict=True))
    return [
        {"tp": row, "count": count, "lag": lag, "samples": share, "micro_batch": min(size, share)}
        | {"bubble": idle / (share + idle) if share else 0.0}
        | {"stages": list(map(stage, memory.stages(row, share, size)))}
        for (row, lag, share, size), count in kinds.items()
        for idle in [forecast.bubble(share, size, len(row), memory.run.interleave)]
    ]


def _flags(row: tuple[int, ...], replicas: int, run: Run) -> str:
    flags = f"--tp {row[0]}" + f"x{replicas}" * (replicas > 1) + f" --pp {len(row)} --micro-batch 1"
    return flags + " --sequence-parallel" * run.sequence_parallel + " --recompute" * run.recompute
