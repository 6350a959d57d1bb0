"""The answer of `ntp-ext plan`, in words and tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ntp_ext.cli.render.answers import GIB, SCHEMES, Rows, heading, layout_of, listed, size
from ntp_ext.plan.place import describe_chunks
from ntp_ext.plan.profile import MAX_DEGREE

SPLITS = {
    "fixed": "fixed",
    "elastic": "elastic",
    "drop-fixed": "fixed, smaller replicas dropped",
    "drop-elastic": "elastic, smaller replicas dropped",
}


def describe(answer: dict[str, Any]) -> Iterator[str | Rows]:
    model, degrees = answer["model"], answer["degrees"]
    yield f"{model['name']}, {model['parameters']:,} parameters, at {layout_of(answer)}"
    yield from answer["whole"]
    yield f"Who holds what in layer {answer['layer']}; ranks take turns at the larger shards:"
    yield Rows(
        ["degree", "shard", *map(heading, degrees[0]["shards"][0]["holds"]), "state"],
        [
            [
                *(f"{each['degree']}" * (index == 0), f"{index}"),
                *(_span(*edges) for edges in shard["holds"].values()),
                size(shard["state_bytes"]),
            ]
            for each in degrees
            for index, shard in enumerate(each["shards"])
        ],
    )
    yield Rows(
        ["degree", "groups", "imbalance", "lag", "power needed", "power freed"],
        [
            [
                *(f"{each['degree']}", f"{each['replicas']:,}"),
                *(f"{each[key]:.3f}x" for key in ("imbalance", "lag", "power", "freed_power")),
            ]
            for each in degrees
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
                [label, size(sent := answer["sync_bytes"][key]), f"{sent / healthy:.3f}x"]
                for key, label in SCHEMES.items()
            ],
        )
    yield from _memory(answer)
    yield from _verdict(answer)


def _memory(answer: dict[str, Any]) -> Iterator[str | Rows]:
    run = answer["run"]
    modes = "".join(f", {heading(key)}" for key in ("sequence_parallel", "recompute") if run[key])
    yield f"Memory for a rank at --seq-len {run['seq_len']}, {run['dtype']}{modes}:"
    rows = []
    for replica in answer["replicas"]:
        counts = (f"{replica[key]:,}" for key in ("count", "samples", "micro_batch"))
        shared = [*counts, f"{replica['lag']:.3f}x", f"{replica['bubble']:.1%}"]
        for index, stage in enumerate(replica["stages"]):
            rows.append(
                [
                    *(cell * (index == 0) for cell in shared),
                    *(f"{index}", f"{stage['degree']}", describe_chunks(stage["layers"])),
                    size(stage["state_bytes"]),
                    size(stage["activation_bytes"] + stage["recomputed_bytes"]),
                    size(stage["need_bytes"]),
                    "yes" if stage["fits"] else "no",
                ]
            )
    of_replica = "replicas", "share", "micro-batch", "lag", "bubble"
    of_stage = "stage", "degree", "layers", "state", "activations", "with margin", "fits"
    yield Rows([*of_replica, *of_stage], rows)


def _verdict(answer: dict[str, Any]) -> Iterator[str]:
    lowest, domain = answer["lowest_degree"], answer["domain_size"]
    verdict = f"The lowest degree that fits is {lowest}"
    yield (
        f"{verdict if lowest else f'No degree up to {MAX_DEGREE} fits'}, by state alone and "
        f"without stages, in {size(answer['room_bytes'])}."
    )
    need = max(stage["need_bytes"] for each in answer["replicas"] for stage in each["stages"])
    yield (
        f"The job {'fits' if answer['fits'] else 'does not fit'}: a rank needs up to {size(need)}, "
        f"and a GPU has {answer['gpu_bytes'] / GIB:g} GiB (--gpu-memory)."
    )
    if answer["spans_domains"]:
        yield (
            f"A group of {max(answer['tp'])} does not fit in a domain of {domain} (--domain-size): "
            "it would run, but every layer would wait for the network."
        )
    for each in answer["suggestions"]:
        yield (
            f"It fits with {each['flags']}: {each['gpus_per_replica']:,} GPUs a replica, "
            f"and up to {size(each['need_bytes'])} a rank."
        )
    if not (answer["suggestions"] or (answer["fits"] and not answer["spans_domains"])):
        yield f"No layout was found that fits in domains of {domain}, even with --recompute."


def _span(start: int, stop: int) -> str:
    return "none" if start == stop else f"{start}" + f"-{stop - 1}" * (stop > start + 1)
