"""A sharded optimizer's step beside torch's ZeRO, and its traffic beside a plain all-reduce's.

python benchmarks/optimizer.py [REPLICAS [MODEL...]] [--most-rounds N] [--layouts N]

The rival is DistributedDataParallel with ZeroRedundancyOptimizer, which keeps one copy where we
keep two. Both train the same Llama with AdamW on the same batch, in turns in the same processes.
The traffic is computed from the plans for a Llama 3 8B, on all ranks of the last replica and the
first rank of each other.
"""

from dataclasses import replace
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

import planning
import torch
import torch.distributed as dist
from harness import Action, Count, Row, launch, one_of, publish
from oracle import tiny_model
from ranks import Ranks
from steps import ADAMW, MODELS, start_torch_distributed, time_same_steps
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.plan import Layout, Slot, fill_buckets
from ntp_ext.plan.keepers import home_parts
from ntp_ext.plan.stripes import Stripes
from ntp_ext.plan.sync import chunk_size, plan_sharded_sync

LAYOUTS = "8x4", "8,8,8,7", "8x7,7", "8x15,7", "8x64", "8x63,7"


def zero(model: Any, job: ntp_ext.Job, tokens: torch.Tensor) -> Action:
    model = DistributedDataParallel(model.to(job.device), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )

    def step() -> tuple[float, float]:
        own = tokens[job.share(len(tokens))].to(job.device)
        loss = model(own, labels=own, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        return total.item() / dist.get_world_size(), norm.item()

    return step


def measure(job: ntp_ext.Job, file: str, name: str, most_rounds: int) -> list[Row]:
    start_torch_distributed(job, file)
    shape, length, rounds = MODELS[name]
    model = ntp_ext.parallelize(tiny_model(**shape), job)
    tokens = torch.randint(shape["vocab"], (2 * job.layout.world_size, length))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    options = {"optimizer_copies": 2, "overlap_gather": True, "balance": "off"}
    trainer = ntp_ext.Trainer(model, optimizer, job, max_grad_norm=1, **options)

    def ours() -> tuple[float, float]:
        result = trainer.step({"input_ids": tokens})
        return result.loss, result.grad_norm

    steps = ours, zero(tiny_model(**shape), job, tokens)
    seconds = time_same_steps(steps, min(rounds, most_rounds), job)
    dist.destroy_process_group()
    return [Row(f"{name}: a step, beside ZeRO", *seconds, at_most=1.1)]


def traffic(tp: str) -> Row:
    layout, specs = Layout.of(tp), planning.llama(*planning.MODELS["8B"])
    parts, degree = len(layout.degrees), max(layout.degrees)
    striped = [
        replace(s, stripes=Stripes.of(s.numel, parts, degree, i)) for i, s in enumerate(specs)
    ]
    groups = [Slot(d, 0, None, home_parts(home, parts, 2)) for home, d in enumerate(layout.degrees)]
    buckets = fill_buckets(specs, reversed(range(len(specs))), degree, planning.BUCKET)
    chunk = chunk_size(specs, min(layout.degrees), planning.BUCKET)
    ranks = {*(layout.ranks(group)[0] for group in range(parts)), *layout.ranks(parts - 1)}

    def sharded(rank: int) -> float:
        halves = (
            plan_sharded_sync(striped, buckets, layout, groups, rank, chunk, g) for g in (0, 1)
        )
        return sum(half.network_numel for half in halves)

    ours = 4e-9 * max(map(sharded, ranks))
    plain = 4e-9 * max(planning.plan("8B", layout, rank).network_numel for rank in ranks)
    return Row(f"{tp}: the busiest NIC, beside no sharding", [ours], [plain], "GB", at_most=1.05)


def main(
    replicas: Count = 4,
    *models: Annotated[str, one_of(MODELS)],
    most_rounds: Count = 61,
    layouts: Count = 6,
) -> bool:
    rows = []
    with fork_server(["steps"]):
        for name in models or MODELS:
            with NamedTemporaryFile() as file:
                rows += Ranks("auto")([1] * replicas, measure, file.name, name, most_rounds)[0]
    rows += map(traffic, LAYOUTS[:layouts])
    return publish("optimizer", f"Two copies of the optimizer, on {replicas} replicas", rows)


if __name__ == "__main__":
    launch(main)
