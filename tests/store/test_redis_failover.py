"""Replicas, Sentinel and Redis Cluster, with real servers."""

import pytest

from moorage_store import ORIGIN, HistoryLost, OutcomeUnknown, StoreUnavailable
from tests.support.commits import a_commit, put, values
from tests.support.servers import (
    DURABLE,
    HOST,
    Certificates,
    Proxy,
    RedisCluster,
    ReplicaPair,
    SentinelSet,
    free_port,
    wait_until,
)


@pytest.fixture
def pair():
    with ReplicaPair() as pair:
        yield pair


@pytest.fixture(scope="module")
def shards():
    with RedisCluster() as shards:
        yield shards


def slot_of(shards, cluster):
    return shards.nodes[0].call("CLUSTER", "KEYSLOT", f"{{={cluster}}}")


@pytest.mark.parametrize("read_only", ["yes", "no"])
def test_a_replica_is_never_read(pair, connect, read_only):
    pair.replica.config(replica_read_only=read_only)
    store = connect(pair.replica.url, retry_seconds=0)
    for call in (store.ping, store.clusters, lambda: store.load("c"), lambda: put(store, "c")):
        with pytest.raises(StoreUnavailable, match="replica"):
            call()


def test_a_demoted_primary_is_not_read_over_an_open_connection(pair, connect):
    store = connect(pair.url, retry_seconds=0)
    head = put(store, "c")
    pair.primary.call("REPLICAOF", HOST, free_port())
    with pytest.raises(StoreUnavailable, match="replica"):
        store.changes("c", head)


def test_a_primary_that_is_short_of_replicas_is_not_read(pair, connect):
    store = connect(pair.url, retry_seconds=0)
    head = put(store, "c")
    pair.primary.config(min_replicas_to_write=2)
    with pytest.raises(StoreUnavailable, match="NOREPLICAS"):
        store.changes("c", head)


def test_a_failover_that_rolls_back_is_noticed(pair, connect):
    with Proxy(pair.primary.port) as address:
        store = connect(address.url)
        kept = put(store, "c")
        pair.primary.sync()
        pair.replica.promote()
        lost = put(store, "c", kept, {"gpu": b"first"})
        address.target = pair.replica.port
        pair.primary.kill()
        put(store, "c", kept, {"gpu": b"second"})
        with pytest.raises(HistoryLost):
            put(store, "c", lost)
        assert values(store, "c")["gpu"] == b"second"


@pytest.mark.parametrize("fsync", [False, True], ids=["WAIT", "WAITAOF"])
def test_a_commit_is_answered_only_once_a_replica_has_it(connect, fsync):
    with ReplicaPair(**DURABLE) as pair:
        head = put(connect(pair.url, wait_replicas=1, wait_fsync=fsync, wait_timeout=30), "c")
        pair.replica.promote()
        assert connect(pair.replica.url).load("c").position == head
        store = connect(pair.url, wait_replicas=1, wait_fsync=fsync, wait_timeout=0.2)
        with pytest.raises(OutcomeUnknown, match="0 of 1 replicas"):
            put(store, "c", head)
        assert store.warnings() == ["commits wait for 1 replicas, but Redis has 0; add replicas"]


def test_a_resend_on_a_new_connection_waits_for_the_first_copy(pair, connect):
    commit = a_commit()
    pair.replica.call("CLIENT", "PAUSE", 60_000, "WRITE")
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="0 of 1 replicas"):
            connect(pair.url, wait_replicas=1, wait_timeout=0.05).commit("c", commit)
    pair.replica.call("CLIENT", "UNPAUSE")
    assert connect(pair.url, wait_replicas=1, wait_timeout=30).commit("c", commit).position.revision == 1


def test_sentinel_leads_to_the_new_primary_after_a_crash(connect):
    with SentinelSet(down_after_ms=500) as servers:
        servers.await_quorum()
        store = connect(servers.url, retry_seconds=60)
        head = put(store, "c")
        servers.primary.sync()
        servers.primary.kill()
        assert put(store, "c", head).revision == 2


def test_the_old_primary_is_not_used_after_a_failover_although_it_still_serves(connect):
    with SentinelSet() as servers:
        store = connect(servers.url)
        head = put(store, "c")
        servers.primary.sync()
        # Sentinel cannot demote it, as if the two were cut off from each other.
        servers.primary.call("ACL", "SETUSER", "default", "-replicaof", "-slaveof")
        servers.fail_over()
        newer = put(connect(servers.primary.url), "c", head)
        assert wait_until(lambda: store.changes("c", head).entries)[0].position == newer
        assert connect(servers.replica.url).load("c").position == head


def test_sentinel_with_tls_passwords_and_dead_sentinels(tmp_path, connect):
    with SentinelSet(password="data", sentinel_password="watch", certificates=Certificates(tmp_path)) as servers:
        servers.sentinels[0].kill()
        store = connect(servers.url + "&sentinel_password=watch")
        head = put(store, "c")
        with pytest.raises(StoreUnavailable, match="no Sentinel names a primary for 'other'"):
            connect(servers.url.replace("/moorage", "/other"), sentinel_password="watch", retry_seconds=0).ping()
        for sentinel in servers.sentinels:
            sentinel.kill()
        assert put(store, "c", head).revision == 2


def test_clusters_spread_over_the_shards(shards, connect):
    store = connect(f"redis+cluster://{HOST}:{free_port()},{shards.nodes[0].address}", retry_seconds=0)
    names = [f"spread-{index:02}" for index in range(12)]
    for name in names:
        put(store, name)
    assert all(node.client.keys("*spread-*") for node in shards.nodes)
    assert [name for name in store.clusters() if name.startswith("spread-")] == names


def test_a_plain_url_for_a_redis_cluster_says_what_to_use(shards, connect):
    other_shard = next(node for node in shards.nodes if node is not shards.owner(slot_of(shards, "c")))
    with pytest.raises(StoreUnavailable, match=r"use redis\+cluster://"):
        connect(other_shard.url).load("c")


def test_a_slot_migration_loses_nothing(shards, connect):
    store = connect(shards.url, retry_seconds=0.05)
    head = put(store, "moving")
    for stage in shards.migrate(slot_of(shards, "moving")):
        if stage == "some keys moved":
            with pytest.raises(StoreUnavailable, match="rehashing"):
                put(store, "moving", head)
            with pytest.raises(StoreUnavailable, match="rehashing"):
                store.load("moving")
        else:
            head = put(store, "moving", head, {stage: b""})
            assert store.load("moving").position == head
    assert list(store.changes("moving", ORIGIN).entries[-1].writes) == ["finished"]
    assert sorted(values(store, "moving")) == ["all keys moved", "finished", "key", "started"]


@pytest.mark.slow
def test_a_shard_failover_is_followed_over_tls(tmp_path, connect):
    with RedisCluster(certificates=Certificates(tmp_path), tls_cluster="yes") as shards:
        primary = shards.owner(slot_of(shards, "c"))
        replica = shards.add_replica(primary)
        store = connect(shards.url, retry_seconds=60)
        head = put(store, "c")
        primary.sync()
        primary.kill()
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
        assert put(store, "c", head).revision == 2
        assert store.clusters() == ["c"]
