"""What an operation sees while it runs. It changes the state directly, and the lane commits or undoes that."""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.budget import Budget
from moorage_server.state.cluster_state import ClusterState
from moorage_store import Position


@dataclass(slots=True)
class Transaction:
    """An operation may run several times, so it must change nothing but the state and this."""

    state: ClusterState
    now: int
    """The store's time, in microseconds."""
    base: Position
    identity: str
    """What the commit will be known by."""
    attempt: int = 0
    budget: Budget = field(default_factory=Budget)
    reads: set[str] = field(default_factory=set)
    """Guards of what the operation relied on without changing it."""
    exclusive: bool = False
    """Commit only if nothing at all was committed after `base`."""
    not_before: int | None = None
    not_after: int | None = None
    dirty: bool = False
    """Earlier operations of the same commit have changed the state."""

    def require_reached(self, time: int) -> None:
        self.not_before = max(time, self.not_before or time)

    def require_before(self, time: int) -> None:
        self.not_after = min(time, self.not_after or time)
