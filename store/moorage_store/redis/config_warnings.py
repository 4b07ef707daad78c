"""Checks a Redis server for settings that could lose records, such as eviction or a lack of persistence."""

from redis.exceptions import ResponseError

from moorage_store.options import StoreOptions
from moorage_store.redis.connections import Connection


def config_warnings(connection: Connection, options: StoreOptions) -> list[str]:
    """Messages for the operator. The settings come from INFO, because hosted services often forbid CONFIG."""
    try:
        report = connection.call("INFO").decode(errors="replace")
    except ResponseError:
        return ["Redis refuses INFO, so check yourself that maxmemory-policy is noeviction and appendonly is yes"]
    info = dict(line.split(":", 1) for line in report.splitlines() if ":" in line)
    warnings = []
    # The volatile-* policies evict only keys that have an expiry, and the store's keys have none.
    if (policy := info.get("maxmemory_policy", "unknown")) != "noeviction" and not policy.startswith("volatile-"):
        warnings.append(f"Redis may evict records: its maxmemory-policy is {policy}; set it to noeviction")
    if info.get("aof_enabled") != "1":
        warnings.append("Redis does not persist commits, so a restart loses reservations; set appendonly to yes")
        if options.wait_fsync:
            warnings.append("every commit will fail to confirm: waiting for fsync needs appendonly yes")
    if (replicas := int(info.get("connected_slaves", 0))) < options.wait_replicas:
        warnings.append(f"commits wait for {options.wait_replicas} replicas, but Redis has {replicas}; add replicas")
    return warnings
