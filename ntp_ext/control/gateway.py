"""Requests to etcd's v3 JSON gateway, at whichever member answers."""

from __future__ import annotations

import json
import os
import ssl
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException

from torch.distributed import DistNetworkError
from urllib3 import HTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from ntp_ext.control.etcd import LeaseGone, Message

PAUSE_SECONDS = 0.1
TRANSPORT_ERRORS = OSError, HTTPException, HTTPError
PASSING_CODES = 1, 2, 4, 13, 14  # gRPC's: cancelled, unknown, too late, internal, unavailable
STALE_TOKEN = "invalid auth token", "revision of auth store is old", "user name is empty"


class Rejection(Exception):
    """A member answered with an error, which is `passing` if another try may go better."""

    def __init__(self, message: str, passing: bool) -> None:
        super().__init__(message)
        self.passing = passing


class Gateway:
    """Sends each request until some member answers it, so it may be applied more than once.

    There are no locks, which a signal handler could find held. That rules out urllib3's pools.

    Attributes:
        revision: One that the cluster has lately reached.
    """

    def __init__(self, endpoints: list[str]) -> None:
        self.revision = 0
        self._endpoints = endpoints
        self._member = os.getpid() % len(endpoints)  # spreads a job over the members
        self._idle: list[deque[HTTPConnection]] = [deque() for _ in endpoints]
        self._tls = _tls_context()
        self._login = _login()
        self._token: str | None = None
        weakref.finalize(self, _close, self._idle).atexit = False

    def call(self, path: str, request: Message, patience: float) -> Message:
        """Return etcd's reply, or give up after `patience` seconds without one."""
        spent = 0.0
        while True:
            member, started = self._member, time.monotonic()
            # Short at first, to leave a silent member. Longer later, to let a busy one catch up.
            timeout = max(0.5, min(2 + spent / 2, patience / 4))
            try:
                return self._attempt(member, path, request, timeout)
            except (Rejection, *TRANSPORT_ERRORS) as error:
                cause, passing = str(error) or type(error).__name__, _is_passing(error)
            if "lease not found" in cause:
                raise LeaseGone
            if "too large" in cause or "larger than max" in cause:
                raise ValueError(f"a value is too large for etcd's --max-request-bytes: {cause}")
            where = f"etcd at {','.join(self._endpoints)}"
            if not passing:
                raise DistNetworkError(f"cannot use {where}: {cause}")
            self._member = (member + 1) % len(self._endpoints)
            time.sleep(PAUSE_SECONDS)
            # Any more than this was spent with the process suspended.
            spent += min(time.monotonic() - started, timeout + PAUSE_SECONDS)
            if spent >= patience:
                raise DistNetworkError(f"no answer from {where} for {patience:g} s: {cause}")

    def watch(self, keys: Message, seconds: float, exists: Callable[[], bool]) -> bool:
        """Wait a while for one of `keys`, and tell whether it came. A failure is a no.

        The watch starts from now, and `exists` covers the time before. One from an earlier
        revision could be compacted away, and etcd serves those only every 100 ms.
        """
        request = {"create_request": keys | {"filters": ["NODELETE"]}}
        pause_until = time.monotonic() + min(seconds, PAUSE_SECONDS)
        with closing(self._connect(self._member)) as connection, suppress(*TRANSPORT_ERRORS):
            for line in _lines(self._send(connection, "watch", request, seconds, self._token)):
                result = line.get("result", {})
                if result.get("events") or (result.get("created") and exists()):
                    return True
                if not result or result.get("canceled"):
                    break
        time.sleep(max(0, pause_until - time.monotonic()))  # one that keeps failing must not spin
        return False

    def _attempt(self, member: int, path: str, request: Message, timeout: float) -> Message:
        post = partial(self._post, member, timeout)
        if self._login is None:
            return post(path, request, None)
        if (token := self._token) is not None:
            try:
                return post(path, request, token)
            except Rejection as error:
                if not str(error).endswith(STALE_TOKEN):
                    raise
        try:
            self._token = post("auth/authenticate", self._login, None)["token"]
        except Rejection as error:
            if "authentication is not enabled" not in str(error):
                raise
            self._token = ""  # go on without, as etcdctl does
        return post(path, request, self._token)

    def _post(
        self, member: int, timeout: float, path: str, request: Message, token: str | None
    ) -> Message:
        try:
            connection = self._idle[member].pop()
        except IndexError:
            connection = self._connect(member)
        try:
            if not connection.is_connected:
                connection.close()  # so that it opens anew
            response = self._send(connection, path, request, timeout, token)
            data = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle[member].append(connection)
        reply = _parse(response.status, data)
        self.revision = int(reply["header"].get("revision", self.revision))
        return reply

    def _connect(self, member: int) -> HTTPConnection:
        host, _, port = self._endpoints[member].rpartition(":")
        kind = partial(HTTPSConnection, ssl_context=self._tls) if self._tls else HTTPConnection
        return kind(host.strip("[]"), int(port))

    @staticmethod
    def _send(
        connection: HTTPConnection, path: str, request: Message, timeout: float, token: str | None
    ) -> HTTPResponse:
        headers = {"Grpc-Metadata-hasleader": "true"}  # a member with no leader says so at once
        headers |= {"Authorization": token} if token else {}
        connection.timeout = timeout
        body = json.dumps(request).encode()
        connection.request("POST", f"/v3/{path}", body, headers, preload_content=False)
        return connection.getresponse()


