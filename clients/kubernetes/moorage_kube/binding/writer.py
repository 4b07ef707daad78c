"""Sends a binding's requests to Kubernetes, each within the reservation's lease, and repeats those that may."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from moorage import MoorageError
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.binding.reservation import Reservation

T = TypeVar("T")

FIELD_MANAGER = "moorage"
"""Tells the webhook that a write is within its lease, so that it need not renew that."""
MAX_WAIT_SECONDS = 600.0
_MAX_WRITE_SECONDS = 10.0
_RETRY_SECONDS = 15.0
_ANNOUNCE_AFTER_SECONDS = 2.0
_MAX_CONFLICTS = 32


class AttemptAborted(MoorageError):
    """This attempt to schedule cannot go on, usually because the cluster has changed. The pods are tried again."""


class LeasedWriter:
    """Ends every write one margin before the lease does, and gives the API server the same timeout.

    `slots` limits how many writes all bindings have under way. `on_wait` is told of each long wait, and for what.
    """

    def __init__(
        self,
        kube: Kubernetes,
        reservation: Reservation,
        slots: asyncio.Semaphore,
        on_wait: Callable[[str], Awaitable[object]],
    ) -> None:
        self.kube, self.reservation = kube, reservation
        self.retry_seconds = _RETRY_SECONDS
        """For how long a request is repeated while the API server fails or does not answer."""
        self.writes_settled_at = 0.0
        """After this time, on the monotonic clock, no unanswered write can still take effect."""
        self.pods: set[str] = set()
        """The "namespace/name" of the pods that it writes for. It stops once one of them has lost its room."""
        self._slots, self._on_wait = slots, on_wait

    async def write(self, method: str, path: str, body: Json) -> Json:
        """The write must be safe to repeat, since one that got no answer is sent again."""
        return await self._with_retries(lambda: self._write_once(method, path, body))

    async def read(self, path: str) -> Json:
        return await self._with_retries(lambda: self.kube.get(path))

    async def find(self, path: str) -> Json | None:
        return await self._with_retries(lambda: self.kube.find(path))

    async def wait_for(self, what: str, poll: Callable[[], Awaitable[T | None]]) -> T:
        """Polls until `poll` returns something true, and returns that. The lease is renewed meanwhile."""
        started, pause, announced = time.monotonic(), 0.05, False
        while not (found := await poll()):
            self._require_room()
            if time.monotonic() > started + MAX_WAIT_SECONDS:
                raise AttemptAborted(f"stopped waiting for {what}")
            if not announced and time.monotonic() > started + _ANNOUNCE_AFTER_SECONDS:
                await self._on_wait(what)
                announced = True
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1.0)
        return found

    def _require_room(self) -> None:
        if self.reservation.lost:
            raise self.reservation.lost
        for name, cause in self.reservation.displaced.items():
            if name in self.pods:
                raise AttemptAborted(f"the hold of {name} is displaced: {cause}")

    async def _with_retries(self, send: Callable[[], Awaitable[T]]) -> T:
        started, pause = time.monotonic(), 0.1
        while True:
            async with self._slots:
                try:
                    return await send()
                except KubernetesError as error:
                    limit = MAX_WAIT_SECONDS if error.code == 429 else self.retry_seconds
                    if not error.is_temporary or time.monotonic() > started + limit:
                        raise
                    seconds, pause = error.retry_after or pause, min(2 * pause, 2.0)
                    # Pausing in the slot lets an overloaded API server slow all bindings down. But 500 is how an
                    # admission webhook fails, perhaps for one namespace alone, and that must not stop the others.
                    if error.code != 500:
                        await asyncio.sleep(seconds)
                        continue
            await asyncio.sleep(seconds)

    async def _write_once(self, method: str, path: str, body: Json) -> Json:
        reservation = self.reservation
        if reservation.seconds_to_write < reservation.margin / 2:
            await reservation.renew()
        self._require_room()
        seconds = min(reservation.seconds_to_write, _MAX_WRITE_SECONDS)
        if seconds <= 0:
            raise AttemptAborted("too little of the lease is left to write")
        deadline = time.monotonic() + seconds
        try:
            return await self.kube.send(method, path, body, seconds, fieldManager=FIELD_MANAGER)
        except KubernetesError as error:
            if error.may_have_applied:
                self.writes_settled_at = max(self.writes_settled_at, deadline)
            raise


def conditional_patch(obj: Json, metadata: Json | None = None, **parts: Json) -> Json:
    """A patch that fails with 409 if the object has changed since it was read."""
    return {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"], **(metadata or {})}, **parts}


async def retry_on_conflict(step: Callable[[], Awaitable[T]]) -> T:
    """Repeats a read-modify-write step while it fails with 409 Conflict, up to a limit."""
    for _ in range(_MAX_CONFLICTS):
        try:
            return await step()
        except KubernetesError as error:
            if error.code != 409:
                raise
    return await step()


async def run_all(steps: list[Awaitable[object]]) -> None:
    """Runs the steps at once. It raises the first error only after all have ended, so that none outlives an undo."""
    if len(steps) == 1:
        await steps[0]
        return
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
