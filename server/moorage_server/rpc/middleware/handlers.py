"""What every RPC goes through: access, limits, metrics, and errors turned into statuses.

Every method is registered as taking a stream of bytes, which is the same on the wire. Its handler then runs before the
request is read, so a caller that is unknown or one too many costs no memory and keeps no thread.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from operator import attrgetter
from time import perf_counter, sleep
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from moorage.v1.decision_pb2 import Decision
from moorage_server.commit.clusters import DEFAULT
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.rpc.middleware.access import ANYONE, AccessFile, Denied, Role, Unauthenticated
from moorage_server.rpc.middleware.calls import Call
from moorage_server.rpc.middleware.limits import LARGE_MESSAGE, Places, Room
from moorage_server.rpc.middleware.meters import Meter
from moorage_server.rpc.middleware.statuses import Stopping, status_of
from moorage_server.worker.options import WorkerOptions

Serve = Callable[[Any, Call], Any]

_log = logging.getLogger(__name__)
_REFLECTION_STREAMS = 64
_REFUSING_THREADS = 8
_QUIET_SECONDS = 0.04
_LONGEST_TURNING_AWAY = 0.3
_SECONDS_BETWEEN_DENIALS_LOGGED = 1.0


class Edge:
    """What the calls of one worker share."""

    def __init__(self, options: WorkerOptions) -> None:
        self.search_seconds = options.search_seconds
        self.access = AccessFile(options.access_file) if options.access_file else None
        self.requests = Places(options.max_requests, "requests")
        self.streams = Places(options.max_streams, "streams")
        self.reflections = Places(_REFLECTION_STREAMS, "reflection streams")
        self.room = Room(2 * options.max_message_mib << 20)
        self.meters: list[Meter] = []
        self.stopping = futures.Future[None]()
        self.turned_away_at = 0.0
        lasting = self.streams.count + self.reflections.count
        # A thread for every place, so that nothing admitted waits for one. They are started as needed.
        self.threads = futures.ThreadPoolExecutor(self.requests.count + lasting + _REFUSING_THREADS, "call")
        self.readers = futures.ThreadPoolExecutor(lasting + _REFUSING_THREADS, "reader")

    def handlers_for(self, service: ServiceDescriptor, servicer: object) -> dict[str, Any]:
        """A handler for each method of a service. `ListObjects` is served by `servicer.list_objects(request, call)`."""
        handlers = {}
        for method in service.methods:
            name = method_name(method)
            serve = getattr(servicer, name)
            if not isinstance(role := getattr(serve, "role", None), Role):
                raise TypeError(f"{type(servicer).__name__}.{name} does not say who may call it; mark it with @needs")
            places = self.streams if _lasts(method) else self.requests
            handlers[method.name] = _Method(self, method, serve, role, places).handler()
        return handlers

    def reflection_handler(self, method: MethodDescriptor, serve: Serve) -> Any:
        """Any known caller may use it."""
        return _Method(self, method, serve, None, self.reflections).handler()

    def turn_away(self) -> None:
        """Refuses new calls and ends streams, and returns once callers have backed off.

        gRPC answers a call that arrives just as its server stops with CANCELLED, which clients do not retry.
        """
        if not self.stopping.done():
            self.stopping.set_result(None)
        self.turned_away_at = began = perf_counter()
        while perf_counter() < min(self.turned_away_at + _QUIET_SECONDS, began + _LONGEST_TURNING_AWAY):
            sleep(_QUIET_SECONDS / 4)

    def check_serving(self) -> None:
        if self.stopping.done():
            self.turned_away_at = perf_counter()
            raise Stopping("this worker is shutting down; call again, to reach another")

    def close(self) -> None:
        self.threads.shutdown()
        self.readers.shutdown()


def method_name(method: MethodDescriptor) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in method.name).lstrip("_")


def _lasts(method: MethodDescriptor) -> bool:
    """Whether only the caller ends it."""
    return bool(method.client_streaming or method.name == "Watch")


def _cluster_getter(method: MethodDescriptor) -> Callable[[Any], str] | None:
    """None for a request with no fields, whose servicer must ask `call.caller` about each cluster that it shows."""
    fields = method.input_type.fields_by_name
    if "cluster" in fields or "begin" in fields:
        return attrgetter("cluster" if "cluster" in fields else "begin.cluster")
    if fields:
        raise TypeError(f"{method.input_type.name} names no cluster to check access in; give it a field named cluster")
    return None


class _Method:
    def __init__(self, edge: Edge, method: MethodDescriptor, serve: Serve, role: Role | None, places: Places) -> None:
        self._edge, self._method, self._serve, self._role, self._places = edge, method, serve, role, places
        self._cluster_of = _cluster_getter(method) if role else None
        self._parse = message_factory.GetMessageClass(method.input_type).FromString
        self._argument = self._steps if method.client_streaming else self._request
        decisions = method.output_type.fields_by_name.get("decisions")
        self._decides = decisions is not None and decisions.message_type is Decision.DESCRIPTOR
        self._meter = Meter(method.name)
        self._quiet_until = 0.0
        edge.meters.append(self._meter)

    def handler(self) -> Any:
        streaming = self._method.server_streaming
        answer = self._answer_in_parts if streaming else self._answer

        def behaviour(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            return answer(messages, Call(context, self._edge.search_seconds), perf_counter())

        # The server's own pool is left to health checks.
        behaviour.experimental_thread_pool = self._edge.threads  # type: ignore[attr-defined]
        return (grpc.stream_stream_rpc_method_handler if streaming else grpc.stream_unary_rpc_method_handler)(behaviour)

    def _answer(self, messages: Iterator[bytes], call: Call, began: float) -> bytes:
        try:
            self._admit(call)
            try:
                response = self._serve(self._argument(messages, call), call)
                reply: bytes = response.SerializeToString()
            finally:
                self._leave(call)
        except Exception as error:
            self._fail(call, began, error)
        if self._decides:
            outcomes = self._meter.outcomes
            for decision in response.decisions:
                outcomes[decision.outcome] += 1
        self._record(call, began, "OK")
        return reply

    def _answer_in_parts(self, messages: Iterator[bytes], call: Call, began: float) -> Iterator[bytes]:
        if _lasts(self._method):
            call.check_standing = self._check_standing
        try:
            self._admit(call)
            try:
                for part in self._serve(self._argument(messages, call), call):
                    yield part.SerializeToString()
                    call.wanted()
            finally:
                self._leave(call)
        except GeneratorExit:
            self._record(call, began, _why_gone(call))
            raise
        except Exception as error:
            self._fail(call, began, error)
        self._record(call, began, "OK" if call.context.is_active() else _why_gone(call))

    def _admit(self, call: Call) -> None:
        self._edge.check_serving()
        if access := self._edge.access:
            call.caller = access.callers.identify(call.context)
        self._places.take()

    def _leave(self, call: Call) -> None:
        self._places.give_back()
        if call.room:
            self._free_room(call)

    def _free_room(self, call: Call) -> None:
        self._edge.room.give_back(call.room)
        call.room = 0

    def _request(self, messages: Iterator[bytes], call: Call) -> Any:
        payload = next(messages, None)
        if payload is None:
            raise InvalidInput("request", "the call sent no message", f"send one {self._method.input_type.name}")
        return self._open(payload, call)

    def _steps(self, messages: Iterator[bytes], call: Call) -> Iterator[Any]:
        """The first message names the cluster, so it is read and checked before the servicer runs."""

        def steps(request: Any) -> Iterator[Any]:
            while request is not None:
                yield request
                self._free_room(call)
                request = self._next_step(messages, call)

        first = self._next_step(messages, call)
        if first is None:
            self._open(b"", call)
        return steps(first)

    def _next_step(self, messages: Iterator[bytes], call: Call) -> Any:
        # Nothing can interrupt a read, so another thread makes it, and this one is free to end the stream.
        reading = self._edge.readers.submit(next, messages, None)
        either: list[futures.Future[Any]] = [reading, self._edge.stopping]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)
        self._check_standing(call)
        payload = reading.result()
        return None if payload is None else self._open(payload, call)

    def _open(self, payload: bytes, call: Call) -> Any:
        if len(payload) > LARGE_MESSAGE:
            self._edge.room.take(len(payload))
            call.room = len(payload)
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

    def _authorize(self, call: Call) -> None:
        """Looks at no cluster, so a denial is the same whether or not it exists."""
        role, cluster = self._role, call.cluster
        if role is not None and cluster is not None and not call.caller.may(role, cluster):
            raise Denied(
                f"{self._method.name} needs the {role.name.lower()} role in cluster {quote(cluster)}, "
                f"which caller {quote(call.caller.name)} does not have"
            )

    def _check_standing(self, call: Call) -> None:
        self._edge.check_serving()
        if access := self._edge.access:
            call.caller = access.callers.identify(call.context)
            self._authorize(call)

    def _fail(self, call: Call, began: float, error: Exception) -> NoReturn:
        status, details = status_of(error)
        if isinstance(error, grpc.RpcError):
            status, details = grpc.StatusCode.CANCELLED, "the call was cancelled"
        elif status is grpc.StatusCode.INTERNAL:
            _log.error("a call failed unexpectedly", exc_info=error, extra=self._about(call))
        elif isinstance(error, Unauthenticated | Denied) and began >= self._quiet_until:
            self._quiet_until = began + _SECONDS_BETWEEN_DENIALS_LOGGED
            _log.warning("denied a call", extra=self._about(call, status=status.name, peer=call.context.peer()))
        self._record(call, began, status.name if call.context.is_active() else _why_gone(call))
        call.context.abort(status, details)

    def _record(self, call: Call, began: float, status: str) -> None:
        seconds = perf_counter() - began
        self._meter.record(status, seconds)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("served a call", extra=self._about(call, status=status, seconds=round(seconds, 6)))

    def _about(self, call: Call, **more: object) -> dict[str, object]:
        caller = None if call.caller is ANYONE else call.caller.name
        return {"fields": {"method": self._method.name, "cluster": call.cluster, "caller": caller, **more}}


def _why_gone(call: Call) -> str:
    # A caller's own clock ends the call a moment before the deadline does here.
    return "CANCELLED" if call.context.time_remaining() > 0.05 else "DEADLINE_EXCEEDED"