def _parse(status: int, data: bytes) -> Message:
    reply = _object(data)
    reply = reply.get("result", reply)  # streams wrap their replies and their errors
    if "header" in reply:
        return reply
    error = reply["error"] if isinstance(reply.get("error"), dict) else reply
    if message := str(error.get("message", "")):
        passing = error.get("code", error.get("grpc_code")) in PASSING_CODES
        raise Rejection(message, passing or message.endswith(("many requests", *STALE_TOKEN[:2])))
    # Whatever else this is might echo the request, so its words are not repeated.
    if b"CommonName" in data:
        raise Rejection("with authentication on, a client certificate must have no CN", False)
    cut_short = status == 200 and not data
    raise Rejection(f"HTTP {status}, and no reply of a v3 JSON gateway", status >= 500 or cut_short)


def _object(data: bytes) -> Message:
    with suppress(ValueError):
        if isinstance(value := json.loads(data.partition(b"\n")[0]), dict):
            return value
    return {}


def _lines(response: HTTPResponse) -> Iterator[Message]:
    rest = b""
    for chunk in response.stream():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from map(_object, lines)


def _is_passing(error: Exception) -> bool:
    if isinstance(error, Rejection):
        return error.passing
    return type(error) not in (ssl.SSLError, ssl.SSLCertVerificationError)  # unlike an early end


def _close(idle: list[deque[HTTPConnection]]) -> None:
    for connections in idle:
        for connection in connections:
            connection.close()


def _login() -> Message | None:
    name, password = os.getenv("ETCDCTL_USER", ""), os.getenv("ETCDCTL_PASSWORD")
    if not password:
        name, _, password = name.partition(":")
    return {"name": name, "password": password} if name else None


def _tls_context() -> ssl.SSLContext | None:
    authority, cert, key = (os.getenv(f"ETCDCTL_{n}") or None for n in ("CACERT", "CERT", "KEY"))
    if not (authority or cert or key):
        return None
    names = "ETCDCTL_CACERT"
    try:
        context = ssl.create_default_context(cafile=authority)
        names = "ETCDCTL_CERT and ETCDCTL_KEY"
        if own := cert or key:
            context.load_cert_chain(own, key, password="")  # never prompt for one
    except OSError as error:
        raise DistNetworkError(f"cannot read {names}: {error.strerror}") from None
    return context
