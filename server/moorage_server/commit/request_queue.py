"""The decide-and-commit loop: one replica, and the queue of requests that wait for it.

Deciding is a pure function of the replica, and committing is one conditional write. Requests that queue up together
run one after another on one fork and share one commit, so none is answered before everything that it counted stands.

Every answer rests on a look at the store that began after its request arrived. Usually that look is the commit itself,
made on condition that nothing at all was missed, so a write costs one round trip. When other workers are writing, the
lane catches up first and commits on condition of its guards alone.
"""

from __future__ import annotations

import math
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Overrun, Timer
from moorage_server.model.call_errors import Contended, Refusal
from moorage_server.model.errors import InvalidInput
from moorage_server.reservations.leases import expire_due
from moorage_server.state import codec
from moorage_server.state.cluster_state import Change
from moorage_server.state.conflict_keys import Guards
from moorage_server.state.transaction import Transaction
from moorage_store import Commit, Committed, Conflict, HistoryLost, Obstacle, Position, StoreError, StoreFull, TooLarge

T = TypeVar("T")

MAX_ATTEMPTS = 24
_ATTEMPTS_BEFORE_A_TURN = 2
_LONGEST_WAIT_FOR_TURNS = 10.0
_BATCH = 64
_ORDINARY = (Refusal, InvalidInput, Overrun)
"""Raised on purpose. Anything else may have left an index half changed."""


@dataclass(slots=True)
class Job(Generic[T]):
    operation: Callable[[Transaction], T]
    timer: Timer
    frees: bool = False
    """It only gives things back, so a full store takes it."""
    alone: bool = False
    """It needs the replica to itself, and shares no commit."""
    done: bool = False
    result: T | None = None
    error: BaseException | None = None
    position: Position | None = None


@dataclass(slots=True)
class Tally:
    """What the lanes of one worker have done, for its metrics."""

    commits: int = 0
    conflicts: int = 0
    loads: int = 0
    slow_requests: int = 0


