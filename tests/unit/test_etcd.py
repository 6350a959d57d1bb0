"""The store over etcd, against real clusters."""

import multiprocessing
import os
import random
import signal
import socket
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from etcd import USER, Cluster, certify, free_ports
from torch.distributed import DistNetworkError, DistStoreError

from ntp_ext.control import etcd as client
from ntp_ext.control.address import serve_on_loopback
from ntp_ext.control.etcd import EtcdStore, parse_url

PASSWORD = "swordfish:2"
LONG = timedelta(days=20)


class Proxy(BaseHTTPRequestHandler):
    """Passes requests on, but hangs up on the next write if the server has a `fault` for it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))

        def deliver():
            connection = HTTPConnection(self.server.target)
            connection.request("POST", self.path, body)
            with connection.getresponse() as response:
                return response.status, response.read()

        self.server.requests += 1
        if b"request_put" in body and (fault := self.server.fault):
            self.server.fault = None
            fault(deliver)
            return
        status, reply = deliver()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    for name in "CACERT", "CERT", "KEY", "USER", "PASSWORD":
        monkeypatch.delenv(f"ETCDCTL_{name}", raising=False)


@pytest.fixture
def prefix():
    return f"ntp_ext/{uuid.uuid4().hex}"


@pytest.fixture
def store(etcd, prefix):
    return EtcdStore(etcd.url, prefix)


@pytest.fixture
def proxy(etcd, prefix):
    """Has a `store` with the same keys as the fixture of that name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.target, server.fault, server.requests = etcd.endpoints[0], None, 0
        server.store = EtcdStore(f"etcd://127.0.0.1:{server.server_port}", prefix)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def three():
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def guarded():
    with Cluster(tls=True, password=PASSWORD) as cluster:
        yield cluster


@pytest.fixture
def login(guarded, monkeypatch):
    """Makes a store with the right credentials, but for those that are given."""

    def make(prefix="ntp_ext/job", **changes):
        changes = {f"ETCDCTL_{name}": str(value) for name, value in changes.items()}
        for name, value in (guarded.environment | changes).items():
            monkeypatch.setenv(name, value)
        return EtcdStore(guarded.url, prefix, patience=10)

    return make


def starting_at(cluster, member, **options):
    """Make a store that talks to `member` until that fails."""
    store = EtcdStore(cluster.url, **options)
    store._gateway._member = member
    return store


