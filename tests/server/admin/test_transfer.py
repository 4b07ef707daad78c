"""`moorage export` and `moorage import`."""

import stat
from contextlib import closing
from itertools import count

import pytest

import moorage
from moorage_server.admin import transfer
from moorage_store import StoreUnavailable, open_store
from moorage_store.sqlite import SqliteStore
from tests.format.fixture import EXPORT
from tests.format.scenario import MIRRORED
from tests.support.answers import phases
from tests.support.commits import put, values
from tests.support.objects import a_node
from tests.support.servers import RedisServer
from tests.support.workers import running_worker

WHOLE = EXPORT.read_bytes()
LINES = WHOLE.splitlines(keepends=True)


def contents(url):
    """The store's records, apart from those that an import changes on purpose."""
    with closing(open_store(url)) as store:
        return {
            (name, key): None if key.startswith("Reservation/") else value
            for name in store.clusters()
            for key, value in values(store, name).items()
            if key != "MirrorStatus/"
        }


def test_a_store_moves_to_redis_and_back(url, new_url, run, tmp_path, monkeypatch):
    with RedisServer(password="s3cret") as redis:
        monkeypatch.setenv("MOORAGE_STORE_PASSWORD", "s3cret")
        run("export", "--store", url, file := tmp_path / "export")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        run("import", "--store", f"redis://{redis.address}", file)
        run("import", "--store", new_url, "-", stdin=run("export", "--store", redis.url, "-").stdout_bytes)
        assert contents(url) == contents(redis.url) == contents(new_url)


def test_clusters_can_be_named(url, new_url, run):
    export = run("export", "--store", url, "--cluster", MIRRORED, "-").stdout_bytes
    run("import", "--store", new_url, "-", stdin=export)
    assert {name for name, _ in contents(new_url)} == {MIRRORED}
    run("import", "--store", new_url, "--cluster", "default", EXPORT)
    assert contents(new_url) == contents(url)


@pytest.mark.parametrize("command", [["check"], ["export", "-"], ["import", EXPORT]], ids=lambda words: words[0])
def test_an_unknown_cluster_is_refused(url, run, command):
    assert "has no cluster 'typo'" in run(*command, "--store", url, "--cluster", "typo", code=2).stderr


@pytest.mark.parametrize("command", [["check"], ["export", "-"]], ids=lambda words: words[0])
def test_a_store_that_does_not_exist_is_not_created(new_url, run, tmp_path, command):
    assert "there is no file" in run(*command, "--store", new_url, code=2).stderr
    assert list(tmp_path.iterdir()) == []


DAMAGE = {
    "empty": (b"", "not an export"),
    "another file": (b"kind: Pod\n", "not an export"),
    "cut in a line": (WHOLE[: len(WHOLE) // 2], "cut short"),
    "cut between lines": (b"".join(LINES[:-1]), "cut short"),
    "a line is missing": (b"".join(LINES[:5] + LINES[6:]), "checksum"),
    "a line is repeated": (b"".join(LINES[:6] + LINES[5:]), "repeated"),
    "a letter is changed": (WHOLE.replace(b"Node/n1", b"Node/n9"), "checksum"),
    "two in a row": (WHOLE + WHOLE, "checksum"),
}


@pytest.mark.parametrize(("file", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused_before_the_store_is_touched(new_url, run, tmp_path, file, message):
    assert message in run("import", "--store", new_url, "-", stdin=file, code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_one_cluster_that_is_not_empty_stops_the_whole_import(new_url, run):
    with closing(open_store(new_url)) as store:
        put(store, MIRRORED)
    assert "is not empty" in run("import", "--store", new_url, EXPORT, code=4).stderr
    assert contents(new_url) == {(MIRRORED, "key"): b"value"}


def test_a_failed_export_leaves_the_old_file(url, run, tmp_path, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("the store went away")

    (folder := tmp_path / "backups").mkdir()
    (file := folder / "export").write_bytes(b"old")
    monkeypatch.setattr(SqliteStore, "load", fail)
    run("export", "--store", url, file, code=5)
    assert [(each, each.read_bytes()) for each in folder.iterdir()] == [(file, b"old")]


def test_an_interrupted_import_is_never_served_and_can_be_run_again(url, new_url, run, monkeypatch):
    commit, commits = SqliteStore.commit, count()

    def fail_once(*arguments):
        if next(commits) == 2:
            raise StoreUnavailable("the store went away")
        return commit(*arguments)

    monkeypatch.setattr(transfer, "MAX_RECORDS_PER_COMMIT", 10)
    monkeypatch.setattr(SqliteStore, "commit", fail_once)
    with running_worker(new_url) as worker, moorage.Client(worker.address) as client:
        assert phases(client) == {}
        run("import", "--store", new_url, EXPORT, code=5)
        for call in (client.snapshot, lambda: client.apply(a_node("n9"))):
            with pytest.raises(moorage.FailedPrecondition, match="import of this cluster has not finished"):
                call()
        assert "has not finished" in run("check", "--store", new_url, code=1).stdout
        assert "has not finished" in run("export", "--store", new_url, "-", code=4).stderr
        run("import", "--store", new_url, EXPORT)
        assert phases(client)["kept"] == "CONFIRMED"
    assert contents(new_url) == contents(url)


def test_an_import_does_not_write_over_what_arrived_after_it_looked(new_url, run, monkeypatch):
    commit = SqliteStore.commit

    def commit_after_another_writer(store, cluster, request):
        monkeypatch.setattr(SqliteStore, "commit", commit)
        put(store, cluster)
        return commit(store, cluster, request)

    monkeypatch.setattr(SqliteStore, "commit", commit_after_another_writer)
    assert "something else wrote" in run("import", "--store", new_url, EXPORT, code=4).stderr
    assert contents(new_url) == {("default", "key"): b"value"}
