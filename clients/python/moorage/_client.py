"""The blocking client."""

from __future__ import annotations

import functools
import math
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import grpc

from moorage import _calls as calls
from moorage import _plans as plans
from moorage import _scale_up
from moorage._arguments import Positioned, ReserveOptions
from moorage._batches import batches
from moorage._calls import Call, ItemT, Listing, ResponseT
from moorage._connection import Attempts, Connection, Options, translate
from moorage._lease import Lease, leased
from moorage._manifests import Manifests, sources
from moorage._sequences import Load, Progress, WatchCursor, add_sync_step
from moorage.v1.cluster_pb2 import ApplyResponse, SyncRequest, SyncResponse, WatchResponse

P = ParamSpec("P")


def _sent(build: Callable[P, Call[ResponseT]]) -> Callable[Concatenate[Client, P], ResponseT]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> ResponseT:
        return self._send(build(*args, **kwargs))

    return calls.documented_as(build, method)


def _paged(build: Callable[P, Listing[ItemT]]) -> Callable[Concatenate[Client, P], Iterator[ItemT]]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[ItemT]:
        listing = build(*args, **kwargs)
        while True:
            page = self._send(listing.call)
            yield from getattr(page, listing.field)
            if not page.next_page_token:
                return
            listing.call.request.page_token = page.next_page_token

    return calls.documented_as(build, method)


class Client(Connection[grpc.Channel]):
    """Talks to Moorage's workers about one cluster. Threads may share it. Close it, or use it in a `with`."""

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

    def apply(self, manifests: Manifests, *, progress: Progress | None = None) -> ApplyResponse:
        """Creates or replaces objects: atomically up to 16 MiB, and beyond that in several requests, in order."""
        load = Load(manifests, progress)
        with load.telling_how_far():
            for call in load.calls():
                load.add(self._send(call))
        return load.total

    @contextmanager
    def lease(self, manifests: Manifests, **options: Unpack[ReserveOptions]) -> Iterator[Lease]:
        """Reserves, renews in the background, and on leaving releases whatever was not confirmed."""
        with leased(self, manifests, options) as held:
            yield held

    def watch(self, after: Positioned | None = None) -> Generator[WatchResponse, None, None]:
        """Every commit after a position, each whole and once, across lost connections, until the client is closed.

        Without a position, the first response has no events and says where the watch starts.
        """
        cursor = WatchCursor(after, functools.partial(self._attempts, timeout=math.inf))
        while self._channels:
            stream, failure = cursor.open(), None
            try:
                yield from filter(None, map(cursor.take, stream))
            except grpc.RpcError as error:
                failure = error
            finally:
                stream.cancel()
            if self._channels:
                time.sleep(cursor.pause_after(failure))

    @contextmanager
    def sync(self, kinds: str | Iterable[str], *, timeout: float = 3600.0) -> Iterator[SyncSession]:
        """Replaces everything of some kinds. List the source inside the block, and `add` all of it.

        Leaving the block deletes what was not added. Leaving it by an exception deletes nothing.
        """
        begin = calls.sync_begin(self._cluster, kinds)
        session = _begin_sync(begin, self._attempts(begin, timeout))
        try:
            yield session
            session._step(calls.sync_finish())
        finally:
            session._close()

    def close(self) -> None:
        for channel in self._take_channels():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, target: str, credentials: grpc.ChannelCredentials | None, options: Options) -> grpc.Channel:
        if credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, credentials, options)

    def _send(self, call: Call[ResponseT]) -> ResponseT:
        """The parts of a streamed answer are merged."""
        attempts = self._attempts(call)
        while True:
            try:
                answer = attempts.start()
                if isinstance(answer, call.response):
                    return answer
                whole = call.response()
                for part in answer:
                    whole.MergeFrom(part)
                return whole
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))


class SyncSession:
    """A Sync that has begun. `Client.sync` makes it."""

    def __init__(self, attempts: Attempts[Any]) -> None:
        self.total = SyncResponse()
        """The sum of the answers so far."""
        self._requests: queue.SimpleQueue[SyncRequest | None] = queue.SimpleQueue()
        self._stream = attempts.start(iter(self._requests.get, None))

    def add(self, manifests: Manifests) -> None:
        """Applies some of the objects that exist. If it fails, the sync can no longer finish."""
        try:
            for batch in batches(sources(manifests)):
                self._step(calls.sync_page(batch))
        except BaseException:
            self._close()
            raise

    def _exchange(self, call: Call[SyncResponse]) -> None:
        self._requests.put(call.request)
        add_sync_step(self.total, next(self._stream, None))

    def _step(self, call: Call[SyncResponse]) -> None:
        try:
            self._exchange(call)
        except grpc.RpcError as error:
            raise translate(error, call) from error

    def _close(self) -> None:
        self._requests.put(None)
        self._stream.cancel()


def _begin_sync(begin: Call[SyncResponse], attempts: Attempts[Any]) -> SyncSession:
    """Only the beginning can be retried: later, the source would have to be listed again."""
    while True:
        session = SyncSession(attempts)
        try:
            session._exchange(begin)
            return session
        except BaseException as error:
            session._close()
            if not isinstance(error, grpc.RpcError):
                raise
            time.sleep(attempts.pause_after(error))
