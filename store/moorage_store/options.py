"""Settings that go with a store's URL."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreOptions:
    """Durations are in seconds. Raises ValueError for a value out of range."""

    wait_replicas: int = 0
    """Answer a commit only once this many Redis replicas have it."""
    wait_fsync: bool = False
    """Answer a commit only once it is on the disks of the primary and of those replicas. SQLite always does."""
    wait_timeout: float = 2.0
    """How long to wait for either. After that the commit raises OutcomeUnknown."""
    log_seconds: float = 600.0
    """A log entry may be dropped once it is this old."""
    log_bytes: int = 64 * 2**20
    """A log entry may be dropped once this much has been logged after it."""
    password: str | None = field(default=None, repr=False)
    """For Redis. It wins over the URL's."""
    sentinel_password: str | None = field(default=None, repr=False)
    """For the Sentinels themselves. It wins over the URL's."""
    connect_timeout: float = 2.0
    socket_timeout: float = 5.0
    """How long to wait for a reply from Redis, or for another process's lock on a SQLite file."""
    retry_seconds: float = 1.0
    """How long into an outage of Redis calls keep trying. Later calls fail quickly."""

    def __post_init__(self) -> None:
        for name in ("wait_timeout", "log_seconds", "log_bytes", "connect_timeout", "socket_timeout"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {value}; use a finite number above 0")
        for name in ("wait_replicas", "retry_seconds"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {value}; use a finite number, 0 or more")
