"""What is counted about each method. Plain numbers: a lock would cost more than the rest of a call's wrapping."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class Meter:
    __slots__ = ("buckets", "method", "outcomes", "seconds", "statuses")

    def __init__(self, method: str) -> None:
        self.method = method
        self.statuses = defaultdict[str, int](int, OK=0)
        self.outcomes = defaultdict[int, int](int)
        self.buckets = [0] * (len(BOUNDS) + 1)
        """Calls that took up to each bound and more than the one before. The last has no bound."""
        self.seconds = 0.0

    def record(self, status: str, seconds: float) -> None:
        self.statuses[status] += 1
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds
