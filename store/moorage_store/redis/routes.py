"""Finds the Redis primary that holds a key: a fixed server, the one that Sentinel names, or a Redis Cluster shard.

`RedisClient` asks a router before each call, and tells it about failures and redirections.
"""

import threading
from contextlib import suppress

from redis.crc import key_slot
from redis.exceptions import ConnectionError, RedisError

from moorage_store.redis.connections import ConnectionPool
from moorage_store.urls import Address

_SENTINEL_POLL_SECONDS = 0.25


class Router:
    """Sends everything to one fixed server. The subclasses find the server in other ways."""

    def __init__(self, addresses: tuple[Address, ...]) -> None:
        self._addresses = addresses

    def primary(self, key: bytes) -> Address:
        return self._addresses[0]

    def primaries(self) -> list[Address]:
        return [self.primary(b"")]

    def failed(self, address: Address) -> None:
        """Note that the server did not answer, or is not a primary."""

    def moved(self, key: bytes, address: Address) -> None:
        """Note that Redis Cluster has moved the key's slot to this server."""

    def close(self) -> None:
        """Stop any background threads."""


class SentinelRouter(Router):
    """Asks the Sentinels for the primary, and believes the answer with the highest configuration epoch.

    It keeps polling them in the background, because after a failover the old primary goes on serving until a Sentinel
    reaches it.
    """

    def __init__(self, addresses: tuple[Address, ...], service: str, sentinels: ConnectionPool) -> None:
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
        """Find the primary by asking a majority of the Sentinels, or as many as answer, and start polling them."""
        answers, problem = [], ""
        for sentinel in self._addresses:
            try:
                answers.append(self._ask(sentinel))
            except RedisError as error:
                problem = str(error)
            # Any majority of the Sentinels includes one that voted in the latest failover.
            if len(answers) > len(self._addresses) // 2:
                break
        if not answers:
            raise ConnectionError(f"no Sentinel names a primary for {self._service!r}: {problem}")
        with self._lock:
            if not self._watching:
                self._watching = True
                for sentinel in self._addresses:
                    threading.Thread(target=self._watch, args=(sentinel,), name="sentinel", daemon=True).start()
        return self._accept_if_newer(*max(answers))

    def _ask(self, sentinel: Address) -> tuple[int, Address]:
        """One Sentinel's view: the configuration epoch, which rises with each failover, and the primary's address."""
        # Just after a promotion, SENTINEL MASTER reports the new epoch with the old address, so the address comes from
        # the second command. Reading the epoch first ensures that an old address is never paired with a new epoch.
        fields = self._sentinels.call(sentinel, "SENTINEL", "MASTER", self._service)
        named = self._sentinels.call(sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not named:
            raise ConnectionError("the service is no longer monitored")
        return int(fields[fields.index(b"config-epoch") + 1]), Address(named[0].decode(), int(named[1]))

    def _accept_if_newer(self, epoch: int, address: Address) -> Address:
        with self._lock:
            if self._primary is None or epoch > self._epoch:
                self._primary, self._epoch = address, epoch
            return self._primary

    def _watch(self, sentinel: Address) -> None:
        while not self._closed.wait(_SENTINEL_POLL_SECONDS):
            with suppress(RedisError):
                answer = self._ask(sentinel)
                # One Sentinel can report a newer primary. Finding one from scratch is left to `_discover`.
                if self._primary:
                    self._accept_if_newer(*answer)
        self._sentinels.drop(sentinel)


class ClusterRouter(Router):
    """Learns which server owns each hash slot from MOVED redirections. Other keys go to the first seed address."""

    def __init__(self, addresses: tuple[Address, ...], pool: ConnectionPool) -> None:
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
        primaries = set()
        for _first_slot, _last_slot, (host, port, *_), *_replicas in ranges:
            # An empty host means the host of the node that was asked.
            primaries.add(Address(host.decode() if host else asked.host, port))
        return sorted(primaries)

    def failed(self, address: Address) -> None:
        with self._lock:
            self._owners = {slot: owner for slot, owner in self._owners.items() if owner != address}
            # Move the failed server to the end, so that another is asked first.
            self._addresses = tuple(sorted(self._addresses, key=lambda other: other == address))

    def moved(self, key: bytes, address: Address) -> None:
        with self._lock:
            self._owners[key_slot(key)] = address
