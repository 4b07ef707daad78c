"""Connections to individual Redis servers, a pool of idle ones, and Lua scripts to run on them."""

import hashlib
import time
from collections import deque
from importlib.resources import files
from typing import Any

import hiredis
import redis
from redis.exceptions import NoScriptError, ReadOnlyError, RedisError

from moorage_store.encoding import FORMAT
from moorage_store.options import StoreOptions
from moorage_store.urls import Address, Login

Argument = bytes | str | int

_MAX_IDLE_CONNECTIONS = 64
_TRUSTED_IDLE_SECONDS = 0.005
"""A connection that was used this recently is assumed to be open, which saves a system call."""
_CHUNK_BYTES = 2**20
# The assumed worst speed at which Redis handles a large request, from which its extra timeout is calculated.
_SLOWEST_BYTES_PER_SECOND = 8 * 2**20


class Connection:
    """A bare redis-py connection. redis-py's client, pool and retries would cost as much time as a small commit."""

    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self.idle_since = 0.0
        self.asking = False
        """Whether to send ASKING before each command, as Redis Cluster requires for a slot that is migrating here."""

    def call(self, *command: Argument, extra_seconds: float = 0.0) -> Any:
        """Send a command and return its reply. `extra_seconds` is added to the timeout for the reply."""
        if self.asking:
            self._connection.send_command("ASKING")
            self._connection.read_response()
        request = hiredis.pack_command(command)  # type: ignore[arg-type]  # The stub allows only one argument.
        chunks = [request]
        if len(request) > _CHUNK_BYTES:
            # The timeout applies to each chunk as a whole, so keep them small. A large request also runs for longer.
            chunks = [memoryview(request)[at : at + _CHUNK_BYTES] for at in range(0, len(request), _CHUNK_BYTES)]
            extra_seconds += len(request) / _SLOWEST_BYTES_PER_SECOND
        self._connection.send_packed_command(chunks, check_health=False)
        if extra_seconds:
            return self._connection.read_response(timeout=self._timeout + extra_seconds)
        return self._connection.read_response()

    def is_stale(self) -> bool:
        """Whether the server closed the connection while it was idle.

        This is checked before use, because a failure after sending a commit leaves its outcome unknown.
        """
        try:
            # No reply is expected on an idle connection, so one that is readable has been closed.
            return time.monotonic() - self.idle_since > _TRUSTED_IDLE_SECONDS and bool(self._connection.can_read())
        except RedisError:
            return True

    def close(self) -> None:
        self._connection.disconnect()


class Script:
    """A Lua script, which is run by its hash if the server has it. With `allow_oom` it also runs when memory is full.

    No script has the no-writes flag, even if it only reads. So a replica, or a primary with too few replicas, refuses
    to run it, and cannot return stale data.
    """

    def __init__(self, source: str, *, allow_oom: bool) -> None:
        shebang = "#!lua flags=allow-oom" if allow_oom else "#!lua"
        self._source = f"{shebang}\n{source}".encode()
        self._digest = hashlib.sha1(self._source, usedforsecurity=False).hexdigest().encode()

    def run(self, connection: Connection, keys: tuple[bytes, ...], *arguments: Argument) -> Any:
        try:
            return connection.call(b"EVALSHA", self._digest, len(keys), *keys, *arguments)
        except NoScriptError:
            return connection.call(b"EVAL", self._source, len(keys), *keys, *arguments)


def lua_source(name: str) -> str:
    """The source of lua/<name>.lua, after the format version and common.lua."""
    folder = files("moorage_store.redis") / "lua"
    parts = [(folder / f"{part}.lua").read_text() for part in ("common", name)]
    return "\n".join([f"local FORMAT = {FORMAT}", *parts])


class ConnectionPool:
    """Idle connections by server address. It needs no lock, because each deque and dict operation is atomic."""

    def __init__(self, login: Login, database: int, tls: dict[str, str] | None, options: StoreOptions) -> None:
        self._connection_class: Any = redis.Connection if tls is None else redis.SSLConnection
        self._timeout = options.socket_timeout
        self._idle: dict[Address, deque[Connection]] = {}
        self._settings = {
            "username": login.username,
            "password": login.password,
            "db": database,
            "socket_timeout": options.socket_timeout,
            "socket_connect_timeout": options.connect_timeout,
            "socket_keepalive": True,
            "socket_read_size": 2**18,
            "protocol": 2,
            "driver_info": None,
            **(tls or {}),
        }

    def take(self, address: Address) -> Connection:
        while True:
            try:
                connection = self._idle[address].pop()
            except LookupError:
                return self._connect(address)
            if not connection.is_stale():
                return connection
            connection.close()

    def _connect(self, address: Address) -> Connection:
        connection = Connection(
            self._connection_class(host=address.host, port=address.port, **self._settings), self._timeout
        )
        fields = connection.call("HELLO", 2)
        server = dict(zip(fields[::2], fields[1::2], strict=True))
        # A writable replica would run our scripts, so refuse it. In a Redis Cluster, a replica redirects them instead.
        if server.get(b"role") == b"replica" and server[b"mode"] != b"cluster":
            connection.close()
            raise ReadOnlyError("it is a replica; use the primary's address", status_code="READONLY")
        return connection

    def give_back(self, address: Address, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        idle = self._idle.get(address) or self._idle.setdefault(address, deque())
        if len(idle) < _MAX_IDLE_CONNECTIONS:
            idle.append(connection)
        else:
            connection.close()

    def call(self, address: Address, *command: Argument) -> Any:
        connection = self.take(address)
        try:
            reply = connection.call(*command)
        except BaseException:
            connection.close()
            self.drop(address)
            raise
        self.give_back(address, connection)
        return reply

    def drop(self, address: Address) -> None:
        """Close all idle connections to a server. When one has broken, the others usually have too."""
        idle = self._idle.pop(address, deque())
        try:
            while True:
                idle.pop().close()
        except IndexError:
            return

    def close(self) -> None:
        for address in list(self._idle):
            self.drop(address)
