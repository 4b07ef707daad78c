"""Finds the primary that holds a key: a fixed server, the one that Sentinel names, or a shard of a Redis Cluster."""

import threading
from contextlib import suppress

from redis.crc import key_slot
from redis.exceptions import ConnectionError, RedisError

from moorage_store.redis.wire import Pool
from moorage_store.urls import Address

_SENTINEL_POLL_SECONDS = 0.25


class Routes:
    """One fixed server."""

    def __init__(self, addresses: tuple[Address, ...]) -> None:
        self._addresses = addresses

    def primary(self, key: bytes) -> Address:
        return self._addresses[0]

    def primaries(self) -> list[Address]:
        return [self.primary(b"")]

    def failed(self, address: Address) -> None:
        """The server did not answer, or is not a primary."""

    def moved(self, key: bytes, address: Address) -> None:
        """The key's slot has a new owner."""

    def close(self) -> None:
        """Ends any background work."""


class SentinelRoutes(Routes):
    """Keeps asking in the background, because a deposed primary goes on serving until a Sentinel reaches it."""

    def __init__(self, addresses: tuple[Address, ...], service: str, sentinels: Pool) -> None:
        super().__init__(addresses)
        self._service = service
        self._sentinels = sentinels
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._watching = False
        self._primary: Address | None = None
        self._epoch = -1

    def primary(self, key: bytes) -> Address:
        return self._primary or self._discover()

    def failed(self, address: Address) -> None:
        with self._lock:
            if self._primary == address:
                self._primary, self._epoch = None, -1

    def close(self) -> None:
        self._closed.set()
        self._sentinels.close()

    def _discover(self) -> Address:
        answers, problem = [], ""
        for sentinel in self._addresses:
            try:
                answers.append(self._ask(sentinel))
            except RedisError as error:
                problem = str(error)
            # Every majority holds a Sentinel that voted in the latest failover.
            if len(answers) > len(self._addresses) // 2:
                break
        if not answers:
            raise ConnectionError(f"no Sentinel names a primary for {self._service!r}: {problem}")
        with self._lock:
            if not self._watching:
                self._watching = True
                for sentinel in self._addresses:
                    threading.Thread(target=self._watch, args=(sentinel,), name="sentinel", daemon=True).start()
        return self._adopt(*max(answers))

    def _ask(self, sentinel: Address) -> tuple[int, Address]:
        # The epoch rises at promotion, when the second command already names the new primary and the first does not.
        # In this order, an old address is never paired with a new epoch.
        fields = self._sentinels.call(sentinel, "SENTINEL", "MASTER", self._service)
        named = self._sentinels.call(sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not named:
            raise ConnectionError("the service is no longer monitored")
        return int(fields[fields.index(b"config-epoch") + 1]), Address(named[0].decode(), int(named[1]))

    def _adopt(self, epoch: int, address: Address) -> Address:
        with self._lock:
            if self._primary is None or epoch > self._epoch:
                self._primary, self._epoch = address, epoch
            return self._primary

    def _watch(self, sentinel: Address) -> None:
        while not self._closed.wait(_SENTINEL_POLL_SECONDS):
            with suppress(RedisError):
                answer = self._ask(sentinel)
                # One Sentinel's word may move us forward, but is not enough to start from.
                if self._primary:
                    self._adopt(*answer)
        self._sentinels.drop(sentinel)


class ClusterRoutes(Routes):
    """Learns each slot's owner from redirections, so it holds at most one address a slot."""

    def __init__(self, addresses: tuple[Address, ...], pool: Pool) -> None:
        super().__init__(addresses)
        self._pool = pool
        self._lock = threading.Lock()
        self._owners: dict[int, Address] = {}

    def primary(self, key: bytes) -> Address:
        return self._owners.get(key_slot(key)) or self._addresses[0]

    def primaries(self) -> list[Address]:
        asked = self._addresses[0]
        try:
            ranges = self._pool.call(asked, "CLUSTER", "SLOTS")
        except RedisError:
            self.failed(asked)
            raise
        return sorted({Address((owner[0] or b"").decode() or asked.host, owner[1]) for _, _, owner, *_ in ranges})

    def failed(self, address: Address) -> None:
        with self._lock:
            self._owners = {slot: owner for slot, owner in self._owners.items() if owner != address}
            self._addresses = tuple(sorted(self._addresses, key=address.__eq__))

    def moved(self, key: bytes, address: Address) -> None:
        with self._lock:
            self._owners[key_slot(key)] = address
