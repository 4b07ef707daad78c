"""A reservation that renews itself, and gives back what was not confirmed."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING

from moorage import _calls as calls
from moorage._arguments import PodName, ReserveOptions
from moorage._calls import Call
from moorage._errors import FailedPrecondition, InvalidArgument, MoorageError, NotFound
from moorage._manifests import Manifests
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_PLACED, Decision
from moorage.v1.placement_pb2 import ConfirmResponse, ReleaseResponse, RenewResponse, ReserveResponse

if TYPE_CHECKING:
    from moorage._async_client import AsyncClient
    from moorage._client import Client

_DEFAULT_TTL = 300.0
# The store's clock may run a little faster than this machine's.
_TRUSTED_SHARE = 0.95
# Unlike the monotonic clock, this one goes on while the machine sleeps.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", None)

_log = logging.getLogger("moorage")


def _now() -> float:
    return time.monotonic() if _CLOCK is None else time.clock_gettime(_CLOCK)


def _key(pod: ObjectRef) -> tuple[str, str]:
    return pod.namespace or "default", pod.name


class _Terms:
    """What is known of a lease. Time counts from before a request was sent, so clocks need not agree."""

    def __init__(self, call: Call[ReserveResponse], response: ReserveResponse, sent: float) -> None:
        self.response = response
        """Reserve's answer."""
        self.lost: MoorageError | None = None
        """The error with which a worker said that the lease has ended or is displaced."""
        self._ttl: float = call.request.ttl.ToNanoseconds() / 1e9 or _DEFAULT_TTL
        self._since = sent
        self._leased = {_key(each.pod): each.pod for each in response.decisions if each.outcome == OUTCOME_PLACED}
        self._confirmed = False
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
        """Whether something is held, and as far as is known, its lease has not run out."""
        return self.remaining > 0

    @property
    def remaining(self) -> float:
        """The seconds for which the lease will last even if no renewal gets through. Infinite once all is confirmed."""
        if not self._leased:
            return math.inf if self._confirmed else 0.0
        return 0.0 if self.lost else max(0.0, self._since + self._ttl * _TRUSTED_SHARE - _now())

    def _renewal(self) -> Call[RenewResponse]:
        return calls.renew(self.reservation_id, ttl=self._ttl)

    def _needs_renewing(self) -> bool:
        return bool(self._leased) and not self.lost

    def _until_renewal(self) -> float:
        """A third of the way through the lease; after a failure, soon."""
        return max(self._since + self._ttl / 3 - _now(), min(self._ttl / 20, 1.0))

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        sent = _now()
        try:
            yield
        except (FailedPrecondition, NotFound) as error:
            self.lost = error
            raise
        self._since = max(self._since, sent)

    @contextmanager
    def _confirming(self, call: Call[ConfirmResponse]) -> Iterator[None]:
        """A pod whose Confirm got no answer is bound all the same. Releasing it would give its place away."""
        keys = set(map(_key, call.request.pods)) or set(self._leased)
        doubted = keys - self._maybe_confirmed
        self._maybe_confirmed |= doubted
        try:
            yield
        except (FailedPrecondition, InvalidArgument, NotFound) as error:
            self._maybe_confirmed -= doubted
            if isinstance(error, FailedPrecondition) and not call.request.pods:
                self.lost = error
            raise
        self._confirmed = True
        self._forget(keys)

    def _released(self, call: Call[ReleaseResponse]) -> None:
        self._confirmed = self._confirmed and bool(call.request.pods)
        self._forget(set(map(_key, call.request.pods)) or set(self._leased))

    def _forget(self, keys: set[tuple[str, str]]) -> None:
        for key in keys:
            self._leased.pop(key, None)

    @contextmanager
    def _ending(self) -> Iterator[list[ObjectRef]]:
        """Gives the pods to release. A failure must not hide the caller's own error, and expiry mends it."""
        try:
            yield [pod for key, pod in self._leased.copy().items() if key not in self._maybe_confirmed]
        except MoorageError as error:
            _log.warning("reservation %s was not released, and will expire: %s", self.reservation_id, error)
        finally:
            self._leased = {}


