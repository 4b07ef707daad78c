"""Keeps a replica, a worker's in-memory copy of one cluster, in step with the store and with the store's clock.

A worker is a Moorage server process. To catch up is to apply the commits that the replica has not seen. A lease call is
a Renew, Confirm, Release or TakeOver. It is urgent: rather than wait for a long catch-up, it does without the replica.
"""

from __future__ import annotations

import logging
import time

from moorage_server.commit.batch import MAX_ATTEMPTS, CommitCounters, too_many_conflicts
from moorage_server.commit.conditions import commit_of
from moorage_server.commit.partition import Partition, anonymous_identity
from moorage_server.commit.replica import Replica
from moorage_server.reservations.leases import expire_due
from moorage_server.state.transaction import Transaction
from moorage_store import Changes, Commit, Committed, Conflict, HistoryLost, Position

_log = logging.getLogger(__name__)

_MAX_URGENT_BACKLOG = 5000
"""A lease call does not wait while the replica takes in more records than this."""
_QUIET_SECONDS = 1.0
"""A worker that has seen no other's commit for this long expects none."""


class ReplicaUnavailable(Exception):
    """The replica is busy, or far behind the store, and a lease call must not wait for it. Nothing was written."""


class Follower:
    """Not thread-safe: the request queue lets one thread in at a time."""

    def __init__(self, replica: Replica, counters: CommitCounters) -> None:
        self.partition = Partition()
        self.others_are_writing = False
        self._replica, self._counters = replica, counters
        self._saw_others_at = float("-inf")
        self._far_behind = False

    def catch_up(self, *, urgent: bool = False) -> bool:
        """Bring the replica up to the store's newest commit. True if anything changed."""
        replica, began = self._replica, time.monotonic()
        if urgent and self._far_behind:
            raise ReplicaUnavailable
        try:
            if replica.loaded:
                missed = replica.store.changes(replica.cluster, replica.position)
                self.follow(replica.position, missed, urgent=urgent, raced=False)
                replica.synced_at = began
                return bool(missed.entries)
        except HistoryLost as error:
            self.discard_lost_history(error)
        if urgent:
            raise ReplicaUnavailable
        replica.catch_up()
        self._counters.loads += 1
        self.others_are_writing = self._far_behind = False
        return True

    def follow(self, base: Position, missed: Changes, *, urgent: bool, raced: bool) -> None:
        """Apply the commits after `base`. The replica may have some of them already."""
        replica, entries = self._replica, missed.entries
        known = replica.position.revision - base.revision
        if not (0 <= known <= len(entries) and replica.position == (entries[known - 1].position if known else base)):
            raise HistoryLost(f"cluster {replica.cluster!r} was loaded from another history during a commit")
        self._note(missed, raced=raced)
        self._far_behind = urgent and _is_long(missed)
        if self._far_behind:
            raise ReplicaUnavailable
        replica.follow(Changes(entries[known:], missed.now) if known else missed)

    def can_adopt(self, commit: Commit, outcome: Committed | Conflict) -> bool:
        """Whether the state may keep (adopt) its own commit's changes. If not, the next catch-up brings them."""
        if not isinstance(outcome, Committed) or (commit.urgent and _is_long(outcome.missed)):
            return False
        # The missed commits are applied after this one, so they must not write its records, as a renewal can have.
        missed = outcome.missed.entries
        return not missed or all(entry.writes.keys().isdisjoint(commit.writes.keys()) for entry in missed)

    def note_commit(self, commit: Commit, outcome: Committed, began: float, *, adopted: bool, raced: bool) -> None:
        """The store has accepted a commit of this worker's, which was sent after the time `began`."""
        self._counters.commits += 1
        self._note(outcome.missed, raced=raced)
        if adopted:
            self._replica.adopt(outcome, commit.writes, began)
        else:
            self.others_are_writing = True

    def expire(self, now: int, *, urgent: bool = False) -> bool:
        """End the leases that are due at this time. True if there were any.

        This takes commits of its own. Other workers race to do the same, which must not cost a request its commit.
        """
        replica, attempts, conflicts = self._replica, 0, 0
        while replica.state.timers.first_due(now := min(now, replica.now())) is not None:
            transaction = Transaction(replica.state, now, replica.position, anonymous_identity())
            with replica.state.fork() as fork:
                expire_due(transaction)
                commit, began = commit_of(fork.changes(), transaction, urgent=True), time.monotonic()
                outcome = replica.store.commit(replica.cluster, commit)
                if adopted := self.can_adopt(commit, outcome):
                    fork.keep()
            attempts += 1
            if isinstance(outcome, Conflict):
                self.follow(commit.base, outcome.missed, urgent=urgent, raced=False)
                if (conflicts := conflicts + 1) > MAX_ATTEMPTS:
                    raise too_many_conflicts()
                continue
            conflicts = 0
            self.note_commit(commit, outcome, began, adopted=adopted, raced=False)
            if not adopted:
                self.catch_up(urgent=urgent)
        return attempts > 0

    def prepare_read(self, arrived: float) -> None:
        """Make the replica no older than a request, and free of leases that had run out when it arrived."""
        replica = self._replica
        for _ in range(MAX_ATTEMPTS):
            if replica.synced_at < arrived or not replica.loaded:
                self.catch_up()
            try:
                self.expire(replica.now())
                return
            except HistoryLost as error:
                self.discard_lost_history(error)
        raise too_many_conflicts()

    def discard_lost_history(self, error: HistoryLost) -> None:
        self._counters.histories_lost += 1
        _log.warning("loading a cluster again: %s", error, extra={"fields": {"cluster": self._replica.cluster}})
        self._replica.discard()

    def _note(self, missed: Changes, *, raced: bool) -> None:
        if missed.entries:
            self._saw_others_at = time.monotonic()
            self.partition.observe(missed.entries, raced=raced)
        self.others_are_writing = time.monotonic() - self._saw_others_at < _QUIET_SECONDS


def _is_long(missed: Changes) -> bool:
    return sum(len(entry.writes) for entry in missed.entries) > _MAX_URGENT_BACKLOG
