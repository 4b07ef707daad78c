"""The Redis back end of the store.

Each Kubernetes cluster has three Redis keys in one hash slot: a "head" string with its newest position, a hash of its
records, and a stream of its recent commits, the log. The Lua scripts in lua/ read and update them atomically.

A commit is one atomic write of records. A position identifies a commit by its revision number and its mark, which is
its random identity and sometimes a hash of the previous mark (the lineage). A commit's base is the newest position that
its writer had seen. It is rejected if a commit after the base changed one of the conflict keys (names of things) that
it relied on. A writer that keeps being rejected can get priority, which makes the store reject other writers for a
short time.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from msgspec import Struct, msgpack

from moorage_store.contract import (
    Changes,
    Commit,
    Committed,
    Conflict,
    ConflictReason,
    Convert,
    ConvertedSnapshot,
    Damaged,
    HistoryLost,
    LogEntry,
    OutcomeUnknown,
    Position,
    Store,
    StoreFull,
    StoreSnapshot,
    StoreUnavailable,
)
from moorage_store.encoding import (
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
from moorage_store.redis.client import CONNECTION_ERRORS, RedisClient
from moorage_store.redis.config_warnings import config_warnings
from moorage_store.redis.connections import Connection, Script, lua_source
from moorage_store.urls import RedisUrl

T = TypeVar("T")

_READ = Script(lua_source("read"), allow_oom=True)
_RECORDS = Script(lua_source("records"), allow_oom=True)
_COMMIT = Script(lua_source("commit"), allow_oom=False)
_COMMIT_WHEN_FULL = Script(lua_source("commit"), allow_oom=True)
_PRIORITY = Script(lua_source("priority"), allow_oom=True)
_TOUCH = Script(lua_source("touch"), allow_oom=True)
_TRIM = Script(lua_source("trim"), allow_oom=True)
_PING = Script("return 1", allow_oom=True)

# By the status that commit.lua returns.
_CONFLICT_REASONS = {
    b"guard": ConflictReason.CONFLICT_KEY,
    b"early": ConflictReason.CLOCK,
    b"late": ConflictReason.CLOCK,
}
# The log has no such position, as after a rollback, or it has been trimmed past that position.
_HISTORY_LOST_STATUSES = (b"diverged", b"trimmed")
_PREFIX = "moorage:{="
_PLACEHOLDER_FIELD = "\n"
"""A field that keeps the hash of records from ever being empty. No record's key can contain a newline."""
_VERSION_BYTES = 8
_PAGE_RECORDS = 1000
_LOAD_ATTEMPTS = 5
_ENTRIES_KEPT_WHEN_FULL = 64
_BYTES_KEPT_WHEN_FULL = 32 << 10
_SECONDS_BETWEEN_LISTINGS = 1.0


class _RedisKeys(NamedTuple):
    head: bytes
    records: bytes
    log: bytes


@lru_cache(maxsize=1024)
def _keys(cluster: str) -> _RedisKeys:
    """The Redis keys of a cluster.

    Its name is percent-encoded so that it cannot end the {hash tag} early, and "=" keeps the tag from being empty.
    """
    return _RedisKeys(*(f"{_PREFIX}{quote(cluster, safe='')}}}:{part}".encode() for part in _RedisKeys._fields))


class _ScriptReply(Struct, frozen=True):
    """What every script returns: a status, the clock, the cluster's head and one page of the log."""

    status: bytes
    now: int
    revision: int
    mark: bytes
    record_count: int
    log: list[bytes]
    """The mark, the body and the note of each commit, in one flat list."""
    changed_keys: list[bytes] | None = None
    """For a rejected commit, the conflict keys that it read and that were changed."""

    @property
    def position(self) -> Position:
        return position_at(self.revision, self.mark)

    def entries(self, after: Position) -> list[LogEntry]:
        if not self.log:
            return []
        return list(map(entry_at, count(after.revision + 1), self.log[::3], self.log[1::3], self.log[2::3]))


def _parse_reply(cluster: str, raw: list[Any]) -> _ScriptReply:
    """Raises UnknownFormat or Damaged if the script refused to read the cluster."""
    status = raw[0]
    if status == b"format":
        raise unknown_format(f"cluster {cluster!r}", raw[1])
    if status == b"damaged":
        raise Damaged(
            f"Redis has lost part of cluster {cluster!r}, perhaps by eviction; set maxmemory-policy to noeviction, "
            f"then restore a backup, or delete {' '.join(map(bytes.decode, _keys(cluster)))} and apply it again"
        )
    return _ScriptReply(*raw)


