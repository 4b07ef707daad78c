"""The work counters and the time limit that all parts of one search for devices share."""

from __future__ import annotations

from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.statistics import Statistics


class SearchProgress:
    __slots__ = ("backtracks", "check_budget", "pruned", "steps")

    def __init__(self, budget: SearchBudget) -> None:
        self.check_budget = budget.check
        """Call this regularly. It raises OutOfTime once the search must stop."""
        self.steps = 0
        """Devices and packings that were tried."""
        self.backtracks = 0
        """Choices that were undone."""
        self.pruned = 0
        """Branches that were ruled out without being searched."""

    def statistics(self) -> Statistics:
        return Statistics(self.steps, self.backtracks, self.pruned)
