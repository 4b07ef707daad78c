"""How long a request may run."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from moorage_server.model.budget import Budget, OutOfTime
from moorage_server.model.call_errors import Abandoned

SEARCH_SECONDS = 5.0
_SEARCHES_A_REQUEST = 6
"""A request may search for this many times the limit of one pod."""
_REPLY_SECONDS = 0.1
"""A search stops this long before the caller's deadline, so that the caller hears "undecided" and not a time-out."""
_POLL_SECONDS = 0.02
_PAUSE_SECONDS = 0.02
"""Searches check far more often than this. A longer gap went on building an index, or waiting for a processor."""


class TimeSliceExceeded(Exception):
    """The request is too slow for a lane that others wait on. It is undone, and starts again in the slow lane."""


class Timer(Budget):
    def __init__(
        self,
        seconds: float | None = None,
        wanted: Callable[[], bool] | None = None,
        search_seconds: float = SEARCH_SECONDS,
    ) -> None:
        """`seconds` is the time to the caller's deadline, and `wanted` says whether the caller still waits."""
        self.arrived = monotonic()
        self._deadline = math.inf if seconds is None else self.arrived + seconds
        self._wanted = wanted
        self._search_seconds = search_seconds
        self._next_poll = self.arrived + _POLL_SECONDS
        self._lane_end = self._last_search_end = self._search_end = math.inf
        self._checked_at, self._grace = self.arrived, 0.0
        self._others_wait: Callable[[], bool] = bool

    def start_time_slice(self, seconds: float, others_wait: Callable[[], bool]) -> None:
        """The request starts, or starts again, in a lane that it must leave after this long if others wait for it."""
        now, self._others_wait = monotonic(), others_wait
        self._poll(now)
        self._lane_end, self._checked_at, self._grace = now + seconds, now, 2 * seconds
        margin = min(_REPLY_SECONDS, (self._deadline - self.arrived) / 4)
        limit = now + _SEARCHES_A_REQUEST * self._search_seconds
        self._search_end = self._last_search_end = min(limit, self._deadline - margin)

    def next_search(self) -> None:
        now = monotonic()
        self._yield_if_due(now)
        self._search_end = min(now + self._search_seconds, self._last_search_end)

    def check(self) -> None:
        now = monotonic()
        if now > self._search_end:
            raise OutOfTime
        self._yield_if_due(now)

    def check_wanted(self) -> None:
        self._poll(monotonic())

    def _yield_if_due(self, now: float) -> None:
        # Starting again on another replica would only build the same indexes a second time.
        if (pause := now - self._checked_at) > _PAUSE_SECONDS:
            self._lane_end += min(pause, self._grace)
            self._grace = max(self._grace - pause, 0)
        self._checked_at = now
        if now > self._lane_end and self._others_wait():
            raise TimeSliceExceeded
        self._poll(now)

    def _poll(self, now: float) -> None:
        if now > self._deadline:
            raise Abandoned("the deadline passed; nothing was written")
        if now > self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            if self._wanted is not None and not self._wanted():
                raise Abandoned("the call was cancelled; nothing was written")
