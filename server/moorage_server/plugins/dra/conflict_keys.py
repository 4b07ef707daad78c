"""The conflict keys that keep two commits from allocating one device, or one claim, twice.

A commit lists the keys that it relied on and the keys that it writes. The store rejects it if another commit has
written one of them in the meantime, and the worker (the Moorage server process that made the commit) then decides
again. Devices have one key for each pool.
"""

from __future__ import annotations

from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.state import keys


def claim_conflict_key(key: str) -> str:
    """The conflict key of the claim whose namespace/name is `key`."""
    return keys.observed_key(ResourceClaim.kind, key)


def pool_key(driver: str, pool: str) -> str:
    return f"pool/{driver}/{pool}"


def pool_keys(allocation: Allocation) -> list[str]:
    """The key of each pool that the allocation has a device from."""
    return [pool_key(result.driver, result.pool) for result in allocation.results]
