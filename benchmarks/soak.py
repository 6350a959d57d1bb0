"""Random kills, freezes, drains and joins against one running job, from a seed.

python benchmarks/soak.py [FAULTS [SEED]] [--settle SECONDS]

It fails if the job stalls or ends, or if its weights differ from one process's. The target is that
the workers that live through it all do not grow in threads, descriptors or memory.
"""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from harness import Count, launch
from transformers import LlamaConfig, LlamaForCausalLM

import ntp_ext
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manifest import Checkpoint, checkpoints_in
from ntp_ext.comm import Member
from ntp_ext.control.membership import Event, MembershipLog
from ntp_ext.control.status import Status, Worker
from ntp_ext.launch.local import GRACE_SECONDS, Launch, fork_server
from ntp_ext.launch.start import start_job
from ntp_ext.launch.supervisor import Supervisor
from ntp_ext.launch.worker import WorkerSpec

DEGREES = 3, 3, 3
WITNESSES = 0, 3  # never struck, so that a leak would add up in them
HEARTBEAT, TIMEOUT, STALL = 3, 30, 25  # seconds; a stall is shorter than a collective's timeout
TOLERANCE = 1e-3  # of a tensor's whole update
MEMORY_SLACK = 1.05


def new_model() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 131, "vocab_size": 203}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=2))


def optimizer_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    # A small rate, or rounding alone would part two runs over thousands of steps.
    return torch.optim.AdamW(model.parameters(), lr=2e-5, eps=1e-4)


