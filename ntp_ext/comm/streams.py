"""Work that runs beside the caller's: a CUDA stream on a GPU, a thread on CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Queue
from typing import Protocol

import torch

Task = Callable[[], object]


class SideStream(Protocol):
    """Runs tasks in order, beside the caller's own work."""

    def submit(self, task: Task) -> None:
        """Run `task` after earlier tasks, and after all that the caller has done so far."""

    def join(self) -> None:
        """Order all that the caller does next after the tasks so far."""

    def close(self) -> None:
        """Wait until no task can touch its buffers any more."""


def side_stream(device: torch.device) -> SideStream:
    """Return a CUDA stream for a GPU, and a thread for a CPU."""
    return _CudaStream(device) if device.type == "cuda" else _WorkerThread()


class _CudaStream:
    """Queues tasks on a CUDA stream from the calling thread, which gives NCCL one launch order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)

    def submit(self, task: Task) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            task()

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        self._stream.synchronize()


class _WorkerThread:
    """Runs tasks on a thread. After one fails, later ones are dropped and `join` raises."""

    def __init__(self) -> None:
        self._tasks: Queue[Task | None] = Queue()
        self._error: BaseException | None = None
        # A daemon: a task that waits for a peer must not keep a failing process alive.
        self._thread = threading.Thread(target=self._serve, name="ntp-side-stream", daemon=True)

    def submit(self, task: Task) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._tasks.put(task)

    def join(self) -> None:
        self._tasks.join()
        if self._error:
            raise self._error

    def close(self) -> None:
        if self._thread.is_alive():
            self._tasks.put(None)
            self._thread.join()
        self._error = None  # its traceback holds the tasks' buffers

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                if not self._error:
                    task()
            except BaseException as error:
                self._error = error
            self._tasks.task_done()
