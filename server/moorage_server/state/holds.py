"""Looks up a cluster's holds and reservations, and finds the ones whose time has run out.

A hold is the room that Reserve keeps for one pod. A reservation is the set of holds that one Reserve call made.

Its lease is the time until those holds expire. A tombstone is the record that remembers a deleted object's UID for a
while.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from moorage_server.model.base import same_uid
from moorage_server.state.records import Hold, Record, Reservation, Tombstone
from moorage_server.state.undecoded import DecodingView

KEPT_WITHOUT_REQUEST_ID = 128
"""How many ended reservations without a request id are always kept. They are deleted once there are twice as many."""


class HoldIndex:
    def __init__(self, by_id: DecodingView[Hold]) -> None:
        self.by_id = by_id
        self.reservations: dict[str, Reservation] = {}
        self.by_request: dict[tuple[str, str], Reservation] = {}
        """By owner and request id."""
        self.nominated: dict[str, Hold] = {}
        """By id, the holds that can start only after their preemption victims are gone."""
        self._ids_by_pod: dict[str, tuple[str, ...]] = {}
        self._hold_counts: dict[str, int] = {}

    def named(self, pod_key: str) -> tuple[Hold, ...]:
        """The holds of every pod with this namespace/name. A pod that was recreated may have one for each UID."""
        ids = self._ids_by_pod.get(pod_key)
        return tuple([self.by_id[hold_id] for hold_id in ids]) if ids else ()

    def of_pod(self, pod_key: str, uid: str) -> Hold | None:
        """The pod's hold. An exact UID is preferred, but an empty UID on either side also matches."""
        if pod_key not in self._ids_by_pod:
            return None
        matching = (hold for hold in self.named(pod_key) if same_uid(hold.pod.meta.uid, uid))
        return min(matching, key=lambda hold: hold.pod.meta.uid != uid, default=None)

    def of_reservation(self, reservation: Reservation) -> list[Hold]:
        """The reservation's remaining holds. A pod whose hold ended may have a newer one, in another reservation."""
        holds = map(self.by_id.get, reservation.holds)
        return [hold for hold in holds if hold is not None and hold.reservation == reservation.id]

    def count_in(self, reservation_id: str) -> int:
        """How many holds the reservation still has."""
        return self._hold_counts.get(reservation_id, 0)

    def put_hold(self, hold_id: str, old: Hold | None, new: Hold | None) -> None:
        if old is not None:
            del self.by_id.decoded[hold_id]
            self.nominated.pop(hold_id, None)
            self.count(hold_id, old.reservation, -1)
        if new is not None:
            self.by_id.decoded[hold_id] = new
            if new.victims:
                self.nominated[hold_id] = new
            self.count(hold_id, new.reservation, 1)

    def count(self, hold_id: str, reservation_id: str, step: int) -> None:
        """File a hold under its pod and its reservation if `step` is 1, or take it out if it is -1."""
        # A hold's id is its pod's namespace/name, a slash and a UID.
        pod_key = hold_id[: hold_id.find("/", hold_id.find("/") + 1)]
        ids = self._ids_by_pod.pop(pod_key, ())
        if step > 0:
            self._ids_by_pod[pod_key] = tuple(sorted((*ids, hold_id))) if ids else (hold_id,)
        elif len(ids) > 1:
            self._ids_by_pod[pod_key] = tuple(other for other in ids if other != hold_id)
        if remaining := self._hold_counts.pop(reservation_id, 0) + step:
            self._hold_counts[reservation_id] = remaining

    def put_reservation(self, old: Reservation | None, new: Reservation | None) -> None:
        if old is not None:
            del self.reservations[old.id]
            if self.by_request.get((old.owner, old.request_id)) is old:
                del self.by_request[old.owner, old.request_id]
        if new is not None:
            self.reservations[new.id] = new
            if new.request_id:
                self.by_request[new.owner, new.request_id] = new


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
    return _next_second(record.forget_at) if isinstance(record, Tombstone) else 0


def _next_second(time: int) -> int:
    """Deleting records is not urgent, so those of a whole second share a commit."""
    return time + -time % 1_000_000
