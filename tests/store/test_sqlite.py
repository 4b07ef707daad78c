import sqlite3
import sys
from contextlib import ExitStack, closing

import pytest

from moorage_store import ORIGIN, BadStoreUrl, StoreFull, StoreUnavailable, UnknownFormat
from tests.support.commits import a_commit, put, values
from tests.support.servers import Process

COUNTER = """
import os, signal, sys
from moorage_store import Commit, Committed, open_store
store, done = open_store(sys.argv[1]), 0
while done < 30:
    image = store.load("c")
    total = int(image.records.get("total", (0, b"0"))[1])
    commit = Commit(image.position, os.urandom(8).hex(), {"total": b"%d" % (total + 1)}, ["t"], ["t"])
    done += isinstance(store.commit("c", commit), Committed)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "moorage.db"


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.execute(statement)


def test_processes_share_a_new_file_and_lose_nothing_when_killed(path, connect):
    with ExitStack() as stack:
        writers = [stack.enter_context(Process(sys.executable, "-c", COUNTER, f"sqlite:///{path}")) for _ in range(3)]
        assert [(writer.popen.wait(), writer.output()) for writer in writers] == [(-9, "")] * 3
    assert values(connect(f"sqlite:///{path}"), "c") == {"total": b"90"}


def test_memory_stores_are_separate_and_warn(connect):
    one, other = connect("memory"), connect("sqlite://:memory:")
    put(one, "c")
    assert (one.clusters(), other.clusters()) == (["c"], [])
    assert "in memory" in one.warnings()[0]


def test_a_relative_path_is_in_the_working_folder(path, connect, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert connect("sqlite:///moorage.db").warnings() == []
    assert path.exists()


def test_a_newer_format_is_refused_when_opening_and_while_open(path, connect):
    store = connect(f"sqlite:///{path}")
    run_sql(path, "PRAGMA user_version = 2")
    with pytest.raises(UnknownFormat, match="format 2"):
        connect(f"sqlite:///{path}")
    with pytest.raises(UnknownFormat, match="format 2"):
        put(store, "c")


def test_another_programs_database_is_left_alone(path, connect):
    run_sql(path, "CREATE TABLE recipes (name)")
    before = path.read_bytes()
    with pytest.raises(UnknownFormat, match="another program"):
        connect(f"sqlite:///{path}")
    assert path.read_bytes() == before


def test_a_path_that_is_no_database_is_unavailable(path, connect):
    with pytest.raises(StoreUnavailable, match="folder exists"):
        connect(f"sqlite:///{path}/missing.db")
    path.write_text("plain text " * 100)
    with pytest.raises(StoreUnavailable, match="not a database"):
        connect(f"sqlite:///{path}")


def test_a_held_write_lock_stops_commits_but_not_reads(path, connect):
    store = connect(f"sqlite:///{path}", socket_timeout=0.05)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            put(store, "c")
        assert store.load("c").position == ORIGIN
    assert put(store, "c").revision == 1


def test_a_full_database_takes_no_part_of_a_commit(path, connect):
    store = connect(f"sqlite:///{path}")
    head = put(store, "c")
    store._db.execute("PRAGMA max_page_count = 30")
    with pytest.raises(StoreFull):
        store.commit("c", a_commit(head, {"small": b"1", "large": bytes(2**20)}))
    assert values(store, "c") == {"key": b"value"}
    assert put(store, "c", head).revision == 2


def test_waiting_for_replicas_is_refused(connect):
    with pytest.raises(BadStoreUrl, match="no replicas"):
        connect("memory", wait_replicas=1)


def test_the_log_is_checkpointed_only_while_nobody_can_write_and_stays_short(path, connect, monkeypatch):
    store, real_connect, refusals = connect(f"sqlite:///{path}"), sqlite3.connect, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(real_connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError as error:
                    refusals.append(error.sqlite_errorname)

    def traced(*arguments):
        (connection := real_connect(*arguments)).set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    head = ORIGIN
    for number in range(12):
        head = put(store, "c", head, {f"key{number}": bytes(700_000)})
    assert refusals == ["SQLITE_BUSY"] * 4
    assert store._db.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
    assert path.with_name(f"{path.name}-wal").stat().st_size < 6 * 2**20
