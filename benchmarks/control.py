"""A recovery's time and bytes in each store, with thousands of light workers in replicas of 8.

The time runs from the post of a death until all workers have the decision. Here they share this
machine's cores with each other and with the store, where real ones would have their own.

The bytes are the death's event for each worker's watcher, main thread and supervisor, the quorum,
the decision, the two barriers, the status and the deleting of old keys. The wire's are all that
crosses the store's sockets, without TCP's own headers or TLS. Left out are heartbeats, the
communicators' addresses, and the meetings of the few workers that move state.

etcd's clients take turns here, and do not renew their watches every few seconds as real ones do.
A small machine would otherwise be busy with nothing but repeated requests.
"""

import os
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import Pipe, get_context, parent_process
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from fabric import isolate
from harness import Count, Row, launch, one_of, publish

# isort: split
from etcd import Cluster
from light_workers import DEGREE, host_of, serve

from ntp_ext.control import Address, Event, MembershipLog
from ntp_ext.control.address import LOOPBACK, serve_on_loopback

CROWD = 128  # workers to a process at any size, as each thread costs more among more
MB = 1e6
MOST_MB, MOST_SLOWDOWN = 10, 10  # at 4,096 workers, and over 512
Store = tuple[Address, int]  # and its server's process


class Recovery(NamedTuple):
    """Holds what one death cost, and how many `keys` beside the log's the store had after it."""

    seconds: float
    processor_seconds: float
    traffic: Counter[str]
    keys: int


@contextmanager
def forked(target: Callable[..., None], *arguments: object) -> Iterator[tuple[Connection, int]]:
    def run() -> None:
        threading.Thread(target=target, args=(theirs, *arguments), daemon=True).start()
        parent_process().join()  # so that none outlives a benchmark that is killed

    ours, theirs = Pipe()
    process = get_context("fork").Process(target=run)
    process.start()
    theirs.close()
    try:
        yield ours, process.pid
    finally:
        process.kill()
        process.join()


@contextmanager
def embedded(workers: int) -> Iterator[Store]:
    def run(pipe: Connection) -> None:
        server = serve_on_loopback(workers).backend.underlying_store
        address = Address(LOOPBACK, server.port, "ntp_ext/0/1")  # the prefix under torchrun
        address.create(server, workers)
        pipe.send(address)
        threading.Event().wait()

    with forked(run) as (pipe, pid):
        yield pipe.recv(), pid


@contextmanager
def etcd(workers: int) -> Iterator[Store]:
    with Cluster() as cluster:
        yield Address.in_etcd(cluster.url, host_of(0), 29500, workers), cluster.processes[0].pid


STORES = {"embedded": embedded, "etcd": etcd}


def bytes_moved(pid: int) -> int:
    counts = dict(map(str.split, Path(f"/proc/{pid}/io").read_text().splitlines()))
    return int(counts["rchar:"]) + int(counts["wchar:"])


def processor_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock for that process


def order(pipes: list[Connection], *words: object, timeout: float) -> list[Any]:
    """Have every process of workers do something, and raise as soon as one cannot."""
    for pipe in pipes:
        pipe.send(words)
    replies: dict[Connection, Any] = {}
    deadline = time.monotonic() + timeout
    while late := [pipe for pipe in pipes if pipe not in replies]:
        if not (ready := wait(late, deadline - time.monotonic())):
            raise TimeoutError(f"the workers did not {words[0]} within {timeout:g} s")
        replies[ready[0]] = reply = ready[0].recv()
        if isinstance(reply, Exception):
            raise reply
    return list(replies.values())


