"""Random kills, freezes, drains and joins against one running job, from a seed.

python benchmarks/soak.py [FAULTS [SEED]] [--tp LAYOUT] [--interleave CHUNKS] [--settle SECONDS]
                          [--etcd MEMBERS] [--copies K]

It fails if the job stalls or ends, or if its weights differ from one process's. The target is that
the workers that live through it all do not grow in threads, descriptors or memory. With stages,
as at `--tp 2/2/2x3`, a fault may also take a whole group at once.

With `--etcd` the store is a real etcd, and each group is a host. A fault may then also kill any
host with its supervisors. No worker is spared, so growth is not measured.

With `--copies` the optimizer is sharded, and a burst strikes fewer groups than it has copies.
"""

import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import torch
from harness import Count, launch
from soak_hosts import TIMEOUT, Hosts, OneHost, on_etcd
from transformers import LlamaConfig, LlamaForCausalLM

import ntp_ext
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manifest import Checkpoint, checkpoints_in
from ntp_ext.comm import Member
from ntp_ext.control.membership import Event, MembershipLog
from ntp_ext.control.status import Status, Worker
from ntp_ext.launch.local import fork_server
from ntp_ext.launch.start import start_job
from ntp_ext.plan import Layout

HEARTBEAT, STALL = 3, 25  # seconds; a stall is shorter than a collective's timeout
TOLERANCE = 1e-3  # of a tensor's whole update
MEMORY_SLACK = 1.05
STOPPED = 128 + signal.SIGTERM


def new_model(layers: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 131, "vocab_size": 203}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=layers))


def optimizer_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    # A small rate, or rounding alone would part two runs over thousands of steps.
    return torch.optim.AdamW(model.parameters(), lr=2e-5, eps=1e-4)


