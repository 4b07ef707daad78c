"""The commit loop: run a batch of requests on the replica, and write their changes in one conditional commit.

Every answer must reflect a look at the store that began after its request arrived. There are two ways to get one:

- While no other worker is writing, the loop decides first and commits on condition that it has missed no commit at
  all. The commit itself is then the look at the store, so a request costs one round trip.
- Once it has seen other workers' commits, it catches up first, and commits on condition of its conflict keys alone.

A worker is a Moorage server process, and a replica is its in-memory copy of one cluster. To catch up is to apply the
commits that the replica has not seen. Conflict keys name what a commit read and wrote, so that the store can reject one
that was decided on outdated data. The batch then runs again, and after repeated conflicts it asks the store for
priority over other workers. Each commit also expires the reservations whose leases (time limits) have run out.
"""

from __future__ import annotations

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Timer, TimeSliceExceeded
from moorage_server.model.call_errors import CallRefused, Contended
from moorage_server.model.errors import InvalidInput
from moorage_server.reservations.leases import expire_due
from moorage_server.state import codec
from moorage_server.state.records import Change
from moorage_server.state.transaction import Transaction
from moorage_server.state.write_set import write_set_of
from moorage_store import Commit, Committed, Conflict, ConflictReason, HistoryLost, Position

T = TypeVar("T")

MAX_ATTEMPTS = 24
EXPECTED_ERRORS = (CallRefused, InvalidInput, TimeSliceExceeded)
"""Raised on purpose. Any other error may have left an index half changed, so the replica must be loaded again."""
_CONFLICTS_BEFORE_PRIORITY = 2
_MAX_WAIT_FOR_PRIORITY_SECONDS = 10.0
"""For this long, being rejected because another worker has priority does not count as an attempt."""
_MAX_PRIORITY_MS = 5000


@dataclass(slots=True)
class QueuedRequest(Generic[T]):
    """One caller's operation, and its result once it has run."""

    operation: Callable[[Transaction], T]
    timer: Timer
    frees: bool = False
    """The operation needs next to no new space, as a release does, so a full store still accepts it."""
    alone: bool = False
    """The operation needs the replica to itself, and joins no batch."""
    done: bool = False
    result: T | None = None
    error: BaseException | None = None
    position: Position | None = None


@dataclass(slots=True)
class CommitCounters:
    """What one worker has done, for its metrics."""

    commits: int = 0
    conflicts: int = 0
    loads: int = 0
    slow_requests: int = 0


@dataclass(slots=True)
class _BatchProgress:
    """How far one batch has come."""

    caught_up: bool
    """The replica has looked at the store since the requests arrived."""
    wait_until: float
    """Until then, a rejection because another worker has priority does not count as a conflict."""
    conflicts: int = 0
    priority_ticket: str = ""
    """Asks the store to reject other workers' commits for a moment if this one conflicts again."""
    ran_requests: bool = False
    """False if the commit had to be spent on a backlog of expired leases instead."""


