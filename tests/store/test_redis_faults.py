"""One real Redis, and what can go wrong with it."""

import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import redis

from moorage_store import (
    ORIGIN,
    Committed,
    Damaged,
    HistoryLost,
    OutcomeUnknown,
    StoreFull,
    StoreUnavailable,
    UnknownFormat,
)
from tests.support.commits import a_commit, put, values
from tests.support.servers import DURABLE, HOST, Certificates, Proxy, RedisServer, free_port, wait_until

HEAD, RECORDS, LOG = (f"moorage:{{=c}}:{part}" for part in ("head", "records", "log"))
MANY = dict.fromkeys(map(str, range(7000)), b"first")


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def store(server, connect):
    return connect(server.url, retry_seconds=0.05)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, connect):
    """A store behind the proxy. Its scripts are loaded, so that a commit is the only request with its identity."""
    store = connect(proxy.url, retry_seconds=0.05)
    put(store, "warm")
    store.load("warm")
    return store


def assert_history_lost(store, position):
    with pytest.raises(HistoryLost):
        store.changes("c", position)
    with pytest.raises(HistoryLost):
        put(store, "c", position)


def assert_every_call_raises(store, position, error, text):
    for call in (lambda: store.load("c"), lambda: store.changes("c", position), lambda: put(store, "c", position)):
        with pytest.raises(error, match=text):
            call()


def fill_memory(server):
    server.config(maxmemory=1)


def test_opening_needs_no_server(connect):
    store = connect(f"redis://{HOST}:{free_port()}", retry_seconds=0)
    with pytest.raises(StoreUnavailable, match="refused") as caught:
        put(store, "c")
    assert not isinstance(caught.value, OutcomeUnknown)


def test_a_database_number_keeps_stores_apart(server, store, connect):
    put(connect(f"{server.url}/3"), "c")
    assert (store.clusters(), connect(f"{server.url}/3").clusters()) == ([], ["c"])


def test_calls_go_on_after_a_restart_that_persists(connect):
    with RedisServer(**DURABLE) as server:
        store = connect(server.url, retry_seconds=0)
        head = put(store, "c")
        server.restart()
        head = put(store, "c", head)
        server.kill()
        with pytest.raises(StoreUnavailable):
            store.ping()
        server.start()
        assert len(store.changes("c", ORIGIN).entries) == 2
        assert store.load("c").position == head


@pytest.mark.parametrize("fault", [RedisServer.restart, RedisServer.flush])
def test_an_emptied_redis_is_a_new_history(server, store, fault):
    old = put(store, "c")
    fault(server)
    assert_history_lost(store, old)
    assert put(store, "c").revision == old.revision
    assert_history_lost(store, old)


def test_a_restart_from_an_older_file_is_noticed(server, store):
    saved = put(store, "c")
    server.call("SAVE")
    lost = put(store, "c", saved, {"lost": b""})
    server.restart()
    put(store, "c", put(store, "c", saved))
    assert_history_lost(store, lost)
    assert "lost" not in values(store, "c")


def test_a_commit_resent_after_a_rollback_is_not_mistaken_for_the_old_history(server, store):
    saved = put(store, "c")
    server.call("SAVE")
    commit = a_commit(saved)
    put(store, "c", saved, {"gpu": b"old owner"})
    before = store.commit("c", commit).position
    server.restart()
    put(store, "c", saved, {"gpu": b"new owner"})
    assert store.commit("c", commit).position[:2] == before[:2]
    assert_history_lost(store, before)


def test_a_flushed_script_cache_goes_unnoticed(server, store):
    head = put(store, "c")
    store.load("c")
    server.call("SCRIPT", "FLUSH")
    assert put(store, "c", head) == store.load("c").position


@pytest.mark.parametrize("command", [("XTRIM", LOG, "MAXLEN", 0), ("DEL", LOG), ("XDEL", LOG, "2-0")], ids=str)
def test_a_log_trimmed_from_outside_costs_only_a_reload(server, store, command):
    head = put(store, "c", put(store, "c", put(store, "c")))
    server.call(*command)
    assert_history_lost(store, ORIGIN)
    assert put(store, "c", head) == store.load("c").position


