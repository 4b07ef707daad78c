"""The asyncio client."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import grpc

from moorage import _calls as calls
from moorage import _plans as plans
from moorage import _scale_up
from moorage._arguments import Positioned, ReserveOptions
from moorage._batches import batches
from moorage._calls import Call, ItemT, Listing, ResponseT
from moorage._connection import Attempts, Connection, Options, translate
from moorage._errors import error_for
from moorage._lease import AsyncLease, leased_async
from moorage._manifests import Manifests, sources
from moorage._sequences import Load, Progress, WatchCursor, add_sync_step
from moorage.v1.cluster_pb2 import ApplyResponse, SyncResponse, WatchResponse

P = ParamSpec("P")


def _sent(
    build: Callable[P, Call[ResponseT]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, ResponseT]]:
    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> ResponseT:
        return await self._send(build(*args, **kwargs))

    return calls.documented_as(build, method)


def _paged(build: Callable[P, Listing[ItemT]]) -> Callable[Concatenate[AsyncClient, P], AsyncIterator[ItemT]]:
    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[ItemT]:
        listing = build(*args, **kwargs)
        while True:
            page = await self._send(listing.call)
            for item in getattr(page, listing.field):
                yield item
            if not page.next_page_token:
                return
            listing.call.request.page_token = page.next_page_token

    return calls.documented_as(build, method)


class AsyncClient(Connection[grpc.aio.Channel]):
    """`Client` for asyncio, with the same methods. Make it inside the event loop that uses it."""

    allocate = _sent(calls.allocate)
    reserve = _sent(calls.reserve)
    confirm = _sent(calls.confirm)
    release = _sent(calls.release)
    renew = _sent(calls.renew)
    recheck = _sent(calls.recheck)
    scale_up = _sent(_scale_up.scale_up)
    drain = _sent(plans.drain)
    preempt = _sent(plans.preempt)
    headroom = _sent(plans.headroom)
    list_reservations = _paged(calls.list_reservations)
    delete = _sent(calls.delete)
    snapshot = _sent(calls.snapshot)
    list_objects = _paged(calls.list_objects)
    configure = _sent(calls.configure)
    describe = _sent(calls.describe)
    heartbeat = _sent(calls.heartbeat)
    list_clusters = _sent(calls.list_clusters)

    async def apply(self, manifests: Manifests, *, progress: Progress | None = None) -> ApplyResponse:
        """Creates or replaces objects: atomically up to 16 MiB, and beyond that in several requests, in order."""
        # Reading and cutting a large dump would hold up the loop, and with it the renewal of leases.
        load = await asyncio.to_thread(Load, manifests, progress)
        with load.telling_how_far():
            for call in load.calls():
                load.add(await self._send(call))
        return load.total

    @asynccontextmanager
    async def lease(self, manifests: Manifests, **options: Unpack[ReserveOptions]) -> AsyncIterator[AsyncLease]:
        """Reserves, renews in the background, and on leaving releases whatever was not confirmed."""
        async with leased_async(self, manifests, options) as held:
            yield held

    async def watch(self, after: Positioned | None = None) -> AsyncGenerator[WatchResponse, None]:
        """Every commit after a position, each whole and once, across lost connections, until the client is closed.

        Without a position, the first response has no events and says where the watch starts.
        """
        cursor = WatchCursor(after, functools.partial(self._attempts, timeout=math.inf))
        while self._channels:
            stream, failure = cursor.open(), None
            try:
                async for part in stream:
                    if commit := cursor.take(part):
                        yield commit
            except grpc.RpcError as error:
                failure = error
            except asyncio.CancelledError:
                if _is_cancelling():
                    raise
            finally:
                stream.cancel()
            if self._channels:
                await asyncio.sleep(cursor.pause_after(failure))

    @asynccontextmanager
    async def sync(self, kinds: str | Iterable[str], *, timeout: float = 3600.0) -> AsyncIterator[AsyncSyncSession]:
        """Replaces everything of some kinds. List the source inside the block, and `add` all of it.

        Leaving the block deletes what was not added. Leaving it by an exception deletes nothing.
        """
        begin = calls.sync_begin(self._cluster, kinds)
        session = await _begin_sync(begin, self._attempts(begin, timeout))
        try:
            yield session
            await session._step(calls.sync_finish())
        finally:
            session._close()

    async def close(self) -> None:
        for channel in self._take_channels():
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(self, target: str, credentials: grpc.ChannelCredentials | None, options: Options) -> grpc.aio.Channel:
        if credentials is None:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, credentials, options)

    async def _send(self, call: Call[ResponseT]) -> ResponseT:
        """The parts of a streamed answer are merged."""
        attempts = self._attempts(call)
        while True:
            answer = attempts.start()
            try:
                if isinstance(answer, grpc.aio.UnaryUnaryCall):
                    response: ResponseT = await answer
                    return response
                whole = call.response()
                async for part in answer:
                    whole.MergeFrom(part)
                return whole
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))


class AsyncSyncSession:
    """A Sync that has begun. `AsyncClient.sync` makes it."""

    def __init__(self, attempts: Attempts[Any]) -> None:
        self.total = SyncResponse()
        """The sum of the answers so far."""
        self._stream = attempts.start()

    async def add(self, manifests: Manifests) -> None:
        """Applies some of the objects that exist. If it fails, the sync can no longer finish."""
        try:
            for batch in await asyncio.to_thread(lambda: batches(sources(manifests))):
                await self._step(calls.sync_page(batch))
        except BaseException:
            self._close()
            raise

    async def _exchange(self, call: Call[SyncResponse]) -> None:
        if self._stream.cancelled():
            raise error_for("CANCELLED", "the sync was abandoned; begin it again")
        # On a stream that has failed, it is the read that tells why.
        with suppress(asyncio.InvalidStateError):
            await self._stream.write(call.request)
        answer = await self._stream.read()
        add_sync_step(self.total, answer if isinstance(answer, SyncResponse) else None)

    async def _step(self, call: Call[SyncResponse]) -> None:
        try:
            await self._exchange(call)
        except grpc.RpcError as error:
            raise translate(error, call) from error

    def _close(self) -> None:
        self._stream.cancel()


async def _begin_sync(begin: Call[SyncResponse], attempts: Attempts[Any]) -> AsyncSyncSession:
    """Only the beginning can be retried: later, the source would have to be listed again."""
    while True:
        session = AsyncSyncSession(attempts)
        try:
            await session._exchange(begin)
            return session
        except BaseException as error:
            session._close()
            if not isinstance(error, grpc.RpcError):
                raise
            await asyncio.sleep(attempts.pause_after(error))


def _is_cancelling() -> bool:
    """gRPC raises CancelledError both for a cancelled task and for a call whose channel was closed."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
