"""Real etcd clusters, whose members a test can kill, freeze and restart."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from base64 import b64encode
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

USER = "trainer"
POST = """import sys, urllib.request as web
opener = web.build_opener(web.ProxyHandler({}))
sys.stdout.buffer.write(opener.open(sys.argv[1], sys.argv[2].encode(), 2).read())"""


def binary():
    found = shutil.which("etcd") or shutil.which("etcd", path=Path(sys.executable).parent)
    assert found, "there is no etcd: scripts/get-etcd installs one"
    return found


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def certify(folder, name, subject, *options):
    """Make NAME.crt and NAME.key, which are an authority's unless `options` name a signer."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    files = "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", subject
    subprocess.run(
        [*command.split(), *files, *options], cwd=folder, check=True, capture_output=True
    )


class Cluster:
    """Runs etcd for as long as its `with` block lasts.

    Args:
        hosts: Each member's address.
        prefixes: Each member's command prefix, such as nsenter's, which must exec what follows.
        tls: Whether to serve TLS and ask for a client's certificate.
        password: That of `USER`, who may touch only keys that begin with `ntp_ext/`.
        flags: More of etcd's.

    Attributes:
        environment: The variables that a client needs.
    """

    def __init__(self, size=1, *, hosts=None, prefixes=None, tls=False, password=None, flags=()):
        self.hosts = hosts or ["127.0.0.1"] * size
        self.prefixes = prefixes or [()] * len(self.hosts)
        self.tls, self.password, self.flags = tls, password, list(flags)
        ports = iter(free_ports(2 * len(self.hosts)))
        self.endpoints = [f"{host}:{next(ports)}" for host in self.hosts]
        self.peers = [f"http://{host}:{next(ports)}" for host in self.hosts]
        self.url = "etcd://" + ",".join(self.endpoints)
        self.environment, self.processes, self._context = {}, {}, None

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etcd-")))
            stack.callback(lambda: [self.kill(member) for member in self.processes])
            if self.tls:
                self._make_certificates()
            for member in range(len(self.hosts)):
                self.restart(member)
            for member in self.processes:
                self._until(
                    lambda member=member: "header" in self.ask(member, "kv/range", key="AA==")
                )
            if self.password:
                self._require_password()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def leader(self):
        """Wait until a member leads, and return its index."""

        def leads(member):
            status = self.ask(member, "maintenance/status")
            return "leader" in status and status["leader"] == status["header"]["member_id"]

        return self._until(lambda: list(filter(leads, self.processes)))[0]

    def kill(self, member):
        self.processes[member].kill()
        self.processes[member].wait()

    def freeze(self, member):
        self.processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, member):
        self.processes[member].send_signal(signal.SIGCONT)

    def restart(self, member):
        """Start a member with the data that it had, and do not wait for it to serve."""
        if member in self.processes:
            self.kill(member)
        client = f"{'https' if self.tls else 'http'}://{self.endpoints[member]}"
        options = {
            "name": f"m{member}",
            "data-dir": self.folder / f"m{member}",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": self.peers[member],
            "initial-advertise-peer-urls": self.peers[member],
            "initial-cluster": ",".join(f"m{i}={peer}" for i, peer in enumerate(self.peers)),
            "heartbeat-interval": 50,
            "election-timeout": 500,
            "bcrypt-cost": 4,
        }
        command = [binary(), *(f"--{name}={value}" for name, value in options.items()), *self.flags]
        # The member dies with the thread that started it, even if that is killed outright.
        guard = ["setpriv", "--pdeathsig=KILL"] if shutil.which("setpriv") else []
        with (self.folder / f"m{member}.log").open("ab") as log:
            self.processes[member] = subprocess.Popen(
                [*self.prefixes[member], *guard, *command],
                stdout=log,
                stderr=log,
                env={"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"},
            )

    def ask(self, member, path, **request):
        """Return one member's reply, which is empty if it gives none."""
        endpoint = self.endpoints[member]
        if prefix := self.prefixes[member]:  # it is out of this process's reach
            url, body = f"http://{endpoint}/v3/{path}", json.dumps(request)
            command = [*prefix, sys.executable, "-ISc", POST, url, body]
            return json.loads(subprocess.run(command, capture_output=True).stdout or "{}")
        if self.tls:
            connection = HTTPSConnection(endpoint, timeout=2, context=self._context)
        else:
            connection = HTTPConnection(endpoint, timeout=2)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("POST", f"/v3/{path}", json.dumps(request))
            return json.load(connection.getresponse())
        return {}

    def _until(self, condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.folder / "m0.log").read_text()[-2000:]
            time.sleep(0.02)
        return result

    def _make_certificates(self):
        signed = "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
        names = "subjectAltName=" + ",".join(f"IP:{host}" for host in set(self.hosts))
        certify(self.folder, "ca", "/CN=authority", "-addext", "keyUsage=keyCertSign")
        certify(self.folder, "server", "/CN=server", *signed, "-addext", names)
        certify(self.folder, "client", "/O=client", *signed)  # the gateway wants no CN
        ca, cert, key = (str(self.folder / name) for name in ("ca.crt", "client.crt", "client.key"))
        self.environment |= {"ETCDCTL_CACERT": ca, "ETCDCTL_CERT": cert, "ETCDCTL_KEY": key}
        self.flags += ["--client-cert-auth", f"--trusted-ca-file={ca}"]
        self.flags += [f"--cert-file={self.folder}/server.crt"]
        self.flags += [f"--key-file={self.folder}/server.key"]
        self._context = ssl.create_default_context(cafile=ca)
        self._context.load_cert_chain(cert, key)

    def _require_password(self):
        start, end = (b64encode(key).decode() for key in (b"ntp_ext/", b"ntp_ext0"))
        keys = {"permType": "READWRITE", "key": start, "range_end": end}
        steps = []
        for name in "root", USER:
            steps += [("user/add", {"name": name, "password": self.password})]
            steps += [("role/add", {"name": name}), ("user/grant", {"user": name, "role": name})]
        for path, request in *steps, ("role/grant", {"name": USER, "perm": keys}), ("enable", {}):
            reply = self.ask(0, f"auth/{path}", **request)
            assert "header" in reply, reply
        self.environment |= {"ETCDCTL_USER": USER, "ETCDCTL_PASSWORD": self.password}
