"""Wraps each servicer method in a gRPC handler that adds access control, limits, metrics and error statuses.

A worker (a Moorage server process) creates one Middleware, and registers the handlers that it builds with gRPC.

A call from an unknown caller, or one over a limit, is refused before its request is read, unless its requests are a
stream. A slot is a place within a limit on concurrent calls. A call takes a slot and a thread only once its first
message has arrived, so one that stays silent keeps nobody out.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from moorage.v1.decision_pb2 import Decision
from moorage_server.commit.clusters import DEFAULT
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.rpc.middleware import namespace_limit
from moorage_server.rpc.middleware.access import ANYONE, AccessDenied, AccessFile, AccessRole, UnknownCaller
from moorage_server.rpc.middleware.calls import ServerCall
from moorage_server.rpc.middleware.limits import ConcurrencyLimit, MemoryLimit
from moorage_server.rpc.middleware.metrics import CallMetrics, MethodMetrics
from moorage_server.rpc.middleware.redaction import redact_response, redact_text
from moorage_server.rpc.middleware.statuses import ShuttingDown, status_of
from moorage_server.rpc.transport.call import Call, Metadata, Stream
from moorage_server.rpc.transport.server import GrpcServer, Handler

Serve = Callable[[Any, ServerCall], Any]

_log = logging.getLogger(__name__)
_MAX_REFLECTION_STREAMS = 64
_LEASE_METHODS = {"Confirm", "Heartbeat", "Release", "Renew", "TakeOver"}
"""Something expires if these are refused, so they have slots of their own."""
_SHORT_MESSAGE_BYTES = 16 << 10
_LARGE_MESSAGE_BYTES = 1 << 20
"""Only messages larger than this count against the MemoryLimit."""
_LARGE_LEASE_MESSAGE_BYTES = 4 << 20
"""The same for lease calls. It is enough to name every pod of the largest reservation."""
_QUIET_SECONDS = 0.04
"""At shutdown, callers count as having backed off once no call has arrived for this long."""
_MAX_REFUSAL_SECONDS = 0.3
"""The longest that a shutdown waits for callers to back off."""
_SECONDS_BETWEEN_DENIALS_LOGGED = 1.0


class Middleware:
    """What all the calls of one worker share: the access file, limits, metrics and threads."""

    def __init__(
        self,
        server: GrpcServer,
        *,
        access_file: Path | None,
        search_seconds: float,
        max_requests: int,
        max_streams: int,
        max_message_bytes: int,
    ) -> None:
        self.server = server
        self.search_seconds = search_seconds
        self.access = AccessFile(access_file) if access_file else None
        self.requests = ConcurrencyLimit(max_requests, "requests")
        self.lease_calls = ConcurrencyLimit(max_requests, "lease calls")
        # A snapshot keeps its slot for as long as its client takes to read it.
        self.snapshots = ConcurrencyLimit(max_requests, "snapshots")
        self.streams = ConcurrencyLimit(max_streams, "streams")
        self.limits = (self.requests, self.lease_calls, self.snapshots, self.streams)
        self.reflections = ConcurrencyLimit(_MAX_REFLECTION_STREAMS, "reflection streams")
        self.large_messages = MemoryLimit(2 * max_message_bytes)
        self.metrics = CallMetrics()
        self.open_streams: set[Stream] = set()
        self._stopping = False
        self._last_refusal_at = 0.0
        # There is a thread for every slot, so an admitted call never waits for one. Threads start on demand.
        self.threads = ThreadPoolExecutor(sum(each.limit for each in (*self.limits, self.reflections)), "call")

    def handlers_for(self, service: ServiceDescriptor, servicer: object) -> dict[str, Handler]:
        """Returns a handler for each method. `ListObjects` is served by `servicer.list_objects(request, call)`."""
        handlers: dict[str, Handler] = {}
        for method in service.methods:
            name = method_name(method)
            serve = getattr(servicer, name)
            if not isinstance(role := getattr(serve, "role", None), AccessRole):
                raise TypeError(f"{type(servicer).__name__}.{name} does not say who may call it; mark it with @needs")
            handlers[method.name] = _MethodHandler(self, method, serve, role, self._limit_of(method)).admit
        return handlers

    def reflection_handler(self, method: MethodDescriptor, serve: Serve) -> Handler:
        """Returns a handler for gRPC reflection, which needs a known caller but no role."""
        return _MethodHandler(self, method, serve, None, self.reflections).admit

    def refuse_new_calls(self) -> None:
        """Starts the shutdown: refuses new calls and ends streams. Returns once callers have backed off.

        This comes before the gRPC server stops, because gRPC answers a call that arrives just as it stops with
        CANCELLED, which clients do not retry.
        """
        self._stopping = True
        for stream in self.open_streams.copy():
            stream.stop_receiving()
        self._last_refusal_at = began = perf_counter()
        while perf_counter() < min(self._last_refusal_at + _QUIET_SECONDS, began + _MAX_REFUSAL_SECONDS):
            sleep(_QUIET_SECONDS / 4)

    def check_serving(self) -> None:
        if self._stopping:
            self._last_refusal_at = perf_counter()
            raise ShuttingDown("this worker is shutting down; call again, to reach another")

    def _limit_of(self, method: MethodDescriptor) -> ConcurrencyLimit:
        if _is_long_lived(method):
            return self.streams
        if method.server_streaming:
            return self.snapshots
        return self.lease_calls if method.name in _LEASE_METHODS else self.requests


def method_name(method: MethodDescriptor) -> str:
    """The name of the servicer's method: `ListObjects` gives `list_objects`."""
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in method.name).lstrip("_")


