"""`AsyncClient`, the asyncio client of Moorage's gRPC API. `_client` has the same with blocking calls.

Most methods are made from the request builders in `_calls` and `_planning_calls`, which also document them.

A reservation keeps nodes and devices for pods until its lease (a time limit) expires. A position identifies a commit
(one atomic change to the stored cluster) by its `revision` number and its random id, which the API calls `history`. Any
response about a cluster can be passed as a position.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import grpc

from moorage import _calls as calls
from moorage import _planning_calls as planning_calls
from moorage import _queue_calls as queue_calls
from moorage._arguments import HasPosition, ReserveKeywords
from moorage._batches import split_into_batches
from moorage._call_state import BatchedApply, PageCursor, ProgressCallback, WatchCursor, add_sync_response
from moorage._calls import ItemT, PagedCall, PreparedCall, ResponseT
from moorage._connection import BaseClient, ChannelOptions
from moorage._errors import error_for
from moorage._lease import AsyncLease, open_async_lease
from moorage._manifests import Manifests, read_manifests
from moorage._retries import CallAttempts, to_moorage_error
from moorage.v1.cluster_pb2 import ApplyResponse, SyncResponse, WatchResponse

P = ParamSpec("P")


def _rpc_method(
    build: Callable[P, PreparedCall[ResponseT]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, ResponseT]]:
    """Makes a client method from a request builder. The method sends the request and returns the response."""

    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> ResponseT:
        return await self._send(build(*args, **kwargs))

    return calls.copy_signature_and_doc(build, method)


def _paged_method(build: Callable[P, PagedCall[ItemT]]) -> Callable[Concatenate[AsyncClient, P], AsyncIterator[ItemT]]:
    """Makes a client method from a request builder. The method yields the items of one page after another."""

    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[ItemT]:
        pages = PageCursor(build(*args, **kwargs))
        while not pages.done:
            for item in pages.add(await self._send(pages.call)):
                yield item

    return calls.copy_signature_and_doc(build, method)


class AsyncClient(BaseClient[grpc.aio.Channel]):
    """`Client` for asyncio, with the same methods. Make it inside the event loop that uses it."""

    allocate = _rpc_method(calls.allocate)
    reserve = _rpc_method(calls.reserve)
    confirm = _rpc_method(calls.confirm)
    release = _rpc_method(calls.release)
    renew = _rpc_method(calls.renew)
    take_over = _rpc_method(calls.take_over)
    recheck = _rpc_method(calls.recheck)
    scale_up = _rpc_method(planning_calls.scale_up)
    drain = _rpc_method(planning_calls.drain)
    preempt = _rpc_method(planning_calls.preempt)
    make_room = _rpc_method(planning_calls.make_room)
    headroom = _rpc_method(planning_calls.headroom)
    find_remedies = _rpc_method(planning_calls.find_remedies)
    list_queues = _rpc_method(queue_calls.list_queues)
    hold_room = _rpc_method(queue_calls.hold_room)
    list_reservations = _paged_method(calls.list_reservations)
    delete = _rpc_method(calls.delete)
    snapshot = _rpc_method(calls.snapshot)
    list_objects = _paged_method(calls.list_objects)
    configure = _rpc_method(calls.configure)
    describe = _rpc_method(calls.describe)
    heartbeat = _rpc_method(calls.heartbeat)
    list_clusters = _rpc_method(calls.list_clusters)

    async def apply(
        self, manifests: Manifests, *, progress: ProgressCallback | None = None, fence_unreadable: bool = False
    ) -> ApplyResponse:
        """Creates or replaces objects. Up to 16 MiB is applied atomically, and more in several requests, in order.

        `fence_unreadable` is for the objects of a real cluster. One that cannot be read is then listed in the response
        instead of failing the call, and what it may affect is not given out.
        """
        # Reading and splitting large files would block the event loop, and so delay the renewal of leases.
        batched = await asyncio.to_thread(BatchedApply, manifests, progress, fence_unreadable)
        with batched.noting_partial_success():
            for call in batched.calls():
                batched.add(await self._send(call))
        return batched.total

    @asynccontextmanager
    async def lease(self, manifests: Manifests, **options: Unpack[ReserveKeywords]) -> AsyncIterator[AsyncLease]:
        """Reserves, and renews the reservation in the background. Leaving the block releases the unconfirmed pods."""
        async with open_async_lease(self._send, manifests, options) as lease:
            yield lease

    async def watch(self, after: HasPosition | None = None) -> AsyncGenerator[WatchResponse, None]:
        """Yields each commit after a position exactly once, reconnecting if needed, until the client is closed.

        Without a position, the first response has no events and says where the watch starts.
        """
        cursor = WatchCursor(after, functools.partial(self._attempts, timeout=math.inf))
        # Closing the client empties `_channels`.
        while self._channels:
            stream, failure = cursor.open(), None
            self._watches.add(stream)
            try:
                async for part in stream:
                    if commit := cursor.add_part(part):
                        yield commit
            except grpc.RpcError as error:
                failure = error
            except asyncio.CancelledError:
                # If this task was not cancelled, `close` cancelled the stream, and the loop ends normally.
                if _is_cancelling():
                    raise
            finally:
                self._watches.discard(stream)
                stream.cancel()
            if self._channels:
                await asyncio.sleep(cursor.retry_delay(failure))

    @asynccontextmanager
    async def sync(
        self, kinds: str | Iterable[str], *, timeout: float = 3600.0, fence_unreadable: bool = False
    ) -> AsyncIterator[AsyncSyncSession]:
        """Replaces all stored objects of some kinds. Inside the block, list the current objects and `add` them all.

        Leaving the block deletes the stored objects that were not added. Leaving it by an exception deletes nothing.
        `fence_unreadable` is as for `apply`.
        """
        begin = calls.sync_begin(self._cluster, kinds, fence_unreadable)
        session = await _begin_sync(begin, self._attempts(begin, timeout))
        try:
            yield session
            await session._send_step(calls.sync_finish())
        finally:
            session._close()

    async def close(self) -> None:
        channels = self._mark_closed()
        # Older releases of grpcio do not cancel a stream that nothing is reading when its channel closes.
        for stream in self._watches:
            stream.cancel()
        for channel in channels:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> grpc.aio.Channel:
        if credentials is None:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, credentials, options)

    async def _send(self, call: PreparedCall[ResponseT], max_timeout: float = math.inf) -> ResponseT:
        """Sends a call, with retries, and merges a streamed response. `max_timeout` shortens the client's timeout."""
        if call.needs_no_server:
            return call.response()
        attempts = self._attempts(call, min(self._timeout, max_timeout))
        while True:
            answer = attempts.start()
            try:
                if isinstance(answer, grpc.aio.UnaryUnaryCall):
                    response: ResponseT = await answer
                    return response
                merged = call.response()
                async for part in answer:
                    merged.MergeFrom(part)
                return merged
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.retry_delay(error))