def batch(index: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(index)
    return {"input_ids": torch.randint(203, (9, 12), generator=generator)}


def work(
    folder: Path, layout: Layout, interleave: int, layers: int, copies: int, member: Member
) -> None:
    with start_job(member, layout, "cpu", HEARTBEAT, interleave=interleave) as job:
        model = ntp_ext.parallelize(new_model(layers), job)
        trainer = ntp_ext.Trainer(
            model,
            optimizer_for(model),
            job,
            max_grad_norm=1.0,
            checkpoints=ntp_ext.Checkpoints(folder, every=20),
            reshard={"bucket_bytes": 32 << 10},
            optimizer_copies=copies or None,
            overlap_gather=True,
            on_change=lambda change: change.checkpoint and (folder / "went back").touch(),
        )
        for _ in trainer.run(lambda start: map(batch, count(start))):
            pass


class Saboteur:
    def __init__(
        self, job: OneHost | Hosts, layout: Layout, pool: ThreadPoolExecutor, seed: int, copies: int
    ) -> None:
        self.done: Counter[str] = Counter()
        self.stalls: list[float] = []
        self.groups_lost, self.layouts = 0, set[str]()
        self.harmed: set[int] = set()
        self._hosts = job if isinstance(job, Hosts) else None
        # These are never struck, so that a leak would add up in them.
        self.witnesses = [] if self._hosts else [layout.replica_ranks(r).start for r in range(2)]
        self._size = max(layout.degrees) * len(layout.degrees)  # joiners fill up small groups
        self._copies = copies or len(layout.stages)
        self._has_stages = layout.has_stages
        self._launch, self._random = job, random.Random(seed)
        self._store = job.address.connect(TIMEOUT)
        self.log = MembershipLog(self._store)
        self.job: Future[int] = pool.submit(job.run)
        # A death ends the job until all ranks have their Trainer, which only a step shows.
        self._await(lambda: bool(self._store.read("steps")), patience=120)

    def burst(self) -> None:
        """Inject up to three faults, so close that the later ones fall into a recovery."""
        workers, groups = self._workers(), defaultdict(set)
        active = [each for each in workers if each.shard is not None]
        for each in active:
            groups[each.group].add(each.worker)
        # Groups change replicas even within a burst. But while fewer are struck than there are
        # copies of the state, no shard loses its last one.
        copies = min(len({each.replica for each in active}), self._copies)
        spared = self._random.sample(sorted(groups), len(groups) - copies + 1)
        targets = [w for w in workers if w.group not in spared and w.worker not in self.witnesses]
        self._random.shuffle(targets)
        gone, new = set(), set()
        for _ in range(self._random.randint(1, 3)):
            missing = self._size - len(workers) + len(gone) - len(new)
            if not targets or self._random.random() * (self._size - 2) < missing + 1:
                new.add(self._join())
            else:
                victims, group = [targets[-1]], targets[-1].group
                if self._hosts and group is not None and self._random.random() < 0.3:
                    victims = [each for each in workers if each.group == group]
                    self._hosts.lose(group, victims)
                    self.done["kills of a host"] += 1
                    self.harmed |= {each.worker for each in victims}
                else:
                    if self._has_stages and self._random.random() < 0.5:  # as when a host fails
                        victims = [each for each in targets if each.group == group]
                    self._strike(victims)
                gone |= {each.worker for each in victims}
                targets = [each for each in targets if each not in victims]
            time.sleep(self._random.uniform(0, 0.3))
        self.groups_lost += sum(group <= gone for group in groups.values())
        began = time.monotonic()
        self._await(lambda: new <= (present := self._present()) and not gone & present)
        self.train(2)
        self.stalls.append(time.monotonic() - began)

    def refill(self) -> None:
        """Fill every group, with no spare."""
        while len(present := self._present()) != self._size:
            if len(present) < self._size:
                worker = self._join()
            else:
                worker = next(each.worker for each in self._workers() if each.shard is None)
                self.log.post(Event("drain", worker))
            self._await(lambda: self._present() != present)

    def usage(self, settle: int) -> list[tuple[int, int, int]]:
        """Measure each witness's threads, descriptors and MB, once abandoned waits have ended."""
        self.refill()
        time.sleep(settle)
        pids = [each.pid for each in self._workers() if each.worker in self.witnesses]
        values = []
        for process in map(psutil.Process, pids):
            samples = []
            for _ in range(20):  # a transfer or a save has a thread of its own for a moment
                megabytes = process.memory_info().rss >> 20
                samples.append((process.num_threads(), process.num_fds(), megabytes))
                time.sleep(0.05)
            threads, descriptors, memory = map(min, zip(*samples, strict=True))
            values.append((threads, descriptors, memory))
        return values

    def train(self, steps: int) -> None:
        goal = self._store.wait_for("steps") + steps
        self._await(lambda: self._store.wait_for("steps") >= goal)

    def _workers(self) -> Sequence[Worker]:
        status = Status.wait_for(self._store)
        self.layouts.add(status.tp)
        return status.workers

    def _present(self) -> set[int]:
        return {each.worker for each in self._workers()}

    def _join(self) -> int:
        self._launch.join(worker := self.log.store.new_worker())
        self.done["joins"] += 1
        return worker

    def _strike(self, victims: list[Worker]) -> None:
        (kind,) = self._random.choices(["kills", "freezes", "drains"], [6, 3, 1])
        for each in victims:
            if kind == "drains":
                self.log.post(Event("drain", each.worker))
            else:
                os.kill(each.pid, signal.SIGKILL if kind == "kills" else signal.SIGSTOP)
                self.harmed.add(each.worker)
        self.done[kind] += len(victims)

    def _await(self, condition: Callable[[], bool], patience: float = STALL) -> None:
        deadline = time.monotonic() + patience
        while not condition():
            if self.job.done():
                raise RuntimeError(f"the job ended with status {self.job.result()}")
            if time.monotonic() > deadline:
                self.log.refresh()
                raise TimeoutError(f"the job stalled after {self.log.events[-8:]}")
            time.sleep(0.02)


def update_error(folder: Path, layers: int) -> tuple[int, float]:
    """Return the last checkpoint's steps, and its worst tensor's error against one process."""
    checkpoint = Checkpoint(checkpoints_in(folder)[0])
    export_model(checkpoint, folder / "model")
    ours, model = LlamaForCausalLM.from_pretrained(folder / "model").state_dict(), new_model(layers)
    optimizer, steps = optimizer_for(model), checkpoint.content["ledger"]["steps"]
    for tokens in (batch(index)["input_ids"] for index in range(steps)):
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    start, whole = new_model(layers).state_dict(), model.state_dict()
    errors = [(ours[k] - whole[k]).norm() / (whole[k] - start[k]).norm() for k in whole]
    return steps, torch.stack(errors).max().item()


def redundant(tp: str) -> None:
    if len(Layout.of(tp).replicas) < 2:
        raise ValueError(f"{tp} is one replica, which no fault would leave whole")


def main(
    faults: Count = 200,
    seed: int = 0,
    *,
    tp: Annotated[str, redundant] = "3,3,3",
    interleave: Count = 1,
    settle: Count = TIMEOUT + 2,
    etcd: Count = 0,
    copies: Count = 0,
) -> bool:
    layout = Layout.of(tp)
    layers = 2 * max(layout.stages) * interleave  # so that there is a choice of cuts
    with TemporaryDirectory() as name, fork_server(["soak"]):
        folder = Path(name)
        task, pool = (
            partial(work, folder, layout, interleave, layers, copies),
            ThreadPoolExecutor(64),
        )
        place = on_etcd(task, layout, etcd) if etcd else nullcontext(OneHost(task, layout, pool))
        with pool, place as job:
            saboteur, usage = Saboteur(job, layout, pool, seed, copies), []
            try:
                for goal in faults // 5, faults:  # allocators settle in the first part
                    while saboteur.done.total() - saboteur.done["drains"] < goal:
                        saboteur.burst()
                    usage.append(saboteur.usage(0 if etcd else settle))
                saboteur.log.post(Event("stop", status=STOPPED))
                assert (status := saboteur.job.result(STALL)) == STOPPED, f"it ended with {status}"
            finally:
                with suppress(RuntimeError):
                    saboteur.log.post(Event("failed", text="the soak is over", status=1))
        steps, error = update_error(folder, layers)
        went_back = (folder / "went back").exists()

    stalls, excluded = saboteur.stalls, saboteur.log.excluded
    print(", ".join(f"{number} {kind}" for kind, number in saboteur.done.most_common()))
    print(f"{saboteur.groups_lost} whole groups lost, {len(saboteur.layouts)} distinct layouts")
    print(f"from a burst to two steps on: median {median(stalls):.1f} s, most {max(stalls):.1f} s")
    print(f"after {steps} steps, the worst tensor's update is off by {error:.1e} of it")
    grew = False
    for worker, before, after in zip(saboteur.witnesses, *usage, strict=True):
        print(f"worker {worker}: threads, descriptors and MB went from {before} to {after}")
        grew |= after[0] > before[0] or after[1] > before[1] or after[2] > MEMORY_SLACK * before[2]
    if etcd:
        print(f"{len(job.lost)} hosts lost, {'with' if 0 in job.lost else 'but not'} the first")
    else:
        print(f"no worker grows: {'missed' if grew else 'met'}")
    assert error <= TOLERANCE, "the weights differ"
    assert not went_back, "the job went back to a checkpoint"
    healthy = [str(death) for worker, death in excluded.items() if worker not in saboteur.harmed]
    assert not healthy, f"a healthy worker died: {healthy}"
    return not grew


if __name__ == "__main__":
    launch(main)
