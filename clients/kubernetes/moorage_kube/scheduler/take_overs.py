"""Follows the reservations that hold this scheduler's pods elsewhere, and takes over those of a copy that has stopped.

A running copy renews its reservations every few seconds. One whose expiry stays the same for several such periods is
moved to a new reservation, with the same nodes and devices, and bound from here. No room is freed on the way. If the
other copy was only slow, its renewals and releases find nothing, and whatever it still writes is what this copy writes.
"""

from __future__ import annotations

import asyncio
import logging
import time

from moorage import AsyncClient, MoorageError
from moorage.v1 import hold_pb2
from moorage_kube.api.kinds import key_of
from moorage_kube.binding.reservation import Reservation, lease_clock, mirror_margin, renewal_seconds, ttl_for
from moorage_kube.scheduler import metrics
from moorage_kube.scheduler.bindings import Bindings
from moorage_kube.scheduler.queue import QueuedPod, SchedulingQueue

_CHECK_SECONDS = 1.0
_MISSED_RENEWALS = 3

_log = logging.getLogger("moorage.schedule")


class _Followed:
    def __init__(self) -> None:
        self.pods: set[QueuedPod] = set()
        self.expires_at = 0
        self.unchanged_since = time.monotonic()


class TakeOvers:
    def __init__(self, client: AsyncClient, scheduler_name: str, queue: SchedulingQueue, bindings: Bindings) -> None:
        self._client, self._name, self._queue, self._bindings = client, scheduler_name, queue, bindings
        self._followed: dict[str, _Followed] = {}

    def follow(self, queued: QueuedPod, reservation_id: str) -> None:
        """Keeps the pod out of the queue while that reservation holds it."""
        queued.claims_checked = False
        self._queue.move(queued, self._followed.setdefault(reservation_id, _Followed()).pods)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._followed = {key: followed for key, followed in self._followed.items() if followed.pods}
            try:
                margin = await mirror_margin(self._client) if self._followed else 0.0
            except MoorageError:
                # The main loop logs why Moorage cannot be used.
                continue
            for reservation_id, followed in list(self._followed.items()):
                try:
                    await self._check(reservation_id, followed, margin)
                except MoorageError as error:
                    _log.info("reservation %s was not taken over: %s", reservation_id, error)
                    followed.unchanged_since = time.monotonic()

    async def _check(self, reservation_id: str, followed: _Followed, margin: float) -> None:
        found = [each async for each in self._client.list_reservations(reservation_id=reservation_id)]
        reservation = found[0] if found else hold_pb2.Reservation()
        held = {f"{hold.pod.namespace}/{hold.pod.name}" for hold in reservation.holds if not hold.placeholder}
        for queued in list(followed.pods):
            if key_of(queued.pod) not in held:
                self._queue.activate(queued)
        if (expires_at := reservation.expire_time.ToNanoseconds()) != followed.expires_at:
            followed.expires_at, followed.unchanged_since = expires_at, time.monotonic()
        is_silent = time.monotonic() > followed.unchanged_since + _MISSED_RENEWALS * renewal_seconds(margin)
        is_another_copy = reservation.owner == self._name and reservation_id not in self._bindings.tasks
        if expires_at and followed.pods and is_silent and is_another_copy:
            await self._take_over(reservation, margin)

    async def _take_over(self, silent: hold_pb2.Reservation, margin: float) -> None:
        requested_at = lease_clock()
        response = await self._client.take_over(silent.id, owner=self._name, ttl=ttl_for(margin))
        _log.warning("took over reservation %s, which was not being renewed", silent.id)
        metrics.TAKE_OVERS.inc()
        victims = {victim.uid: victim for hold in silent.holds for victim in hold.victims}
        units = await self._bindings.units_of(response.decisions)
        for unit in units:
            # The other copy may have bound these before it stopped. Their holds end when the mirror reports that.
            unit.missing.clear()
            unit.victims = list(victims.values())
            unit.unsettled_until = time.monotonic() + ttl_for(margin) - margin
        reservation = Reservation(self._client, response.reservation_id, margin, requested_at)
        self._bindings.start(reservation, [unit for unit in units if unit.held])
