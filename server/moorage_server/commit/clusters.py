"""The clusters that a worker has in memory, and the request queues through which each is read and written.

A worker is a Moorage server process. A time slice is how long a request may run while others wait for the same copy of
the cluster. A position identifies a commit in the store's log, and ORIGIN is the position before the first one.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from moorage_server.commit.batch import CommitCounters
from moorage_server.commit.follower import ReplicaUnavailable
from moorage_server.commit.lease_calls import run_without_replica
from moorage_server.commit.replica import Replica
from moorage_server.commit.request_queue import RequestQueue
from moorage_server.commit.timer import Timer, TimeSliceExceeded
from moorage_server.model.call_errors import NotFoundError, Overloaded
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.state import keys
from moorage_server.state.records import Settings
from moorage_server.state.transaction import NeedsWholeCluster, Transaction
from moorage_store import ORIGIN, Position, Store

T = TypeVar("T")
Operation = Callable[[Transaction], T]

DEFAULT = "default"
TIME_SLICE_SECONDS = 0.25
MAX_REPLICAS = 256
_IDLE_SECONDS = 900
_SLOW_REPLICA_IDLE_SECONDS = 120
_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,253}")


def cluster_name(name: str) -> str:
    """The validated name of the cluster that a request means."""
    if name and not _NAME.fullmatch(name):
        raise InvalidInput("cluster", f"{quote(name)} is not a name", "use up to 253 characters, none a control code")
    return name or DEFAULT


class Cluster:
    """One cluster, with two replicas (in-memory copies) that each have a request queue.

    Every request starts on the first. One that runs past its time slice while others wait is undone and starts again on
    the second, where it delays only other slow requests. The second is loaded on demand, and dropped when idle.
    """

    def __init__(
        self, store: Store, name: str, counters: CommitCounters, time_slice: float, slow_slots: threading.Semaphore
    ) -> None:
        self.name = name
        self.used_at = time.monotonic()
        self.queue = RequestQueue(Replica(store, name), counters, time_slice)
        self._counters = counters
        self._slow = RequestQueue(Replica(store, name), counters)
        self._slow_used_at = self.used_at
        self._slow_slots = slow_slots

    def read(self, operation: Operation[T], timer: Timer) -> tuple[T, Position]:
        """Run an operation that commits nothing. Also returns the position of the state that it saw."""
        checked = self._if_exists(operation)
        try:
            return self.queue.read(checked, timer)
        except TimeSliceExceeded:
            with self._slow_slot():
                return self._slow_queue(timer).read(checked, timer)

    def write(
        self, operation: Operation[T], timer: Timer, *, frees: bool = False, creates: bool = False
    ) -> tuple[T, Position]:
        """Run and commit an operation.

        With `frees`, even a full store accepts it. With `creates`, the cluster is created if it does not exist.
        """
        checked = _creating(operation) if creates else self._if_exists(operation)
        try:
            return self.queue.write(checked, timer, frees=frees)
        except TimeSliceExceeded:
            with self._slow_slot():
                return self._slow_queue(timer).write(checked, timer, frees=frees)

    def change_lease(self, reservation_id: str, operation: Operation[T], timer: Timer) -> tuple[T, Position]:
        """Run and commit a Renew, Confirm or Release. It waits neither for a busy replica nor for another worker."""
        checked, replica = self._if_exists(operation), self.queue.replica
        with suppress(ReplicaUnavailable, TimeSliceExceeded):
            return self.queue.write(checked, timer, frees=True, urgent=True)
        with suppress(NeedsWholeCluster):
            return run_without_replica(replica.store, self.name, reservation_id, checked, timer, self._counters)
        return self.write(operation, timer, frees=True)

    def refresh(self) -> None:
        """Catch up with the store and expire reservations between requests. Also drops an idle slow replica."""
        if time.monotonic() - self._slow_used_at > _SLOW_REPLICA_IDLE_SECONDS and self._slow.replica.loaded:
            self._slow = RequestQueue(Replica(self.queue.replica.store, self.name), self._counters)
        if not self.queue.busy:
            self.queue.read(lambda _: None, Timer())

    @contextmanager
    def _slow_slot(self) -> Iterator[None]:
        """Limits the number of slow requests, which would otherwise come to occupy every thread of the worker."""
        if not self._slow_slots.acquire(blocking=False):
            raise Overloaded("this worker is serving its limit of slow requests; nothing was written, so try again")
        try:
            yield
        finally:
            self._slow_slots.release()

    def _slow_queue(self, timer: Timer) -> RequestQueue:
        """The queue of the second replica, which starts as a copy of the first rather than reading the whole store."""
        self._counters.slow_requests += 1
        self._slow_used_at, queue = time.monotonic(), self._slow
        with queue.exclusively(timer) as replica:
            if not replica.loaded:
                with self.queue.exclusively(timer) as original:
                    copy = original.copy() if original.loaded else None
                if copy is not None:
                    replica.start_from(copy)
            replica.catch_up()
        return queue

    def _if_exists(self, operation: Operation[T]) -> Operation[T]:
        def checked(transaction: Transaction) -> T:
            # Nothing was ever committed, and no earlier request in this batch has created the cluster.
            if transaction.base == ORIGIN and not transaction.dirty:
                raise NotFoundError(f"there is no cluster {quote(self.name)}; Apply creates one")
            return operation(transaction)

        return operation if self.name == DEFAULT else checked


def _creating(operation: Operation[T]) -> Operation[T]:
    """A cluster exists once it has any record, so an operation that may create one also writes its settings."""

    def creating(transaction: Transaction) -> T:
        if keys.SETTINGS not in transaction.state.records:
            transaction.state.put(keys.SETTINGS, Settings())
        return operation(transaction)

    return creating


class Clusters:
    """A cache of Cluster objects. One that is dropped while in use finishes its requests and is then collected."""

    def __init__(self, store: Store, time_slice: float = TIME_SLICE_SECONDS, slow_slots: int = 64) -> None:
        self.store = store
        self.counters = CommitCounters()
        self._time_slice = time_slice
        self._slow_slots = threading.Semaphore(slow_slots)
        self._lock = threading.Lock()
        self._open: dict[str, Cluster] = {}

    def get(self, name: str) -> Cluster:
        cluster = self._open.get(name or DEFAULT) or self._add(cluster_name(name))
        cluster.used_at = time.monotonic()
        return cluster

    def in_memory(self) -> list[Cluster]:
        """The cached clusters, after dropping those that nobody has asked about for a while."""
        with self._lock:
            cutoff = time.monotonic() - _IDLE_SECONDS
            self._open = {name: cluster for name, cluster in self._open.items() if cluster.used_at > cutoff}
            return list(self._open.values())

    def _add(self, name: str) -> Cluster:
        with self._lock:
            if name not in self._open:
                if len(self._open) >= MAX_REPLICAS:
                    # Names that do not exist go first, so that mistyped ones cannot push real replicas out.
                    del self._open[min(self._open.values(), key=_eviction_order).name]
                self._open[name] = Cluster(self.store, name, self.counters, self._time_slice, self._slow_slots)
            return self._open[name]


def _eviction_order(cluster: Cluster) -> tuple[bool, float]:
    """Clusters that do not exist come first, and then the least recently used."""
    replica = cluster.queue.replica
    return not replica.loaded or replica.position != ORIGIN, cluster.used_at
