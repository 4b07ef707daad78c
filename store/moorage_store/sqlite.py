"""The SQLite back end of the store, for a file or for memory. The scripts in redis/lua take the same steps in Redis.

`records` holds each cluster's current values, `log` its recent commits, and `heads` its newest position. A commit
checks its conditions and updates all three tables in one transaction.

A commit is one atomic write of records. A position identifies a commit by its revision number and its mark, which is
its random identity and sometimes a hash of the previous mark (the lineage). A commit's base is the newest position that
its writer had seen. It is rejected if a commit after the base changed one of the conflict keys (names of things) that
it relied on. A writer that keeps being rejected can get priority, which makes the store reject other writers for a
short time.
"""

import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from moorage_store.contract import (
    Changes,
    Commit,
    Committed,
    Conflict,
    ConflictReason,
    OutcomeUnknown,
    Position,
    Store,
    StoreError,
    StoreFull,
    StoreSnapshot,
    StoreUnavailable,
    UnknownFormat,
    Writes,
)
from moorage_store.encoding import (
    FORMAT,
    RENEWAL,
    URGENT,
    EncodedCommit,
    encode_commit,
    entry_at,
    history_lost,
    log_too_long,
    mark_of,
    position_at,
    unknown_format,
)
from moorage_store.options import StoreOptions
from moorage_store.urls import MEMORY

