"""`Client`, the blocking client of Moorage's gRPC API. `_async_client` has the same for asyncio.

Most methods are made from the request builders in `_calls` and `_planning_calls`, which also document them.

A reservation keeps nodes and devices for pods until its lease (a time limit) expires. A position identifies a commit
(one atomic change to the stored cluster) by its `revision` number and its random id, which the API calls `history`. Any
response about a cluster can be passed as a position.
"""

from __future__ import annotations

import functools
import math
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, Self, Unpack

import grpc

from moorage import _calls as calls
from moorage import _planning_calls as planning_calls
from moorage import _queue_calls as queue_calls
from moorage._arguments import HasPosition, ReserveKeywords
from moorage._batches import split_into_batches
from moorage._call_state import BatchedApply, PageCursor, ProgressCallback, WatchCursor, add_sync_response
from moorage._calls import ItemT, PagedCall, PreparedCall, ResponseT
from moorage._connection import BaseClient, ChannelOptions
from moorage._lease import Lease, open_lease
from moorage._manifests import Manifests, read_manifests
from moorage._retries import CallAttempts, to_moorage_error
from moorage.v1.cluster_pb2 import ApplyResponse, SyncRequest, SyncResponse, WatchResponse

P = ParamSpec("P")


def _rpc_method(build: Callable[P, PreparedCall[ResponseT]]) -> Callable[Concatenate[Client, P], ResponseT]:
    """Makes a client method from a request builder. The method sends the request and returns the response."""

    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> ResponseT:
        return self._send(build(*args, **kwargs))

    return calls.copy_signature_and_doc(build, method)


def _paged_method(build: Callable[P, PagedCall[ItemT]]) -> Callable[Concatenate[Client, P], Iterator[ItemT]]:
    """Makes a client method from a request builder. The method yields the items of one page after another."""

    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[ItemT]:
        pages = PageCursor(build(*args, **kwargs))
        while not pages.done:
            yield from pages.add(self._send(pages.call))

    return calls.copy_signature_and_doc(build, method)


class Client(BaseClient[grpc.Channel]):
    """Calls a Moorage server about one cluster. Threads may share it. Close it, or use it in a `with` block."""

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

    def apply(
        self, manifests: Manifests, *, progress: ProgressCallback | None = None, fence_unreadable: bool = False
    ) -> ApplyResponse:
        """Creates or replaces objects. Up to 16 MiB is applied atomically, and more in several requests, in order.

        `fence_unreadable` is for the objects of a real cluster. One that cannot be read is then listed in the response
        instead of failing the call, and what it may affect is not given out.
        """
        batched = BatchedApply(manifests, progress, fence_unreadable)
        with batched.noting_partial_success():
            for call in batched.calls():
                batched.add(self._send(call))
        return batched.total

    @contextmanager
    def lease(self, manifests: Manifests, **options: Unpack[ReserveKeywords]) -> Iterator[Lease]:
        """Reserves, and renews the reservation in the background. Leaving the block releases the unconfirmed pods."""
        with open_lease(self._send, manifests, options) as lease:
            yield lease

    def watch(self, after: HasPosition | None = None) -> Generator[WatchResponse, None, None]:
        """Yields each commit after a position exactly once, reconnecting if needed, until the client is closed.

        Without a position, the first response has no events and says where the watch starts.
        """
        cursor = WatchCursor(after, functools.partial(self._attempts, timeout=math.inf))
        # Closing the client empties `_channels`.
        while self._channels:
            stream, failure = cursor.open(), None
            try:
                for part in stream:
                    if commit := cursor.add_part(part):
                        yield commit
            except grpc.RpcError as error:
                failure = error
            finally:
                stream.cancel()
            if self._channels:
                time.sleep(cursor.retry_delay(failure))

    @contextmanager
    def sync(
        self, kinds: str | Iterable[str], *, timeout: float = 3600.0, fence_unreadable: bool = False
    ) -> Iterator[SyncSession]:
        """Replaces all stored objects of some kinds. Inside the block, list the current objects and `add` them all.

        Leaving the block deletes the stored objects that were not added. Leaving it by an exception deletes nothing.
        `fence_unreadable` is as for `apply`.
        """
        begin = calls.sync_begin(self._cluster, kinds, fence_unreadable)
        session = _begin_sync(begin, self._attempts(begin, timeout))
        try:
            yield session
            session._send_step(calls.sync_finish())
        finally:
            session._close()

    def close(self) -> None:
        for channel in self._mark_closed():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions) -> grpc.Channel:
        if credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, credentials, options)

    def _send(self, call: PreparedCall[ResponseT], max_timeout: float = math.inf) -> ResponseT:
        """Sends a call, with retries, and merges a streamed response. `max_timeout` shortens the client's timeout."""
        if call.needs_no_server:
            return call.response()
        attempts = self._attempts(call, min(self._timeout, max_timeout))
        while True:
            try:
                answer = attempts.start()
                if isinstance(answer, call.response):
                    return answer
                merged = call.response()
                for part in answer:
                    merged.MergeFrom(part)
                return merged
            except grpc.RpcError as error:
                time.sleep(attempts.retry_delay(error))


class SyncSession:
    """An open Sync stream, through which the caller sends every object that exists. `Client.sync` makes it."""

    def __init__(self, attempts: CallAttempts) -> None:
        self.total = SyncResponse()
        """The counts of all the responses so far, added up."""
        # gRPC reads the stream's requests from this queue, until it gets None.
        self._requests: queue.SimpleQueue[SyncRequest | None] = queue.SimpleQueue()
        self._stream = attempts.start(iter(self._requests.get, None))

    def add(self, manifests: Manifests) -> None:
        """Creates or replaces some of the objects. If this fails, the sync can no longer finish."""
        try:
            for batch in split_into_batches(read_manifests(manifests)):
                self._send_step(calls.sync_page(batch))
        except BaseException:
            self._close()
            raise

    def _write_and_read(self, call: PreparedCall[SyncResponse]) -> None:
        self._requests.put(call.request)
        add_sync_response(self.total, next(self._stream, None))

    def _send_step(self, call: PreparedCall[SyncResponse]) -> None:
        try:
            self._write_and_read(call)
        except grpc.RpcError as error:
            raise to_moorage_error(error, call) from error

    def _close(self) -> None:
        self._requests.put(None)
        self._stream.cancel()


def _begin_sync(begin: PreparedCall[SyncResponse], attempts: CallAttempts) -> SyncSession:
    """Opens the stream, with retries. Later messages are not retried, since the caller would have to list again."""
    while True:
        session = SyncSession(attempts)
        try:
            session._write_and_read(begin)
            return session
        except BaseException as error:
            session._close()
            if not isinstance(error, grpc.RpcError):
                raise
            time.sleep(attempts.retry_delay(error))
