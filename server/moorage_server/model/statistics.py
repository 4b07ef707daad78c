"""Counts of the work done by a search for devices. They are reported with the decision for a pod."""

from __future__ import annotations

from moorage_server.model.base import Value


class Statistics(Value, frozen=True):
    steps: int = 0
    """How many devices, and ways of packing requests onto shared devices, were tried."""
    backtracks: int = 0
    pruned: int = 0
    """How many branches were skipped because a count, a bipartite matching or symmetry ruled them out."""
