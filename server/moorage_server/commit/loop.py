"""The commit loop: run a batch of requests on the replica, and write their changes in one conditional commit.

A worker is a Moorage server process, and a replica is its in-memory copy of one cluster. For each batch, the loop:

1. catches up with the store, and ends the leases that have run out;
2. runs the requests, which change the replica;
3. commits those changes, on condition that no commit it has missed wrote a conflict key that they rely on;
4. if another worker has priority, undoes the changes, waits, and sends the same commit again;
5. after a conflict, undoes the changes and goes back to 1. The placements that the conflict did not touch are kept.

Every answer must reflect a look at the store that began after its request arrived. While no other worker is writing,
the loop skips the catch-up, and commits on condition that it has missed no commit at all. The commit itself is then the
look at the store, so a request costs one round trip.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from moorage_server.commit.batch import MAX_ATTEMPTS, Batch, CommitCounters, QueuedRequest, too_many_conflicts
from moorage_server.commit.conditions import commit_of
from moorage_server.commit.follower import Follower
from moorage_server.commit.partition import anonymous_identity
from moorage_server.commit.priority import Priority, Turns, pause_after
from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Timer
from moorage_server.state.columns import Mask
from moorage_server.state.records import Reservation
from moorage_server.state.transaction import Transaction
from moorage_store import Commit, Committed, Conflict, ConflictReason, HistoryLost, StoreError

_FRESH_SECONDS = 0.05
"""A request that took longer to be read or to get its turn always catches up, rather than risk running twice."""
_STALE_SECONDS = 0.25
"""A commit that has waited longer is not sent as it is, since the leases in it have begun to run."""
_URGENT_CONFLICTS_BEFORE_PAUSING = 3
_LONG_AGO = 0
"""A time that the store's clock has always passed."""


class BatchCrashed(Exception):
    """Running or encoding a batch raised an unexpected error, which is the cause of this one. Nothing was written."""