_APPLICATION_ID = int.from_bytes(b"Moor")
_WAL_BYTES = 4 * 2**20
# The column names are part of the stored format. `turn` holds the priority ticket, and `bumps` the write set.
_SCHEMA = (
    """CREATE TABLE heads (
        cluster TEXT PRIMARY KEY, revision INTEGER, mark BLOB,
        span_revision INTEGER, span_time INTEGER, span_bytes INTEGER,
        turn TEXT, turn_start INTEGER, turn_end INTEGER) WITHOUT ROWID""",
    "CREATE TABLE records (cluster TEXT, key TEXT, version INTEGER, value BLOB, PRIMARY KEY (cluster, key))",
    """CREATE TABLE log (
        cluster TEXT, revision INTEGER, mark BLOB, previous BLOB, bumps BLOB, body BLOB,
        PRIMARY KEY (cluster, revision))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class _Head(NamedTuple):
    """A row of `heads`: a cluster's newest position, and which writer has priority until when.

    The log is trimmed in spans of consecutive commits, and the `span_` fields describe the current span. When it is old
    or large enough, everything before it is dropped and a new span starts.
    """

    revision: int = 0
    mark: bytes = b"\n"
    """The identity and lineage of the newest commit, as `encoding` describes."""
    span_revision: int = 1
    span_time: int = 0
    span_bytes: int = 0
    priority_ticket: str = ""
    priority_start: int = 0
    priority_end: int = 0

    def other_has_priority(self, ticket: str, now: int) -> bool:
        return self.priority_ticket != ticket and self.priority_start <= now < self.priority_end


class _LogRow(NamedTuple):
    revision: int
    mark: bytes
    previous: bytes
    """The mark of the commit before this one."""
    write_set: bytes
    body: bytes


class SqliteStore(Store):
    def __init__(self, path: str, options: StoreOptions) -> None:
        self._path = path
        self._options = options
        self._lock = threading.Lock()
        try:
            # An absolute path is never mistaken for a "file:" URI.
            target = path if path == MEMORY else os.path.abspath(path)
            self._db = sqlite3.connect(target, options.socket_timeout, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise StoreUnavailable(
                f"cannot open {path!r}: {error}; check that its folder exists and is writable"
            ) from error
        try:
            self._prepare()
        except StoreError:
            self._db.close()
            raise

    def load(self, cluster: str) -> StoreSnapshot:
        with self._transaction("BEGIN"):
            now, head = _clock(), self._head(cluster)
            rows = self._db.execute("SELECT key, version, value FROM records WHERE cluster = ?", (cluster,))
            records = {key: (version, value) for key, version, value in rows}
        return StoreSnapshot(position_at(head.revision, head.mark), now, records)

    def read(self, cluster: str, keys: Sequence[str]) -> StoreSnapshot:
        query = "SELECT version, value FROM records WHERE cluster = ? AND key = ?"
        with self._transaction("BEGIN"):
            now, head = _clock(), self._head(cluster)
            records = {key: row for key in keys if (row := self._db.execute(query, (cluster, key)).fetchone())}
        return StoreSnapshot(position_at(head.revision, head.mark), now, records)

    def changes(self, cluster: str, after: Position, max_bytes: int | None = None) -> Changes:
        # Read the clock before the log, so that the result has every commit that was made by that time.
        now = _clock()
        with self._transaction("BEGIN"):
            if max_bytes is not None:
                query = "SELECT total(length(bumps) + length(body)) FROM log WHERE cluster = ? AND revision > ?"
                if self._db.execute(query, (cluster, after.revision)).fetchone()[0] > max_bytes:
                    raise log_too_long(cluster, after)
            missed = self._log_after(cluster, after, self._head(cluster))
        return _changes(missed, now)

    def commit(self, cluster: str, commit: Commit) -> Committed | Conflict:
        encoded = encode_commit(commit)
        # A mark has no revision in it, so any will do here.
        own_mark = mark_of(Position(0, commit.identity))
        with self._transaction("BEGIN IMMEDIATE"):
            now, head = _clock(), self._head(cluster)
            missed = self._log_after(cluster, commit.base, head)
            # If an earlier copy of this commit is in the log, return its result instead of applying it again.
            for index, row in enumerate(missed):
                if row.mark.startswith(own_mark):
                    return Committed(position_at(row.revision, row.mark), _changes(missed[:index], now))
            other_has_priority = head.other_has_priority(commit.priority_ticket, now)
            if other_has_priority and not (commit.urgent or commit.renewal):
                return Conflict(ConflictReason.PRIORITY, Changes((), now))
            changed = _changed_keys(commit, encoded, missed)
            if reason := _conflict_reason(commit, changed, now):
                if commit.priority_ticket and not other_has_priority:
                    self._give_priority(cluster, head, commit.priority_ticket, now, commit.priority_ms)
                return Conflict(reason, _changes(missed, now), changed)
            if not other_has_priority:
                head = head._replace(priority_ticket="", priority_start=0, priority_end=0)
            mark = (own_mark + _lineage(head.mark)) if missed else own_mark
            self._write_records(cluster, head.revision + 1, commit.writes)
            self._append_to_log(cluster, head, mark, encoded, now)
        self._checkpoint_if_due()
        return Committed(position_at(head.revision + 1, mark), _changes(missed, now))

    def take_priority(self, cluster: str, ticket: str, ms: int) -> bool:
        with self._transaction("BEGIN IMMEDIATE"):
            now, head = _clock(), self._head(cluster)
            if head.other_has_priority(ticket, now):
                return False
            if ms or head.priority_ticket == ticket:
                self._give_priority(cluster, head, ticket, now, ms)
        return True

    def await_durable(self, cluster: str, position: Position) -> None:
        """There is nothing to wait for, because SQLite syncs a commit to disk before it can be read."""

    def clusters(self) -> list[str]:
        with self._transaction("BEGIN"):
            return sorted(name for (name,) in self._db.execute("SELECT cluster FROM heads"))

    def ping(self) -> None:
        with self._transaction("BEGIN"):
            self._db.execute("SELECT 1 FROM heads LIMIT 1").fetchall()

    def warnings(self) -> list[str]:
        return ["the store is in memory, so its records end with this process"] if self._path == MEMORY else []

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _prepare(self) -> None:
        """Set up the database, retrying while another process has it locked."""
        deadline = time.monotonic() + self._options.socket_timeout
        while True:
            try:
                return self._create_or_check_schema()
            except sqlite3.Error as error:
                # Changing the journal mode does not wait for other processes' locks by itself.
                if _result_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._store_error(error) from error
                self._db.rollback()
                time.sleep(0.01)

    def _create_or_check_schema(self) -> None:
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA fullfsync = ON")
        self._db.execute("BEGIN IMMEDIATE")
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchall():
                raise UnknownFormat(f"{self._path!r} is another program's database; name a new file")
            for statement in _SCHEMA:
                self._db.execute(statement)
        self._check_format()
        self._db.commit()
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA wal_autocheckpoint = 0")
        self._db.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        self._file: str = self._db.execute("PRAGMA database_list").fetchone()[2]

    def _checkpoint_if_due(self) -> None:
        """Copy a long write-ahead log into the database file, while no process can write.

        SQLite's automatic checkpoints run beside other writers. From 3.7.0 to 3.51.2, that can lose commits or corrupt
        the file: https://sqlite.org/wal.html#walresetbug. As with those, a failure only leaves the log for next time.
        """
        with suppress(OSError, StoreError):
            if self._file and os.path.getsize(f"{self._file}-wal") > _WAL_BYTES:
                # A connection cannot checkpoint inside its own transaction.
                with self._transaction("BEGIN IMMEDIATE"), closing(sqlite3.connect(self._file)) as other:
                    other.execute("PRAGMA fullfsync = ON")
                    other.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _check_format(self) -> None:
        if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            raise unknown_format(repr(self._path), found)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        """Run the block in a transaction that the SQL statement `begin` starts, and turn SQLite's errors into ours."""
        with self._lock:
            try:
                self._db.execute(begin)
                with self._db:
                    self._check_format()
                    yield
            except sqlite3.Error as error:
                # After a failed fsync, the commit may still be on disk, where SQLite's recovery will find it.
                if _result_code(error) == sqlite3.SQLITE_IOERR and begin != "BEGIN":
                    raise OutcomeUnknown(f"writing to {self._path!r} failed: {error}") from error
                raise self._store_error(error) from error

    def _store_error(self, error: sqlite3.Error) -> StoreError:
        if _result_code(error) == sqlite3.SQLITE_FULL:
            return StoreFull(f"there is no room for {self._path!r} to grow; free some disk space")
        return StoreUnavailable(f"the SQLite store {self._path!r} is unavailable: {error}")

    def _head(self, cluster: str) -> _Head:
        row = self._db.execute("SELECT * FROM heads WHERE cluster = ?", (cluster,)).fetchone()
        return _Head(*row[1:]) if row else _Head()

    def _save_head(self, cluster: str, head: _Head) -> None:
        self._db.execute("REPLACE INTO heads VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (cluster, *head))

    def _give_priority(self, cluster: str, head: _Head, ticket: str, now: int, ms: int) -> None:
        # A cluster without commits has no row to record it in, and must not get one.
        if head.revision:
            end = now + ms * 1000
            self._save_head(cluster, head._replace(priority_ticket=ticket, priority_start=now, priority_end=end))

    def _log_after(self, cluster: str, base: Position, head: _Head) -> list[_LogRow]:
        """The commits after `base`. Raises HistoryLost if some were trimmed, or if `base` is from another history."""
        if base.revision == head.revision and head.mark.startswith(mark_of(base)):
            return []
        if 0 <= base.revision < head.revision:
            query = "SELECT * FROM log WHERE cluster = ? AND revision > ? ORDER BY revision"
            missed = [_LogRow(*row[1:]) for row in self._db.execute(query, (cluster, base.revision))]
            if len(missed) == head.revision - base.revision and missed[0].previous.startswith(mark_of(base)):
                return missed
        raise history_lost(cluster, base)

    def _write_records(self, cluster: str, revision: int, writes: Writes) -> None:
        self._db.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?) "
            "ON CONFLICT (cluster, key) DO UPDATE SET version = excluded.version, value = excluded.value",
            [(cluster, key, revision, value) for key, value in writes.items() if value is not None],
        )
        if deleted := [(cluster, key) for key, value in writes.items() if value is None]:
            self._db.executemany("DELETE FROM records WHERE cluster = ? AND key = ?", deleted)

    def _append_to_log(self, cluster: str, head: _Head, mark: bytes, encoded: EncodedCommit, now: int) -> None:
        """Adds the commit to the log, trims the log if the current span is old or large, and saves the new head."""
        revision = head.revision + 1
        row = (cluster, revision, mark, head.mark, encoded.write_set, encoded.body)
        self._db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", row)
        if head.span_bytes >= self._options.log_bytes or now - head.span_time >= self._options.log_seconds * 1e6:
            self._db.execute("DELETE FROM log WHERE cluster = ? AND revision < ?", (cluster, head.span_revision))
            head = head._replace(span_revision=revision, span_time=now, span_bytes=0)
        # A row holds two marks: its own and the previous one.
        size = len(mark) * 2 + len(encoded.write_set) + len(encoded.body)
        self._save_head(cluster, head._replace(revision=revision, mark=mark, span_bytes=head.span_bytes + size))