def test_a_url_gives_its_endpoints():
    assert parse_url("etcd://a-1.b:1,10.0.0.1:2,[::1]:3") == ["a-1.b:1", "10.0.0.1:2", "[::1]:3"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://a:1", "begins with etcd://"),
        ("etcd://", "endpoint 1 .* not HOST:PORT"),
        ("etcd://a:1,b", "endpoint 2 .* not HOST:PORT"),
        ("etcd://a:1/path", "not HOST:PORT"),
        ("etcd://a..b:1", "not HOST:PORT"),
        ("etcd://::1:2", "not HOST:PORT"),
        ("etcd://[a]:1", "no IPv6 address"),
        ("etcd://a:65536", "port outside"),
        ("etcd://me:swordfish@a:1", "takes no credentials"),
        ("etcd://a:1?password=swordfish", "not HOST:PORT"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, cause):
    with pytest.raises(ValueError, match=cause) as error:
        parse_url(url)
    assert "swordfish" not in str(error.value)


def test_it_answers_as_a_tcp_store_does(store):
    reference, choose = serve_on_loopback(1).backend, random.Random(0).choice
    set_up = set(reference.list_keys())
    keys, values = ["a", "a/b", "a b", "ab", "é"], ["", "x", "xx", b"\0\xff", "long" * 500]
    for _ in range(300):
        key, value, counter = choose(keys), choose(values), choose(["n", "n/1"])
        held = reference.get(key) if reference.check([key]) else b""
        present = [key for key in [*keys, counter] if reference.check([key])]
        name, *arguments = choose(
            [
                ("set", key, value),
                ("append", key, value),
                ("compare_set", key, choose([held, choose(values)]), value),
                ("add", counter, choose([0, 1]) if counter in present else 1),
                ("delete_key", choose([key, counter])),
                ("check", [key, choose(keys)]),
                ("multi_get", present),
            ]
        )
        # torch takes two strings or two byte strings.
        same = [a.encode() if isinstance(a, str) else a for a in arguments[1:]]
        assert getattr(store, name)(*arguments) == getattr(reference, name)(arguments[0], *same)
    assert sorted(store.list_keys()) == sorted({*reference.list_keys()} - set_up)


def test_prefixes_and_folders(store):
    for key in "job", "job 1/a", "job 1/b/c", "job 10/a", "job 2", "job 2/a", "job 3", "other/a":
        store.append(key, "x")
    part = store.within("job 1")
    assert part.list_keys() == ["a", "b/c"]
    assert store.folders("job ") == ["1", "10", "2"]
    store.delete_prefix("job 1/")
    assert (part.num_keys(), store.num_keys()) == (0, 6)
    clone = store.clone()
    part.patience = 7
    assert (store.patience, clone.patience) == (7, 30)


def test_many_keys_take_few_requests(store, proxy, pool):
    keys = list(map(str, range(300)))
    list(pool.map(store.set, keys, keys))
    assert proxy.store.multi_get(keys) == [key.encode() for key in keys]
    assert proxy.requests == 3


def test_a_key_that_keeps_changing_does_not_grow(store):
    for number in range(10):
        store.compare_set("key", str(number or ""), str(number + 1))
    assert (store.get("key"), store.num_keys()) == (b"10", 2)


def test_a_large_value_is_packed_or_refused(store):
    store.set("key", bytes(10**7))
    assert store.get("key") == bytes(10**7)
    for size in 1_700_000, 3_000_000:  # etcd's limit, and gRPC's
        with pytest.raises(ValueError, match="too large"):
            store.set("key", os.urandom(size))


def test_what_etcd_cannot_hold_is_refused(store):
    with pytest.raises(ValueError, match="only 0 or 1"):
        store.add("key", -1)
    with pytest.raises(ValueError, match="null"):
        store.set("key\0+", "")


def test_a_wait_times_out(store):
    store.set("here", "")
    store.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(DistStoreError, match="waiting for absent"):
        store.within("part").get("absent")
    with pytest.raises(DistStoreError, match="waiting for absent"):
        store.wait(["absent", "here"], timedelta(0))


def test_a_wait_is_woken_without_looking_again(store, pool, monkeypatch):
    monkeypatch.setattr(client, "LOOK_SECONDS", 100)
    for number in range(20):  # some keys come before their watch has begun, and some after
        waiting = pool.submit(store.wait, [f"{number}a", f"{number}b"], LONG)
        time.sleep(number / 1000)
        store.append(f"{number}b", "")
        assert not waiting.done()
        store.set(f"{number}a", "")
        waiting.result(30)


def test_a_signal_handler_may_interrupt_a_call(store, proxy):
    counts, handled = [], threading.Event()

    def handle(*_):
        counts.append(proxy.store.add("n", 1))
        handled.set()

    def interrupt(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        handled.wait(30)

    before, proxy.fault = signal.signal(signal.SIGUSR1, handle), interrupt
    try:
        assert (proxy.store.add("n", 1), counts) == (2, [1])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_write_whose_reply_is_lost_counts_once(store, proxy):
    store.add("n", 1)
    proxy.fault = lambda deliver: (deliver(), store.add("n", 1))
    assert (proxy.store.add("n", 1), store.add("n", 0)) == (2, 3)
    proxy.fault = lambda deliver: (deliver(), store.append("log", "b"))
    proxy.store.append("log", "a")
    assert store.get("log") == b"ab"


def test_a_retried_compare_set_knows_whether_it_won(store, proxy):
    proxy.fault = lambda deliver: (deliver(), store.compare_set("key", "mine", ""))
    assert (proxy.store.compare_set("key", "", "mine"), store.get("key")) == (b"mine", b"")
    proxy.fault = lambda _: store.set("key", "theirs")
    assert proxy.store.compare_set("key", "", "mine") == b"theirs"


def test_a_late_copy_of_a_write_does_nothing(store, proxy):
    late = []
    store.set("swapped", "a")
    for name, *arguments in [
        ("add", "n", 1),
        ("append", "log", "a"),
        ("set", "set", "old"),
        ("compare_set", "swapped", "a", "b"),
    ]:
        proxy.fault = late.append
        getattr(proxy.store, name)(*arguments)
    store.set("set", "new")
    store.set("swapped", "a")
    assert [deliver()[0] for deliver in late] == [200] * 4
    assert store.multi_get(["n", "log", "set", "swapped"]) == [b"1", b"a", b"new", b"a"]


def test_keys_go_with_their_lease(store):
    store.set("kept", "")
    store.lease = store.grant(60)
    part = store.within("part")
    writes = [
        lambda: part.set("a", ""),
        lambda: part.add("b", 1),
        lambda: part.append("c", ""),
        lambda: part.compare_set("d", "", "x"),
        part.keep_alive,
    ]
    for write in writes:
        write()
    store.revoke()
    store.revoke()
    assert store.list_keys() == ["kept"]
    for write in writes:
        with pytest.raises(DistNetworkError, match="the job's keys are gone"):
            write()


@pytest.mark.slow
def test_only_a_lease_that_is_kept_alive_lasts(store):
    kept, left = store.clone(), store.clone()
    kept.lease, left.lease = store.grant(2), store.grant(3)
    kept.set("kept", "")
    left.set("left", "")
    while store.check(["left"]):
        kept.keep_alive()
        time.sleep(0.1)
    assert store.check(["kept"])


@pytest.mark.slow
def test_writes_count_once_when_the_leader_is_killed(three, pool):
    store = starting_at(three, leader := three.leader())

    def work(number):
        if number == 16:
            three.kill(leader)
        store.append("log", f"{number} ")
        count, held = store.add("n", 1), b""
        while (now := store.compare_set("all", held, mine := held + b"%d " % number)) != mine:
            held = now
        return count

    assert sorted(pool.map(work, range(32))) == list(range(1, 33))
    for key in "log", "all":
        assert sorted(map(int, store.get(key).split())) == list(range(32))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [Cluster.kill, Cluster.freeze])
def test_a_wait_outlives_its_member(three, pool, fault):
    leader = three.leader()
    waiting = pool.submit(starting_at(three, leader).get, "key")
    time.sleep(0.3)
    fault(three, leader)
    starting_at(three, leader - 1).set("key", "value")
    assert waiting.result(60) == b"value"


@pytest.mark.slow
def test_a_lost_quorum_pauses_calls_and_at_last_fails_them(three, pool):
    store = starting_at(three, 2)
    three.kill(0)
    three.kill(1)
    adding = pool.submit(store.add, "n", 1)
    time.sleep(1.5)
    assert not adding.done()
    three.restart(0)
    assert (adding.result(60), store.add("n", 0)) == (1, 1)

    waiting = pool.submit(store.wait, ["never"], LONG)
    store.patience = 1
    three.kill(0)
    for call in waiting, pool.submit(store.set, "key", ""):
        with pytest.raises(DistNetworkError, match=f"at {','.join(three.endpoints)} for 1 s: ."):
            call.result(60)


def test_no_etcd_is_an_error_that_says_why():
    with pytest.raises(DistNetworkError, match=r"no answer from etcd at 127.0.0.1:.*refused"):
        EtcdStore(f"etcd://127.0.0.1:{free_ports(1)[0]}", patience=0.2).check(["key"])


def look(url):
    EtcdStore(url, patience=2).check(["key"])


@pytest.mark.slow
def test_time_spent_suspended_does_not_count():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        url = f"etcd://127.0.0.1:{silent.getsockname()[1]}"
        process = multiprocessing.get_context("forkserver").Process(target=look, args=[url])
        process.start()
        try:
            with silent.accept()[0]:
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(2.2)
                os.kill(process.pid, signal.SIGCONT)
                for _ in range(2):  # it is still trying
                    silent.accept()[0].close()
        finally:
            process.kill()
            process.join()


@pytest.mark.parametrize("changes", [{}, {"USER": f"{USER}:{PASSWORD}", "PASSWORD": ""}])
def test_a_certificate_and_a_role_for_our_prefix_are_enough(login, pool, monkeypatch, changes):
    monkeypatch.setattr(client, "LOOK_SECONDS", 100)
    store = login("ntp_ext", **changes)
    store.lease = store.grant(60)
    waiting = pool.submit(store.get, "job/key")
    time.sleep(0.2)
    store.compare_set("job/key", "", "value")
    assert (waiting.result(30), store.add("n", 1), store.folders("")) == (b"value", 1, ["job"])
    assert "swordfish" not in repr(store) + repr(vars(store))
    store.keep_alive()
    store.revoke()
    assert store.num_keys() == 0


def test_a_token_that_the_member_no_longer_knows_is_renewed(login):
    store = login()
    store.check(["key"])
    store._gateway._token = "expired.1"
    assert not store.check(["key"])


def test_credentials_are_ignored_where_none_are_asked_for(etcd, monkeypatch):
    monkeypatch.setenv("ETCDCTL_USER", "name:password")
    assert not EtcdStore(etcd.url).check(["absent"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"PASSWORD": "swordfish:3"}, "cannot use .* invalid user ID or password"),
        ({"USER": ""}, "cannot use .* (user name is empty|permission denied)"),
        ({"prefix": "elsewhere"}, "cannot use .* permission denied"),
        ({"CERT": "", "KEY": ""}, "cannot use .*certificate"),
        ({"CERT": "stranger.crt", "KEY": "stranger.key"}, "cannot use .*(certificate|unknown ca)"),
        ({"CERT": "server.crt", "KEY": "server.key"}, "cannot use .* must have no CN"),
        ({"CACERT": "stranger.crt"}, "cannot use .* certificate verify failed"),
        ({"CACERT": "absent"}, "cannot read ETCDCTL_CACERT: No such file"),
        ({"KEY": "swordfish"}, "cannot read ETCDCTL_CERT and ETCDCTL_KEY: No such file"),
    ],
)
def test_bad_credentials_fail_at_once_and_stay_secret(guarded, login, monkeypatch, changes, cause):
    certify(guarded.folder, "stranger", "/O=stranger")
    monkeypatch.chdir(guarded.folder)
    with pytest.raises(DistNetworkError, match=cause) as caught:
        login(**changes).set("key", "")
    error = caught.value
    while error:
        assert "swordfish" not in repr(error) + "".join(traceback.format_exception(error))
        error = error.__context__
