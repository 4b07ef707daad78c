"""Maps an exception from a servicer to the gRPC status code and message that the caller gets."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from grpc import StatusCode

from moorage_server.model.call_errors import Abandoned, Contended, NotFoundError, Overloaded, PreconditionFailed
from moorage_server.model.errors import InvalidInput
from moorage_server.model.search_budget import OutOfTime
from moorage_server.rpc.middleware.access import AccessDenied, UnknownCaller
from moorage_server.rpc.transport.call import CallEnded
from moorage_server.state.codec import UnreadableRecord
from moorage_store import HistoryLost, StoreFull, StoreUnavailable, TooLarge, UnknownFormat

MAX_DETAILS_BYTES = 3000
"""The longest status message, as sent. It travels in a header, and clients may refuse 8 KB of headers, proxies 4 KB."""
_ELLIPSIS = " [...] "


class ShuttingDown(Exception):
    """The worker is shutting down."""


_STATUSES: tuple[tuple[type[Exception], StatusCode], ...] = (
    (InvalidInput, StatusCode.INVALID_ARGUMENT),
    (NotFoundError, StatusCode.NOT_FOUND),
    (PreconditionFailed, StatusCode.FAILED_PRECONDITION),
    (CallEnded, StatusCode.CANCELLED),
    (Contended, StatusCode.ABORTED),
    (Abandoned, StatusCode.DEADLINE_EXCEEDED),
    (OutOfTime, StatusCode.DEADLINE_EXCEEDED),
    (Overloaded, StatusCode.RESOURCE_EXHAUSTED),
    (UnknownCaller, StatusCode.UNAUTHENTICATED),
    (AccessDenied, StatusCode.PERMISSION_DENIED),
    (ShuttingDown, StatusCode.UNAVAILABLE),
    (StoreUnavailable, StatusCode.UNAVAILABLE),
    (StoreFull, StatusCode.RESOURCE_EXHAUSTED),
    (TooLarge, StatusCode.INVALID_ARGUMENT),
    (HistoryLost, StatusCode.OUT_OF_RANGE),
    (UnknownFormat, StatusCode.FAILED_PRECONDITION),
    (UnreadableRecord, StatusCode.FAILED_PRECONDITION),
    (NotImplementedError, StatusCode.UNIMPLEMENTED),
)


def status_of(error: BaseException) -> tuple[StatusCode, str]:
    """Returns the code and the message. An unexpected error's text is not sent, and stays in the worker's log."""
    for error_type, status in _STATUSES:
        if isinstance(error, error_type):
            _, status_name = status.value
            return status, _truncate(str(error) or status_name)
    return StatusCode.INTERNAL, f"Moorage failed unexpectedly ({type(error).__name__}); see the worker's log"


def _truncate(text: str) -> str:
    """Cuts out the middle of a long message, because messages start with the object and end with the fix."""
    text = text.encode(errors="backslashreplace").decode()
    if _characters_within(text, MAX_DETAILS_BYTES) == len(text):
        return text
    half = (MAX_DETAILS_BYTES - len(_ELLIPSIS)) // 2
    head = _characters_within(text, half)
    tail = _characters_within(text[-half:][::-1], half)
    return text[:head] + _ELLIPSIS + text[-tail:]


def _characters_within(text: str, max_bytes: int) -> int:
    """How many of the text's first characters fit in `max_bytes` as sent."""
    return bisect_right(list(accumulate(map(_encoded_size, text[:max_bytes]))), max_bytes)


def _encoded_size(character: str) -> int:
    """gRPC percent-encodes "%" and everything that is not printable ASCII."""
    if " " <= character <= "~" and character != "%":
        return 1
    return 3 * len(character.encode())
