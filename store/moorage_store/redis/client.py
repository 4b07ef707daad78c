"""Runs commands on the right Redis primary, following redirections and retrying through brief outages.

It stands in for redis-py's own clients, because the store must know whether a failed commit had already been sent.
Errors come out as the store's own, with passwords removed.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from redis import exceptions

from moorage_store.contract import StoreFull, StoreUnavailable
from moorage_store.options import StoreOptions
from moorage_store.redis.connections import Connection, ConnectionPool
from moorage_store.redis.routes import ClusterRouter, Router, SentinelRouter
from moorage_store.urls import Address, Login, RedisUrl

T = TypeVar("T")

CONNECTION_ERRORS = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.InvalidResponse)

# Redis error codes. After the first set, the primary is looked up again. After the second, the same server is retried.
_NOT_PRIMARY_CODES = {"READONLY", "MASTERDOWN", "NOREPLICAS", "CLUSTERDOWN", "UNBLOCKED"}
_TEMPORARY_CODES = {"BUSY", "LOADING", "TRYAGAIN"}
_MAX_REDIRECTIONS = 16
_FULL = (
    "Redis is out of memory; raise maxmemory, release or delete something, "
    "or wait for ended reservations that had a request id to be forgotten, which takes up to an hour"
)


class RedisClient:
    def __init__(self, url: RedisUrl, options: StoreOptions) -> None:
        login = Login(url.login.username, options.password or url.login.password)
        sentinel_login = Login(url.sentinel_login.username, options.sentinel_password or url.sentinel_login.password)
        self._url = url
        self._retry_seconds = options.retry_seconds
        self._passwords = [password for password in (login.password, sentinel_login.password) if password]
        self._pool = ConnectionPool(login, url.database, url.tls, options)
        self._outage_start: float | None = None
        self._closed = False
        self._router = Router(url.addresses)
        if url.mode == "sentinel":
            self._router = SentinelRouter(
                url.addresses, url.service, ConnectionPool(sentinel_login, 0, url.tls, options)
            )
        elif url.mode == "cluster":
            self._router = ClusterRouter(url.addresses, self._pool)

    def run(self, key: bytes, work: Callable[[Connection], T]) -> T:
        """Call `work` with a connection to the key's primary, again after a temporary failure.

        Raises StoreUnavailable or StoreFull.
        """
        return self._with_retries(lambda: self._follow_redirections(key, work))

    def run_on_all_primaries(self, work: Callable[[Connection], T]) -> list[T]:
        return self._with_retries(lambda: [self._run_on(address, work) for address in self._router.primaries()])

    def _without_passwords(self, error: Exception) -> str:
        """The error's text, made safe to log.

        Redis echoes the arguments of an unknown command, which for AUTH is the password. It may shorten them, so that
        they are not recognised, and therefore they are cut off at Redis's own phrase. test_redis_faults.py fails if
        that phrase changes.
        """
        text = str(error).partition(", with args")[0]
        for password in self._passwords:
            text = text.replace(password, "***")
        return text

    def close(self) -> None:
        self._closed = True
        self._router.close()
        self._pool.close()

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` after temporary failures, until it succeeds or the time for retries is over.

        The final error is raised outside the `except` block, so that no traceback shows redis-py's own text.
        """
        failures, problem = 0, "the store is closed"
        while not self._closed:
            try:
                result = attempt()
            except exceptions.OutOfMemoryError:
                raise StoreFull(_FULL) from None
            except exceptions.RedisError as error:
                problem = self._without_passwords(error)
                failures += 1
                if not _is_temporary(error) or not self._wait_for_retry(failures):
                    break
            else:
                self._outage_start = None
                return result
        raise StoreUnavailable(f"Redis at {self._url.redacted} is unavailable: {problem}")

    def _wait_for_retry(self, failures: int) -> bool:
        """Pause if necessary, and return whether to try again.

        The time limit runs from the start of the outage and is shared by all calls, so that they do not each wait that
        long.
        """
        now = time.monotonic()
        start = self._outage_start or now
        self._outage_start = start
        # Always allow enough attempts to get past a stale connection and to try every address in the URL.
        if failures <= len(self._url.addresses):
            return True
        if now - start >= self._retry_seconds:
            return False
        time.sleep(min(0.005 * failures, 0.1))
        return True

    def _follow_redirections(self, key: bytes, work: Callable[[Connection], T]) -> T:
        address, asking = self._router.primary(key), False
        for _ in range(_MAX_REDIRECTIONS):
            try:
                return self._run_on(address, work, asking)
            except exceptions.AskError as redirection:
                # MovedError is a subclass of AskError. MOVED is permanent, and ASK applies to this call only.
                asking = not isinstance(redirection, exceptions.MovedError)
                address = Address(redirection.host or address.host, redirection.port)
                if self._url.mode != "cluster":
                    raise exceptions.ResponseError("it is part of a Redis Cluster; use redis+cluster://") from None
                if not asking:
                    self._router.moved(key, address)
        raise exceptions.ConnectionError("the nodes disagree about which of them owns a slot")

    def _run_on(self, address: Address, work: Callable[[Connection], T], asking: bool = False) -> T:
        connection = None
        try:
            connection = self._pool.take(address)
            connection.asking = asking
            result = work(connection)
        except BaseException as error:
            if connection:
                connection.close()
            # Also reconnect if the server is not the primary, because its host name may resolve to the new one by now.
            if isinstance(error, CONNECTION_ERRORS) or _error_code(error) in _NOT_PRIMARY_CODES:
                self._pool.drop(address)
                self._router.failed(address)
            raise
        connection.asking = False
        self._pool.give_back(address, connection)
        return result


def _is_temporary(error: exceptions.RedisError) -> bool:
    if isinstance(error, exceptions.AuthenticationError):
        return False
    return isinstance(error, CONNECTION_ERRORS) or _error_code(error) in _NOT_PRIMARY_CODES | _TEMPORARY_CODES


def _error_code(error: BaseException) -> str:
    """The code at the start of a Redis error reply, such as "LOADING". Empty for any other error."""
    return getattr(error, "status_code", None) or ""
