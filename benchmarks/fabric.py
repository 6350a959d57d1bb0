"""A cluster on one host: a network namespace for each rank, with a rate-limited NIC.

A rank reaches its own domain over a second link, which has no limit. All of it lies inside a user
namespace, so it needs no root and cannot touch the host's network.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ntp_ext.plan import Layout

CLONE_NEWNET = 0x40000000
MARK = "NTP_BENCHMARK_IS_ISOLATED"


def isolate() -> None:
    """Start this program again, in namespaces of its own."""
    if MARK not in os.environ:
        os.execvpe("unshare", ["unshare", "-Urn", *sys.orig_argv], os.environ | {MARK: "1"})
    _run([], "ip link set lo up")


@contextmanager
def fabric(layout: Layout, megabits: int) -> Iterator[list[str]]:
    """Set up the network, and yield the path of each rank's namespace."""
    assert MARK in os.environ, "call isolate() first"
    # A queue that holds all that is in flight, so that nothing is dropped, as on InfiniBand.
    limit = f"root tbf rate {megabits}mbit burst 32kb limit 64mb"
    with ExitStack() as stack:
        switch, *ranks = [_namespace(stack) for _ in range(1 + layout.world_size)]
        for bridge in "spine", *(f"domain{replica}" for replica in range(len(layout.degrees))):
            _run(_enter(switch), f"ip link add {bridge} mtu 9000 up type bridge")
        for rank, pid in enumerate(ranks):
            replica, shard = layout.locate(rank)
            for link, bridge in ("nic", "spine"), ("nvlink", f"domain{replica}"):
                peer = f"peer name {link} mtu 9000 netns {pid}"
                _run(
                    _enter(switch),
                    f"ip link add {link}{rank} mtu 9000 type veth {peer}",
                    f"ip link set {link}{rank} master {bridge} up",
                )
            _run(_enter(switch), f"tc qdisc add dev nic{rank} {limit}")
            _run(
                _enter(pid),
                f"ip address add 10.77.{replica}.{shard + 1}/16 dev nic",
                *(f"ip link set {link} up" for link in ("nic", "nvlink")),
                # A host's default may be BBR, which now and then slows a link to probe its delay.
                "ip route replace 10.77.0.0/16 dev nic congctl reno",
                f"ip route add 10.77.{replica}.0/24 dev nvlink congctl reno",
                f"tc qdisc add dev nic {limit}",
            )
        yield [f"/proc/{pid}/ns/net" for pid in ranks]


@contextmanager
def inside(namespace: str) -> Iterator[None]:
    """Enter a rank's namespace. gloo groups connected inside keep its links for good."""
    with Path("/proc/thread-self/ns/net").open() as before, Path(namespace).open() as there:
        _setns(there.fileno())
        os.environ["GLOO_SOCKET_IFNAME"] = "nic"
        try:
            yield
        finally:
            _setns(before.fileno())
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def bytes_sent(namespace: str) -> int:
    """Return the kernel's count of a NIC's sent bytes, with headers and acknowledgements."""
    lines = Path(namespace).parents[1].joinpath("net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "nic:")


def _namespace(stack: ExitStack) -> int:
    """Start a process that holds a new namespace until its input closes, and return its id."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; exec cat"], **pipes)
    stack.enter_context(holder).stdout.readline()
    return holder.pid


def _enter(pid: int) -> list[str]:
    return ["nsenter", "-t", str(pid), "-n"]


def _run(within: list[str], *commands: str) -> None:
    for command in commands:
        subprocess.run([*within, *command.split()], check=True)


def _setns(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
