"""The stored fixture of format 1. `python -m tests.format.fixture` makes it again.

Never do that after a release: the files then stand for what users' stores hold. Give a new format a folder of its own.
"""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import msgspec
from msgspec.structs import replace

import moorage
from moorage_cli import main
from moorage_store import Committed, open_store
from tests.format import scenario
from tests.support.servers import RedisServer
from tests.support.workers import running_worker

FOLDER = Path(__file__).parent / "format-1"
SQLITE, EXPORT, REDIS = FOLDER / "store.sqlite", FOLDER / "export.jsonl", FOLDER / "redis.json"
YEAR_2100 = 4_102_444_800


def sqlite_copy(folder):
    return f"sqlite:///{shutil.copy(SQLITE, folder)}"


def fill_redis(server):
    """Runs the plain commands that rebuild its keys."""
    for command in msgspec.json.decode(REDIS.read_bytes(), type=list[list[bytes]]):
        server.call(*command)


def _make():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with RedisServer() as server:
        with closing(open_store(server.url)) as redis:
            _play(redis)
        REDIS.write_bytes(msgspec.json.format(msgspec.json.encode(list(_commands(server.client))), indent=0) + b"\n")
    with closing(sqlite3.connect(SQLITE)) as database:
        database.executescript("PRAGMA journal_mode = DELETE; VACUUM")
    main(["export", "--store", f"sqlite:///{SQLITE}", str(EXPORT)], standalone_mode=False)
    EXPORT.chmod(0o644)


def _play(redis):
    """On SQLite, in a year by which no lease has run out when a test reads it. Each commit goes to Redis too."""
    ahead = [YEAR_2100 - time.time()]

    def clock():
        return int((time.time() + sum(ahead)) * 1e6)

    with mock.patch("moorage_store.sqlite._clock", clock), running_worker(f"sqlite:///{SQLITE}") as worker:
        store = worker.clusters.store
        commit = store.commit

        def commit_to_both(cluster, terms):
            if isinstance(outcome := commit(cluster, terms), Committed):
                copied = redis.commit(cluster, replace(terms, not_before=None, not_after=None))
                assert copied.position == outcome.position
            return outcome

        store.commit = commit_to_both
        with (
            moorage.Client(worker.address) as client,
            moorage.Client(worker.address, cluster=scenario.MIRRORED) as other,
        ):
            scenario.play(client, other, ahead.append)


def _commands(client):
    for key in sorted(client.keys()):
        kind = client.type(key)
        if kind == b"string":
            yield [b"SET", key, client.get(key)]
        elif kind == b"hash":
            yield from ([b"HSET", key, *item] for item in sorted(client.hgetall(key).items()))
        else:
            for entry, fields in client.xrange(key):
                yield [b"XADD", key, entry, *(part for item in fields.items() for part in item)]


if __name__ == "__main__":
    _make()
