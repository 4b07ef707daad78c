"""Errors, as gRPC statuses."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from grpc import StatusCode

from moorage_server.model.budget import OutOfTime
from moorage_server.model.call_errors import Abandoned, Contended, NotFound, Overloaded, PreconditionFailed
from moorage_server.model.errors import InvalidInput
from moorage_server.rpc.middleware.access import Denied, Unauthenticated
from moorage_server.state.codec import UnreadableRecord
from moorage_store import HistoryLost, StoreFull, TooLarge, Unavailable, UnknownFormat

LONGEST_DETAILS = 3000
"""In bytes as sent. Details travel in a header: clients may refuse 8 KB of those, and proxies 4 KB."""
_CUT = " [...] "


class Stopping(Exception):
    """The worker is shutting down."""


_STATUSES: tuple[tuple[type[Exception], StatusCode], ...] = (
    (InvalidInput, StatusCode.INVALID_ARGUMENT),
    (NotFound, StatusCode.NOT_FOUND),
    (PreconditionFailed, StatusCode.FAILED_PRECONDITION),
    (Contended, StatusCode.ABORTED),
    (Abandoned, StatusCode.DEADLINE_EXCEEDED),
    (OutOfTime, StatusCode.DEADLINE_EXCEEDED),
    (Overloaded, StatusCode.RESOURCE_EXHAUSTED),
    (Unauthenticated, StatusCode.UNAUTHENTICATED),
    (Denied, StatusCode.PERMISSION_DENIED),
    (Stopping, StatusCode.UNAVAILABLE),
    (Unavailable, StatusCode.UNAVAILABLE),
    (StoreFull, StatusCode.RESOURCE_EXHAUSTED),
    (TooLarge, StatusCode.INVALID_ARGUMENT),
    (HistoryLost, StatusCode.OUT_OF_RANGE),
    (UnknownFormat, StatusCode.FAILED_PRECONDITION),
    (UnreadableRecord, StatusCode.FAILED_PRECONDITION),
    (NotImplementedError, StatusCode.UNIMPLEMENTED),
)


def status_of(error: Exception) -> tuple[StatusCode, str]:
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status, _shortened(str(error) or status.value[1])
    return StatusCode.INTERNAL, f"Moorage failed unexpectedly ({type(error).__name__}); see the worker's log"


def _shortened(text: str) -> str:
    """The middle goes, since a message starts with the object and ends with the fix."""
    text = text.encode(errors="backslashreplace").decode()
    if _fitting(text, LONGEST_DETAILS) == len(text):
        return text
    half = (LONGEST_DETAILS - len(_CUT)) // 2
    return text[: _fitting(text, half)] + _CUT + text[-_fitting(text[-half:][::-1], half) :]


def _fitting(text: str, room: int) -> int:
    """How many of the first characters fit, once all but printable ASCII is percent-encoded."""
    sizes = (1 if " " <= each <= "~" and each != "%" else 3 * len(each.encode()) for each in text[:room])
    return bisect_right(list(accumulate(sizes)), room)
