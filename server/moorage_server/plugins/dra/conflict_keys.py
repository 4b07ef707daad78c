"""The conflict keys that keep two commits from allocating one device, or one claim, twice."""

from __future__ import annotations

from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.state import keys


def claim_conflict_key(key: str) -> str:
    return keys.observed_key(ResourceClaim.kind, key)


def pool_key(driver: str, pool: str) -> str:
    return f"pool/{driver}/{pool}"


def pool_keys(allocation: Allocation) -> list[str]:
    return [pool_key(result.driver, result.pool) for result in allocation.results]
