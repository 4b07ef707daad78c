"""What an operation such as Reserve or Apply is given when it runs.

The operation changes the state directly. The commit loop then writes those changes to the store, or undoes them.

Conflict keys name what a commit read and wrote, so that the store can reject one that was decided on outdated data.
After such a conflict, the operation runs again on the newer state.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct, field

from moorage_server.model.search_budget import SearchBudget
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.steps import Steps
from moorage_store import Position


class NeedsWholeCluster(Exception):
    """An operation cannot run on a transaction that lacks `whole_cluster`."""


class Transaction(Struct):
    """An operation runs again after a commit conflict, so it must change nothing but the state and this object."""

    state: ClusterState
    now: int
    """The store's time, in microseconds."""
    base: Position
    """The newest commit that the state includes."""
    identity: str
    """A random id for the commit that this will become."""
    attempt: int = 0
    """How many commit conflicts the operation has had."""
    budget: SearchBudget = field(default_factory=SearchBudget)
    reads: set[str] = field(default_factory=set)
    """The conflict keys of what the operation relied on without changing it."""
    exclusive: bool = False
    """Commit only if nothing but lease calls and expiries were committed after `base`."""
    only_at_base: bool = False
    """Commit only if nothing at all was committed after `base`."""
    not_before: int | None = None
    not_after: int | None = None
    """The limits on the store's clock that `require_reached` and `require_before` have set."""
    dirty: bool = False
    """Earlier operations in the same commit have already changed the state."""
    refused: bool = False
    """An operation in this commit has refused a pod."""
    hints: list[str] = field(default_factory=list)
    """The queueing hints of the operations after a refusal. One may undo its cause, which the net changes hide."""
    steps: Steps | None = None
    """Records the operation's placements, and offers those of its previous attempt."""
    preferred_nodes: Callable[[], Mask | None] = lambda: None
    """The nodes to choose among those with nearly equal scores, because other workers are unlikely to."""
    whole_cluster: bool = True
    """False if the state has only one reservation, with its holds and their pods."""

    def require_reached(self, time: int) -> None:
        """Commit only if the store's clock has reached this time, as when a reservation expires."""
        self.not_before = max(time, self.not_before or time)

    def require_before(self, time: int) -> None:
        """Commit only if the store's clock has not reached this time, as when confirming a reservation."""
        self.not_after = min(time, self.not_after or time)
