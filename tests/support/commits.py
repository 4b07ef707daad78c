"""Commits for tests that use a store directly."""

import secrets

from moorage_store import ORIGIN, Commit, Committed


def a_commit(base=ORIGIN, writes=None, **terms):
    return Commit(base, secrets.token_hex(8), {"key": b"value"} if writes is None else writes, **terms)


def put(store, cluster, base=ORIGIN, writes=None, **terms):
    """Commits, which must succeed, and returns the new position."""
    outcome = store.commit(cluster, a_commit(base, writes, **terms))
    assert isinstance(outcome, Committed), outcome
    return outcome.position


def values(store, cluster):
    return {key: value for key, (_, value) in store.load(cluster).records.items()}