class Lane:
    def __init__(self, replica: Replica, tally: Tally, patience: float = math.inf) -> None:
        """A request that has run for `patience` seconds is stopped with Overrun as soon as another waits."""
        self.replica = replica
        self._tally = tally
        self._patience = patience
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[Job[Any]] = deque()
        self._serving = 0
        """How many jobs have the replica now."""
        self._has_rivals = False

    @property
    def busy(self) -> bool:
        return self._serving > 0

    def write(self, operation: Callable[[Transaction], T], timer: Timer, *, frees: bool = False) -> tuple[T, Position]:
        job = Job(operation, timer, frees)
        if batch := self._wait_for_turn(job):
            try:
                self._serve(batch)
            finally:
                self._leave(batch)
        if job.error is not None:
            raise job.error
        assert job.position is not None
        return job.result, job.position  # type: ignore[return-value]

    def read(self, operation: Callable[[Transaction], T], timer: Timer) -> tuple[T, Position]:
        """Run on the newest state, with due leases expired, and undo whatever the operation changed."""
        with self.exclusively(timer) as replica:
            if replica.synced_at < timer.arrived or not replica.loaded:
                self._catch_up()
            if replica.state.timers.first_due(replica.now()) is not None:
                self._decide_and_commit([Job(lambda _: None, timer, frees=True)], fresh=True)
            transaction = Transaction(replica.state, replica.now(), replica.position, "", budget=timer)
            timer.enter_lane(self._patience, self._others_wait)
            with replica.state.fork():
                return operation(transaction), replica.position

    @contextmanager
    def exclusively(self, timer: Timer) -> Iterator[Replica]:
        batch = self._wait_for_turn(Job(lambda _: None, timer, alone=True))
        try:
            yield self.replica
        except (*_ORDINARY, StoreError):
            raise
        except BaseException:
            self.replica.discard()
            raise
        finally:
            self._leave(batch)

    def _wait_for_turn(self, job: Job[Any]) -> list[Job[Any]]:
        """The jobs that this thread is to run, first come first served. None, if another thread has run its job."""
        with self._changed:
            self._queue.append(job)
            while not job.done and (self._serving or self._queue[0] is not job):
                if not self._changed.wait(0.1) and any(waiting is job for waiting in self._queue):
                    self._give_up_if_unwanted(job)
            if job.done:
                return []
            batch = [self._queue.popleft()]
            while self._queue and not job.alone and not self._queue[0].alone and len(batch) < _BATCH:
                batch.append(self._queue.popleft())
            self._serving = len(batch)
            return batch

    def _others_wait(self) -> bool:
        return bool(self._queue) or self._serving > 1

    def _give_up_if_unwanted(self, job: Job[Any]) -> None:
        try:
            job.timer.check_wanted()
        except Refusal:
            self._queue = deque(waiting for waiting in self._queue if waiting is not job)
            self._changed.notify_all()
            raise

    def _leave(self, batch: list[Job[Any]]) -> None:
        with self._changed:
            for job in batch:
                job.done = True
            self._serving = 0
            self._changed.notify_all()

    def _serve(self, batch: list[Job[Any]]) -> None:
        try:
            self._decide_and_commit(batch)
            if any(job.error is None for job in batch):
                self.replica.await_durable()
        except (StoreFull, TooLarge) as error:
            # One request's size must not fail the others, nor keep a release from freeing room.
            if len(batch) == 1:
                batch[0].error = error
            else:
                for job in batch:
                    self._serve([job])
        except BaseException as error:
            if not isinstance(error, (StoreError, *_ORDINARY)):
                self.replica.discard()
            for job in batch:
                job.error = error

    def _decide_and_commit(self, batch: list[Job[Any]], fresh: bool = False) -> None:
        replica = self.replica
        attempt, turn, give_up_at = 0, "", time.monotonic() + _LONGEST_WAIT_FOR_TURNS
        while attempt < MAX_ATTEMPTS:
            if not replica.loaded or (self._has_rivals and not fresh):
                self._catch_up()
                fresh = True
            if attempt >= _ATTEMPTS_BEFORE_A_TURN:
                turn = turn or secrets.token_hex(8)
            try:
                outcome, answered = self._attempt(batch, attempt, fresh, turn)
            except HistoryLost:
                replica.discard()
                attempt += 1
                continue
            if isinstance(outcome, Conflict):
                self._tally.conflicts += 1
                self._has_rivals = True
                replica.follow(outcome.missed)
                if outcome.obstacle is Obstacle.TURN and time.monotonic() < give_up_at:
                    time.sleep(random.uniform(0.001, 0.01))
                    fresh = False
                    continue
                attempt += fresh
            elif answered and (outcome is not None or fresh or self._still_stands()):
                for job in batch:
                    job.position = outcome.position if outcome else replica.position
                return
            fresh = True
        raise Contended(f"lost {MAX_ATTEMPTS} races with other workers; nothing was written, so try again")

    def _attempt(
        self, batch: list[Job[Any]], attempt: int, fresh: bool, turn: str
    ) -> tuple[Committed | Conflict | None, bool]:
        """Run the jobs and commit what they changed, if anything. False: a backlog of expiries took their place."""
        replica, state, began = self.replica, self.replica.state, time.monotonic()
        transaction = Transaction(state, replica.now(), replica.position, secrets.token_hex(8), attempt)
        transaction.exclusive = not fresh
        with state.fork() as fork:
            if not expire_due(transaction):
                batch = []
            # An old reading of the store's clock may lag, and hide a lease that ran out before the requests came.
            if not fresh and (due := state.timers.earliest()):
                transaction.require_before(due)
            for job in batch:
                transaction.dirty = fork.mark() > 0
                self._run(job, transaction)
            if not (changes := fork.changes()):
                return None, True
            commit = _commit_of(changes, transaction)
            commit.frees = all(job.frees or job.error for job in batch)
            # The turn must outlast deciding again, also on a busy machine.
            commit.turn, commit.turn_ms = turn, min(50 + int(4000 * (time.monotonic() - began)), 5000) if turn else 0
            outcome = replica.store.commit(replica.cluster, commit)
            if isinstance(outcome, Committed):
                fork.keep()
        if isinstance(outcome, Committed):
            self._tally.commits += 1
            self._has_rivals = self._has_rivals or bool(outcome.missed.entries)
            replica.adopt(outcome, commit.writes, began)
        return outcome, bool(batch)

    def _run(self, job: Job[Any], transaction: Transaction) -> None:
        if isinstance(job.error, Overrun):
            return
        transaction.budget, job.error = job.timer, None
        with transaction.state.fork() as fork:
            try:
                job.timer.enter_lane(self._patience, self._others_wait)
                job.result = job.operation(transaction)
                job.timer.check_wanted()
                fork.keep()
            except _ORDINARY as error:
                job.error = error

    def _still_stands(self) -> bool:
        """Whether answers that were worked out before a catch-up are as true after it."""
        return not self._catch_up() and self.replica.state.timers.first_due(self.replica.now()) is None

    def _catch_up(self) -> bool:
        state = self.replica.state
        changed = self.replica.catch_up()
        reloaded = self.replica.state is not state
        self._tally.loads += reloaded
        self._has_rivals = changed and not reloaded
        return changed


def _commit_of(changes: list[Change], transaction: Transaction) -> Commit:
    guards = Guards(changes)
    return Commit(
        transaction.base,
        transaction.identity,
        {key: None if record is None else codec.encode(record) for key, _, record in changes},
        reads=() if transaction.exclusive else guards.taken | transaction.reads,
        bumps=guards.taken | guards.announced,
        exclusive=transaction.exclusive,
        not_before=transaction.not_before,
        not_after=transaction.not_after,
    )
