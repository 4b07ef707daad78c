"""`Lease` and `AsyncLease`: a reservation that is renewed in the background while the caller binds its pods.

A reservation holds nodes and devices for pods, and expires after its TTL unless it is renewed or confirmed.
`Client.lease` wraps one in a `with` block. Leaving the block releases the pods that were not confirmed.
`_LeaseState` has the bookkeeping, and its two subclasses add blocking or asyncio calls.
"""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Protocol

from moorage import _calls as calls
from moorage._arguments import PodName, ReserveKeywords
from moorage._calls import PreparedCall, ResponseT
from moorage._errors import FailedPrecondition, InvalidArgument, MoorageError, NotFound
from moorage._manifests import Manifests
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_PLACED, Decision
from moorage.v1.placement_pb2 import ConfirmResponse, ReleaseResponse, RenewResponse, ReserveResponse

_DEFAULT_TTL_SECONDS = 300.0
# The client relies on only this much of the TTL, since the server's clock may run a little faster than its own.
_TRUSTED_TTL_FRACTION = 0.95
# Unlike the monotonic clock, this one keeps running while the machine sleeps.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", None)

_log = logging.getLogger("moorage")


def _now() -> float:
    return time.monotonic() if _CLOCK is None else time.clock_gettime(_CLOCK)


def _pod_key(pod: ObjectRef) -> tuple[str, str]:
    return pod.namespace or "default", pod.name


class SendCall(Protocol):
    """All that a lease needs from its client: a function that sends a call and returns the response."""

    def __call__(self, call: PreparedCall[ResponseT], max_timeout: float = ...) -> ResponseT: ...


class AsyncSendCall(Protocol):
    async def __call__(self, call: PreparedCall[ResponseT], max_timeout: float = ...) -> ResponseT: ...


class _LeaseState:
    """What the client knows about its reservation: which pods are unconfirmed, and how long the lease will last.

    The TTL is counted on the local clock from just before each request was sent. That errs on the safe side, and
    does not need the client's and the server's clocks to agree.
    """

    def __init__(self, call: PreparedCall[ReserveResponse], response: ReserveResponse, sent: float) -> None:
        self.response = response
        """The response of the Reserve call."""
        self.lost: MoorageError | None = None
        """Set to the server's error once the reservation has ended or is displaced (it can no longer be honoured)."""
        self._ttl: float = call.request.ttl.ToNanoseconds() / 1e9 or _DEFAULT_TTL_SECONDS
        self._renewed_at = sent
        self._unconfirmed = {
            _pod_key(decision.pod): decision.pod
            for decision in response.decisions
            if decision.outcome == OUTCOME_PLACED
        }
        self._has_confirmed_pods = False
        self._maybe_confirmed: set[tuple[str, str]] = set()

    @property
    def reservation_id(self) -> str:
        """Empty if nothing was placed."""
        return self.response.reservation_id

    @property
    def decisions(self) -> Sequence[Decision]:
        return self.response.decisions

    @property
    def stands(self) -> bool:
        """Whether the reservation holds anything and, as far as the client knows, has not expired or been lost."""
        return self.remaining > 0

    @property
    def remaining(self) -> float:
        """The seconds that the lease will last even if no renewal succeeds. Infinite once every pod is confirmed."""
        if not self._unconfirmed:
            return math.inf if self._has_confirmed_pods else 0.0
        if self.lost:
            return 0.0
        return max(0.0, self._renewed_at + self._ttl * _TRUSTED_TTL_FRACTION - _now())

    def _renew_call(self) -> PreparedCall[RenewResponse]:
        return calls.renew(self.reservation_id, ttl=self._ttl)

    def _needs_renewing(self) -> bool:
        return bool(self._unconfirmed) and not self.lost

    def _seconds_until_renewal(self) -> float:
        """A renewal is due after a third of the TTL. One that is overdue, because it failed, is retried shortly."""
        return max(self._renewed_at + self._ttl / 3 - _now(), min(self._ttl / 20, 1.0))

    @contextmanager
    def _recording_renewal(self) -> Iterator[None]:
        """Wraps a Renew call, and records whether it extended the lease or found it lost."""
        sent = _now()
        try:
            yield
        except (FailedPrecondition, NotFound) as error:
            self.lost = error
            raise
        self._renewed_at = max(self._renewed_at, sent)

    @contextmanager
    def _recording_confirmation(self, call: PreparedCall[ConfirmResponse]) -> Iterator[None]:
        """Wraps a Confirm call, and records its result.

        If no answer comes, the pods stay in `_maybe_confirmed` and are never released automatically. The caller has
        bound them, so releasing them would let other pods take what they use.
        """
        # A Confirm that names no pods confirms all of them.
        keys = set(map(_pod_key, call.request.pods)) or set(self._unconfirmed)
        newly_marked = keys - self._maybe_confirmed
        self._maybe_confirmed |= newly_marked
        try:
            yield
        except (FailedPrecondition, InvalidArgument, NotFound) as error:
            # The server refused the call, so these pods count as unconfirmed again.
            self._maybe_confirmed -= newly_marked
            if isinstance(error, FailedPrecondition) and not call.request.pods:
                self.lost = error
            raise
        self._has_confirmed_pods = True
        self._forget(keys)

    def _record_release(self, call: PreparedCall[ReleaseResponse]) -> None:
        # A Release that names no pods ends the whole reservation, including its confirmed pods.
        if not call.request.pods:
            self._has_confirmed_pods = False
        self._forget(set(map(_pod_key, call.request.pods)) or set(self._unconfirmed))

    def _forget(self, keys: set[tuple[str, str]]) -> None:
        for key in keys:
            self._unconfirmed.pop(key, None)

    @contextmanager
    def _ending(self) -> Iterator[list[ObjectRef]]:
        """Wraps the final Release call, and yields the pods to release.

        A failure is only logged. Raising it could hide the caller's own error, and the reservation expires anyway.
        """
        try:
            yield [pod for key, pod in self._unconfirmed.copy().items() if key not in self._maybe_confirmed]
        except MoorageError as error:
            _log.warning("reservation %s was not released, and will expire: %s", self.reservation_id, error)
        finally:
            self._unconfirmed = {}