class CommitLoop:
    """Not thread-safe: the request queue lets one thread in at a time."""

    def __init__(
        self,
        replica: Replica,
        counters: CommitCounters,
        start_timer: Callable[[Timer], None],
        pause: Callable[[float], None],
    ) -> None:
        """`pause` sleeps for some seconds, and lets reads and lease calls use the replica and this loop meanwhile."""
        self.follower = Follower(replica, counters)
        self._replica, self._counters = replica, counters
        self._start_timer, self._pause = start_timer, pause
        self._turns = Turns()
        self._batch_seconds = 0.0
        """How long the latest attempt took."""

    def run(self, requests: Sequence[QueuedRequest[Any]]) -> None:
        """Give each request its result or error. None is answered before the changes that it saw are committed."""
        batch, priority = Batch(requests), Priority(self._replica.store, self._replica.cluster)
        try:
            if not batch.urgent and self._turns.is_due(self._pause, self._batch_seconds):
                priority.take_turn(batch, self._pause, self._batch_seconds)
            while batch.conflicts < MAX_ATTEMPTS:
                try:
                    self._look_at_store(batch, priority)
                    if self._attempt(batch, priority):
                        return
                except HistoryLost as error:
                    self.follower.discard_lost_history(error)
                    batch.start_over()
                    batch.conflicts += 1
            raise too_many_conflicts()
        finally:
            if priority.held:
                priority.end()
                self._turns.note_priority_ended()

    def _look_at_store(self, batch: Batch, priority: Priority) -> None:
        is_fresh = time.monotonic() - batch.requests[0].timer.arrived < _FRESH_SECONDS
        may_skip = is_fresh and not (self.follower.others_are_writing or priority.held)
        if not self._replica.loaded or not (batch.caught_up or may_skip):
            self.follower.catch_up(urgent=batch.urgent)
            batch.caught_up = True
        # A later attempt leaves the leases that ran out after the requests arrived, so that it can keep its placements.
        if batch.caught_up_at and self._replica.state.timers.first_expired(batch.caught_up_at) is None:
            return
        due_by = batch.caught_up_at or self._replica.now()
        batch.caught_up_at = due_by if batch.caught_up else None
        if self.follower.expire(due_by, urgent=batch.urgent):
            batch.forget_placements()

    def _attempt(self, batch: Batch, priority: Priority) -> bool:
        """True if the batch is answered. Otherwise the replica is ready for the next attempt."""
        began = time.monotonic()
        try:
            sent = self._decide_and_commit(batch, priority, began)
        except StoreError:
            raise
        except BaseException as error:
            raise BatchCrashed from error
        if sent is None:
            return self._answer_without_commit(batch)
        commit, outcome, adopted = sent
        if not batch.urgent:
            self._batch_seconds = time.monotonic() - began
        while isinstance(outcome, Conflict) and outcome.reason is ConflictReason.PRIORITY:
            outcome = self._send_again(batch, priority, commit)
        if isinstance(outcome, Conflict):
            self._prepare_retry(batch, commit, outcome)
            return False
        batch.answer_at(outcome.position)
        self.follower.note_commit(commit, outcome, began, adopted=adopted, raced=batch.placed_pods)
        return True

    def _decide_and_commit(
        self, batch: Batch, priority: Priority, began: float
    ) -> tuple[Commit, Committed | Conflict, bool] | None:
        """The commit, the store's answer, and whether the state has kept the changes. None if there were none."""
        with self._replica.state.fork() as fork:
            transaction = self._begin(batch)
            batch.run(transaction, self._start_timer)
            if not (changes := fork.changes()):
                return None
            batch.starts_lease = any(old is None and isinstance(new, Reservation) for _, old, new in changes)
            commit = commit_of(changes, transaction, urgent=batch.urgent)
            commit.frees = all(request.frees or request.error for request in batch.requests)
            outcome = priority.commit(commit, batch.conflicts, time.monotonic() - began)
            if adopted := self.follower.can_adopt(commit, outcome):
                fork.keep()
        return commit, outcome, adopted

    def _begin(self, batch: Batch) -> Transaction:
        replica = self._replica
        identity = anonymous_identity() if batch.urgent else self.follower.partition.new_identity()
        transaction = Transaction(replica.state, replica.now(), replica.position, identity, batch.conflicts)
        if self.follower.partition.contended:
            transaction.preferred_nodes = lambda: self._preferred_nodes(batch)
        transaction.only_at_base = not batch.caught_up
        # An old reading of the store's clock may lag, and hide a lease that expired before the requests arrived.
        if not batch.caught_up and (due := replica.state.timers.earliest()):
            transaction.require_before(due)
        return transaction

    def _preferred_nodes(self, batch: Batch) -> Mask | None:
        """This worker's own nodes. A pod that is decided again leaves alone those of the placements that are kept."""
        nodes = self._replica.state.nodes
        own, kept_on = self.follower.partition.own_nodes(nodes), batch.last_conflict.kept_on
        return own & ~nodes.named(kept_on) if own is not None and kept_on else own

    def _answer_without_commit(self, batch: Batch) -> bool:
        """The answers are current only if the replica had caught up before, or turns out to have missed nothing."""
        replica = self._replica
        if not batch.caught_up:
            changed, batch.caught_up = self.follower.catch_up(urgent=batch.urgent), True
            if changed or replica.state.timers.first_due(replica.now()) is not None:
                return False
        batch.answer_at(replica.position)
        return True

    def _send_again(self, batch: Batch, priority: Priority, commit: Commit) -> Committed | Conflict:
        """Wait for another worker's priority to end. The requests need not run again for that."""
        priority.wait(batch, self._pause, self._batch_seconds)
        # A lease must not be used up by the wait, nor a caller that has left be served. The rejection that this forces
        # still says which keys have changed, so the placements are kept.
        if batch.count_abandoned() or (batch.starts_lease and priority.waited_seconds > _STALE_SECONDS):
            commit.not_after = _LONG_AGO
        return priority.commit(commit, batch.conflicts, self._batch_seconds)

    def _prepare_retry(self, batch: Batch, commit: Commit, conflict: Conflict) -> None:
        counters, was_partitioned = self._counters, self.follower.partition.contended
        counters.conflicts += 1
        self.follower.follow(commit.base, conflict.missed, urgent=batch.urgent, raced=batch.placed_pods)
        batch.note_conflict(commit, conflict, self._replica.state)
        counters.placements_kept += len(batch.last_conflict.kept_on)
        counters.placements_lost += batch.last_conflict.lost
        if was_partitioned:
            self._turns.note_conflict(batch.last_conflict)
        # Lease calls have no priority among each other, so those that keep meeting must part by chance.
        if batch.urgent and batch.conflicts >= _URGENT_CONFLICTS_BEFORE_PAUSING:
            self._pause(pause_after(batch.conflicts))
            batch.start_over()