class Lease(_Terms):
    """A reservation that is being renewed. `Client.lease` makes it."""

    _client: Client

    def confirm(self, pods: PodName | Iterable[PodName] | None = None) -> ConfirmResponse:
        """Says that the pods, or all of them, are bound. Leaving the block no longer releases them."""
        call = calls.confirm(self.reservation_id, pods)
        with self._confirming(call):
            return self._client._send(call)

    def release(self, pods: PodName | Iterable[PodName] | None = None) -> ReleaseResponse:
        """Ends the holds of the pods, or all of them, now."""
        call = calls.release(self.reservation_id, pods)
        response = self._client._send(call)
        self._released(call)
        return response

    def renew(self) -> RenewResponse:
        """Renews now, and so checks that nothing has displaced the holds. Do it before a write that relies on them."""
        return self._renew(self._client)

    def _renew(self, client: Client) -> RenewResponse:
        with self._renewing():
            return client._send(self._renewal())

    def _keep(self, stop: threading.Event) -> None:
        hasty = self._client.using(timeout=min(self._client._timeout, self._ttl / 3))
        while not stop.wait(self._until_renewal()) and self._needs_renewing():
            with suppress(MoorageError):
                self._renew(hasty)


class AsyncLease(_Terms):
    """A reservation that is being renewed. `AsyncClient.lease` makes it."""

    _client: AsyncClient

    async def confirm(self, pods: PodName | Iterable[PodName] | None = None) -> ConfirmResponse:
        """Says that the pods, or all of them, are bound. Leaving the block no longer releases them."""
        call = calls.confirm(self.reservation_id, pods)
        with self._confirming(call):
            return await self._client._send(call)

    async def release(self, pods: PodName | Iterable[PodName] | None = None) -> ReleaseResponse:
        """Ends the holds of the pods, or all of them, now."""
        call = calls.release(self.reservation_id, pods)
        response = await self._client._send(call)
        self._released(call)
        return response

    async def renew(self) -> RenewResponse:
        """Renews now, and so checks that nothing has displaced the holds. Do it before a write that relies on them."""
        return await self._renew(self._client)

    async def _renew(self, client: AsyncClient) -> RenewResponse:
        with self._renewing():
            return await client._send(self._renewal())

    async def _keep(self) -> None:
        hasty = self._client.using(timeout=min(self._client._timeout, self._ttl / 3))
        while self._needs_renewing():
            await asyncio.sleep(self._until_renewal())
            with suppress(MoorageError):
                await self._renew(hasty)


@contextmanager
def leased(client: Client, manifests: Manifests, options: ReserveOptions) -> Iterator[Lease]:
    call, sent = calls.reserve(manifests, **options), _now()
    held = Lease(call, client._send(call), sent)
    held._client = client
    stop = threading.Event()
    try:
        if held._needs_renewing():
            if options.get("request_id"):
                # The answer may be that of an earlier request, whose lease began who knows when.
                held.renew()
            threading.Thread(target=held._keep, args=(stop,), name="moorage-lease", daemon=True).start()
        yield held
    finally:
        stop.set()
        with held._ending() as pods:
            if pods:
                held.release(pods)


@asynccontextmanager
async def leased_async(client: AsyncClient, manifests: Manifests, options: ReserveOptions) -> AsyncIterator[AsyncLease]:
    call, sent = calls.reserve(manifests, **options), _now()
    held = AsyncLease(call, await client._send(call), sent)
    held._client = client
    keeper = asyncio.create_task(held._keep())
    try:
        if held._needs_renewing() and options.get("request_id"):
            await held.renew()
        yield held
    finally:
        keeper.cancel()
        with held._ending() as pods:
            if pods:
                await held.release(pods)
