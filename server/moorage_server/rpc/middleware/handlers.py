"""Wraps each servicer method in a gRPC handler that adds access control, limits, metrics and error statuses.

A worker (a Moorage server process) creates one Middleware, and registers the handlers that it builds with gRPC.

Every method is registered as taking a stream of raw bytes, which is the same on the wire as a single request. gRPC then
starts the handler before it reads the request, so a call from an unknown caller, or one over a limit, is refused
without using memory for its message or keeping a thread.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from operator import attrgetter
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from moorage.v1.decision_pb2 import Decision
from moorage_server.commit.clusters import DEFAULT
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.rpc.middleware.access import ANYONE, AccessDenied, AccessFile, AccessRole, UnknownCaller
from moorage_server.rpc.middleware.calls import ServerCall
from moorage_server.rpc.middleware.limits import LARGE_MESSAGE_BYTES, ConcurrencyLimit, MemoryLimit
from moorage_server.rpc.middleware.metrics import CallMetrics, MethodMetrics
from moorage_server.rpc.middleware.statuses import ShuttingDown, status_of

Serve = Callable[[Any, ServerCall], Any]

_log = logging.getLogger(__name__)
_MAX_REFLECTION_STREAMS = 64
_SPARE_THREADS = 8
"""Threads beyond the limits, so that there is one to refuse a call when every slot is in use."""
_QUIET_SECONDS = 0.04
"""At shutdown, callers count as having backed off once no call has arrived for this long."""
_MAX_REFUSAL_SECONDS = 0.3
"""The longest that a shutdown waits for callers to back off."""
_SECONDS_BETWEEN_DENIALS_LOGGED = 1.0


class Middleware:
    """What all the calls of one worker share: the access file, limits, metrics and thread pools."""

    def __init__(
        self,
        *,
        access_file: Path | None,
        search_seconds: float,
        max_requests: int,
        max_streams: int,
        max_message_bytes: int,
    ) -> None:
        self.search_seconds = search_seconds
        self.access = AccessFile(access_file) if access_file else None
        self.requests = ConcurrencyLimit(max_requests, "requests")
        self.streams = ConcurrencyLimit(max_streams, "streams")
        self.reflections = ConcurrencyLimit(_MAX_REFLECTION_STREAMS, "reflection streams")
        self.large_messages = MemoryLimit(2 * max_message_bytes)
        self.metrics = CallMetrics()
        self.stopping = futures.Future[None]()
        """Done once shutdown has begun. It is a future so that a stream can wait for it and a read together."""
        self._last_refusal_at = 0.0
        all_streams = max_streams + _MAX_REFLECTION_STREAMS
        # There is a thread for every slot, so an admitted call never waits for one. Threads start on demand.
        self.threads = futures.ThreadPoolExecutor(max_requests + all_streams + _SPARE_THREADS, "call")
        self.readers = futures.ThreadPoolExecutor(all_streams + _SPARE_THREADS, "reader")

    def handlers_for(self, service: ServiceDescriptor, servicer: object) -> dict[str, Any]:
        """Returns a handler for each method. `ListObjects` is served by `servicer.list_objects(request, call)`."""
        handlers = {}
        for method in service.methods:
            name = method_name(method)
            serve = getattr(servicer, name)
            if not isinstance(role := getattr(serve, "role", None), AccessRole):
                raise TypeError(f"{type(servicer).__name__}.{name} does not say who may call it; mark it with @needs")
            limit = self.streams if _is_long_lived(method) else self.requests
            handlers[method.name] = _MethodHandler(self, method, serve, role, limit).handler()
        return handlers

    def reflection_handler(self, method: MethodDescriptor, serve: Serve) -> Any:
        """Returns a handler for gRPC reflection, which needs a known caller but no role."""
        return _MethodHandler(self, method, serve, None, self.reflections).handler()

    def refuse_new_calls(self) -> None:
        """Starts the shutdown: refuses new calls and ends streams. Returns once callers have backed off.

        This comes before the gRPC server stops, because gRPC answers a call that arrives just as it stops with
        CANCELLED, which clients do not retry.
        """
        if not self.stopping.done():
            self.stopping.set_result(None)
        self._last_refusal_at = began = perf_counter()
        while perf_counter() < min(self._last_refusal_at + _QUIET_SECONDS, began + _MAX_REFUSAL_SECONDS):
            sleep(_QUIET_SECONDS / 4)

    def check_serving(self) -> None:
        if self.stopping.done():
            self._last_refusal_at = perf_counter()
            raise ShuttingDown("this worker is shutting down; call again, to reach another")

    def close(self) -> None:
        self.threads.shutdown()
        self.readers.shutdown()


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
        self._limit = limit
        self._cluster_of = _cluster_getter(method) if role else None
        self._parse = message_factory.GetMessageClass(method.input_type).FromString
        self._read_input = self._read_stream if method.client_streaming else self._read_request
        decisions = method.output_type.fields_by_name.get("decisions")
        self._returns_decisions = decisions is not None and decisions.message_type is Decision.DESCRIPTOR
        self._metrics = MethodMetrics(middleware.metrics, method.name)
        self._log_next_denial_at = 0.0

    def handler(self) -> Any:
        streaming = self._method.server_streaming
        answer = self._serve_stream if streaming else self._serve_unary

        def behaviour(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            return answer(messages, ServerCall(context, self._middleware.search_seconds), perf_counter())

        # Calls run in the middleware's pool, which keeps the server's own pool free for health checks.
        behaviour.experimental_thread_pool = self._middleware.threads  # type: ignore[attr-defined]
        if streaming:
            return grpc.stream_stream_rpc_method_handler(behaviour)
        return grpc.stream_unary_rpc_method_handler(behaviour)

    def _serve_unary(self, messages: Iterator[bytes], call: ServerCall, began: float) -> bytes:
        try:
            self._admit(call)
            try:
                response = self._serve(self._read_input(messages, call), call)
                reply: bytes = response.SerializeToString()
            finally:
                self._release_limits(call)
        except Exception as error:
            self._fail(call, began, error)
        if self._returns_decisions:
            self._metrics.record_decisions(response.decisions)
        self._record(call, began, "OK")
        return reply

    def _serve_stream(self, messages: Iterator[bytes], call: ServerCall, began: float) -> Iterator[bytes]:
        if _is_long_lived(self._method):
            call.check_still_allowed = self._check_still_allowed
        try:
            self._admit(call)
            try:
                for part in self._serve(self._read_input(messages, call), call):
                    yield part.SerializeToString()
                    call.should_continue()
            finally:
                self._release_limits(call)
        except GeneratorExit:
            self._record(call, began, _disconnect_status(call))
            raise
        except Exception as error:
            self._fail(call, began, error)
        self._record(call, began, "OK" if call.context.is_active() else _disconnect_status(call))

    def _admit(self, call: ServerCall) -> None:
        """Identifies the caller and takes a slot, or raises. The request has not been read yet."""
        self._middleware.check_serving()
        if access := self._middleware.access:
            call.caller = access.callers.identify(call.context)
        self._limit.acquire()

    def _release_limits(self, call: ServerCall) -> None:
        self._limit.release()
        if call.large_message_bytes:
            self._release_memory(call)

    def _release_memory(self, call: ServerCall) -> None:
        self._middleware.large_messages.release(call.large_message_bytes)
        call.large_message_bytes = 0

    def _read_request(self, messages: Iterator[bytes], call: ServerCall) -> Any:
        payload = next(messages, None)
        if payload is None:
            raise InvalidInput("request", "the call sent no message", f"send one {self._method.input_type.name}")
        return self._parse_and_authorize(payload, call)

    def _read_stream(self, messages: Iterator[bytes], call: ServerCall) -> Iterator[Any]:
        """Returns the stream's requests. The first names the cluster, so it is checked before the servicer runs."""

        def all_requests(request: Any) -> Iterator[Any]:
            while request is not None:
                yield request
                self._release_memory(call)
                request = self._read_next(messages, call)

        first = self._read_next(messages, call)
        if first is None:
            # An empty stream is authorized like an empty message, which names the default cluster.
            self._parse_and_authorize(b"", call)
        return all_requests(first)

    def _read_next(self, messages: Iterator[bytes], call: ServerCall) -> Any:
        # A read cannot be interrupted. It runs on another thread, so that this one can end the stream at shutdown.
        reading = self._middleware.readers.submit(next, messages, None)
        awaited: list[futures.Future[Any]] = [reading, self._middleware.stopping]
        futures.wait(awaited, return_when=futures.FIRST_COMPLETED)
        self._check_still_allowed(call)
        payload = reading.result()
        return None if payload is None else self._parse_and_authorize(payload, call)

    def _parse_and_authorize(self, payload: bytes, call: ServerCall) -> Any:
        if len(payload) > LARGE_MESSAGE_BYTES:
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
        return request

    def _authorize(self, call: ServerCall) -> None:
        """Checks the role without opening the cluster, so a denial does not reveal whether the cluster exists."""
        role, cluster = self._role, call.cluster
        if role is not None and cluster is not None and not call.caller.has_role(role, cluster):
            raise AccessDenied(
                f"{self._method.name} needs the {role.name.lower()} role in cluster {quote(cluster)}, "
                f"which caller {quote(call.caller.name)} does not have"
            )

    def _check_still_allowed(self, call: ServerCall) -> None:
        self._middleware.check_serving()
        if access := self._middleware.access:
            call.caller = access.callers.identify(call.context)
            self._authorize(call)

    def _fail(self, call: ServerCall, began: float, error: Exception) -> NoReturn:
        """Ends the call with the error's status. Denials are logged at a limited rate, so they cannot flood the log."""
        status, details = status_of(error)
        if isinstance(error, grpc.RpcError):
            status, details = grpc.StatusCode.CANCELLED, "the call was cancelled"
        elif status is grpc.StatusCode.INTERNAL:
            _log.error("a call failed unexpectedly", exc_info=error, extra=self._log_fields(call))
        elif isinstance(error, UnknownCaller | AccessDenied) and began >= self._log_next_denial_at:
            self._log_next_denial_at = began + _SECONDS_BETWEEN_DENIALS_LOGGED
            _log.warning("denied a call", extra=self._log_fields(call, status=status.name, peer=call.context.peer()))
        self._record(call, began, status.name if call.context.is_active() else _disconnect_status(call))
        if isinstance(error, InvalidInput) and error.manifest_indexes is not None:
            call.context.set_trailing_metadata((("moorage-manifests", ",".join(map(str, error.manifest_indexes))),))
        call.context.abort(status, details)

    def _record(self, call: ServerCall, began: float, status: str) -> None:
        seconds = perf_counter() - began
        self._metrics.record_call(status, seconds)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("served a call", extra=self._log_fields(call, status=status, seconds=round(seconds, 6)))

    def _log_fields(self, call: ServerCall, **more: object) -> dict[str, object]:
        caller = None if call.caller is ANYONE else call.caller.name
        return {"fields": {"method": self._method.name, "cluster": call.cluster, "caller": caller, **more}}


def _disconnect_status(call: ServerCall) -> str:
    """The status to record for a call whose client has gone."""
    # A client that times out cancels the call a moment before the deadline passes on this side.
    return "CANCELLED" if call.context.time_remaining() > 0.05 else "DEADLINE_EXCEEDED"
