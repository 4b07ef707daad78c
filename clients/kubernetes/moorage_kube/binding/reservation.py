"""A reservation whose pods are being bound, and the margin of time that makes binding them safe.

Moorage keeps a reserved node and devices only until the reservation's lease (a time limit, not a Lease object) expires.
It learns of a write to Kubernetes later, through the mirror, `moorage sync`. If the lease expired in between, Moorage
could give the same resources out again. So every write ends one margin before the lease does.

The client's own Lease releases what was not confirmed when its block ends. That is unsafe once a write was sent.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from moorage import Aborted, AsyncClient, DeadlineExceeded, FailedPrecondition, MoorageError, NotFound, Unavailable
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.hold_pb2 import HOLD_PHASE_LEASED, Hold

T = TypeVar("T")

# The store's clock may run a little faster than this process's.
_TRUSTED_FRACTION = 0.95
_MAX_RENEWAL_SECONDS = 2.5
_RETRY_SECONDS = 0.5
# Unlike the monotonic clock, this one keeps running while the machine sleeps.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def lease_clock() -> float:
    return time.clock_gettime(_CLOCK)


def name_of(pod: ObjectRef) -> str:
    return f"{pod.namespace}/{pod.name}"


async def mirror_margin(client: AsyncClient) -> float:
    """The most seconds by which Moorage's copy of the cluster can be behind while it accepts reservations."""
    described = await client.describe()
    if not described.mirror.enabled:
        raise FailedPrecondition("the cluster is not mirrored; run `moorage sync`")
    if described.not_ready:
        raise FailedPrecondition(f"the cluster may be out of date, because {described.not_ready}; check `moorage sync`")
    # The silence limit is how long Moorage trusts the mirror after a heartbeat. At that heartbeat, the mirror may
    # already have lagged by as much again.
    return 2 * described.mirror.silence_limit.ToNanoseconds() / 1e9


def ttl_for(margin: float) -> float:
    """Writes must end one margin before the lease does, which leaves another margin in which to make them."""
    return 2 * margin


def renewal_seconds(margin: float) -> float:
    """Far more often than the lease needs, because the renewals also show other copies that this one is running."""
    return min(_MAX_RENEWAL_SECONDS, margin / 3)


class Reservation:
    """`requested_at` is the `lease_clock` from just before the call that made it, which errs on the safe side."""

    def __init__(self, client: AsyncClient, reservation_id: str, margin: float, requested_at: float) -> None:
        self.client, self.id, self.margin = client, reservation_id, margin
        self.lost: MoorageError | None = None
        """The server's error, once the reservation has ended."""
        self.displaced: dict[str, str] = {}
        """By "namespace/name", why a pod's hold has lost its room. The lease is not extended until it is released."""
        self._renewed_at = requested_at
        self._holds: dict[str, Hold] = {}
        self._listing, self._listed_at = asyncio.Lock(), 0.0

    @property
    def seconds_to_write(self) -> float:
        """How long a write that is sent now may take."""
        return self._renewed_at + ttl_for(self.margin) * _TRUSTED_FRACTION - self.margin - lease_clock()

    async def renew(self) -> None:
        """Also checks that every hold still fits. One that does not is put in `displaced`, and the others may go on."""
        try:
            await self._despite_outage(self._renew_once)
        except (FailedPrecondition, NotFound) as error:
            holds = {} if isinstance(error, NotFound) else await self.holds()
            if not any(hold.phase == HOLD_PHASE_LEASED for hold in holds.values()):
                self.lost = error
                raise
            self.displaced |= {name: hold.displaced for name, hold in holds.items() if hold.displaced}

    async def holds(self) -> dict[str, Hold]:
        """By "namespace/name", as of some moment after this call began. Concurrent callers share a request."""
        asked_at = lease_clock()
        async with self._listing:
            if self._listed_at <= asked_at:
                started_at = lease_clock()
                self._holds, self._listed_at = await self._despite_outage(self._list_holds), started_at
        return self._holds

    async def keep_renewing(self) -> None:
        while not self.lost:
            await asyncio.sleep(renewal_seconds(self.margin))
            with suppress(MoorageError):
                await self.renew()

    async def _renew_once(self) -> None:
        requested_at = lease_clock()
        # A short timeout leaves time for another attempt.
        await self.client.using(timeout=self.margin / 2).renew(self.id, ttl=ttl_for(self.margin))
        self._renewed_at = max(self._renewed_at, requested_at)

    async def _list_holds(self) -> dict[str, Hold]:
        found = self.client.list_reservations(reservation_id=self.id)
        return {name_of(hold.pod): hold async for each in found for hold in each.holds}

    async def _despite_outage(self, call: Callable[[], Awaitable[T]]) -> T:
        """Tries for as long as the lease lasts, because victims may be evicted or a gang half bound by now."""
        while True:
            try:
                return await call()
            except (Aborted, DeadlineExceeded, Unavailable):
                if lease_clock() > self._renewed_at + ttl_for(self.margin):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