class Lease(_LeaseState):
    """A reservation that is being renewed. `Client.lease` makes it."""

    _send: SendCall

    def confirm(self, pods: PodName | Iterable[PodName] | None = None) -> ConfirmResponse:
        """Tells Moorage that the given pods, or all, are bound. Leaving the block then does not release them."""
        call = calls.confirm(self.reservation_id, pods)
        with self._recording_confirmation(call):
            return self._send(call)

    def release(self, pods: PodName | Iterable[PodName] | None = None) -> ReleaseResponse:
        """Frees what is held for the given pods, or for all, without waiting for the end of the block."""
        call = calls.release(self.reservation_id, pods)
        response = self._send(call)
        self._record_release(call)
        return response

    def renew(self) -> RenewResponse:
        """Renews at once, which also checks that the reservation is still valid. Call it just before binding a pod."""
        return self._renew(max_timeout=math.inf)

    def _renew(self, max_timeout: float) -> RenewResponse:
        with self._recording_renewal():
            return self._send(self._renew_call(), max_timeout)

    def _renew_periodically(self, stop: threading.Event) -> None:
        """Runs in the background. Each renewal has a short timeout, so that a stuck one leaves time for another."""
        while not stop.wait(self._seconds_until_renewal()) and self._needs_renewing():
            with suppress(MoorageError):
                self._renew(max_timeout=self._ttl / 3)


class AsyncLease(_LeaseState):
    """A reservation that is being renewed. `AsyncClient.lease` makes it."""

    _send: AsyncSendCall

    async def confirm(self, pods: PodName | Iterable[PodName] | None = None) -> ConfirmResponse:
        """Tells Moorage that the given pods, or all, are bound. Leaving the block then does not release them."""
        call = calls.confirm(self.reservation_id, pods)
        with self._recording_confirmation(call):
            return await self._send(call)

    async def release(self, pods: PodName | Iterable[PodName] | None = None) -> ReleaseResponse:
        """Frees what is held for the given pods, or for all, without waiting for the end of the block."""
        call = calls.release(self.reservation_id, pods)
        response = await self._send(call)
        self._record_release(call)
        return response

    async def renew(self) -> RenewResponse:
        """Renews at once, which also checks that the reservation is still valid. Call it just before binding a pod."""
        return await self._renew(max_timeout=math.inf)

    async def _renew(self, max_timeout: float) -> RenewResponse:
        with self._recording_renewal():
            return await self._send(self._renew_call(), max_timeout)

    async def _renew_periodically(self) -> None:
        """Runs in the background. Each renewal has a short timeout, so that a stuck one leaves time for another."""
        while self._needs_renewing():
            await asyncio.sleep(self._seconds_until_renewal())
            with suppress(MoorageError):
                await self._renew(max_timeout=self._ttl / 3)


@contextmanager
def open_lease(send: SendCall, manifests: Manifests, options: ReserveKeywords) -> Iterator[Lease]:
    """Reserves, renews on a thread while the block runs, and then releases the pods that were not confirmed."""
    call, sent = calls.reserve(manifests, **options), _now()
    lease = Lease(call, send(call), sent)
    lease._send = send
    stop = threading.Event()
    try:
        if lease._needs_renewing():
            if options.get("request_id"):
                # The response may repeat that of an earlier request with this id, so the lease's start is unknown.
                lease.renew()
            threading.Thread(target=lease._renew_periodically, args=(stop,), name="moorage-lease", daemon=True).start()
        yield lease
    finally:
        stop.set()
        with lease._ending() as pods:
            if pods:
                lease.release(pods)


@asynccontextmanager
async def open_async_lease(
    send: AsyncSendCall, manifests: Manifests, options: ReserveKeywords
) -> AsyncIterator[AsyncLease]:
    """Like `open_lease`, and renews in an asyncio task."""
    call, sent = calls.reserve(manifests, **options), _now()
    lease = AsyncLease(call, await send(call), sent)
    lease._send = send
    renewal_task = asyncio.create_task(lease._renew_periodically())
    try:
        if lease._needs_renewing() and options.get("request_id"):
            await lease.renew()
        yield lease
    finally:
        renewal_task.cancel()
        with lease._ending() as pods:
            if pods:
                await lease.release(pods)
