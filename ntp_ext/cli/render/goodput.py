"""The answer of `ntp-ext simulate`, in words and tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ntp_ext.cli.render.answers import GIB, Rows, size
from ntp_ext.sim.goodput import DEFAULT_POLICY


def title_of(answer: dict[str, Any]) -> str:
    return (
        "{gpus:,} GPUs in domains of {domain_size}: {replicas:,} replicas at TP {tp}, PP {pp}, "
        "{local_batch} samples each"
    ).format_map(answer["cluster"]) + " (does not fit)" * (not answer["fits"])


def describe(answer: dict[str, Any], points: Sequence[dict[str, Any]]) -> Iterator[str | Rows]:
    faults, point = answer["faults"], points[0]
    yield f"{title_of(answer)}, of {answer['model']['name']}"
    yield from _memory(answer)
    if idle := answer["cluster"]["idle_gpus"]:
        yield f"{idle:,} GPUs are in no replica."
    if faults["source"] == "trace":
        yield (
            "The trace has {faults:,} faults on {failed_nodes:,} nodes, and {whole_node_faults:,} "
            "take all {node_size} GPUs. It is taken to have watched {nodes:,} (--trace-nodes)."
        ).format_map(faults)
    if len(points) > 1:
        yield _sweep(points, "goodput", "goodput", ".2%")
        yield _sweep(points, "spare_domains", "spares needed", ",")
        policies = [policy for each in points for policy in each["policies"].values()]
        if all(policy["interval"] for policy in policies):
            yield f"The widest 95% confidence interval is ±{max(map(_margin, policies)):.2%}."
    else:
        period = f" on average over {faults['days']:,.4g} days" if "days" in faults else ""
        down = f"{100 * point['down_fraction']:.3g}%"
        yield f"{down} of the GPUs are out{period}, in {point['runs']:,} runs."
        yield _policies(point["policies"], with_losses=bool(period))
        yield "The policy 'spares' holds back {held_back:,} domains.".format_map(
            point["policies"]["spares"]
        )
    yield "* What training runs by default: it shrinks, keeps the batch and has no boost."
    yield _rows(answer["cluster"])
    if (interleave := answer["costs"]["interleave"]) > 1 and answer["cluster"]["pp"] > 1:
        yield f"The bubble is that of --interleave {interleave}, and training's default is 1."
    yield "Goodput is relative to no failures."
    yield "Spares needed are the domains that hold the global batch at full speed."
    if (costs := answer["costs"])["boost_budget"] is None:
        yield f"The boost takes racks that can give {costs['boost_cap']:g}x power (--boost-budget)."
    if faults["source"] == "fraction":
        yield "This is the pace between failures. Leave out --failed-fraction to count stalls too."
    else:
        yield (
            "A live change takes {stall_seconds:g} s (--stall-seconds), and a restart "
            "{restart_seconds:g} s (--restart-seconds)."
        ).format_map(costs)


def _rows(cluster: dict[str, Any]) -> str:
    low, high = cluster["row_lengths"] or [cluster["seq_len"]] * 2
    packed = f"Rows of {low:,} to {high:,} tokens are shared out by their cost, as with --pack. "
    limit = "Rows that fill the whole context gain nothing from --pack"
    if low == cluster["seq_len"]:
        return f"{limit}, and these do. For shorter ones, pass --row-lengths."
    return f"{packed}{limit}."


def _memory(answer: dict[str, Any]) -> Iterator[str]:
    state, room = answer["state_bytes"], answer["room_bytes"]
    yield (
        f"The job {'fits' if answer['fits'] else 'does not fit'}: with --recompute, "
        f"--sequence-parallel and --micro-batch 1, a rank needs {size(answer['need_bytes'])}, of "
        f"which {size(state)} is state. A GPU has {answer['gpu_bytes'] / GIB:g} GiB (--gpu-memory)."
    )
    if room is None:
        yield "These figures are for GPUs with no limit on memory. `ntp-ext plan` finds a layout."
    elif room < state:
        yield f"The fullest stage does not fit in {size(room)} (--memory-limit), so none shrinks."
    else:
        yield f"A replica shrinks or cuts its layers anew only within {size(room)} of state a rank."


def _marked(policy: str) -> str:
    return policy + " *" * (policy == DEFAULT_POLICY)


def _margin(policy: dict[str, Any]) -> float:
    return max(abs(end - policy["goodput"]) for end in policy["interval"])


def _sweep(points: Sequence[dict[str, Any]], key: str, title: str, form: str) -> Rows:
    rows = [
        [f"{100 * point['failed_fraction']:.4g}% failed"]
        + [format(policy[key], form) for policy in point["policies"].values()]
        for point in points
    ]
    return Rows([f"{title} at", *map(_marked, points[0]["policies"])], rows)


def _policies(policies: dict[str, Any], with_losses: bool) -> Rows:
    rows, losses = [], list(policies["drop"]["losses"]) * with_losses
    for name, policy in policies.items():
        goodput = policy["goodput"]
        margin = f"±{_margin(policy):.2%}" if policy["interval"] else "-"
        lost = (f"{policy['losses'][key]:.2%}" for key in losses)
        rows.append(
            [_marked(name), f"{goodput:.2%}", margin, *lost, f"{policy['spare_domains']:,}"]
        )
    lost_to = (f"lost to\n{key}" for key in losses)
    return Rows(["policy", "goodput", "95% CI", *lost_to, "spares\nneeded"], rows)