@pytest.mark.parametrize(
    "command",
    [("DEL", HEAD), ("DEL", RECORDS), ("DEL", HEAD, RECORDS), ("DEL", HEAD, LOG), ("HDEL", RECORDS, "key")],
    ids=str,
)
def test_a_partly_evicted_cluster_is_not_read_as_empty(server, store, command):
    head = put(store, "c")
    server.call(*command)
    for position in (head, ORIGIN):
        assert_every_call_raises(store, position, Damaged, "lost part of cluster 'c'")
    assert store.clusters() == ["c"]


def test_a_newer_format_is_refused(server, store):
    head = put(store, "c")
    server.call("SET", HEAD, msgpack.packb(2) + b"\xc4 anything")
    assert_every_call_raises(store, head, UnknownFormat, "format 2")


def test_a_full_redis_serves_reads_frees_and_resends(server, store):
    commit = a_commit(ORIGIN, {"a": b"1", "b": b"2"})
    head = store.commit("c", commit).position
    fill_memory(server)
    with pytest.raises(StoreFull):
        put(store, "c", head, {"c": b"3"})
    assert store.commit("c", commit).position == head
    put(store, "c", head, {"a": None}, frees=True)
    store.ping()
    assert (values(store, "c"), store.clusters()) == ({"b": b"2"}, ["c"])


def test_a_log_that_fills_the_memory_makes_room(server, store):
    head = ORIGIN
    for _ in range(200):
        head = put(store, "c", head, {"key": bytes(50_000)})
    server.config(maxmemory=server.client.info("memory")["used_memory"] - 2**20)
    assert put(store, "c", head).revision == 201


@pytest.mark.parametrize("writer", ["c", "other"])
def test_deleting_makes_room_even_if_a_few_large_commits_fill_the_log(server, store, writer):
    heads = {"other": put(store, "other"), "c": put(store, "c", ORIGIN, {f"k{n}": bytes(1000) for n in range(4000)})}
    server.config(maxmemory=server.client.info("memory")["used_memory"] - 6 * 2**20)
    heads["c"] = put(store, "c", heads["c"], {f"k{n}": None for n in range(4000)}, frees=True)
    assert put(store, writer, heads[writer]).revision == heads[writer].revision + 1


def test_a_full_redis_keeps_the_newest_small_commits_for_those_who_follow(server, store):
    heads = [ORIGIN]
    for _ in range(70):
        heads.append(put(store, "c", heads[-1]))
    fill_memory(server)
    with pytest.raises(StoreFull, match="raise maxmemory"):
        put(store, "other")
    assert (server.call("XLEN", LOG), len(store.changes("c", heads[6]).entries)) == (64, 64)


def test_a_user_who_may_not_finish_a_commit_does_not_start_it(server, store, connect):
    head = put(store, "c")
    server.call("ACL", "SETUSER", "limited", "on", ">pw", "~*", "+@all", "-set")
    with pytest.raises(StoreUnavailable, match="needs HSET"):
        put(connect(f"redis://limited:pw@{server.address}"), "c", head, {"other": b""})
    assert (values(store, "c"), server.call("XLEN", LOG)) == ({"key": b"value"}, 1)


def test_the_documented_permissions_are_enough(server, connect):
    commands = "hello select eval evalsha time get set exists hlen hset hdel hscan xadd xrange xtrim scan info"
    server.call("ACL", "SETUSER", "moorage", "on", ">pw", "~moorage:*", *(f"+{name}" for name in commands.split()))
    store = connect(f"redis://moorage:pw@{server.address}/1")
    put(store, "c", put(store, "c"), {"key": None, "other": b""})
    assert (values(store, "c"), store.clusters()) == ({"other": b""}, ["c"])
    assert len(store.changes("c", ORIGIN).entries) == 2


def test_a_busy_redis_is_unavailable_and_then_waited_for(server, store, connect):
    server.config(busy_reply_threshold=5)
    head = put(store, "c")
    with socket.create_connection((HOST, server.port)) as busy_client, ThreadPoolExecutor(1) as pool:
        busy_client.sendall(b'EVAL "while true do end" 0\r\n')
        wait_until(lambda: "Slow script" in server.output())
        with pytest.raises(StoreUnavailable, match="BUSY") as caught:
            put(store, "c", head)
        retrying = pool.submit(put, connect(server.url, retry_seconds=60), "c", head)
        server.call("SCRIPT", "KILL")
        assert retrying.result().revision == 2
    assert not isinstance(caught.value, OutcomeUnknown)


