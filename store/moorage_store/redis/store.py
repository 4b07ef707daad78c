"""The Redis back end. A cluster is three keys in one slot: its head, a hash of records and a stream as its log."""

import math
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from moorage_store.contract import (
    Changes,
    Commit,
    Committed,
    Conflict,
    Damaged,
    Entry,
    HistoryLost,
    Image,
    Obstacle,
    OutcomeUnknown,
    Position,
    Store,
    StoreFull,
    Unavailable,
)
from moorage_store.encoding import Packed, entry_at, for_lua, history_lost, mark_of, pack, position_at, unknown_format
from moorage_store.options import StoreOptions
from moorage_store.redis.link import BROKEN, Link
from moorage_store.redis.setup import setup_warnings
from moorage_store.redis.wire import Connection, Script, lua
from moorage_store.urls import RedisUrl

_READ = Script(lua("read"), when_full=True)
_COMMIT = Script(lua("commit"), when_full=False)
_COMMIT_WHEN_FULL = Script(lua("commit"), when_full=True)
_TOUCH = Script(lua("touch"), when_full=True)
_PING = Script("return 1", when_full=True)

_OBSTACLES = {b"guard": Obstacle.GUARD, b"early": Obstacle.CLOCK, b"late": Obstacle.CLOCK, b"turn": Obstacle.TURN}
_LOST = (b"diverged", b"trimmed")
_PREFIX = "moorage:{="
_PLACEHOLDER = "\n"
_VERSION_BYTES = 8
_PAGE_RECORDS = 2000
_LOAD_ATTEMPTS = 5
_ENTRIES_KEPT_WHEN_FULL = 64


class _Keys(NamedTuple):
    head: bytes
    records: bytes
    log: bytes


@lru_cache(maxsize=1024)
def _keys(cluster: str) -> _Keys:
    """Quoting keeps braces out of the hash tag, and "=" keeps it from being empty."""
    return _Keys(*(f"{_PREFIX}{quote(cluster, safe='')}}}:{part}".encode() for part in _Keys._fields))


