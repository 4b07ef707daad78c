"""The exceptions that the client raises: one class for each gRPC status that a caller can act on.

A reservation keeps nodes and devices for pods. The store is the server's database, and a position identifies one commit
(an atomic write) in it.
"""


class MoorageError(Exception):
    """A call failed. The gRPC error, if there was one, is the `__cause__`."""

    status = "UNKNOWN"
    """The name of the gRPC status."""
    request_id = ""
    """Set when a Reserve fails. If it was committed after all, reserving again with this id returns its answer."""


class InvalidArgument(MoorageError):
    """The request is malformed, as found by the client or the server. It wrote nothing."""

    status = "INVALID_ARGUMENT"


class NotFound(MoorageError):
    """The cluster does not exist."""

    status = "NOT_FOUND"


class FailedPrecondition(MoorageError):
    """The cluster is not in the state that the call needs.

    The reservation has ended or has been displaced (it can no longer be honoured), something was committed after
    `if_position`, or the mirror that copies a live cluster into Moorage is not ready.
    """

    status = "FAILED_PRECONDITION"


class OutOfRange(MoorageError):
    """The store no longer has the commits after the given position. Take a snapshot, and continue from its position."""

    status = "OUT_OF_RANGE"


class Aborted(MoorageError):
    """The call kept conflicting with other writes, and wrote nothing. It is safe to repeat."""

    status = "ABORTED"


class Unavailable(MoorageError):
    """No worker (server process) could be reached, or its store is down. A write may have happened."""

    status = "UNAVAILABLE"


class DeadlineExceeded(MoorageError):
    """No answer came in time. A write may have happened."""

    status = "DEADLINE_EXCEEDED"


class ResourceExhausted(MoorageError):
    """The request is past a limit, or the worker or its store is full."""

    status = "RESOURCE_EXHAUSTED"


class Unauthenticated(MoorageError):
    """The token is missing or unknown."""

    status = "UNAUTHENTICATED"


class PermissionDenied(MoorageError):
    """The caller's role does not allow this call on this cluster."""

    status = "PERMISSION_DENIED"


_BY_STATUS = {error_class.status: error_class for error_class in MoorageError.__subclasses__()}


def error_for(status: str, message: str) -> MoorageError:
    """The exception for the name of a gRPC status. A status without a class of its own gives a plain MoorageError."""
    error = _BY_STATUS.get(status, MoorageError)(message)
    error.status = status
    return error
