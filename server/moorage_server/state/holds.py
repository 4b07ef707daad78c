"""Looks up a cluster's holds and reservations.

A hold is the room that Reserve keeps for one pod. A reservation is the set of holds that one Reserve call made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from moorage_server.model.base import same_uid
from moorage_server.state.outlines import HOLD_PREFIX, OutlinedPod
from moorage_server.state.records import Hold, Reservation
from moorage_server.state.undecoded import DecodingView


class HoldIndex:
    def __init__(self, by_id: DecodingView[Hold]) -> None:
        self.by_id = by_id
        self.reservations: dict[str, Reservation] = {}
        self.by_request: dict[tuple[str, str], Reservation] = {}
        """By owner and request id."""
        self.nominated: dict[str, Hold] = {}
        """By id, the holds that can start only after their preemption victims are gone."""
        self.planned: dict[str, Hold] = {}
        """By id, the placeholders of held plans."""
        self.replacements: Counter[str] = Counter()
        """By pod key, how many of its holds replace a pod that a plan moves."""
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
            if old.planned:
                self.planned.pop(hold_id, None)
                if old.replaces and (count := self.replacements.pop(old.pod.meta.key) - 1):
                    self.replacements[old.pod.meta.key] = count
            self._count((hold_id,), old.reservation, -1)
        if new is not None:
            self.by_id.decoded[hold_id] = new
            if new.victims:
                self.nominated[hold_id] = new
            if new.planned:
                if new.placeholder:
                    self.planned[hold_id] = new
                if new.replaces:
                    self.replacements[new.pod.meta.key] += 1
            self._count((hold_id,), new.reservation, 1)

    def count_outlines(self, pods: Iterable[OutlinedPod], step: int) -> None:
        """Count the undecoded holds among these if `step` is 1, or stop counting them if it is -1."""
        for reservation_id, run in groupby(pods, attrgetter("reservation")):
            if reservation_id is not None:
                self._count([pod.key[len(HOLD_PREFIX) :] for pod in run], reservation_id, step)

    def _count(self, hold_ids: Sequence[str], reservation_id: str, step: int) -> None:
        ids_by_pod = self._ids_by_pod
        for hold_id in hold_ids:
            # A hold's id is its pod's namespace/name, a slash and a UID.
            pod_key = hold_id[: hold_id.find("/", hold_id.find("/") + 1)]
            ids = ids_by_pod.pop(pod_key, ())
            if step > 0:
                ids_by_pod[pod_key] = tuple(sorted((*ids, hold_id))) if ids else (hold_id,)
            elif len(ids) > 1:
                ids_by_pod[pod_key] = tuple(other for other in ids if other != hold_id)
        if remaining := self._hold_counts.pop(reservation_id, 0) + step * len(hold_ids):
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
