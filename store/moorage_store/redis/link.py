"""Runs work on the right Redis server, through redirections and brief outages, and words the failures."""

import time
from collections.abc import Callable
from typing import TypeVar

from redis import exceptions

from moorage_store.contract import StoreFull, Unavailable
from moorage_store.options import StoreOptions
from moorage_store.redis.routes import ClusterRoutes, Routes, SentinelRoutes
from moorage_store.redis.wire import Connection, Pool
from moorage_store.urls import Address, Login, RedisUrl

T = TypeVar("T")

BROKEN = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.InvalidResponse)

_NOT_PRIMARY = {"READONLY", "MASTERDOWN", "NOREPLICAS", "CLUSTERDOWN", "UNBLOCKED"}
_NOT_NOW = {"BUSY", "LOADING", "TRYAGAIN"}
_MAX_REDIRECTIONS = 16


class Link:
    def __init__(self, url: RedisUrl, options: StoreOptions) -> None:
        login = Login(url.login.username, options.password or url.login.password)
        sentinel_login = Login(url.sentinel_login.username, options.sentinel_password or url.sentinel_login.password)
        self._url = url
        self._retry_seconds = options.retry_seconds
        self._secrets = [secret for secret in (login.password, sentinel_login.password) if secret]
        self._pool = Pool(login, url.database, url.tls, options)
        self._outage_start: float | None = None
        self._closed = False
        self._routes = Routes(url.addresses)
        if url.topology == "sentinel":
            self._routes = SentinelRoutes(url.addresses, url.service, Pool(sentinel_login, 0, url.tls, options))
        elif url.topology == "cluster":
            self._routes = ClusterRoutes(url.addresses, self._pool)

    def run(self, key: bytes, work: Callable[[Connection], T]) -> T:
        """Runs `work` on the key's primary, perhaps several times. Raises Unavailable or StoreFull."""
        return self._persist(lambda: self._follow(key, work))

    def run_everywhere(self, work: Callable[[Connection], T]) -> list[T]:
        return self._persist(lambda: [self._use(address, work) for address in self._routes.primaries()])

    def describe(self, error: Exception) -> str:
        # Redis quotes the arguments of a command that it does not know, and AUTH's is a password.
        text = str(error).partition(", with args")[0]
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def close(self) -> None:
        self._closed = True
        self._routes.close()
        self._pool.close()

    def _persist(self, attempt: Callable[[], T]) -> T:
        """Failures are raised outside the handler, so that no traceback shows redis-py's unfiltered text."""
        failures, problem = 0, "the store is closed"
        while not self._closed:
            try:
                result = attempt()
            except exceptions.OutOfMemoryError:
                raise StoreFull("Redis is out of memory; release or delete something, or raise maxmemory") from None
            except exceptions.RedisError as error:
                problem = self.describe(error)
                failures += 1
                if not _may_pass(error) or not self._pause(failures):
                    break
            else:
                self._outage_start = None
                return result
        raise Unavailable(f"Redis at {self._url.shown} is unavailable: {problem}")

    def _pause(self, failures: int) -> bool:
        """Whether to try again. Callers share the outage's clock, so that they do not each wait it out."""
        now = time.monotonic()
        start = self._outage_start = self._outage_start or now
        # Always enough tries to get past a stale connection and every dead seed.
        if failures <= len(self._url.addresses):
            return True
        if now - start >= self._retry_seconds:
            return False
        time.sleep(min(0.005 * failures, 0.1))
        return True

    def _follow(self, key: bytes, work: Callable[[Connection], T]) -> T:
        address, asking = self._routes.primary(key), False
        for _ in range(_MAX_REDIRECTIONS):
            try:
                return self._use(address, work, asking)
            except exceptions.AskError as redirection:
                asking = not isinstance(redirection, exceptions.MovedError)
                address = Address(redirection.host or address.host, redirection.port)
                if self._url.topology != "cluster":
                    raise exceptions.ResponseError("it is part of a Redis Cluster; use redis+cluster://") from None
                if not asking:
                    self._routes.moved(key, address)
        raise exceptions.ConnectionError("the nodes disagree about which of them owns a slot")

    def _use(self, address: Address, work: Callable[[Connection], T], asking: bool = False) -> T:
        connection = None
        try:
            connection = self._pool.take(address)
            connection.asking = asking
            result = work(connection)
        except BaseException as error:
            if connection:
                connection.close()
            # Connections to a former primary go too: its host name may lead to the new one by now.
            if isinstance(error, BROKEN) or _code(error) in _NOT_PRIMARY:
                self._pool.drop(address)
                self._routes.failed(address)
            raise
        connection.asking = False
        self._pool.give_back(address, connection)
        return result


def _may_pass(error: exceptions.RedisError) -> bool:
    if isinstance(error, exceptions.AuthenticationError):
        return False
    return isinstance(error, BROKEN) or _code(error) in _NOT_PRIMARY | _NOT_NOW


def _code(error: BaseException) -> str:
    return getattr(error, "status_code", None) or ""
