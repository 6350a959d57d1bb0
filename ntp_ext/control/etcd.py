r"""A store in etcd that behaves as torch's `TCPStore` does, and outlives any one host.

A request whose reply is lost is sent again, and the first copy may still arrive, even much later.
So every write has a condition that only one copy can meet. A key K takes up these keys of etcd:

| key | holds |
|---|---|
| `K` | its value; or, for a counter, nothing but etcd's count of its versions |
| `K\0+ID` | a part that was appended |
| `K\0a ID` | nothing: it shows that an `add` was counted |
| `K\0c THREAD` | which `compare_set` that thread last won |
"""

from __future__ import annotations

import copy
import ipaddress
import math
import re
import threading
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from secrets import token_hex
from typing import Any

from torch.distributed import DistNetworkError, DistStoreError

Message = dict[str, Any]

SCHEME = "etcd://"
PLAIN, PACKED, COUNTER = b"p", b"z", b"n"  # the first byte of a value
PART, ADDED, WON = b"\0+", b"\0a ", b"\0c "
VALUE_END, KEY_END = b"\0,", b"\1"
PACK_ABOVE = 1024  # bytes
BATCH = 128  # etcd's default --max-txn-ops
LOOK_SECONDS = 3.0  # a watch on a member that is cut off is silent, so none is trusted for longer


class LeaseGone(DistNetworkError):
    """The lease was revoked, or has run out."""

    def __init__(self, message: str = "the job's keys are gone") -> None:
        super().__init__(message)


def parse_url(text: str) -> list[str]:
    """Return the endpoints of `etcd://HOST:PORT[,HOST:PORT...]`."""
    # No message repeats the text, any part of which might be a password.
    if "@" in text:
        raise ValueError("an etcd URL takes no credentials: set ETCDCTL_USER and ETCDCTL_PASSWORD")
    if not text.startswith(SCHEME):
        raise ValueError(f"an etcd URL begins with {SCHEME}")
    endpoints = text.removeprefix(SCHEME).split(",")
    for number, endpoint in enumerate(endpoints, 1):
        which = f"endpoint {number} of the etcd URL"
        match = re.fullmatch(r"(?:\[(.+)\]|(?:[\w-]{1,63}(?:\.|(?=:)))+):(\d+)", endpoint, re.ASCII)
        if not match:
            raise ValueError(f"{which} is not HOST:PORT")
        if not 0 < int(match[2]) < 65536:
            raise ValueError(f"{which} has a port outside 1 to 65535")
        try:
            ipaddress.IPv6Address(match[1] or "::")
        except ValueError:
            raise ValueError(f"{which} has no IPv6 address in its brackets") from None
    return endpoints


@dataclass
class _Limits:
    patience: float
    timeout: timedelta = timedelta(minutes=5)


