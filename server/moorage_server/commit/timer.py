"""The time limits of one request: the caller's deadline, the limit on searching, and its time slice.

Requests take turns on a replica, the server's in-memory copy of a cluster. The time slice is how long one may run while
others wait. A search is the work of finding a node, devices and volumes for one pod.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from moorage_server.model.call_errors import Abandoned
from moorage_server.model.search_budget import OutOfTime, SearchBudget

SEARCH_SECONDS = 5.0
"""How long the search for one pod may take before the answer is UNDECIDED."""
_SEARCHES_PER_REQUEST = 6
"""All the searches of a request together may take this many times the limit for one pod."""
_REPLY_SECONDS = 0.1
"""A search stops this long before the caller's deadline, so that the caller hears "undecided" and not a time-out."""
_POLL_SECONDS = 0.02
"""How often to ask whether the caller has cancelled."""
_PAUSE_SECONDS = 0.02
"""Searches call `check` far more often than this, so a longer gap was spent building an index or waiting for a CPU."""


class TimeSliceExceeded(Exception):
    """The request is slow, and others wait for it. It is undone, and starts again in the queue for slow requests."""


class Timer(SearchBudget):
    """Searches call its methods now and then, and it raises an exception when one of the limits has passed."""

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
        self._slice_end = self._last_search_end = self._search_end = math.inf
        self._checked_at, self._extension_left = self.arrived, 0.0
        self._others_wait: Callable[[], bool] = lambda: False

    def start_time_slice(self, seconds: float, others_wait: Callable[[], bool]) -> None:
        """The request starts, or starts again. After this many seconds it is stopped if `others_wait()` is true."""
        now, self._others_wait = monotonic(), others_wait
        self._poll(now)
        self._slice_end, self._checked_at, self._extension_left = now + seconds, now, 2 * seconds
        # With a very short deadline, at most a quarter of the time is kept for the reply.
        margin = min(_REPLY_SECONDS, (self._deadline - self.arrived) / 4)
        limit = now + _SEARCHES_PER_REQUEST * self._search_seconds
        self._search_end = self._last_search_end = min(limit, self._deadline - margin)

    def next_search(self) -> None:
        """Start the time limit for the next pod's search."""
        now = monotonic()
        self._check_time_slice(now)
        self._search_end = min(now + self._search_seconds, self._last_search_end)

    def check(self) -> None:
        """Raise OutOfTime, TimeSliceExceeded or Abandoned if the search, the slice or the call must end."""
        now = monotonic()
        if now > self._search_end:
            raise OutOfTime
        self._check_time_slice(now)

    def check_wanted(self) -> None:
        """Raise Abandoned if the caller has cancelled or its deadline has passed."""
        self._poll(monotonic())

    def is_wanted(self) -> bool:
        """Whether the caller still waits for the answer."""
        return monotonic() <= self._deadline and (self._wanted is None or self._wanted())

    def _check_time_slice(self, now: float) -> None:
        # A pause extends the slice, up to a limit: on another replica the request would only build the same indexes.
        if (pause := now - self._checked_at) > _PAUSE_SECONDS:
            self._slice_end += min(pause, self._extension_left)
            self._extension_left = max(self._extension_left - pause, 0)
        self._checked_at = now
        if now > self._slice_end and self._others_wait():
            raise TimeSliceExceeded
        self._poll(now)

    def _poll(self, now: float) -> None:
        if now > self._deadline:
            raise Abandoned("the deadline passed; nothing was written")
        if now > self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            if self._wanted is not None and not self._wanted():
                raise Abandoned("the call was cancelled; nothing was written")
