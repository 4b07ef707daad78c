"""Commits for tests that use a store directly."""

import secrets

from moorage_store import ORIGIN, Commit, Committed


def a_commit(base=ORIGIN, writes=None, *, write_set=(), priority_ticket="", priority_ms=0, **conditions):
    """A commit with a random identity. Other keywords are fields of Commit."""
    writes = {"key": b"value"} if writes is None else writes
    return Commit(
        base,
        secrets.token_hex(8),
        writes,
        write_set=write_set,
        priority_ticket=priority_ticket,
        priority_ms=priority_ms,
        **conditions,
    )


def put(store, cluster, base=ORIGIN, writes=None, *, write_set=(), **conditions):
    """Commits, which must succeed, and returns the new position."""
    outcome = store.commit(cluster, a_commit(base, writes, write_set=write_set, **conditions))
    assert isinstance(outcome, Committed), outcome
    return outcome.position


def values(store, cluster):
    """The value of each of the cluster's records, by key."""
    return {key: value for key, (_, value) in store.load(cluster).records.items()}