def batch(index: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(index)
    return {"input_ids": torch.randint(203, (9, 12), generator=generator)}


def work(folder: Path, member: Member) -> None:
    with start_job(member, DEGREES, "cpu", HEARTBEAT) as job:
        model = ntp_ext.parallelize(new_model(), job)
        trainer = ntp_ext.Trainer(
            model,
            optimizer_for(model),
            job,
            max_grad_norm=1.0,
            checkpoints=ntp_ext.Checkpoints(folder, every=20),
            reshard={"bucket_bytes": 32 << 10},
            on_change=lambda change: change.checkpoint and (folder / "went back").touch(),
        )
        for _ in trainer.run(lambda start: map(batch, count(start))):
            pass


class Saboteur:
    def __init__(self, job: Launch, pool: ThreadPoolExecutor, seed: int) -> None:
        self.done: Counter[str] = Counter()
        self.stalls: list[float] = []
        self._launch, self._pool, self._random = job, pool, random.Random(seed)
        self._store = job.address.connect(TIMEOUT)
        self.log = MembershipLog(self._store)
        self.job: Future[int] = pool.submit(job.run)
        self._await(lambda: Status.read(self._store) is not None, patience=120)

    def burst(self) -> None:
        """Inject up to three faults, so close that the later ones fall into a recovery."""
        workers = Status.wait_for(self._store).workers
        active = Counter(each.replica for each in workers if each.shard is not None)
        # One replica is spared, so that no shard loses its last copy.
        spared = self._random.choice(sorted(active))
        targets = [w for w in workers if w.replica != spared and w.worker not in WITNESSES]
        self._random.shuffle(targets)
        gone, new = set(), set()
        for _ in range(self._random.randint(1, 3)):
            missing = sum(DEGREES) - len(workers) + len(gone) - len(new)
            if not targets or self._random.random() < (missing + 1) / 7:
                new.add(self._join())
            else:
                gone.add(self._strike(targets.pop()))
            time.sleep(self._random.uniform(0, 0.3))
        began = time.monotonic()
        self._await(lambda: new <= (present := self._present()) and not gone & present)
        self.train(2)
        self.stalls.append(time.monotonic() - began)

    def refill(self) -> None:
        """Restore the layout at launch, with no spare."""
        while len(present := self._present()) != sum(DEGREES):
            if len(present) < sum(DEGREES):
                worker = self._join()
            else:
                workers = Status.wait_for(self._store).workers
                worker = next(each.worker for each in workers if each.shard is None)
                self.log.post(Event("drain", worker))
            self._await(lambda: self._present() != present)

    def usage(self, settle: int) -> list[tuple[int, int, int]]:
        """Measure each witness's threads, descriptors and MB, once abandoned waits have ended."""
        self.refill()
        time.sleep(settle)
        pids = [w.pid for w in Status.wait_for(self._store).workers if w.worker in WITNESSES]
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

    def _present(self) -> set[int]:
        return {each.worker for each in Status.wait_for(self._store).workers}

    def _join(self) -> int:
        job, worker = self._launch, self.log.store.new_worker()
        supervisor = Supervisor(job.address.connect(TIMEOUT), job.spawn, False, GRACE_SECONDS)
        self._pool.submit(supervisor.run, [WorkerSpec(job.address, worker, 0)])
        self.done["joins"] += 1
        return worker

    def _strike(self, target: Worker) -> int:
        (kind,) = self._random.choices(["kills", "freezes", "drains"], [6, 3, 1])
        if kind == "drains":
            self.log.post(Event("drain", target.worker))
        else:
            os.kill(target.pid, signal.SIGKILL if kind == "kills" else signal.SIGSTOP)
        self.done[kind] += 1
        return target.worker

    def _await(self, condition: Callable[[], bool], patience: float = STALL) -> None:
        deadline = time.monotonic() + patience
        while not condition():
            if self.job.done():
                raise RuntimeError(f"the job ended with status {self.job.result()}")
            if time.monotonic() > deadline:
                self.log.refresh()
                raise TimeoutError(f"the job stalled after {self.log.events[-8:]}")
            time.sleep(0.02)


def update_error(folder: Path) -> tuple[int, float]:
    """Return the last checkpoint's steps, and its worst tensor's error against one process."""
    checkpoint = Checkpoint(checkpoints_in(folder)[0])
    export_model(checkpoint, folder / "model")
    ours, model = LlamaForCausalLM.from_pretrained(folder / "model").state_dict(), new_model()
    optimizer, steps = optimizer_for(model), checkpoint.content["ledger"]["steps"]
    for tokens in (batch(index)["input_ids"] for index in range(steps)):
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    start, whole = new_model().state_dict(), model.state_dict()
    errors = [(ours[k] - whole[k]).norm() / (whole[k] - start[k]).norm() for k in whole]
    return steps, torch.stack(errors).max().item()


def main(faults: Count = 200, seed: int = 0, *, settle: Count = TIMEOUT + 2) -> bool:
    with TemporaryDirectory() as name, fork_server(["__main__", LlamaForCausalLM.__module__]):
        folder = Path(name)
        job = Launch(partial(work, folder), sum(DEGREES), TIMEOUT)
        with ThreadPoolExecutor(64) as pool:
            saboteur, usage = Saboteur(job, pool, seed), []
            try:
                for goal in faults // 5, faults:  # allocators settle in the first part
                    while saboteur.done.total() - saboteur.done["drains"] < goal:
                        saboteur.burst()
                    usage.append(saboteur.usage(settle))
                saboteur.log.post(Event("stop", status=128 + signal.SIGTERM))
                saboteur.job.result(STALL)
            finally:
                with suppress(RuntimeError):
                    saboteur.log.post(Event("failed", text="the soak is over", status=1))
        steps, error = update_error(folder)
        went_back = (folder / "went back").exists()

    stalls, deaths = saboteur.stalls, saboteur.log.deaths()
    print(", ".join(f"{number} {kind}" for kind, number in saboteur.done.most_common()))
    print(f"from a burst to two steps on: median {median(stalls):.1f} s, most {max(stalls):.1f} s")
    print(f"after {steps} steps, the worst tensor's update is off by {error:.1e} of it")
    grew = False
    for worker, before, after in zip(WITNESSES, *usage, strict=True):
        print(f"worker {worker}: threads, descriptors and MB went from {before} to {after}")
        grew |= after[0] > before[0] or after[1] > before[1] or after[2] > MEMORY_SLACK * before[2]
    print(f"no worker grows: {'missed' if grew else 'met'}")
    assert error <= TOLERANCE, "the weights differ"
    assert not went_back, "the job went back to a checkpoint"
    assert len(deaths) <= saboteur.done["kills"] + saboteur.done["freezes"], "a healthy worker died"
    return not grew


if __name__ == "__main__":
    launch(main)