class _Reply(NamedTuple):
    status: bytes
    now: int
    revision: int
    mark: bytes
    records: int
    log: list[bytes]

    @property
    def position(self) -> Position:
        return position_at(self.revision, self.mark)

    def entries(self, after: Position) -> list[Entry]:
        log, first = self.log, after.revision + 1
        return [entry_at(first + at // 2, log[at], log[at + 1]) for at in range(0, len(log), 2)]


def _reply(cluster: str, raw: list[Any]) -> _Reply:
    if raw[0] == b"format":
        raise unknown_format(f"cluster {cluster!r}", raw[1])
    if raw[0] == b"damaged":
        raise Damaged(
            f"Redis has lost part of cluster {cluster!r}, perhaps by eviction; set maxmemory-policy to noeviction, "
            f"then restore a backup, or delete {' '.join(map(bytes.decode, _keys(cluster)))} and apply it again"
        )
    return _Reply(*raw)


class _Delivery:
    """One commit on its way to Redis, sent again whenever its reply is lost."""

    def __init__(self, cluster: str, commit: Commit, options: StoreOptions) -> None:
        self._keys = _keys(cluster)
        self._commit = commit
        self._packed: Packed = pack(commit)
        self._options = options
        self.when_full = commit.frees
        self.in_doubt = False
        self.shortfall: str | None = None

    def send(self, connection: Connection) -> Any:
        # A resend must get to look for its first copy, even if that one filled the memory.
        script = _COMMIT_WHEN_FULL if self.when_full or self.in_doubt else _COMMIT
        try:
            raw = script.run(connection, self._keys, self._terms(), *self._packed)
        except BROKEN as error:
            # redis-py counts some refusals, such as LOADING, as connection errors. Those carry Redis's code.
            self.in_doubt |= not getattr(error, "status_code", None)
            raise
        if raw[0] == b"committed" and (self._options.wait_replicas or self._options.wait_fsync):
            self.in_doubt = True
            self.shortfall = _wait(connection, self._options)
        return raw

    def _terms(self) -> bytes:
        commit, options = self._commit, self._options
        position = (commit.base.revision, mark_of(commit.base), commit.identity + "\n")
        conditions = (commit.exclusive, commit.not_before, commit.not_after, commit.turn, commit.turn_ms * 1000)
        return for_lua((*position, *conditions, options.log_seconds * 1e6, options.log_bytes, self.in_doubt))


def _wait(connection: Connection, options: StoreOptions) -> str | None:
    """What fell short, if anything. On the connection that wrote, since Redis waits for no other's writes."""
    wanted, seconds = options.wait_replicas, options.wait_timeout
    milliseconds = math.ceil(seconds * 1000)
    connection.asking = False
    if options.wait_fsync:
        synced, replicas = connection.call("WAITAOF", 1, wanted, milliseconds, patience=seconds)
        if not synced:
            return f"the primary did not sync it to disk within {seconds:g} s"
    else:
        replicas = connection.call("WAIT", wanted, milliseconds, patience=seconds)
    return f"{replicas} of {wanted} replicas confirmed it within {seconds:g} s" if replicas < wanted else None


class RedisStore(Store):
    def __init__(self, url: RedisUrl, options: StoreOptions) -> None:
        self._options = options
        self._link = Link(url, options)

    def load(self, cluster: str) -> Image:
        for _ in range(_LOAD_ATTEMPTS):
            try:
                return self._load(cluster)
            except HistoryLost:
                continue
        raise Unavailable(f"the log of cluster {cluster!r} is trimmed or replaced during every load; keep more log")

    def changes(self, cluster: str, after: Position) -> Changes:
        return self._catch_up(cluster, after, self._read(cluster, after))

    def commit(self, cluster: str, commit: Commit) -> Committed | Conflict:
        delivery = _Delivery(cluster, commit, self._options)
        try:
            reply = _reply(cluster, self._deliver(cluster, commit, delivery))
        except (Unavailable, StoreFull) as error:
            if delivery.in_doubt:
                raise OutcomeUnknown(f"the commit was sent and may stand, but {error}") from None
            raise
        if delivery.shortfall:
            raise OutcomeUnknown(f"the commit was written but may not last: {delivery.shortfall}")
        if reply.status == b"committed":
            return Committed(reply.position, Changes(reply.entries(commit.base), reply.now))
        # A trimmed log hides the first copy, and one that is still on the way may arrive when it is no longer early.
        if delivery.in_doubt and reply.status in (b"trimmed", b"early"):
            raise OutcomeUnknown("the reply to a commit was lost, and sending it again did not settle it")
        missed = self._catch_up(cluster, commit.base, reply)
        return Conflict(_OBSTACLES[reply.status], missed)

    def await_durable(self, cluster: str, position: Position) -> None:
        if not (self._options.wait_replicas or self._options.wait_fsync) or not position.revision:
            return
        keys = _keys(cluster)

        def touch_and_wait(connection: Connection) -> str | None:
            reply = _reply(cluster, _TOUCH.run(connection, keys, position.revision, mark_of(position)))
            return "the log no longer has it" if reply.status in _LOST else _wait(connection, self._options)

        if shortfall := self._link.run(keys.head, touch_and_wait):
            raise OutcomeUnknown(f"the answer rests on revision {position.revision}, which may not last: {shortfall}")

    def clusters(self) -> list[str]:
        self.ping()
        keys = {key.decode() for found in self._link.run_everywhere(_scan) for key in found}
        return sorted({unquote(key.removeprefix(_PREFIX).partition("}")[0]) for key in keys})

    def ping(self) -> None:
        key = b"moorage:ping"
        self._link.run(key, lambda connection: _PING.run(connection, (key,)))

    def warnings(self) -> list[str]:
        found = self._link.run_everywhere(lambda connection: setup_warnings(connection, self._options))
        return list(dict.fromkeys(warning for warnings in found for warning in warnings))

    def close(self) -> None:
        self._link.close()

    def _deliver(self, cluster: str, commit: Commit, delivery: _Delivery) -> Any:
        keys = _keys(cluster)
        try:
            return self._link.run(keys.head, delivery.send)
        except StoreFull:
            # Redis refused the script unread. The caller may be sending again a commit that already stands.
            missed = self.changes(cluster, commit.base).entries
            if any(entry.position.identity == commit.identity for entry in missed):
                delivery.when_full = True
            else:
                # Only commits trim the log, so a log that fills the memory would otherwise stay for ever.
                kept = max(_ENTRIES_KEPT_WHEN_FULL, len(missed))
                if not self._link.run(keys.log, lambda connection: connection.call("XTRIM", keys.log, "MAXLEN", kept)):
                    raise
        return self._link.run(keys.head, delivery.send)

    def _read(self, cluster: str, after: Position | None = None) -> _Reply:
        keys = _keys(cluster)
        arguments = (after.revision, mark_of(after)) if after else ()
        return _reply(cluster, self._link.run(keys.head, lambda connection: _READ.run(connection, keys, *arguments)))

    def _catch_up(self, cluster: str, after: Position, first: _Reply) -> Changes:
        """Pages up to the head that the first reply saw, so that busy writers cannot keep a reader going."""
        entries: list[Entry] = []
        reply, position = first, after
        while reply.status not in _LOST:
            entries += reply.entries(position)
            wanted = first.revision - after.revision
            if len(entries) >= wanted:
                del entries[wanted:]
                if reply is first or entries[-1].position == first.position:
                    return Changes(entries, first.now)
                break
            if reply.status == b"current":
                break
            position = entries[-1].position
            reply = self._read(cluster, position)
        raise history_lost(cluster, after)

    def _load(self, cluster: str) -> Image:
        """Pages are not a snapshot. Replaying the log over them makes one, because entries hold whole values."""
        start = self._read(cluster).position
        records: dict[str, tuple[int, bytes]] = {}
        seen = set()
        cursor = None
        while cursor != b"0":
            cursor, fields, end = self._page(cluster, cursor or b"0")
            seen.add(end.position)
            values = [(int.from_bytes(value[:_VERSION_BYTES]), value[_VERSION_BYTES:]) for value in fields[1::2]]
            records.update(zip(map(bytes.decode, fields[::2]), values, strict=True))
        records.pop(_PLACEHOLDER, None)

        seen.discard(start)
        for entry in self.changes(cluster, start).entries if seen else ():
            if entry.position.revision <= end.revision:
                seen.discard(entry.position)
                _replay(entry, records)
        # A page may come from a history that was then rolled back, and a cursor means nothing to another server.
        if seen or end.revision < start.revision or len(records) != end.records:
            raise history_lost(cluster, start)
        return Image(end.position, end.now, records)

    def _page(self, cluster: str, cursor: bytes) -> tuple[bytes, list[bytes], _Reply]:
        """Some records, and the same server's head just after."""
        keys = _keys(cluster)

        def fetch(connection: Connection) -> Any:
            return connection.call("HSCAN", keys.records, cursor, "COUNT", _PAGE_RECORDS), _READ.run(connection, keys)

        (following, fields), head = self._link.run(keys.head, fetch)
        return following, fields, _reply(cluster, head)


def _replay(entry: Entry, records: dict[str, tuple[int, bytes]]) -> None:
    for key, value in entry.writes.items():
        if value is None:
            records.pop(key, None)
        else:
            records[key] = (entry.position.revision, value)


def _scan(connection: Connection) -> list[bytes]:
    keys: list[bytes] = []
    cursor = None
    while cursor != b"0":
        cursor, page = connection.call("SCAN", cursor or b"0", "MATCH", _PREFIX + "*", "COUNT", 1000)
        keys += page
    return keys
