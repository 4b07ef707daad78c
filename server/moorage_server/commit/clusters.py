"""The replicas that a worker keeps, and which lane serves a request."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from moorage_server.commit.loop import CommitCounters
from moorage_server.commit.replica import Replica
from moorage_server.commit.request_queue import RequestQueue
from moorage_server.commit.timer import Timer, TimeSliceExceeded
from moorage_server.model.call_errors import NotFound, Overloaded
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.state import keys
from moorage_server.state.records import Settings
from moorage_server.state.transaction import Transaction
from moorage_store import ORIGIN, Position, Store

T = TypeVar("T")
Operation = Callable[[Transaction], T]

DEFAULT = "default"
PATIENCE_SECONDS = 0.25
MAX_REPLICAS = 256
_IDLE_SECONDS = 900
_SLOW_LANE_IDLE_SECONDS = 120
_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,253}")


def cluster_name(name: str) -> str:
    if name and not _NAME.fullmatch(name):
        raise InvalidInput("cluster", f"{quote(name)} is not a name", "use up to 253 characters, none a control code")
    return name or DEFAULT


class Cluster:
    """A slow request that others wait for moves to a second replica, where it delays only other slow ones."""

    def __init__(
        self, store: Store, name: str, tally: CommitCounters, patience: float, slow_places: threading.Semaphore
    ) -> None:
        self.name = name
        self.used_at = time.monotonic()
        self.quick = RequestQueue(Replica(store, name), tally, patience)
        self._tally = tally
        self._slow = RequestQueue(Replica(store, name), tally)
        self._slow_used_at = self.used_at
        self._slow_places = slow_places

    def read(self, operation: Operation[T], timer: Timer) -> tuple[T, Position]:
        checked = self._if_exists(operation)
        try:
            return self.quick.read(checked, timer)
        except TimeSliceExceeded:
            with self._slow_place():
                return self._slow_lane(timer).read(checked, timer)

    def write(
        self, operation: Operation[T], timer: Timer, *, frees: bool = False, creates: bool = False
    ) -> tuple[T, Position]:
        checked = _creating(operation) if creates else self._if_exists(operation)
        try:
            return self.quick.write(checked, timer, frees=frees)
        except TimeSliceExceeded:
            with self._slow_place():
                return self._slow_lane(timer).write(checked, timer, frees=frees)

    def tidy(self) -> None:
        """Follow the store and expire what is due, so that watchers hear of it and the next request starts warm."""
        if time.monotonic() - self._slow_used_at > _SLOW_LANE_IDLE_SECONDS and self._slow.replica.loaded:
            self._slow = RequestQueue(Replica(self.quick.replica.store, self.name), self._tally)
        if not self.quick.busy:
            self.quick.read(lambda _: None, Timer())

    @contextmanager
    def _slow_place(self) -> Iterator[None]:
        """Slow requests wait long, so unless they are counted they come to hold every thread."""
        if not self._slow_places.acquire(blocking=False):
            raise Overloaded("this worker is serving its limit of slow requests; nothing was written, so try again")
        try:
            yield
        finally:
            self._slow_places.release()

    def _slow_lane(self, timer: Timer) -> RequestQueue:
        self._tally.slow_requests += 1
        self._slow_used_at, lane = time.monotonic(), self._slow
        with lane.exclusively(timer) as replica:
            if not replica.loaded:
                with self.quick.exclusively(timer) as original:
                    copy = original.copy() if original.loaded else None
                if copy is not None:
                    replica.start_from(copy)
            replica.catch_up()
        return lane

    def _if_exists(self, operation: Operation[T]) -> Operation[T]:
        def checked(transaction: Transaction) -> T:
            if transaction.base == ORIGIN and not transaction.dirty:
                raise NotFound(f"there is no cluster {quote(self.name)}; Apply creates one")
            return operation(transaction)

        return operation if self.name == DEFAULT else checked


def _creating(operation: Operation[T]) -> Operation[T]:
    def creating(transaction: Transaction) -> T:
        if keys.SETTINGS not in transaction.state.records:
            transaction.state.put(keys.SETTINGS, Settings())
        return operation(transaction)

    return creating


class Clusters:
    """Replicas are only caches: one that is dropped while in use finishes its requests and is then collected."""

    def __init__(self, store: Store, patience: float = PATIENCE_SECONDS, slow_places: int = 64) -> None:
        self.store = store
        self.tally = CommitCounters()
        self._patience = patience
        self._slow_places = threading.Semaphore(slow_places)
        self._lock = threading.Lock()
        self._open: dict[str, Cluster] = {}

    def get(self, name: str) -> Cluster:
        cluster = self._open.get(name or DEFAULT) or self._add(cluster_name(name))
        cluster.used_at = time.monotonic()
        return cluster

    def in_memory(self) -> list[Cluster]:
        """After dropping those that nobody has asked about for a while."""
        with self._lock:
            horizon = time.monotonic() - _IDLE_SECONDS
            self._open = {name: cluster for name, cluster in self._open.items() if cluster.used_at > horizon}
            return list(self._open.values())

    def _add(self, name: str) -> Cluster:
        with self._lock:
            if name not in self._open:
                if len(self._open) >= MAX_REPLICAS:
                    # Names that do not exist go first, so that mistyped ones cannot push real replicas out.
                    del self._open[min(self._open.values(), key=_worth).name]
                self._open[name] = Cluster(self.store, name, self.tally, self._patience, self._slow_places)
            return self._open[name]


def _worth(cluster: Cluster) -> tuple[bool, float]:
    replica = cluster.quick.replica
    return not replica.loaded or replica.position != ORIGIN, cluster.used_at
