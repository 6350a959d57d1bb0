"""Mapping a function over a stream in several processes, in order and with little in flight."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(
    function: Callable[[T], R], items: Iterable[T], processes: int
) -> Generator[R, None, None]:
    """Yield `function` of each item. Its ValueError is raised here, in that item's turn.

    multiprocessing's pools read the whole stream ahead, and outlive a parent that is killed.
    """
    if processes < 2:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("spawn")  # the caller may have threads, or a GPU
    workers, pipes, busy = [], [], deque[Connection]()
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            workers.append(worker := context.Process(target=_serve, args=[theirs], daemon=True))
            worker.start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:  # not as an argument, for which each start would wait for the last
            pipe.send(function)
        for pipe, item in zip(cycle(pipes), items):
            done = [_result(busy.popleft())] if len(busy) == processes else []
            pipe.send(item)
            busy.append(pipe)
            yield from done
        yield from map(_result, busy)
    except (EOFError, ConnectionError):
        raise OSError("a process that tokenizes has died, perhaps for lack of memory") from None
    finally:
        for worker in (each for each in workers if each.pid):
            worker.kill()
            worker.join()


def _result(pipe: Connection) -> Any:
    if isinstance(result := pipe.recv(), ValueError):
        raise result
    return result


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers that
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, ConnectionError):  # the parent is gone
        function = pipe.recv()
        while True:
            try:
                result = function(pipe.recv())
            except ValueError as error:
                result = error
            pipe.send(result)
