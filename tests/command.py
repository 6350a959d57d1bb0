"""Running commands as a user does, and checking that they leave no process behind."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile

import psutil

NTP_EXT = "-m", "ntp_ext"
LIMIT = 240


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

    def finish(self, linger=0):
        """The exit status and all output."""
        status = self.process.wait(LIMIT)
        wait_until(lambda: not self.family(), linger, "processes outlived the command")
        self._output.seek(0)
        return status, self._output.read()


@contextmanager
def start(*arguments, cwd=None):
    mark = uuid.uuid4().hex
    environment = os.environ | {"NTP_TEST_MARK": mark, "HF_HUB_OFFLINE": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=cwd)
        running = Running(process, output, mark)
        try:
            yield running
        finally:
            for each in running.family():
                with suppress(psutil.Error):
                    each.kill()
            process.wait()


def run(*arguments, cwd=None):
    with start(*arguments, cwd=cwd) as running:
        return running.finish()


def torchrun(*hosts):
    """One torchrun for each (ranks, arguments), all in one job."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = ["--nnodes", len(hosts), "--master-addr", "127.0.0.1", "--master-port", port]
    with ExitStack() as stack:
        agents = [
            stack.enter_context(
                start(
                    "-m",
                    "torch.distributed.run",
                    *job,
                    "--node-rank",
                    index,
                    "--nproc-per-node",
                    ranks,
                    *arguments,
                )
            )
            for index, (ranks, arguments) in enumerate(hosts)
        ]
        return [agent.finish() for agent in agents]


def wait_until(condition, seconds, failure):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.05)


def events(out, kind):
    log = out / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]
