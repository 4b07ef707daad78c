"""The queue of requests that wait for one replica.

A replica is the in-memory copy of one cluster that a worker (a Moorage server process) keeps. It serves one thread at a
time, first come first served. The thread at the head of the queue also runs the writes that wait behind it, as one
batch with one commit to the store, which all workers share.

Lease calls (Renew, Confirm, Release and TakeOver) are urgent. They go ahead of the queue in batches of their own, and
leave it rather than wait for long. While a batch waits for another worker, they and the reads may use the replica.

Results come with a position: the commit in the store's log that they reflect.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Any, TypeVar, cast

from moorage_server.commit.batch import EXPECTED_ERRORS, CommitCounters, QueuedRequest
from moorage_server.commit.follower import ReplicaUnavailable
from moorage_server.commit.loop import BatchCrashed, CommitLoop
from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Timer
from moorage_server.model.call_errors import CallRefused
from moorage_server.state.transaction import Transaction
from moorage_store import Position, StoreError, StoreFull, TooLarge

T = TypeVar("T")

_MAX_BATCH = 64
_CANCEL_POLL_SECONDS = 0.1
"""How often a waiting thread checks whether its caller has cancelled or run out of time. A lease call leaves then."""


class RequestQueue:
    """Gives the threads that serve gRPC calls their turns on a replica, which is not thread-safe."""

    def __init__(self, replica: Replica, counters: CommitCounters, time_slice: float = math.inf) -> None:
        """A request that has run for `time_slice` seconds is stopped with TimeSliceExceeded once another waits."""
        self.replica = replica
        self._loop = CommitLoop(replica, counters, self._start_timer, self._pause)
        self._time_slice = time_slice
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[QueuedRequest[Any]] = deque()
        self._running = 0
        """The size of the batch that has the replica."""
        self._paused = 0
        """How many batches are asleep in `_pause`. Only reads and lease calls run meanwhile."""
        self._urgent_ran_last = False

    @property
    def busy(self) -> bool:
        return self._running > 0

    def write(
        self, operation: Callable[[Transaction], T], timer: Timer, *, frees: bool = False, urgent: bool = False
    ) -> tuple[T, Position]:
        """Run an operation and commit what it changed.

        It runs again whenever its commit conflicts with another worker's, and may run on another thread as part of a
        batch. `frees` says that it needs next to no new space, as a release does, so even a full store accepts it.
        An urgent one may raise ReplicaUnavailable.
        """
        request = QueuedRequest(operation, timer, frees, urgent)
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
            self._loop.follower.prepare_read(timer.arrived)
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
            if not (self._running or self._waiting or self._paused):
                self._running, self._urgent_ran_last = 1, request.urgent
                return [request]
            self._waiting.append(request)
            check_at = time.monotonic() + _CANCEL_POLL_SECONDS
            # Wait until another thread has run this request, or the replica is free and this request is next.
            while not request.done and (self._running or self._next() is not request):
                if (now := time.monotonic()) >= check_at:
                    check_at = now + _CANCEL_POLL_SECONDS
                    self._leave_if_due(request)
                self._changed.wait(check_at - now)
            if request.done:
                return []
            batch = self._take_batch(request)
            self._running, self._urgent_ran_last = len(batch), request.urgent
            return batch

    def _next(self) -> QueuedRequest[Any] | None:
        """The request whose turn it is. Lease calls get every other turn, so that they cannot starve the rest."""
        ready = [each for each in self._waiting if each.urgent or each.alone] if self._paused else self._waiting
        first = ready[0] if ready else None
        return first if self._urgent_ran_last else next((each for each in ready if each.urgent), first)

    def _take_batch(self, first: QueuedRequest[Any]) -> list[QueuedRequest[Any]]:
        """Take a request out of the queue, with those of its kind that can share its commit."""
        batch = [first]
        if not first.alone and len(self._waiting) > 1:
            same_kind = (each for each in self._waiting if each.urgent == first.urgent and each is not first)
            # A write does not pass a read that came before it, unless it is urgent.
            batch += islice(takewhile(lambda each: not each.alone, same_kind), _MAX_BATCH - 1)
        for request in batch:
            self._waiting.remove(request)
        return batch

    def _leave_if_due(self, request: QueuedRequest[Any]) -> None:
        # A request that another thread has already taken into its batch cannot leave.
        if request not in self._waiting:
            return
        try:
            request.timer.check_wanted()
            if request.urgent:
                raise ReplicaUnavailable
        except (CallRefused, ReplicaUnavailable):
            self._waiting.remove(request)
            self._changed.notify_all()
            raise

    def _release_replica(self, batch: list[QueuedRequest[Any]]) -> None:
        with self._changed:
            for request in batch:
                request.done = True
            self._running = 0
            if self._waiting or len(batch) > 1:
                self._changed.notify_all()

    def _pause(self, seconds: float) -> None:
        """Sleep in the middle of a batch. The state has none of its changes meanwhile."""
        with self._changed:
            size, self._running = self._running, 0
            self._paused += 1
            self._changed.notify_all()
        time.sleep(seconds)
        place_in_queue = QueuedRequest(lambda _: None, Timer(), alone=True)
        with self._changed:
            self._waiting.appendleft(place_in_queue)
            self._changed.wait_for(lambda: not self._running and self._next() is place_in_queue)
            self._waiting.remove(place_in_queue)
            self._running, self._urgent_ran_last = size, False
            self._paused -= 1

    def _run_batch(self, batch: list[QueuedRequest[Any]]) -> None:
        try:
            self._loop.run(batch)
            if any(request.error is None for request in batch):
                self.replica.await_durable()
        except (StoreFull, TooLarge) as error:
            # One request's size must not fail the others, nor keep a release from freeing room.
            self._run_singly(batch, error)
        except BatchCrashed as crash:
            self.replica.discard()
            if any(request.crashed for request in batch):
                if others := [request for request in batch if not request.crashed]:
                    self._run_batch(others)
            else:
                self._run_singly(batch, crash.__cause__ or crash)
        except BaseException as error:
            # As in `exclusively`, the replica cannot be trusted after an unexpected error.
            if not isinstance(error, (StoreError, ReplicaUnavailable, *EXPECTED_ERRORS)):
                self.replica.discard()
            for request in batch:
                request.error = error

    def _run_singly(self, batch: list[QueuedRequest[Any]], error: BaseException) -> None:
        """Find out which of a batch's requests caused an error."""
        if len(batch) == 1:
            batch[0].error = error
        else:
            for request in batch:
                self._run_batch([request])

    def _start_timer(self, timer: Timer) -> None:
        timer.start_time_slice(self._time_slice, self._others_wait)

    def _others_wait(self) -> bool:
        return bool(self._waiting) or self._running > 1
