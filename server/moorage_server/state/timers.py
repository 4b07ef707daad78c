"""Finds the leases that have run out, and the records that have been kept long enough to be deleted.

A reservation is the room that one Reserve call keeps for its pods, and its lease is the time until that expires. A
tombstone is the record that remembers a deleted object's UID for a while.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from moorage_server.state.records import HeldRoom, Record, Reservation, Tombstone

KEPT_WITHOUT_REQUEST_ID = 128
"""How many ended reservations without a request id are always kept. They are deleted once there are twice as many."""


class Timers:
    """When each lease expires, and when each ended reservation or tombstone is to be deleted.

    The times are in a heap. An entry whose record has changed since is dropped when it reaches the top.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[int, str]] = []
        self._due: dict[str, int] = {}
        self._ended_without_request_id: dict[str, int] = {}

    def put(self, key: str, record: Record | None) -> None:
        due = _due_time(record)
        if isinstance(record, Reservation) and record.forget_at and not record.request_id:
            self._ended_without_request_id[key] = record.forget_at
        else:
            self._ended_without_request_id.pop(key, None)
        if not due:
            self._due.pop(key, None)
        elif self._due.get(key) != due:
            self._due[key] = due
            heapq.heappush(self._heap, (due, key))
        # Rebuild the heap once most of its entries are outdated. A sorted list is a valid heap.
        if len(self._heap) > 2 * len(self._due) + 1000:
            self._heap = sorted((due, key) for key, due in self._due.items())

    def earliest(self) -> int | None:
        """The earliest of the times, or None if there are none."""
        key = self.first_expired(2**63)
        return None if key is None else self._due[key]

    def first_due(self, now: int) -> str | None:
        """The key of a record that is expired or surplus, if there is one."""
        return self.first_expired(now) or next(self.surplus(), None)

    def surplus(self) -> Iterator[str]:
        """The keys of the ended reservations that are deleted before their time. They only explain late calls."""
        ended = self._ended_without_request_id
        if len(ended) <= 2 * KEPT_WITHOUT_REQUEST_ID:
            return iter(())
        newest = set(heapq.nlargest(KEPT_WITHOUT_REQUEST_ID, ended, key=ended.__getitem__))
        return (key for key in ended if key not in newest)

    def first_expired(self, now: int) -> str | None:
        """The key of a record whose time has come, if there is one."""
        while self._heap and self._heap[0][0] <= now:
            due, key = self._heap[0]
            if self._due.get(key) == due:
                return key
            heapq.heappop(self._heap)
        return None


def _due_time(record: Record | None) -> int:
    """When the record expires or is to be deleted. Zero means never."""
    if isinstance(record, Reservation):
        return _next_second(record.forget_at) or record.deadline
    if isinstance(record, HeldRoom):
        return record.deadline or record.forget_at
    return _next_second(record.forget_at) if isinstance(record, Tombstone) else 0


def _next_second(time: int) -> int:
    """Deleting records is not urgent, so those of a whole second share a commit."""
    return time + -time % 1_000_000
