"""What every RPC goes through: its time limit, and errors turned into statuses."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf import descriptor, message_factory

from moorage_server.cluster.codec import UnreadableRecord
from moorage_server.model.budget import OutOfTime
from moorage_server.model.errors import InvalidInput
from moorage_server.placement.errors import Abandoned, Contended, NotFound, PreconditionFailed
from moorage_server.placement.timing import Timer
from moorage_store import HistoryLost, StoreFull, TooLarge, Unavailable, UnknownFormat

F = TypeVar("F", bound=Callable[..., Any])

_log = logging.getLogger(__name__)
_LONGEST_DETAILS = 2000
"""Details travel as metadata, which clients may reject above 8 KB."""
_STATUSES: tuple[tuple[type[Exception], grpc.StatusCode], ...] = (
    (InvalidInput, grpc.StatusCode.INVALID_ARGUMENT),
    (NotFound, grpc.StatusCode.NOT_FOUND),
    (PreconditionFailed, grpc.StatusCode.FAILED_PRECONDITION),
    (Contended, grpc.StatusCode.ABORTED),
    (Abandoned, grpc.StatusCode.DEADLINE_EXCEEDED),
    (OutOfTime, grpc.StatusCode.DEADLINE_EXCEEDED),
    (Unavailable, grpc.StatusCode.UNAVAILABLE),
    (StoreFull, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (TooLarge, grpc.StatusCode.INVALID_ARGUMENT),
    (HistoryLost, grpc.StatusCode.OUT_OF_RANGE),
    (UnknownFormat, grpc.StatusCode.FAILED_PRECONDITION),
    (UnreadableRecord, grpc.StatusCode.FAILED_PRECONDITION),
    (NotImplementedError, grpc.StatusCode.UNIMPLEMENTED),
)


class Role(IntEnum):
    """Each includes those before it."""

    READ = 1
    RESERVE = 2
    ADMIN = 3


def needs(role: Role) -> Callable[[F], F]:
    """Marks a servicer's method with the role that a caller must have in the request's cluster."""

    def mark(method: F) -> F:
        method.role = role  # type: ignore[attr-defined]
        return method

    return mark


@dataclass(slots=True)
class Call:
    """One RPC in progress."""

    context: grpc.ServicerContext
    search_seconds: float

    def timer(self) -> Timer:
        """A new one for each step of a stream."""
        return Timer(self.context.time_remaining(), self.context.is_active, self.search_seconds)

    def wanted(self) -> bool:
        return self.context.is_active()


def handlers_for(service: descriptor.ServiceDescriptor, servicer: object, search_seconds: float) -> dict[str, Any]:
    """A handler for each method of a service. `ListObjects` is served by `servicer.list_objects(request, call)`."""
    handlers = {}
    for method in service.methods:
        name = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in method.name).lstrip("_")
        serve = getattr(servicer, name)
        kind = f"{'stream' if method.client_streaming else 'unary'}_{'stream' if method.server_streaming else 'unary'}"
        handlers[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            (_streaming if method.server_streaming else _unary)(serve, search_seconds),
            request_deserializer=message_factory.GetMessageClass(method.input_type).FromString,
            response_serializer=message_factory.GetMessageClass(method.output_type).SerializeToString,
        )
    return handlers


def _unary(serve: Callable[[Any, Call], Any], search_seconds: float) -> Callable[[Any, grpc.ServicerContext], Any]:
    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return serve(request, Call(context, search_seconds))
        except Exception as error:
            _abort(context, error)

    return handle


def _streaming(serve: Callable[[Any, Call], Any], search_seconds: float) -> Callable[[Any, grpc.ServicerContext], Any]:
    def handle(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        try:
            yield from serve(request, Call(context, search_seconds))
        except grpc.RpcError:
            return
        except Exception as error:
            _abort(context, error)

    return handle


def _abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            context.abort(status, str(error)[:_LONGEST_DETAILS])
    _log.error("a call failed unexpectedly", exc_info=error)
    context.abort(
        grpc.StatusCode.INTERNAL, f"Moorage failed unexpectedly ({type(error).__name__}); see the worker's log"
    )
