"""The settings of a store that are not part of its URL: durability, log retention, passwords and timeouts.

A commit is one atomic write. The log keeps the recent commits, so that server processes can catch up without loading
every record again.
"""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreOptions:
    """Durations are in seconds. Raises ValueError for a value out of range."""

    wait_replicas: int = 0
    """A commit returns only once this many Redis replicas have it."""
    wait_fsync: bool = False
    """A commit returns only once it is on disk, on the primary and on those replicas. SQLite always waits for this."""
    wait_timeout: float = 2.0
    """How long to wait for the replicas or the disks. After that the commit raises OutcomeUnknown."""
    log_seconds: float = 600.0
    """A log entry may be dropped once it is this old."""
    log_bytes: int = 64 * 2**20
    """A log entry may be dropped once this much has been logged after it."""
    password: str | None = field(default=None, repr=False)
    """Redis's password. It overrides the one in the URL."""
    sentinel_password: str | None = field(default=None, repr=False)
    """The Sentinels' own password. It overrides the one in the URL."""
    connect_timeout: float = 2.0
    socket_timeout: float = 5.0
    """How long to wait for a reply from Redis, or for another process's lock on a SQLite file."""
    retry_seconds: float = 1.0
    """Calls are retried until Redis has been down for this long. After that they fail quickly."""

    def __post_init__(self) -> None:
        for name in ("wait_timeout", "log_seconds", "log_bytes", "connect_timeout", "socket_timeout"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {value}; use a finite number above 0")
        for name in ("wait_replicas", "retry_seconds"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {value}; use a finite number, 0 or more")
