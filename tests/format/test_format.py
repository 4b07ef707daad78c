"""What was written in format 1 must open whole and mean the same. What a newer release wrote must be refused."""

import sqlite3
from contextlib import closing

import msgpack
import pytest

import moorage
from moorage_server.manifests import KINDS
from moorage_server.model.custom_resources import OPTIONAL_KINDS
from moorage_server.state import codec
from moorage_store import open_store
from tests.format import fixture
from tests.format.scenario import MIRRORED, RETRIED, claiming, mounting, with_card
from tests.support.answers import devices, fits, free, outcomes, phases
from tests.support.commits import put, values
from tests.support.objects import ZONE, a_pod
from tests.support.volumes import a_volume_claim
from tests.support.workers import running_worker

LEASED = [
    "carded",
    "extended",
    "joiner",
    "leased",
    "local",
    "member-0",
    "member-1",
    "nominee",
    "part",
    "scratch",
    "share",
]


@pytest.fixture(params=["SQLite", "Redis", "export"])
def opened(request, run):
    if request.param == "SQLite":
        return request.getfixturevalue("url")
    if request.param == "Redis":
        fixture.fill_redis(server := request.getfixturevalue("redis"))
        return server.url
    run("import", "--store", url := request.getfixturevalue("new_url"), fixture.EXPORT)
    return url


def test_every_record_is_read_and_survives_being_written_again(opened, run):
    with closing(open_store(opened)) as store:
        assert store.clusters() == ["default", MIRRORED]
        stored = values(store, "default") | values(store, MIRRORED)
    expected = {*KINDS, "Hold", "Reservation", "Tombstone", "Settings"} - OPTIONAL_KINDS
    assert {key.partition("/")[0] for key in stored} >= expected
    for key, value in stored.items():
        record = codec.decode(key, value)
        assert codec.decode(key, codec.encode(record)) == record
        assert msgpack.unpackb(codec.encode(record)) == msgpack.unpackb(value), key
    run("check", "--store", opened)


def test_the_holds_mean_what_they_meant(opened):
    with running_worker(opened) as worker, moorage.Client(worker.address) as client:
        found = phases(client)
        assert "n4 no longer has room" in found.pop("displaced")
        assert found == {
            **dict.fromkeys(LEASED, "LEASED"),
            "kept": "CONFIRMED",
            "confirmed": "CONFIRMED",
            "bound": "BOUND",
        }
        holds = {hold.pod.name: hold for hold in client.snapshot(sections="holds").holds}
        assert {name: devices(hold) for name, hold in holds.items() if hold.claims} == {
            "joiner": ["gpu-0"],
            "confirmed": ["gpu-1"],
            "extended": ["gpu-2"],
            "bound": ["gpu-3"],
            "share": ["nic"],
            "part": ["part-0"],
        }
        assert [(each.volume, each.selected_node) for pod in ("local", "scratch") for each in holds[pod].volumes] == [
            ("disk", ""),
            ("", "n1"),
        ]
        assert free(client, "n1") == 21_000
        assert [(each.topology_key, each.domain) for each in client.list_reservations(owner="gang")] == [(ZONE, "b")]

        rivals = {
            "retried": [a_pod("rival", ports=[8080], nodeSelector={ZONE: "a"})],
            "confirmed": [claiming("rival", "gpu")],
            "share": [claiming("rival", "share")],
            "counters": [claiming("rival", "part")],
            "volume": [mounting("rival", "other"), a_volume_claim("other")],
            "groups": [with_card("rival")],
        }
        for owner, demand in rivals.items():
            assert not fits(client, *demand), owner
            client.release(next(iter(client.list_reservations(owner=owner))).id)
            assert fits(client, *demand), owner


def test_request_ids_endings_and_deletions_are_remembered(opened):
    with running_worker(opened) as worker, moorage.Client(worker.address) as client:
        ids = {reservation.owner: reservation.id for reservation in client.list_reservations()}
        retry = client.reserve(RETRIED, owner="retried", request_id="retried", nodes="n1")
        assert (retry.reservation_id, outcomes(retry)) == (ids["retried"], ["PLACED", "UNSCHEDULABLE"])
        # Its position is one of this store's, so a watch can start from it.
        client.renew(ids["retried"])
        client.release(ids["gang"])
        assert next(client.watch(retry)).revision == retry.revision + 1

        with pytest.raises(moorage.FailedPrecondition, match="released"):
            client.reserve(a_pod("released"), owner="released", request_id="released", nodes="n1")
        for owner, cause in {
            "part expired": "expired",
            "nominated": "default/victim",
            "displaced": "displaced",
        }.items():
            with pytest.raises(moorage.FailedPrecondition, match=cause):
                client.confirm(ids[owner])
        assert "was deleted" in client.apply(a_pod("buried", uid="buried-uid")).skipped[0].reason


def test_settings_are_kept_and_an_imported_mirror_must_sync_again(opened):
    with running_worker(opened) as worker, moorage.Client(worker.address, cluster=MIRRORED) as client:
        described = client.describe()
    assert [gate for gate, on in described.feature_gates.items() if not on] == ["DRAAdminAccess"]
    assert list(described.mirror.kinds) == ["Node"]
    if opened.endswith("new.db"):
        assert described.not_ready == "its mirror has not synced Node yet"
    else:
        assert (described.not_ready, described.lag.seconds) == ("", 2)


NEWER_RECORDS = {"format": ("Node/n1", b"\x92\x02\x80"), "type": ("Quota/team", b"\x92\x01\x80")}


@pytest.mark.parametrize(("key", "value"), NEWER_RECORDS.values(), ids=NEWER_RECORDS)
def test_a_newer_record_is_refused(url, store, new_url, run, key, value):
    with running_worker(url) as worker, moorage.Client(worker.address) as client:
        assert fits(client, a_pod("web"))
        put(store, "default", store.load("default").position, {key: value})
        for _ in range(2):
            with pytest.raises(moorage.FailedPrecondition, match=f"{key}.* not in format 1.*upgrade Moorage"):
                client.reserve(a_pod("web"))
    assert "upgrade Moorage" in run("check", "--store", url, code=1).stdout
    export = run("export", "--store", url, "-").stdout_bytes
    assert "upgrade Moorage" in run("import", "--store", new_url, "-", stdin=export, code=4).stderr


def test_a_newer_sqlite_store_is_refused(url, run):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
        database.execute("PRAGMA user_version = 2")
    assert "store format 2, and this release reads 1; upgrade Moorage" in run("check", "--store", url, code=4).stderr


def test_a_newer_redis_store_is_refused(redis, run):
    redis.call("SET", "moorage:{=default}:head", msgpack.packb(2))
    refused = pytest.raises(moorage.FailedPrecondition, match=r"store format 2.*upgrade Moorage")
    with running_worker(redis.url) as worker, moorage.Client(worker.address) as client, refused:
        client.reserve(a_pod("web"))
    assert "upgrade Moorage" in run("export", "--store", redis.url, "-", code=4).stderr


def test_a_newer_export_is_refused(new_url, run):
    newer = b'{"type": "moorage-export", "format": 2, "compression": "none"}\nanything\n'
    message = run("import", "--store", new_url, "-", stdin=newer, code=4).stderr
    assert "the export is in format 2, and this release reads 1; upgrade Moorage" in message
