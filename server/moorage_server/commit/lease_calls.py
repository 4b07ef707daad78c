"""Runs a Renew, Confirm, Release or TakeOver without the replica, reading only its reservation from the store.

A replica is a worker's in-memory copy of a cluster. It is the cheaper way, but it can be busy for seconds with a large
Apply or gang, or with taking in another worker's, and a lease must not run out meanwhile. The call is the same function
either way, and its commit is checked by the same conflict keys.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from moorage_server.commit.batch import MAX_ATTEMPTS, CommitCounters, too_many_conflicts
from moorage_server.commit.conditions import commit_of
from moorage_server.commit.partition import anonymous_identity
from moorage_server.commit.priority import pause_after
from moorage_server.commit.timer import Timer
from moorage_server.model.pods import Pod
from moorage_server.plugins.registry import empty_state
from moorage_server.reservations.leases import expire_due
from moorage_server.scheduler.demand import is_valid_id
from moorage_server.state import codec, keys
from moorage_server.state.records import Reservation
from moorage_server.state.transaction import Transaction
from moorage_store import Committed, HistoryLost, Position, Store

T = TypeVar("T")


def run_without_replica(
    store: Store,
    cluster: str,
    reservation_id: str,
    operation: Callable[[Transaction], T],
    timer: Timer,
    counters: CommitCounters,
) -> tuple[T, Position]:
    """Run and commit an operation that concerns only this reservation, its holds and their pods."""
    for attempt in range(MAX_ATTEMPTS):
        timer.check_wanted()
        transaction = _read_reservation(store, cluster, reservation_id)
        with transaction.state.fork() as fork:
            # An overdue lease is ended by a commit of its own, since the operation may fail and write nothing.
            expire_due(transaction)
            results = [] if fork.mark() else [operation(transaction)]
            fork.keep()
            changes = list(fork.changes())
        if not changes:
            store.await_durable(cluster, transaction.base)
            return results[0], transaction.base
        commit = commit_of(changes, transaction, urgent=True)
        try:
            outcome = store.commit(cluster, commit)
        except HistoryLost:
            continue
        if not isinstance(outcome, Committed):
            counters.conflicts += 1
            time.sleep(pause_after(attempt))
            continue
        counters.commits += 1
        if results:
            return results[0], outcome.position
    raise too_many_conflicts()


def _read_reservation(store: Store, cluster: str, reservation_id: str) -> Transaction:
    """A transaction on a state that has only the reservation, its holds and their pods, all as at one position."""
    key = keys.reservation_key(reservation_id)
    wanted = {keys.IMPORTING, key} if is_valid_id(reservation_id) else {keys.IMPORTING}
    asked: set[str] = set()
    # The first read finds the reservation, and the second its holds too. A third is needed only if they have changed.
    while not wanted <= asked:
        asked = set(wanted)
        found = store.read(cluster, list(asked))
        records = {key: codec.decode(key, value) for key, (_, value) in found.records.items()}
        reservation = records.get(key)
        for hold_id in reservation.holds if isinstance(reservation, Reservation) else ():
            namespace, name, _ = keys.split_hold_id(hold_id)
            wanted.update((f"{keys.HOLD}/{hold_id}", keys.observed_key(Pod.kind, f"{namespace}/{name}")))
    state = empty_state()
    for key, record in records.items():
        state.put(key, record)
        state.versions[key] = found.records[key][0]
    return Transaction(state, found.now, found.position, anonymous_identity(), whole_cluster=False)
