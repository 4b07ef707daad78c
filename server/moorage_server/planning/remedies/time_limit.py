"""Divides the time of one FindRemedies call among its searches.

It counts the thread's CPU time, so that a busy machine gives the same answer. The request's own limits apply as well.
"""

from __future__ import annotations

from time import monotonic, thread_time

from moorage_server.model.search_budget import OutOfTime, SearchBudget

_FIRST_PART = 0.8
"""A planner that is stopped still has to check its best plan, so it is stopped before all of its time is used."""


class TimeLimit(SearchBudget):
    def __init__(self, request: SearchBudget, seconds: float) -> None:
        self._request, self._last_end = request, thread_time() + seconds
        self.start(1)

    def start(self, fraction: float) -> bool:
        """Give the next search this part of the time that is left. False if none is."""
        now = thread_time()
        seconds = (self._last_end - now) * fraction
        self._stop, self._end, self._next_look = now + seconds * _FIRST_PART, now + seconds, 0.0
        return seconds > 0

    def check(self) -> None:
        self._request.check()
        # The CPU clock is slow to read, and cannot run ahead of the other.
        if monotonic() >= self._next_look:
            if (left := self._stop - thread_time()) <= 0:
                raise OutOfTime
            self._next_look = monotonic() + left

    def next_search(self) -> None:
        """Unlike a request's own limit, this raises too, since placing plain pods one by one never calls `check`."""
        self._request.next_search()
        try:
            self.check()
        except OutOfTime:
            # The search has been stopped, and now gets the rest of its time to check its best plan.
            self._stop = self._end
            self.check()
