"""Running commands as a user does, and checking that they leave no process behind."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile

import psutil
import torch
from forked import run_forked

NTP_EXT = "-m", "ntp_ext"
LIMIT = 240
LOCAL = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Running:
    def __init__(self, process, output, mark):
        self.process, self._output, self._mark = process, output, mark

    def family(self):
        """Descendants, orphans too, by a mark in the environment that they inherit."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("NTP_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def kill(self):
        """As the loss of its host does."""
        for each in self.family():
            with suppress(psutil.Error):
                each.kill()

    def finish(self, linger=0):
        """The exit status and all output."""
        status = self.process.wait(LIMIT)
        wait_until(lambda: not self.family(), linger, "processes outlived the command")
        return status, self.output()

    def await_output(self, pattern):
        deadline = time.monotonic() + LIMIT / 2
        while not (match := re.search(pattern, self.output())):
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{self.output()[-4000:]}"
            time.sleep(0.05)
        return match

    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")


@contextmanager
def start(*arguments, cwd=None, within=()):
    """Python with `arguments`, under the command `within`."""
    mark = uuid.uuid4().hex
    environment = os.environ | LOCAL | {"NTP_TEST_MARK": mark}
    with TemporaryFile("w+") as output:
        command = [*within, sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=cwd)
        running = Running(process, output, mark)
        try:
            yield running
        finally:
            running.kill()
            process.wait()


def run(*arguments, cwd=None):
    """Python with `arguments`. Plain `-m ntp_ext` is forked, where no driver stands in the way."""
    has_driver = torch.cuda.is_available() or any(
        name.startswith("NTP_TEST_") for name in os.environ
    )
    if arguments[:2] == NTP_EXT and not has_driver:
        status, output, left = run_forked(arguments[2:], os.environ | LOCAL, cwd, LIMIT)
        assert not left, f"processes outlived the command:\n{output}"
        return status, output
    with start(*arguments, cwd=cwd) as running:
        return running.finish()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def agent(index, hosts, ranks, port, master="127.0.0.1"):
    """The arguments of one host's torchrun."""
    job = f"--nnodes {hosts} --master-addr {master} --master-port {port}"
    return f"-m torch.distributed.run {job} --node-rank {index} --nproc-per-node {ranks}".split()


@contextmanager
def agents(*hosts, port=None):
    """One torchrun for each (ranks, arguments), all in one job."""
    port = port or free_port()
    with ExitStack() as stack:
        yield [
            stack.enter_context(start(*agent(index, len(hosts), ranks, port), *arguments))
            for index, (ranks, arguments) in enumerate(hosts)
        ]


def torchrun(*hosts):
    with agents(*hosts) as running:
        return [each.finish() for each in running]


def wait_until(condition, seconds, failure):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.05)


def events(out, kind):
    log = out / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]