def _changed_keys(commit: Commit, encoded: EncodedCommit, missed: list[_LogRow]) -> frozenset[str] | None:
    """The keys that the commit read and the missed commits wrote. None if it conflicts by being exclusive."""
    if not missed:
        return frozenset()
    if commit.exclusive and not (commit.tolerates_urgent and all(row.write_set.startswith(URGENT) for row in missed)):
        return None
    counted = [row for row in missed if not (commit.ignores_renewals and row.write_set.startswith(RENEWAL))]
    written = {key for row in counted for key in row.write_set.split(b"\n")[:-1]}
    return frozenset(map(bytes.decode, written.intersection(encoded.reads.split(b"\n")[:-1])))


def _conflict_reason(commit: Commit, changed: frozenset[str] | None, now: int) -> ConflictReason | None:
    """Why the commit must be rejected. None if it can be written."""
    if changed is None or changed:
        return ConflictReason.CONFLICT_KEY
    if commit.not_before is not None and now < commit.not_before:
        return ConflictReason.CLOCK
    if commit.not_after is not None and now >= commit.not_after:
        return ConflictReason.CLOCK
    return None


def _changes(missed: list[_LogRow], now: int) -> Changes:
    return Changes([entry_at(row.revision, row.mark, row.body, row.write_set) for row in missed], now)


def _lineage(previous: bytes) -> bytes:
    """The value for `Position.lineage`, from the previous commit's mark."""
    return hashlib.sha1(previous, usedforsecurity=False).hexdigest()[:16].encode()


def _clock() -> int:
    return time.time_ns() // 1000


def _result_code(error: sqlite3.Error) -> int:
    """SQLite's primary result code, or 0 for an error that Python's sqlite3 module raised itself."""
    # The low byte of an extended result code is the primary one.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