class _CommitSender:
    """Sends one commit, and remembers what happened across the retries that follow a lost reply."""

    def __init__(self, cluster: str, commit: Commit, options: StoreOptions) -> None:
        self._keys = _keys(cluster)
        self._commit = commit
        self._encoded: EncodedCommit = encode_commit(commit)
        self._options = options
        # A commit that only releases things may run even when Redis is out of memory.
        self.allow_oom = commit.frees
        self.maybe_written = False
        """Whether an earlier attempt may have been applied, although the caller has not been told so."""
        self.durability_problem: str | None = None
        """Set if the commit was written, but the replicas or disks did not confirm it in time."""

    def send(self, connection: Connection) -> Any:
        # A resend must be able to find its first copy in the log, even if that copy filled the memory.
        script = _COMMIT_WHEN_FULL if self.allow_oom or self.maybe_written else _COMMIT
        try:
            raw = script.run(connection, self._keys, self._parameters(), *self._encoded)
        except CONNECTION_ERRORS as error:
            # redis-py also raises these for some refusals, such as LOADING. Those have a code, and wrote nothing.
            if not getattr(error, "status_code", None):
                self.maybe_written = True
            raise
        if raw[0] == b"committed" and (self._options.wait_replicas or self._options.wait_fsync):
            self.maybe_written = True
            self.durability_problem = _wait_until_durable(connection, self._options)
        return raw

    def _parameters(self) -> bytes:
        """The first argument of commit.lua, in the order in which the script unpacks it."""
        commit, options = self._commit, self._options
        position = (commit.base.revision, mark_of(commit.base).decode(), commit.identity + "\n")
        conditions = (
            commit.exclusive,
            commit.not_before,
            commit.not_after,
            commit.priority_ticket,
            commit.priority_ms * 1000,
        )
        log_limits = (options.log_seconds * 1e6, options.log_bytes)
        tolerance = (commit.tolerates_urgent, commit.ignores_renewals)
        return msgpack.encode((*position, *conditions, *log_limits, self.maybe_written, *tolerance))


def _wait_until_durable(connection: Connection, options: StoreOptions) -> str | None:
    """Wait for the replicas and disks that the options ask for. Returns what was not confirmed in time, or None.

    Call it on the connection that wrote, because Redis waits only for that connection's own writes.
    """
    wanted, seconds = options.wait_replicas, options.wait_timeout
    milliseconds = math.ceil(seconds * 1000)
    connection.asking = False
    if options.wait_fsync:
        synced, replicas = connection.call("WAITAOF", 1, wanted, milliseconds, extra_seconds=seconds)
        if not synced:
            return f"the primary did not sync it to disk within {seconds:g} s"
    else:
        replicas = connection.call("WAIT", wanted, milliseconds, extra_seconds=seconds)
    return f"{replicas} of {wanted} replicas confirmed it within {seconds:g} s" if replicas < wanted else None