def test_a_loading_redis_is_unavailable_and_then_waited_for(connect):
    slow = {"key_load_delay": 1000, "loading_process_events_interval_bytes": 1024, "rdbcompression": "no"}
    with RedisServer(enable_debug_command="local", **slow) as server:
        store = connect(server.url, retry_seconds=0)
        head = put(store, "c")
        server.call("DEBUG", "POPULATE", 30_000, "filler", 100)
        with socket.create_connection((HOST, server.port)) as reloader:
            reloader.sendall(b"DEBUG RELOAD\r\n")
            wait_until(lambda: server.client.info("persistence")["loading"])
            with pytest.raises(StoreUnavailable, match="loading") as caught:
                put(store, "c", head)
            server.config(key_load_delay=0)
            assert put(connect(server.url, retry_seconds=60), "c", head).revision == 2
    assert not isinstance(caught.value, OutcomeUnknown)


def test_a_silent_redis_leaves_a_commit_in_doubt(server, connect):
    store = connect(server.url, socket_timeout=0.2, retry_seconds=0)
    head = put(connect(server.url), "c")
    wait_until(lambda: store.load("c"), ignoring=StoreUnavailable)
    server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    with pytest.raises(OutcomeUnknown, match="Timeout"):
        put(store, "c", head)


AFTER_THE_FIRST_COPY = {
    "nothing": lambda server, store: None,
    "another writer commits": lambda server, store: put(store, "c", store.load("c").position, write_set=["x"]),
    "memory fills": lambda server, store: fill_memory(server),
    "scripts are flushed": lambda server, store: server.call("SCRIPT", "FLUSH"),
}


@pytest.mark.parametrize("meanwhile", AFTER_THE_FIRST_COPY.values(), ids=AFTER_THE_FIRST_COPY.keys())
def test_a_lost_reply_is_settled_and_applied_once(server, store, proxy, proxied, meanwhile):
    commit = a_commit(reads=["x"], write_set=["x"])
    proxy.drop_reply(commit.identity.encode(), then=lambda: meanwhile(server, store))
    assert proxied.commit("c", commit).position[:2] == (1, commit.identity)
    identities = [entry.position.identity for entry in store.changes("c", ORIGIN).entries]
    assert (identities.count(commit.identity), proxy.faults) == (1, 1)


@pytest.mark.parametrize("fault", [RedisServer.kill, lambda server: server.call("DEL", LOG)], ids=["down", "trimmed"])
def test_a_lost_reply_that_cannot_be_settled_is_unknown(server, proxy, proxied, fault):
    commit = a_commit()
    proxy.drop_reply(commit.identity.encode(), then=lambda: fault(server))
    with pytest.raises(OutcomeUnknown):
        proxied.commit("c", commit)


def test_a_request_that_arrives_after_its_resend_changes_nothing(server, store, proxy, proxied):
    head = put(store, "c")
    store.commit("c", a_commit(exclusive=True, priority_ticket="other", priority_ms=60_000))
    commit = a_commit(head)
    delayed = proxy.drop_request(commit.identity.encode())
    outcome = proxied.commit("c", commit)
    with socket.create_connection((HOST, server.port)) as late:
        late.sendall(delayed[0])
        assert b"committed" in late.recv(4096)
    assert isinstance(outcome, Committed)
    assert store.load("c").position == outcome.position


def test_a_delayed_request_that_is_still_early_is_unknown(proxy, proxied):
    commit = a_commit(not_before=2**52)
    proxy.drop_request(commit.identity.encode())
    with pytest.raises(OutcomeUnknown):
        proxied.commit("c", commit)


def rewrite(store, value):
    put(store, "c", store.load("c").position, {key: value if int(key) % 2 else None for key in MANY})


BETWEEN_PAGES = {
    "a commit": lambda server, store: rewrite(store, b"second"),
    "a commit and a trim": lambda server, store: (rewrite(store, b"second"), server.call("DEL", LOG)),
    "a flush": lambda server, store: (server.flush(), put(store, "c", ORIGIN, dict.fromkeys(MANY, b"second"))),
    "a restart": lambda server, store: (server.call("SAVE"), server.restart()),
}


