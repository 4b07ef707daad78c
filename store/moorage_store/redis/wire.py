"""Connections to single Redis servers, and the scripts that run on them."""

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

_IDLE_CONNECTIONS = 64
_TRUSTED_IDLE_SECONDS = 0.005
_SEND_BYTES = 2**20
_SLOWEST_BYTES_PER_SECOND = 8 * 2**20


class Connection:
    """A redis-py connection without the client, pool and retries on top, which cost as much as a small commit."""

    def __init__(self, wire: Any, timeout: float) -> None:
        self._wire = wire
        self._timeout = timeout
        self.idle_since = 0.0
        self.asking = False
        """Whether Redis Cluster sent us here for a slot that is still moving."""

    def call(self, *command: Argument, patience: float = 0.0) -> Any:
        """`patience` adds to the time allowed for the reply."""
        if self.asking:
            self._wire.send_command("ASKING")
            self._wire.read_response()
        request = hiredis.pack_command(command)  # type: ignore[arg-type]  # The stub allows only one argument.
        pieces = [request]
        if len(request) > _SEND_BYTES:
            # The time-out covers a whole send, and a large script takes a while to run.
            pieces = [memoryview(request)[at : at + _SEND_BYTES] for at in range(0, len(request), _SEND_BYTES)]
            patience += len(request) / _SLOWEST_BYTES_PER_SECOND
        self._wire.send_packed_command(pieces, check_health=False)
        return self._wire.read_response(timeout=self._timeout + patience) if patience else self._wire.read_response()

    def is_stale(self) -> bool:
        """Whether the server hung up meanwhile. Found out only after sending, that would put a commit in doubt."""
        try:
            return time.monotonic() - self.idle_since > _TRUSTED_IDLE_SECONDS and bool(self._wire.can_read())
        except RedisError:
            return True

    def close(self) -> None:
        self._wire.disconnect()


class Script:
    """None is flagged no-writes, so a replica, or a primary that is short of replicas, refuses even those that read."""

    def __init__(self, source: str, *, when_full: bool) -> None:
        self._source = f"#!lua{' flags=allow-oom' if when_full else ''}\n{source}".encode()
        self._digest = hashlib.sha1(self._source, usedforsecurity=False).hexdigest().encode()

    def run(self, connection: Connection, keys: tuple[bytes, ...], *arguments: Argument) -> Any:
        try:
            return connection.call(b"EVALSHA", self._digest, len(keys), *keys, *arguments)
        except NoScriptError:
            return connection.call(b"EVAL", self._source, len(keys), *keys, *arguments)


def lua(name: str) -> str:
    folder = files("moorage_store.redis") / "lua"
    parts = [(folder / f"{part}.lua").read_text() for part in ("common", name)]
    return "\n".join([f"local FORMAT = {FORMAT}", *parts])


class Pool:
    """Idle connections by address. Its single deque and dict operations need no lock."""

    def __init__(self, login: Login, database: int, tls: dict[str, str] | None, options: StoreOptions) -> None:
        self._kind: Any = redis.Connection if tls is None else redis.SSLConnection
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
        connection = Connection(self._kind(host=address.host, port=address.port, **self._settings), self._timeout)
        fields = connection.call("HELLO", 2)
        server = dict(zip(fields[::2], fields[1::2], strict=True))
        # A writable replica would run our scripts. One in a Redis Cluster redirects them.
        if server.get(b"role") == b"replica" and server[b"mode"] != b"cluster":
            connection.close()
            raise ReadOnlyError("it is a replica; use the primary's address", status_code="READONLY")
        return connection

    def give_back(self, address: Address, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        idle = self._idle.get(address) or self._idle.setdefault(address, deque())
        if len(idle) < _IDLE_CONNECTIONS:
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
        """When one connection to a server has broken, the others usually have too."""
        idle = self._idle.pop(address, deque())
        try:
            while True:
                idle.pop().close()
        except IndexError:
            return

    def close(self) -> None:
        for address in list(self._idle):
            self.drop(address)