class AsyncSyncSession:
    """An open Sync stream, through which the caller sends every object that exists. `AsyncClient.sync` makes it."""

    def __init__(self, attempts: CallAttempts) -> None:
        self.total = SyncResponse()
        """The counts of all the responses so far, added up."""
        self._stream = attempts.start()

    async def add(self, manifests: Manifests) -> None:
        """Creates or replaces some of the objects. If this fails, the sync can no longer finish."""
        try:
            for batch in await asyncio.to_thread(lambda: split_into_batches(read_manifests(manifests))):
                await self._send_step(calls.sync_page(batch))
        except BaseException:
            self._close()
            raise

    async def _write_and_read(self, call: PreparedCall[SyncResponse]) -> None:
        if self._stream.cancelled():
            raise error_for("CANCELLED", "the sync was abandoned; begin it again")
        # If the stream has failed, the write gives no reason. The read below raises the real error.
        with suppress(asyncio.InvalidStateError):
            await self._stream.write(call.request)
        answer = await self._stream.read()
        add_sync_response(self.total, answer if isinstance(answer, SyncResponse) else None)

    async def _send_step(self, call: PreparedCall[SyncResponse]) -> None:
        try:
            await self._write_and_read(call)
        except grpc.RpcError as error:
            raise to_moorage_error(error, call) from error

    def _close(self) -> None:
        self._stream.cancel()


async def _begin_sync(begin: PreparedCall[SyncResponse], attempts: CallAttempts) -> AsyncSyncSession:
    """Opens the stream, with retries. Later messages are not retried, since the caller would have to list again."""
    while True:
        session = AsyncSyncSession(attempts)
        try:
            await session._write_and_read(begin)
            return session
        except BaseException as error:
            session._close()
            if not isinstance(error, grpc.RpcError):
                raise
            # If a proxy refuses the stream during the write, gRPC replaces the real status with INTERNAL.
            delay = attempts.next_delay() if error.code() is grpc.StatusCode.INTERNAL else None
            await asyncio.sleep(attempts.retry_delay(error) if delay is None else delay)


def _is_cancelling() -> bool:
    """Whether the current task was cancelled. gRPC also raises CancelledError when a call's channel is closed."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