class RedisStore(Store):
    def __init__(self, url: RedisUrl, options: StoreOptions) -> None:
        self._options = options
        self._client = RedisClient(url, options)
        self._listed_when_full_at = -math.inf

    def load(self, cluster: str) -> StoreSnapshot:
        image = self.load_converted(cluster, lambda _, values: values)
        records = {key: (image.versions[key], value) for key, value in image.values.items()}
        return StoreSnapshot(image.position, image.now, records)

    def load_converted(self, cluster: str, convert: Convert[T]) -> ConvertedSnapshot[T]:
        for _ in range(_LOAD_ATTEMPTS):
            try:
                return self._load(cluster, convert)
            except HistoryLost:
                continue
        raise StoreUnavailable(
            f"the log of cluster {cluster!r} is trimmed or replaced during every load; keep more log"
        )

    def read(self, cluster: str, keys: Sequence[str]) -> StoreSnapshot:
        names = _keys(cluster)
        raw = self._client.run(names.head, lambda connection: _RECORDS.run(connection, names, *keys))
        reply = _parse_reply(cluster, raw)
        found = ((key, value) for key, value in zip(keys, reply.log, strict=True) if value)
        records = {key: (int.from_bytes(value[:_VERSION_BYTES]), value[_VERSION_BYTES:]) for key, value in found}
        return StoreSnapshot(reply.position, reply.now, records)

    def changes(self, cluster: str, after: Position, max_bytes: int | None = None) -> Changes:
        if max_bytes is None:
            return self._read_to_head(cluster, after, self._read(cluster, after))
        page = self._read(cluster, after, max_bytes)
        if page.status in (b"stopped", b"more"):
            raise log_too_long(cluster, after)
        return self._read_to_head(cluster, after, page)

    def commit(self, cluster: str, commit: Commit) -> Committed | Conflict:
        sender = _CommitSender(cluster, commit, self._options)
        try:
            reply = _parse_reply(cluster, self._send_commit(cluster, commit, sender))
        except (StoreUnavailable, StoreFull) as error:
            if sender.maybe_written:
                raise OutcomeUnknown(f"the commit was sent and may stand, but {error}") from None
            raise
        if sender.durability_problem:
            raise OutcomeUnknown(f"the commit was written but may not last: {sender.durability_problem}")
        if reply.status == b"committed":
            return Committed(reply.position, Changes(reply.entries(commit.base), reply.now))
        # These two refusals of a resend do not prove that the first copy failed. It may have been trimmed from the log,
        # or it may still be in transit and arrive after `not_before`.
        if sender.maybe_written and reply.status in (b"trimmed", b"early"):
            raise OutcomeUnknown("the reply to a commit was lost, and sending it again did not settle it")
        if reply.status == b"turn":
            return Conflict(ConflictReason.PRIORITY, Changes((), reply.now))
        missed = self._read_to_head(cluster, commit.base, reply)
        changed = None if reply.changed_keys is None else frozenset(map(bytes.decode, reply.changed_keys))
        return Conflict(_CONFLICT_REASONS[reply.status], missed, changed)

    def take_priority(self, cluster: str, ticket: str, ms: int) -> bool:
        keys = _keys(cluster)
        raw = self._client.run(keys.head, lambda connection: _PRIORITY.run(connection, keys, ticket, ms * 1000))
        return _parse_reply(cluster, raw).status != b"turn"

    def await_durable(self, cluster: str, position: Position) -> None:
        if not (self._options.wait_replicas or self._options.wait_fsync) or not position.revision:
            return
        keys = _keys(cluster)

        def touch_and_wait(connection: Connection) -> str | None:
            reply = _parse_reply(cluster, _TOUCH.run(connection, keys, position.revision, mark_of(position)))
            return (
                "the log no longer has it"
                if reply.status in _HISTORY_LOST_STATUSES
                else _wait_until_durable(connection, self._options)
            )

        if durability_problem := self._client.run(keys.head, touch_and_wait):
            raise OutcomeUnknown(
                f"the answer rests on revision {position.revision}, which may not last: {durability_problem}"
            )

    def clusters(self) -> list[str]:
        self.ping()
        keys = {key.decode() for found in self._client.run_on_all_primaries(_scan_keys) for key in found}
        return sorted({unquote(key.removeprefix(_PREFIX).partition("}")[0]) for key in keys})

    def ping(self) -> None:
        key = b"moorage:ping"
        self._client.run(key, lambda connection: _PING.run(connection, (key,)))

    def warnings(self) -> list[str]:
        found = self._client.run_on_all_primaries(lambda connection: config_warnings(connection, self._options))
        return list(dict.fromkeys(warning for warnings in found for warning in warnings))

    def close(self) -> None:
        self._client.close()

    def _send_commit(self, cluster: str, commit: Commit, sender: _CommitSender) -> Any:
        """Send the commit and return the script's raw reply. If Redis is out of memory, try once to get past that."""
        keys = _keys(cluster)
        try:
            return self._client.run(keys.head, sender.send)
        except StoreFull:
            # Redis refused to run the script at all. But the caller may be resending a commit that was already written.
            missed = self.changes(cluster, commit.base).entries
            if any(entry.position.identity == commit.identity for entry in missed):
                sender.allow_oom = True
            else:
                self._trim_logs(cluster, commit.base)
        return self._client.run(keys.head, sender.send)

    def _trim_logs(self, cluster: str, base: Position) -> None:
        """Normally only a commit trims a log, and any cluster's log may be what has filled the memory."""
        needed_after = {cluster: base.revision}
        # Finding the other clusters scans all of Redis's keys.
        if time.monotonic() - self._listed_when_full_at > _SECONDS_BETWEEN_LISTINGS:
            self._listed_when_full_at = time.monotonic()
            # A shard that is down must not stop the trimming on this one.
            with suppress(StoreUnavailable):
                needed_after = dict.fromkeys(self.clusters(), -1) | needed_after
        for name, revision in needed_after.items():
            self._trim_log(_keys(name), revision)

    def _trim_log(self, keys: _RedisKeys, needed_after: int) -> None:
        limits = (_ENTRIES_KEPT_WHEN_FULL, _BYTES_KEPT_WHEN_FULL, needed_after)
        self._client.run(keys.head, lambda connection: _TRIM.run(connection, keys, *limits))

    def _read(self, cluster: str, after: Position | None = None, *max_bytes: int) -> _ScriptReply:
        """The head and, if `after` is given, the first page of the log after that position."""
        keys = _keys(cluster)
        arguments: tuple[int | bytes, ...] = (after.revision, mark_of(after), *max_bytes) if after else ()
        return _parse_reply(
            cluster, self._client.run(keys.head, lambda connection: _READ.run(connection, keys, *arguments))
        )

    def _read_to_head(self, cluster: str, after: Position, first: _ScriptReply) -> Changes:
        """All commits from `after` up to the head in the `first` reply, reading further pages of the log as needed.

        It stops at that head, because otherwise busy writers could keep it reading for ever.
        """
        entries: list[LogEntry] = []
        reply, position = first, after
        while reply.status not in _HISTORY_LOST_STATUSES:
            entries += reply.entries(position)
            wanted = first.revision - after.revision
            if len(entries) >= wanted:
                del entries[wanted:]
                if reply is first or entries[-1].position == first.position:
                    return Changes(entries, first.now)
                break
            # The log ended before the head in `first`, so it was rolled back between the pages.
            if reply.status == b"current":
                break
            position = entries[-1].position
            reply = self._read(cluster, position)
        raise history_lost(cluster, after)

    def _load(self, cluster: str, convert: Convert[T]) -> ConvertedSnapshot[T]:
        """Scan the records in pages, then replay the commits that were made during the scan.

        The pages alone are not a consistent snapshot. The replay makes them one, because log entries hold whole values.
        """
        start = self._read(cluster).position
        versions: dict[str, int] = {}
        values: dict[str, T] = {}
        page_positions = set()
        for fields, end in self._pages(cluster):
            page_positions.add(end.position)
            keys, stored = list(map(bytes.decode, fields[::2])), fields[1::2]
            if _PLACEHOLDER_FIELD in keys:
                at = keys.index(_PLACEHOLDER_FIELD)
                del keys[at], stored[at]
            # Each value starts with the revision that wrote it.
            versions.update(zip(keys, [int.from_bytes(each[:_VERSION_BYTES]) for each in stored], strict=True))
            values.update(zip(keys, convert(keys, [each[_VERSION_BYTES:] for each in stored]), strict=True))

        page_positions.discard(start)
        for entry in self.changes(cluster, start).entries if page_positions else ():
            if entry.position.revision <= end.revision:
                page_positions.discard(entry.position)
                _replay(entry, convert, versions, values)
        # A position that is not in the log means that a page came from commits which were then rolled back. A wrong
        # count means that records were missed, as when a failover took the HSCAN cursor to another server.
        if page_positions or end.revision < start.revision or len(values) != end.record_count:
            raise history_lost(cluster, start)
        return ConvertedSnapshot(end.position, end.now, versions, values)

    def _pages(self, cluster: str) -> Iterator[tuple[list[bytes], _ScriptReply]]:
        """Each page of the records' keys and values. Redis prepares the next one while the caller works on this one."""
        cursor, fields, head = self._read_page(cluster, b"0")
        with ThreadPoolExecutor(1, "load") as ahead:
            while cursor != b"0":
                next_page = ahead.submit(self._read_page, cluster, cursor)
                yield fields, head
                cursor, fields, head = next_page.result()
        yield fields, head

    def _read_page(self, cluster: str, cursor: bytes) -> tuple[bytes, list[bytes], _ScriptReply]:
        """The next cursor, one page of the records' keys and values, and the same server's head just after the page."""
        keys = _keys(cluster)

        def fetch(connection: Connection) -> Any:
            return connection.call("HSCAN", keys.records, cursor, "COUNT", _PAGE_RECORDS), _READ.run(connection, keys)

        (next_cursor, fields), head = self._client.run(keys.head, fetch)
        return next_cursor, fields, _parse_reply(cluster, head)


def _replay(entry: LogEntry, convert: Convert[T], versions: dict[str, int], values: dict[str, T]) -> None:
    written = {key: value for key, value in entry.writes.items() if value is not None}
    for key in entry.writes.keys() - written.keys():
        versions.pop(key, None)
        values.pop(key, None)
    versions.update(dict.fromkeys(written, entry.position.revision))
    values.update(zip(written, convert(list(written), list(written.values())), strict=True))


def _scan_keys(connection: Connection) -> list[bytes]:
    """The keys of all clusters on one server."""
    keys: list[bytes] = []
    cursor = None
    while cursor != b"0":
        cursor, page = connection.call("SCAN", cursor or b"0", "MATCH", _PREFIX + "*", "COUNT", 1000)
        keys += page
    return keys