class EtcdStore:
    """Holds the keys under a prefix. Any thread may call it at any time, as may a signal handler.

    Attributes:
        url: The cluster's members.
        lease: That with which whatever is written here goes, or 0 for none.
    """

    def __init__(self, url: str, prefix: str = "", lease: int = 0, patience: float = 30.0) -> None:
        from ntp_ext.control.gateway import Gateway  # nothing else needs urllib3

        self._gateway = Gateway(parse_url(url))
        self.url, self.lease = url, lease
        self._prefix = f"{prefix}/".encode() if prefix else b""
        self._limits = _Limits(patience)
        self._name = token_hex(8)

    @property
    def patience(self) -> float:
        """The seconds without an answer after which a call raises `DistNetworkError`."""
        return self._limits.patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        self._limits.patience = seconds

    def set_timeout(self, timeout: timedelta) -> None:
        self._limits.timeout = timeout

    def clone(self) -> EtcdStore:
        """Return the same store, with a timeout and a patience of its own."""
        other = copy.copy(self)
        other._limits = copy.copy(self._limits)
        return other

    def within(self, prefix: str) -> EtcdStore:
        """Return the part under `prefix`, which shares this store's timeout and patience."""
        part = copy.copy(self)
        part._prefix = self._full(f"{prefix}/")
        return part

    def set(self, key: str, value: str | bytes) -> None:
        full, revision = self._full(key), self._gateway.revision
        writes = self._replace(full, value)
        # The condition keeps a late copy from undoing a later write. It fails once if we were out
        # of date. If twice, someone wrote during this call, and ours counts as just before theirs.
        for _ in range(2):
            reply = self._txn([_unchanged({"key": _text(full)}, revision)], writes)
            if reply.get("succeeded"):
                return
            revision = int(reply["header"]["revision"])

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        found = dict(zip(keys, self._read(keys), strict=True))
        while missing := [key for key, entries in found.items() if not entries]:
            self.wait(missing)
            found.update(zip(missing, self._read(missing), strict=True))
        return [_value(found[key]) for key in keys]

    def check(self, keys: Sequence[str]) -> bool:
        return not self._missing(keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        seconds = (self._limits.timeout if timeout is None else timeout).total_seconds()
        deadline = time.monotonic() + seconds
        while keys:
            left = deadline - time.monotonic()  # before the look, in case we are suspended after it
            if not (keys := self._missing(keys)):
                return
            if left <= 0:
                raise DistStoreError(f"timed out after {seconds:g} s waiting for {keys[-1]}")
            span, exists = _value_span(self._full(keys[-1])), partial(self.check, keys[-1:])
            if self._gateway.watch(span, min(left, LOOK_SECONDS), exists):
                keys = keys[:-1]

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        full, expected, call = self._full(key), _bytes(expected), token_hex(8).encode()
        # One marker for each thread, not each call, so that a key that keeps changing stays small.
        marker = full + WON + f"{self._name} {threading.get_ident():x}".encode()
        writes = [*self._replace(full, desired), self._put(marker, call)]
        reads = [{"request_range": span} for span in (_value_span(full), {"key": _text(marker)})]
        entries = self._read([key])[0] if expected else []
        while entries or not expected:
            if _value(entries) != expected:
                return _value(entries)
            newest = max((int(entry["mod_revision"]) for entry in entries), default=0)
            conditions = [_unchanged(_value_span(full), newest)]
            conditions += [_created(b64decode(e["key"]), e["create_revision"]) for e in entries[:1]]
            if (reply := self._txn(conditions, writes, reads)).get("succeeded"):
                return _bytes(desired)
            entries, won = _ranges(reply)
            if won and b64decode(won[0]["value"]) == call:
                return _bytes(desired)
        return expected  # as torch does for a missing key

    def add(self, key: str, amount: int) -> int:
        """Count one more, or with 0 only read the count. Nothing else may write to a counter."""
        if amount not in (0, 1):
            raise ValueError(f"a counter in etcd can add only 0 or 1, not {amount}")
        if amount == 0:
            return int(_value(self._read([key])[0]) or 0)
        full = self._full(key)
        marker = full + ADDED + token_hex(8).encode()
        count = {"request_range": {"key": _text(full)}}
        markers = {"request_range": _under(full + ADDED) | {"keys_only": True}}
        writes = [self._put(marker, b""), self._put(full, COUNTER), count]
        reply = self._txn([_created(marker, 0)], writes, [markers])
        entries = _ranges(reply)[-1]
        if reply.get("succeeded"):
            return int(entries[0]["version"])
        # An earlier copy counted. Its place among the markers needs no history, which may be gone.
        return [entry["key"] for entry in _in_order(entries)].index(_text(marker)) + 1

    def append(self, key: str, value: str | bytes) -> None:
        part = self._full(key) + PART + token_hex(8).encode()
        self._txn([_created(part, 0)], [self._put(part, _pack(value))])

    def delete_key(self, key: str) -> bool:
        full = self._full(key)
        return "deleted" in self._call("kv/deleterange", _span(full, full + KEY_END))

    def delete_prefix(self, prefix: str) -> None:
        """Delete every key that begins with `prefix`, to which no slash is added."""
        self._call("kv/deleterange", _under(self._full(prefix)))

    def list_keys(self) -> list[str]:
        return list(dict.fromkeys(self._names(self._prefix, _under(self._prefix))))

    def num_keys(self) -> int:
        """Count etcd's keys under the prefix, with the parts and markers."""
        reply = self._call("kv/range", _under(self._prefix) | {"count_only": True})
        return int(reply.get("count", 0))

    def folders(self, prefix: str) -> list[str]:
        """List each N for which some key begins with `prefix`, N and a slash."""
        base, found = self._full(prefix), []
        span = _under(base) | {"limit": 1}
        while names := self._names(base, span):
            name, slash, _ = names[0].partition("/")
            found += [name] if slash else []
            span["key"] = _text(base + name.encode() + (b"0" if slash else KEY_END))  # "/" + 1
        return found

    def grant(self, seconds: float) -> int:
        """Return a new lease, which ends once it has not been kept alive for `seconds`."""
        return int(self._call("lease/grant", {"TTL": math.ceil(seconds)})["ID"])

    def keep_alive(self) -> None:
        if int(self._call("lease/keepalive", {"ID": str(self.lease)}).get("TTL", 0)) <= 0:
            raise LeaseGone

    def revoke(self) -> None:
        """End the lease, and with it all its keys, if it has not ended yet."""
        with suppress(LeaseGone):
            self._call("lease/revoke", {"ID": str(self.lease)})

    def _full(self, key: str) -> bytes:
        if "\0" in key:
            raise ValueError(f"a key in etcd cannot hold a null character, as {key!r} does")
        return self._prefix + key.encode()

    def _call(self, path: str, request: Message) -> Message:
        return self._gateway.call(path, request, self.patience)

    def _txn(
        self, conditions: list[Message], then: list[Message], otherwise: Sequence[Message] = ()
    ) -> Message:
        return self._call("kv/txn", {"compare": conditions, "success": then, "failure": otherwise})

    def _put(self, full: bytes, data: bytes) -> Message:
        return {"request_put": {"key": _text(full), "value": _text(data), "lease": str(self.lease)}}

    def _replace(self, full: bytes, value: str | bytes) -> list[Message]:
        return [{"request_delete_range": _under(full + PART)}, self._put(full, _pack(value))]

    def _read(self, keys: Sequence[str], **options: object) -> list[list[Message]]:
        """Fetch the entries that make up the value of each key."""
        reads = [{"request_range": _value_span(self._full(key)) | options} for key in keys]
        batches = (reads[start : start + BATCH] for start in range(0, len(reads), BATCH))
        return [entries for batch in batches for entries in _ranges(self._txn([], batch))]

    def _missing(self, keys: Sequence[str]) -> list[str]:
        found = self._read(keys, keys_only=True, limit=1)
        return [key for key, entries in zip(keys, found, strict=True) if not entries]

    def _names(self, base: bytes, span: Message) -> list[str]:
        entries = self._call("kv/range", span | {"keys_only": True}).get("kvs", [])
        return [b64decode(e["key"])[len(base) :].partition(b"\0")[0].decode() for e in entries]


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _span(start: bytes, end: bytes) -> Message:
    return {"key": _text(start or b"\0"), "range_end": _text(end)}


def _under(prefix: bytes) -> Message:
    return _span(prefix, prefix + b"\xff")  # which UTF-8 never holds


def _value_span(full: bytes) -> Message:
    return _span(full, full + VALUE_END)


def _created(full: bytes, revision: int | str) -> Message:
    return {"key": _text(full), "target": "CREATE", "result": "EQUAL", "create_revision": revision}


def _unchanged(span: Message, since: int) -> Message:
    return span | {"target": "MOD", "result": "LESS", "mod_revision": str(since + 1)}


def _ranges(reply: Message) -> list[list[Message]]:
    return [each.get("response_range", {}).get("kvs", []) for each in reply["responses"]]


def _in_order(entries: list[Message]) -> list[Message]:
    return sorted(entries, key=lambda entry: int(entry["mod_revision"]))


def _pack(value: str | bytes) -> bytes:
    data = _bytes(value)
    return PACKED + zlib.compress(data) if len(data) > PACK_ABOVE else PLAIN + data


def _unpack(entry: Message) -> bytes:
    data = b64decode(entry["value"])
    if data == COUNTER:
        return _bytes(entry["version"])
    return zlib.decompress(data[1:]) if data.startswith(PACKED) else data[1:]


def _value(entries: list[Message]) -> bytes:
    return b"".join(map(_unpack, _in_order(entries)))
