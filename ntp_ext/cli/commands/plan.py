"""`ntp-ext plan`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ntp_ext.cli.errors import naming_flags, one_line_errors
from ntp_ext.cli.render import answers
from ntp_ext.cli.render.answers import GIB, JsonOption, ModelOption, PlotOption, Rows, listed
from ntp_ext.plan import Layout, forecast
from ntp_ext.plan.profile import MAX_DEGREE, STATE_BYTES, Profile
from ntp_ext.plan.ranges import require

MAX_REPLICAS = 16384
MAX_SHARDS = 512  # of all distinct degrees together, each of which is planned
MAX_BATCH = 1 << 22
LOCAL_BATCH = 8
GRADIENT_BYTES = 4
SPLITS = {
    "fixed": "fixed",
    "elastic": "elastic",
    "drop-fixed": "fixed, smaller replicas dropped",
    "drop-elastic": "elastic, smaller replicas dropped",
}


def plan(
    context: typer.Context,
    tp: Annotated[str, typer.Option(help="Each replica's degree.")] = "8,8,7",
    model: ModelOption = None,
    global_batch: Annotated[
        int | None, typer.Option(help="Samples in a step.", show_default=f"{LOCAL_BATCH} a replica")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Count attention's scores at this length too.")
    ] = None,
    optimizer: Annotated[str, typer.Option(help="adamw or sgd.")] = "adamw",
    gpu_memory: Annotated[float, typer.Option(help="GiB that a GPU has.")] = 80,
    reserve: Annotated[
        float | None,
        typer.Option(help="GiB of that for activations and the rest.", show_default="a quarter"),
    ] = None,
    layer: Annotated[int, typer.Option(help="The layer whose shards are listed.")] = 0,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what training would do at a layout: shards, memory, shares, traffic and power."""
    with one_line_errors(), naming_flags(context):
        answers.check_plot(plot)
        layout = _read_layout(tp)
        samples = LOCAL_BATCH * len(layout.degrees) if global_batch is None else global_batch
        reserve = gpu_memory / 4 if reserve is None else reserve
        require("global_batch", samples, 1, MAX_BATCH)
        require("seq_len", 1 if seq_len is None else seq_len, 1, 1 << 24)
        require("gpu_memory", gpu_memory, 0, 1 << 20)
        require("reserve", reserve, 0, gpu_memory)
        if optimizer not in STATE_BYTES:
            raise ValueError(f"--optimizer must be {' or '.join(STATE_BYTES)}, not {optimizer!r}")
        profile = answers.load_profile(model)
        require("layer", layer, 0, len(profile.cuts) - 1)

        speeds, width = forecast.speeds(profile, layout, seq_len or 0), STATE_BYTES[optimizer]
        room = (gpu_memory - reserve) * GIB
        sent = forecast.traffic(profile, layout)._asdict()
        splits = forecast.splits(layout, speeds, samples)
        answer = {
            "model": {"name": profile.name, "parameters": profile.parameters},
            "tp": layout.degrees,
            "layer": layer,
            "degrees": [
                {"degree": degree, "replicas": layout.degrees.count(degree), **speed._asdict()}
                | {"shards": _shards(profile, degree, layer, width)}
                for degree, speed in speeds.items()
            ],
            "global_batch": samples,
            "batch": {name: split._asdict() for name, split in splits.items()},
            "sync_bytes": {name: round(GRADIENT_BYTES * numel) for name, numel in sent.items()},
            "room_bytes": int(room),
            "lowest_degree": profile.lowest_degree(room / width),
        }
        if plot:
            from ntp_ext.cli.render.pictures import plan_picture, save

            save(plan_picture(answer), plot)
    if as_json:
        answers.print_json(answer)
    else:
        answers.print_parts(_describe(answer, gpu_memory))


def _read_layout(text: str) -> Layout:
    layout = Layout.of(text)
    for count, limit, what in (
        (len(layout.degrees), MAX_REPLICAS, "replicas"),
        (sum(set(layout.degrees)), MAX_SHARDS, "shards of distinct degrees"),
    ):
        if count > limit:
            raise ValueError(f"--tp has {count:,} {what}, and the limit is {limit:,}")
    return layout


def _shards(profile: Profile, degree: int, layer: int, width: int) -> list[dict[str, Any]]:
    held = {cut.name: cut.held(degree) for cut in profile.cuts[layer]}
    return [
        {
            "holds": {name: [own[shard].start, own[shard].stop] for name, own in held.items()},
            "parameters": numel,
            "state_bytes": numel * width,
        }
        for shard, numel in enumerate(profile.held(degree))
    ]


def _describe(answer: dict[str, Any], gpu_memory: float) -> Iterator[str | Rows]:
    model, degrees, room = answer["model"], answer["degrees"], answer["room_bytes"]
    yield f"{model['name']}, {model['parameters']:,} parameters, at {listed(answer['tp'])}"
    yield f"Who holds what in layer {answer['layer']}; ranks take turns at the larger shards:"
    yield Rows(
        ["degree", "shard", *map(answers.heading, degrees[0]["shards"][0]["holds"]), "state"],
        [
            [
                *(f"{each['degree']}" * (index == 0), f"{index}"),
                *(_span(*edges) for edges in shard["holds"].values()),
                _size(shard["state_bytes"]),
            ]
            for each in degrees
            for index, shard in enumerate(each["shards"])
        ],
    )
    most = [max(shard["state_bytes"] for shard in each["shards"]) for each in degrees]
    yield Rows(
        ["degree", "replicas", "fits", "imbalance", "lag", "power needed", "power freed"],
        [
            [
                *(f"{each['degree']}", f"{each['replicas']:,}", "yes" if state <= room else "no"),
                *(f"{each[key]:.3f}x" for key in ("imbalance", "lag", "power", "freed_power")),
            ]
            for each, state in zip(degrees, most, strict=True)
        ],
    )
    yield Rows(
        [f"batch of {answer['global_batch']:,}", "shares", "throughput"],
        [
            [SPLITS[name], listed(split["samples"]), f"{split['throughput']:.1%}"]
            for name, split in answer["batch"].items()
        ],
    )
    if healthy := answer["sync_bytes"]["healthy"]:
        yield Rows(
            ["sync", "through the busiest NIC", "over healthy"],
            [
                [label, _size(sent := answer["sync_bytes"][key]), f"{sent / healthy:.3f}x"]
                for key, label in answers.SCHEMES.items()
            ],
        )
    lowest = answer["lowest_degree"]
    verdict = f"The lowest degree that fits is {lowest}"
    yield (
        f"{verdict if lowest else f'No degree up to {MAX_DEGREE} fits'}, with {_size(room)} of a "
        f"GPU's {gpu_memory:g} GiB for weights, gradients and optimizer state."
    )


def _span(start: int, stop: int) -> str:
    return "none" if start == stop else f"{start}" + f"-{stop - 1}" * (stop > start + 1)


def _size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / (1 << 20):,.2f} MiB"
