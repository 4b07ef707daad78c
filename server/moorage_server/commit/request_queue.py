"""The queue of requests that wait for one replica.

A replica is the in-memory copy of one cluster that a worker (a Moorage server process) keeps. It serves one thread at a
time, first come first served. The thread at the head of the queue also runs the writes that wait behind it, as one
batch with one commit to the store, which all workers share.

Results come with a position: the commit in the store's log that they reflect.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from moorage_server.commit.loop import EXPECTED_ERRORS, CommitCounters, CommitLoop, QueuedRequest
from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Timer
from moorage_server.model.call_errors import CallRefused
from moorage_server.state.transaction import Transaction
from moorage_store import Position, StoreError, StoreFull, TooLarge

T = TypeVar("T")

_MAX_BATCH = 64
_CANCEL_POLL_SECONDS = 0.1
"""How often a waiting thread checks whether its caller has cancelled or run out of time."""


class RequestQueue:
    """Gives the threads that serve gRPC calls their turns on a replica, which is not thread-safe."""

    def __init__(self, replica: Replica, counters: CommitCounters, time_slice: float = math.inf) -> None:
        """A request that has run for `time_slice` seconds is stopped with TimeSliceExceeded once another waits."""
        self.replica = replica
        self._loop = CommitLoop(replica, counters, self._start_timer)
        self._time_slice = time_slice
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[QueuedRequest[Any]] = deque()
        self._running = 0
        """The size of the batch that has the replica."""

    @property
    def busy(self) -> bool:
        return self._running > 0

    def write(self, operation: Callable[[Transaction], T], timer: Timer, *, frees: bool = False) -> tuple[T, Position]:
        """Run an operation and commit what it changed.

        It runs again whenever its commit conflicts with another worker's, and may run on another thread as part of a
        batch. `frees` says that it needs next to no new space, as a release does, so even a full store accepts it.
        """
        request = QueuedRequest(operation, timer, frees)
        if batch := self._wait_for_replica(request):
            try:
                self._run_batch(batch)
            finally:
                self._release_replica(batch)
        if request.error is not None:
            raise request.error
        assert request.position is not None
        return cast(T, request.result), request.position

    def read(self, operation: Callable[[Transaction], T], timer: Timer) -> tuple[T, Position]:
        """Run an operation on the newest state, after expiring overdue reservations, and undo whatever it changed."""
        with self.exclusively(timer) as replica:
            if replica.synced_at < timer.arrived or not replica.loaded:
                self._loop.catch_up()
            if replica.state.timers.first_due(replica.now()) is not None:
                # Every batch begins by expiring reservations, so an empty request is enough.
                self._loop.run([QueuedRequest(lambda _: None, timer, frees=True)], caught_up=True)
            # A read commits nothing, so it needs no commit id.
            transaction = Transaction(replica.state, replica.now(), replica.position, identity="", budget=timer)
            self._start_timer(timer)
            with replica.state.fork():
                return operation(transaction), replica.position

    @contextmanager
    def exclusively(self, timer: Timer) -> Iterator[Replica]:
        """Wait for the replica, and keep it until the block ends."""
        batch = self._wait_for_replica(QueuedRequest(lambda _: None, timer, alone=True))
        try:
            yield self.replica
        except (*EXPECTED_ERRORS, StoreError):
            raise
        except BaseException:
            # An unexpected error may have left the replica half changed, so it must be loaded from the store again.
            self.replica.discard()
            raise
        finally:
            self._release_replica(batch)

    def _wait_for_replica(self, request: QueuedRequest[Any]) -> list[QueuedRequest[Any]]:
        """The batch that this thread is to run. Empty if another thread has run the request in its own batch."""
        with self._changed:
            self._waiting.append(request)
            # Wait until another thread has run this request, or the replica is free and this request is first.
            while not request.done and (self._running or self._waiting[0] is not request):
                notified = self._changed.wait(_CANCEL_POLL_SECONDS)
                # A request that another thread has already taken into its batch cannot leave.
                if not notified and any(waiting is request for waiting in self._waiting):
                    self._leave_if_abandoned(request)
            if request.done:
                return []
            batch = [self._waiting.popleft()]
            while self._waiting and not request.alone and not self._waiting[0].alone and len(batch) < _MAX_BATCH:
                batch.append(self._waiting.popleft())
            self._running = len(batch)
            return batch

    def _leave_if_abandoned(self, request: QueuedRequest[Any]) -> None:
        try:
            request.timer.check_wanted()
        except CallRefused:
            self._waiting = deque(waiting for waiting in self._waiting if waiting is not request)
            self._changed.notify_all()
            raise

    def _release_replica(self, batch: list[QueuedRequest[Any]]) -> None:
        with self._changed:
            for request in batch:
                request.done = True
            self._running = 0
            self._changed.notify_all()

    def _run_batch(self, batch: list[QueuedRequest[Any]]) -> None:
        try:
            self._loop.run(batch)
            if any(request.error is None for request in batch):
                self.replica.await_durable()
        except (StoreFull, TooLarge) as error:
            # One request's size must not fail the others, nor keep a release from freeing room.
            if len(batch) == 1:
                batch[0].error = error
            else:
                for request in batch:
                    self._run_batch([request])
        except BaseException as error:
            # As in `exclusively`, the replica cannot be trusted after an unexpected error.
            if not isinstance(error, (StoreError, *EXPECTED_ERRORS)):
                self.replica.discard()
            for request in batch:
                request.error = error

    def _start_timer(self, timer: Timer) -> None:
        timer.start_time_slice(self._time_slice, self._others_wait)

    def _others_wait(self) -> bool:
        return bool(self._waiting) or self._running > 1