@pytest.mark.parametrize("fault", BETWEEN_PAGES.values(), ids=BETWEEN_PAGES.keys())
def test_a_load_is_whole_whatever_happens_between_pages(server, store, proxy, proxied, fault):
    put(store, "c", ORIGIN, MANY)
    proxy.before(b"HSCAN", lambda: None)
    proxy.before(b"HSCAN", lambda: fault(server, store))
    image, want = proxied.load("c"), store.load("c")
    assert (image.position, image.records, proxy.faults) == (want.position, want.records, 2)


def test_a_load_keeps_nothing_from_a_commit_that_was_rolled_back(server, store, proxy, proxied):
    saved = put(store, "c", ORIGIN, MANY)
    snapshot = {key: server.call("DUMP", key) for key in (HEAD, RECORDS, LOG)}

    def roll_back():
        for key, dump in snapshot.items():
            server.call("RESTORE", key, 0, dump, "REPLACE")

    proxy.before(b"HSCAN", lambda: put(store, "c", saved, dict.fromkeys(MANY, b"lost")))
    proxy.before(b"HSCAN", roll_back)
    assert values(proxied, "c") == MANY


def test_waiting_for_fsync(server, connect):
    store = connect(server.url, wait_fsync=True)
    with pytest.raises(OutcomeUnknown, match="appendonly"):
        put(store, "c")
    assert any("waiting for fsync" in warning for warning in store.warnings())
    with RedisServer(**DURABLE) as durable:
        assert put(connect(durable.url, wait_fsync=True, wait_timeout=30), "c").revision == 1
        durable.config(appendfsync="no")
        with pytest.raises(OutcomeUnknown, match="did not sync"):
            put(connect(durable.url, wait_fsync=True, wait_timeout=0.05), "other")


WARNINGS = {
    "sound": ({"appendonly": "yes"}, []),
    "evicts only keys that expire": ({"appendonly": "yes", "maxmemory_policy": "volatile-lru"}, []),
    "defaults": ({}, ["does not persist"]),
    "evicts": ({"appendonly": "yes", "maxmemory_policy": "allkeys-lru"}, ["allkeys-lru"]),
    "no CONFIG": ({"maxmemory_policy": "allkeys-lfu", "rename_command": 'CONFIG ""'}, ["evict", "does not persist"]),
    "no INFO": ({"rename_command": 'INFO ""'}, ["check yourself"]),
}


@pytest.mark.parametrize(("settings", "want"), WARNINGS.values(), ids=WARNINGS.keys())
def test_warnings(connect, settings, want):
    with RedisServer(**settings) as server:
        warnings = connect(server.url).warnings()
    assert all(part in warning for part, warning in zip(want, warnings, strict=True))


def test_tls_with_a_client_certificate_and_a_password(tmp_path, connect):
    certificates = Certificates(tmp_path / "ours")
    Certificates(tmp_path / "theirs")
    with RedisServer(password="hunter2/@", certificates=certificates) as server:
        bare = f"rediss://{server.address}"
        head = put(connect(server.url), "c", ORIGIN, {"large": bytes(3 * 2**20)})
        assert connect(bare + server.query, password="hunter2/@").load("c").position == head
        refused = {
            "no password": bare + server.query,
            "wrong password": server.url.replace("hunter2", "hunter2x"),
            "unknown authority": server.url.replace("ours%2Fca", "theirs%2Fca"),
            "no client certificate": server.url.partition("&")[0],
            "not a certificate": server.url.replace("client.pem", "client.key"),
            "no TLS": server.url.replace("rediss", "redis").partition("?")[0],
        }
        for url in refused.values():
            with pytest.raises(StoreUnavailable) as caught:
                connect(url, retry_seconds=0).ping()
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("padding", ["", "x" * 200], ids=["echoed whole", "echoed cut short"])
def test_a_password_that_redis_echoes_stays_out_of_errors(connect, padding):
    password = "hunter" + "2"
    with RedisServer(rename_command='AUTH ""') as server:
        with pytest.raises(redis.ResponseError, match=password):
            server.call("AUTH", password + padding)
        with pytest.raises(StoreUnavailable) as caught:
            connect(server.url, password=password + padding).ping()
    assert password not in "".join(traceback.format_exception(caught.value))