def _is_long_lived(method: MethodDescriptor) -> bool:
    """Whether the method is a stream that stays open until the caller ends it."""
    return bool(method.client_streaming or method.name == "Watch")


def _cluster_getter(method: MethodDescriptor) -> Callable[[Any], str] | None:
    """Returns a function that reads the cluster's name from a request, for the access check.

    Returns None for a request with no fields. Its servicer must check `call.caller` for each cluster that it shows.
    """
    fields = method.input_type.fields_by_name
    if "cluster" in fields:
        return attrgetter("cluster")
    if "begin" in fields:
        return attrgetter("begin.cluster")
    if fields:
        raise TypeError(f"{method.input_type.name} names no cluster to check access in; give it a field named cluster")
    return None


class _MethodHandler:
    """Serves one gRPC method: admits a call, reads its input, runs the servicer, and records how it ended."""

    def __init__(
        self,
        middleware: Middleware,
        method: MethodDescriptor,
        serve: Serve,
        role: AccessRole | None,
        limit: ConcurrencyLimit,
    ) -> None:
        self._middleware = middleware
        self._method = method
        self._serve = serve
        self._role = role
        self._is_cluster_wide = role is not None and not getattr(serve, "namespaced", False)
        self._limit = limit
        self._cluster_of = _cluster_getter(method) if role else None
        self._parse = message_factory.GetMessageClass(method.input_type).FromString
        self._large_bytes = _LARGE_LEASE_MESSAGE_BYTES if method.name in _LEASE_METHODS else _LARGE_MESSAGE_BYTES
        decisions = method.output_type.fields_by_name.get("decisions")
        self._returns_decisions = decisions is not None and decisions.message_type is Decision.DESCRIPTOR
        self._metrics = MethodMetrics(middleware.metrics, method.name)
        self._log_next_denial_at = 0.0

    def admit(self, context: Call) -> None:
        """Identifies the caller of a new call, and asks for its request if a slot is free."""
        call = ServerCall(context, self._middleware.search_seconds)
        try:
            # A stream is refused only after its first message. If the write of that fails, grpc.aio hides the reason.
            if not self._method.client_streaming:
                self._check_still_allowed(call)
                self._limit.check_free()
        except Exception as error:
            self._fail(call, error)
        else:
            self._middleware.server.read_request(context, partial(self._start, call))

    def _start(self, call: ServerCall, payload: bytes | None) -> None:
        """Takes a slot for a call whose first message has arrived, and chooses the thread that serves it."""
        middleware = self._middleware
        try:
            self._check_still_allowed(call)
            if payload is None and not (self._method.client_streaming and call.context.is_active()):
                raise InvalidInput("request", "the call sent no message", f"send one {self._method.input_type.name}")
            self._limit.acquire()
        except Exception as error:
            self._fail(call, error)
            return
        if payload is None or self._method.server_streaming:
            middleware.threads.submit(self._serve_stream, call, payload)
            return
        work = partial(self._serve_unary, call, payload)
        # Calls that overlap get threads, so that their writes can share a commit.
        alone = middleware.requests.in_progress + middleware.lease_calls.in_progress == 1
        if not (alone and len(payload) <= _SHORT_MESSAGE_BYTES and middleware.server.run_here(call.context, work)):
            middleware.threads.submit(work)

    def _serve_unary(self, call: ServerCall, payload: bytes) -> None:
        """Always answers, even after a panic in a Rust extension, which is not an Exception."""
        try:
            try:
                response = self._serve(self._parse_and_authorize(payload, call), call)
                reply = _serialize(response, call)
            finally:
                self._release_limits(call)
        except BaseException as error:
            self._fail(call, error)
            return
        if self._returns_decisions:
            self._metrics.record_decisions(response.decisions)
        self._record(call, StatusCode.OK)
        call.context.finish(StatusCode.OK, message=reply)

    def _serve_stream(self, call: ServerCall, payload: bytes | None) -> None:
        if _is_long_lived(self._method):
            call.check_still_allowed = self._check_still_allowed
        self._middleware.open_streams.add(stream := Stream(call.context))
        try:
            try:
                # An empty stream is authorized like an empty message, which names the default cluster.
                request = self._parse_and_authorize(payload or b"", call)
                if self._method.client_streaming:
                    request = self._requests_from(None if payload is None else request, stream, call)
                for part in self._serve(request, call):
                    stream.send(_serialize(part, call))
                    call.should_continue()
            finally:
                self._middleware.open_streams.discard(stream)
                self._release_limits(call)
        except BaseException as error:
            self._fail(call, error)
            return
        self._record(call, _final_status(call.context, StatusCode.OK))
        call.context.finish(StatusCode.OK)

    def _release_limits(self, call: ServerCall) -> None:
        self._limit.release()
        if call.large_message_bytes:
            self._release_memory(call)

    def _release_memory(self, call: ServerCall) -> None:
        self._middleware.large_messages.release(call.large_message_bytes)
        call.large_message_bytes = 0

    def _requests_from(self, request: Any, stream: Stream, call: ServerCall) -> Iterator[Any]:
        """Yields a stream's first request, and then reads the others."""
        while request is not None:
            yield request
            self._release_memory(call)
            self._middleware.check_serving()
            payload = stream.receive()
            self._check_still_allowed(call)
            request = None if payload is None else self._parse_and_authorize(payload, call)

    def _parse_and_authorize(self, payload: bytes, call: ServerCall) -> Any:
        if len(payload) > self._large_bytes:
            self._middleware.large_messages.acquire(len(payload))
            call.large_message_bytes = len(payload)
        try:
            request = self._parse(payload)
        except DecodeError:
            problem = f"it cannot be read as {self._method.input_type.name}, or it nests too deeply"
            raise InvalidInput(
                "request", problem, "encode it with Moorage's protos, and send objects as text"
            ) from None
        if self._cluster_of is not None and call.cluster is None:
            call.cluster = self._cluster_of(request) or DEFAULT
        self._authorize(call)
        if call.caller.namespaces is not None:
            namespace_limit.check_references(call.caller, request)
        return request

    def _authorize(self, call: ServerCall) -> None:
        """Checks the role without opening the cluster, so a denial does not reveal whether the cluster exists."""
        role, cluster = self._role, call.cluster
        if role is not None and cluster is not None and not call.caller.has_role(role, cluster):
            raise AccessDenied(
                f"{self._method.name} needs the {role.name.lower()} role in cluster {quote(cluster)}, "
                f"which caller {quote(call.caller.name)} does not have"
            )
        if call.caller.namespaces is not None and self._is_cluster_wide:
            raise namespace_limit.denial(call.caller, f"{self._method.name} is cluster-wide")

    def _check_still_allowed(self, call: ServerCall) -> None:
        self._middleware.check_serving()
        if access := self._middleware.access:
            call.caller = access.callers.identify(call.context)
            self._authorize(call)

    def _fail(self, call: ServerCall, error: BaseException) -> None:
        """Ends the call with the error's status. Denials are logged at a limited rate, so they cannot flood the log."""
        context, (status, details) = call.context, status_of(error)
        if status is StatusCode.INTERNAL:
            _log.error("a call failed unexpectedly", exc_info=error, extra=self._log_fields(call))
        elif isinstance(error, UnknownCaller | AccessDenied) and context.arrived >= self._log_next_denial_at:
            self._log_next_denial_at = context.arrived + _SECONDS_BETWEEN_DENIALS_LOGGED
            _log.warning("denied a call", extra=self._log_fields(call, status=status.name, peer=context.peer))
        self._record(call, _final_status(context, status))
        # These two errors quote only the caller's own request.
        if call.caller.namespaces is not None and not isinstance(error, InvalidInput | AccessDenied):
            details = redact_text(call.caller, details)
        trailers: Metadata = ()
        if isinstance(error, InvalidInput) and error.manifest_indexes is not None:
            trailers = (("moorage-manifests", ",".join(map(str, error.manifest_indexes))),)
        context.finish(status, details, trailers=trailers)

    def _record(self, call: ServerCall, status: StatusCode) -> None:
        seconds = perf_counter() - call.context.arrived
        self._metrics.record_call(status.name, seconds)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("served a call", extra=self._log_fields(call, status=status.name, seconds=round(seconds, 6)))

    def _log_fields(self, call: ServerCall, **more: object) -> dict[str, object]:
        caller = None if call.caller is ANYONE else call.caller.name
        return {"fields": {"method": self._method.name, "cluster": call.cluster, "caller": caller, **more}}


def _serialize(response: Message, call: ServerCall) -> bytes:
    if call.caller.namespaces is not None:
        redact_response(call.caller, response)
    return response.SerializeToString()


def _final_status(context: Call, status: StatusCode) -> StatusCode:
    """The status to record for a call that is about to get this one. It differs if the call has ended already."""
    if context.is_active():
        return status
    # A client that times out cancels the call a moment before the deadline passes on this side.
    return context.status or (StatusCode.CANCELLED if context.time_remaining() > 0.05 else StatusCode.DEADLINE_EXCEEDED)