class CommitLoop:
    """Not thread-safe: the request queue lets one thread in at a time."""

    def __init__(self, replica: Replica, counters: CommitCounters, start_timer: Callable[[Timer], None]) -> None:
        self._replica = replica
        self._counters = counters
        self._start_timer = start_timer
        self._others_are_writing = False

    def run(self, batch: Sequence[QueuedRequest[Any]], caught_up: bool = False) -> None:
        """Give each request its result or error. None is answered before the changes that it saw are committed."""
        replica = self._replica
        attempt = _BatchProgress(caught_up, time.monotonic() + _MAX_WAIT_FOR_PRIORITY_SECONDS)
        while attempt.conflicts < MAX_ATTEMPTS:
            if not replica.loaded or (self._others_are_writing and not attempt.caught_up):
                self.catch_up()
                attempt.caught_up = True
            try:
                outcome = self._decide_and_commit(batch, attempt)
            except HistoryLost:
                replica.discard()
                attempt.conflicts += 1
                continue
            if isinstance(outcome, Conflict):
                self._prepare_retry(outcome, attempt)
            # The answers are current if they were committed. With nothing to commit, they are current only if the
            # replica had caught up before, or turns out to have missed nothing.
            elif attempt.ran_requests and (outcome or attempt.caught_up or self._nothing_was_missed()):
                for request in batch:
                    request.position = outcome.position if outcome else replica.position
                return
            else:
                attempt.caught_up = True
        raise Contended(f"conflicted with other workers {MAX_ATTEMPTS} times; nothing was written, so try again")

    def catch_up(self) -> bool:
        """Bring the replica up to the store's newest commit. True if anything changed."""
        state = self._replica.state
        changed = self._replica.catch_up()
        reloaded = self._replica.state is not state
        if reloaded:
            self._counters.loads += 1
        self._others_are_writing = changed and not reloaded
        return changed

    def _decide_and_commit(
        self, batch: Sequence[QueuedRequest[Any]], attempt: _BatchProgress
    ) -> Committed | Conflict | None:
        """Run the requests, and undo their changes unless the store accepts them. Returns None if nothing changed."""
        replica, began = self._replica, time.monotonic()
        transaction = self._begin(attempt)
        with replica.state.fork() as fork:
            attempt.ran_requests = expire_due(transaction)
            self._require_no_expiry(transaction, attempt)
            requests = batch if attempt.ran_requests else ()
            for request in requests:
                transaction.dirty = fork.mark() > 0
                self._run_request(request, transaction)
            if not (changes := fork.changes()):
                return None
            commit = _commit_of(changes, transaction)
            commit.frees = all(request.frees or request.error for request in requests)
            _ask_for_priority(commit, attempt, time.monotonic() - began)
            outcome = replica.store.commit(replica.cluster, commit)
            if isinstance(outcome, Conflict):
                return outcome
            fork.keep()
        self._counters.commits += 1
        if outcome.missed.entries:
            self._others_are_writing = True
        replica.adopt(outcome, commit.writes, began)
        return outcome

    def _begin(self, attempt: _BatchProgress) -> Transaction:
        replica = self._replica
        transaction = Transaction(
            replica.state, replica.now(), replica.position, secrets.token_hex(8), attempt.conflicts
        )
        transaction.exclusive = not attempt.caught_up
        return transaction

    def _require_no_expiry(self, transaction: Transaction, attempt: _BatchProgress) -> None:
        """An old reading of the store's clock may lag, and hide a lease that expired before the requests arrived."""
        if not attempt.caught_up and (due := transaction.state.timers.earliest()):
            transaction.require_before(due)

    def _run_request(self, request: QueuedRequest[Any], transaction: Transaction) -> None:
        """A request that fails leaves no change behind, and does not affect the others in its batch."""
        # It was too slow in an earlier attempt, and will run again in the queue for slow requests.
        if isinstance(request.error, TimeSliceExceeded):
            return
        transaction.budget, request.error = request.timer, None
        with transaction.state.fork() as fork:
            try:
                self._start_timer(request.timer)
                request.result = request.operation(transaction)
                request.timer.check_wanted()
                fork.keep()
            except EXPECTED_ERRORS as error:
                request.error = error

    def _prepare_retry(self, conflict: Conflict, attempt: _BatchProgress) -> None:
        self._counters.conflicts += 1
        self._others_are_writing = True
        self._replica.follow(conflict.missed)
        if conflict.reason is ConflictReason.PRIORITY and time.monotonic() < attempt.wait_until:
            time.sleep(random.uniform(0.001, 0.01))
            attempt.caught_up = False
            return
        # A commit made without catching up fails whenever anything was missed, which says nothing about contention.
        if attempt.caught_up:
            attempt.conflicts += 1
        attempt.caught_up = True

    def _nothing_was_missed(self) -> bool:
        """Catches up, and says whether answers that were worked out before that are still true."""
        return not self.catch_up() and self._replica.state.timers.first_due(self._replica.now()) is None


def _commit_of(changes: list[Change], transaction: Transaction) -> Commit:
    write_set = write_set_of(changes, transaction.state)
    return Commit(
        transaction.base,
        transaction.identity,
        {key: None if record is None else codec.encode(record) for key, _, record in changes},
        reads=() if transaction.exclusive else write_set.checked | transaction.reads,
        write_set=write_set.checked | write_set.announced,
        exclusive=transaction.exclusive,
        not_before=transaction.not_before,
        not_after=transaction.not_after,
    )


def _ask_for_priority(commit: Commit, attempt: _BatchProgress, deciding_seconds: float) -> None:
    """Without priority, a large batch could conflict with a stream of small commits for ever."""
    if attempt.conflicts >= _CONFLICTS_BEFORE_PRIORITY:
        attempt.priority_ticket = attempt.priority_ticket or secrets.token_hex(8)
        commit.priority_ticket = attempt.priority_ticket
        # The priority must last while the batch is decided again, also on a busy machine. So it is four times
        # as long as deciding took, plus 50 ms.
        commit.priority_ms = min(50 + int(4000 * deciding_seconds), _MAX_PRIORITY_MS)
