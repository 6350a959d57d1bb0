"""Hosts that are network namespaces, each with a cable to one switch."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from command import wait_until


class Host(NamedTuple):
    address: str
    enter: list  # the prefix of a command that is to run there

    def unplug(self):
        ip(self.enter, "link set cable down")

    def plug_in(self):
        ip(self.enter, "link set cable up")


def ip(enter, *commands):
    for command in commands:
        subprocess.run([*enter, "ip", *command.split()], check=True)


@contextmanager
def hosts(count):
    if subprocess.run("unshare -Urn ip link add type veth", shell=True).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    with ExitStack() as stack:

        def namespace(*command):
            holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE)
            stack.enter_context(holder)
            name = Path(f"/proc/{holder.pid}/comm")
            wait_until(lambda: name.read_text() == "cat\n", 10, "no namespace")
            return holder.pid, f"nsenter -t {holder.pid} -U -n --preserve-credentials".split()

        _, switch = namespace("unshare", "-Urn")
        ip(switch, "link add name switch type bridge", "link set switch up")
        made = []
        for number in range(1, count + 1):
            pid, enter = namespace(*switch, "unshare", "-n")
            port, address = f"port{number}", f"10.77.0.{number}"
            ip(switch, f"link add {port} type veth peer name cable netns {pid}")
            ip(switch, f"link set {port} master switch up")
            ip(enter, f"address add {address}/24 dev cable", "link set cable up", "link set lo up")
            made.append(Host(address, [*enter, "env", "GLOO_SOCKET_IFNAME=cable"]))
        yield made
