"""Time limits for searches. Scheduling code never reads a clock, so it asks a SearchBudget when to stop."""

from __future__ import annotations


class OutOfTime(Exception):
    """A search reached its time limit before it knew the answer. This never means that the pod does not fit."""


class SearchBudget:
    """The time that a request may spend searching. This base class has no limit; `commit.timer.Timer` has one."""

    def check(self) -> None:
        """Raise OutOfTime if the time is used up. A search should call this at least once a millisecond."""

    def next_search(self) -> None:
        """Called when work starts on another pod or gang, since each has a time limit of its own."""