def recoveries(store: str, workers: int, deaths: int, timeout: float) -> Iterator[Recovery]:
    """Launch a job, and kill a worker of one replica after another."""
    with ExitStack() as stack:
        address, server = stack.enter_context(STORES[store](workers))
        shares = (range(workers)[first : first + CROWD] for first in range(0, workers, CROWD))
        crowds = dict(stack.enter_context(forked(serve, address, each, timeout)) for each in shares)
        pipes = list(crowds)
        tell, name = partial(order, pipes, timeout=timeout), f"{store}, {workers:,} workers"

        def count() -> Counter[str]:
            # etcd's clients count its wire, as its server also writes to a disk and to itself.
            return sum(tell("count"), Counter(wire=0 if address.etcd else bytes_moved(server)))

        def clocks() -> np.ndarray:
            return np.array([processor_seconds(pid) for pid in (server, *crowds.values())])

        log, survivors = MembershipLog(address.connect(timeout)), list(range(workers))
        log.store.set_patience(timeout)
        tell("launch")
        print(f"{name}: the launch took {describe(count())}", flush=True)
        tell("enlist")
        for death in range(deaths):
            victim = survivors.pop(death * DEGREE % len(survivors))  # the leader first
            tell("step")
            before, used, began = count(), clocks(), time.perf_counter()
            log.post(Event("died", victim, "was killed by SIGKILL"))
            seconds = max(tell("decide")) - began
            used, load = clocks() - used, os.getloadavg()[0]
            tell("resume")
            traffic, keys = count() - before, log.store.backend.list_keys()
            tell("check", survivors)
            print(
                f"{name}: {seconds:.3g} s at a load of {load:.1f} (processor time: "
                f"the store's {used[0]:.3g} s, all workers' {used[1:].sum():.3g} s)\n"
                f"  {describe(traffic)}, {log.store.backend.num_keys():,} keys left",
                flush=True,
            )
            others = sum(not key.startswith("log/") for key in keys)
            yield Recovery(seconds, used.sum(), traffic, others)
        (own,) = order(pipes[:1], "plan", timeout=timeout)
        work = ", ".join(f"{part} {seconds * 1e3:.1f} ms" for part, seconds in own.items())
        print(f"{name}: each then works out, for a 70B model, {work}", flush=True)


def describe(traffic: Counter[str]) -> str:
    return (
        f"{traffic['calls']:,} calls, {traffic['keys and values'] / MB:.2f} MB of keys and values, "
        f"{traffic['wire'] / MB:.2f} MB on the wire"
    )


def measure(store: str, few: int, many: int, deaths: int, timeout: float) -> Iterator[Row]:
    first, *small = recoveries(store, few, deaths + 1, timeout)
    large = list(recoveries(store, many, deaths, timeout))
    times = ([each.seconds for each in job] for job in (large, small))
    yield Row(f"{store}: time at {many:,} workers, over {few:,}", *times, at_most=MOST_SLOWDOWN)
    # On a busy machine more processes get more of it, which flatters the row above.
    used = ([each.processor_seconds for each in job] for job in (large, small))
    yield Row(f"{store}: processor time, likewise", *used)
    for kind in "keys and values", "wire":
        sizes = [each.traffic[kind] / MB for each in large]
        yield Row(f"{store}: {kind}, over the limit", sizes, [MOST_MB] * deaths, "MB", at_most=1)
    keys = [small[-1].keys], [first.keys]
    yield Row(f"{store}: keys beside the log's, last over first", *keys, "keys", at_most=1)


def _whole_replicas(workers: int) -> None:
    if workers < 2 * DEGREE or workers % DEGREE:
        raise ValueError(f"{workers} workers are not two or more replicas of {DEGREE}")


Workers = Annotated[int, _whole_replicas]


def main(
    *stores: Annotated[str, one_of(STORES)],
    few: Workers = 512,
    many: Workers = 4096,
    deaths: Count = 3,
    timeout: Count = 900,
) -> bool:
    isolate()  # or torch would ask the name server about each of thousands of connections
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if most < (needed := 4 * max(few, many) + 100):
        raise SystemExit(f"error: this needs {needed} open files, and the hard limit is {most}")
    rows = [row for each in stores or STORES for row in measure(each, few, many, deaths, timeout)]
    return publish("control", "One recovery in the store", rows)


if __name__ == "__main__":
    launch(main)
