"""Counts a search's work and watches its budget."""

from __future__ import annotations

from moorage_server.model.budget import Budget
from moorage_server.model.statistics import Statistics


class Meter:
    __slots__ = ("backtracks", "check", "pruned", "steps")

    def __init__(self, budget: Budget) -> None:
        self.check = budget.check
        self.steps = 0
        self.backtracks = 0
        self.pruned = 0

    def statistics(self) -> Statistics:
        return Statistics(self.steps, self.backtracks, self.pruned)
