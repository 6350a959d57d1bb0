"""Two tensor-parallel replicas under torchft, tuned to go on as soon as it can when one is lost.

Each replica is a torchrun job, which ends whole when one of its ranks dies. The other goes on once
the lighthouse misses a heartbeat, so that timeout decides. The join timeout and those of the
manager and of gloo never run out here, and lowering them gains nothing.
torchft is imported late, as the other parts of the benchmark run without it.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Its defaults are 5000, 100 and 100. With a timeout of 10 it drops a replica that is alive.
HEARTBEAT_TIMEOUT_MS, BEAT_MS, TICK_MS = 20, 5, 5
TORCHRUN = "--monitor-interval 0.01"  # how soon the rest of a replica is ended; the default is 0.1
PATIENCE = timedelta(seconds=60)


@contextmanager
def lighthouse(heartbeat_timeout_ms: int) -> Iterator[None]:
    """Serve a lighthouse on loopback to the jobs that start meanwhile, and keep them on the CPU."""
    with patch.dict(
        os.environ, TORCHFT_USE_OTEL="false", RUST_LOG="error", CUDA_VISIBLE_DEVICES=""
    ):
        from torchft.coordination import LighthouseServer

        server = LighthouseServer(
            "127.0.0.1:0", 1, quorum_tick_ms=TICK_MS, heartbeat_timeout_ms=heartbeat_timeout_ms
        )
        os.environ["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{server.address().split(':')[-1]}"
        try:
            yield
        finally:
            server.shutdown()


def shard(block: Any) -> None:
    """Split an MLP as Megatron does, on plain tensors, which spares it DTensor's dispatch."""

    def summed(tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor.detach())
        return tensor

    def enter(_: object, inputs: tuple[Tensor]) -> Tensor:
        if (x := inputs[0].view_as(inputs[0])).requires_grad:
            x.register_hook(summed)
        return x

    for dim, linear in enumerate((block.up, block.down)):
        own = linear.weight.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]
        linear.weight = nn.Parameter(own.clone())
    block.up.register_forward_pre_hook(enter)
    block.down.register_forward_hook(lambda _, __, y: summed(y))


def join(replica: int, folder: str) -> Any:
    """Return this rank's manager, once both replicas have one."""
    from torchft import Manager, ProcessGroupGloo, manager
    from torchft.checkpointing.pg_transport import PGTransport

    group, serve = ProcessGroupGloo(PATIENCE), manager.ManagerServer
    # A manager listens on every interface, and so does its default transport.
    with patch.object(manager, "ManagerServer", lambda **k: serve(**k | {"bind": "127.0.0.1:0"})):
        joined = Manager(
            group,
            load_state_dict=None,  # no replica comes back
            state_dict=None,
            min_replica_size=1,
            use_async_quorum=False,  # the quorum decides a replica's share of the batch
            replica_id=str(replica),
            hostname="127.0.0.1",
            heartbeat_interval=timedelta(milliseconds=BEAT_MS),
            checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
            init_sync=False,
        )
    Path(folder, f"joined-{replica}").touch()
    while not Path(folder, f"joined-{1 - replica}").exists():  # or the first would start alone
        time.sleep(0.1)
    return joined


def train(
    model: nn.Sequential, data: list[Tensor], lr: float, replica: int, folder: str
) -> Iterator[dict[str, Any]]:
    """Train with AdamW, and tell of each committed step. The replicas left share a whole batch."""
    dist.init_process_group("gloo", timeout=PATIENCE)
    for block in model:
        shard(block)
    optimizer = torch.optim.AdamW(weights := list(model.parameters()), lr=lr)
    bucket = torch.zeros(1 + sum(sizes := [weight.numel() for weight in weights]))
    loss, *gradients = bucket.split([1, *sizes])
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.view_as(weight)
    manager = join(replica, folder)
    while (step := manager.current_step()) < len(data):
        bucket.zero_()
        manager.start_quorum()
        replicas = manager.num_participants()
        x = data[step].tensor_split(replicas)[manager.participating_rank()]
        (own := model(x).square().sum() / data[step].numel()).backward()
        loss += own.detach()
        manager.allreduce(bucket, reduce_op=dist.ReduceOp.SUM).wait()
        if manager.should_commit():
            optimizer.step()
            dist.all_reduce(squares := sum(each.dot(each) for each in gradients))
            metrics = [loss.item(), squares.sqrt().item()]
            yield {"step": step + 1, "metrics": metrics, "replicas": replicas}
    dist.barrier()  # the first rank serves the manager to the rest
    manager.shutdown()
    dist.destroy_process_group()
