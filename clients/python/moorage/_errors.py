"""The client's errors: one class for each gRPC status that a caller can act on."""


class MoorageError(Exception):
    """A call failed. The gRPC error, if there was one, is the `__cause__`."""

    status = "UNKNOWN"
    """The name of the gRPC status."""
    request_id = ""
    """Set by a failed Reserve. Reserving again with it gives the first answer, if that was committed."""


class InvalidArgument(MoorageError):
    """The request is malformed, as found by the client or the server. It wrote nothing."""

    status = "INVALID_ARGUMENT"


class NotFound(MoorageError):
    """The cluster does not exist."""

    status = "NOT_FOUND"


class FailedPrecondition(MoorageError):
    """The hold has ended or is displaced, the position has passed, or the cluster's mirror is not ready."""

    status = "FAILED_PRECONDITION"


class OutOfRange(MoorageError):
    """The store no longer has the position. Take a snapshot, and go on from there."""

    status = "OUT_OF_RANGE"


class Aborted(MoorageError):
    """The call kept losing races, and wrote nothing."""

    status = "ABORTED"


class Unavailable(MoorageError):
    """No worker could be reached, or the store is down. A write may have happened."""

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


_BY_STATUS = {kind.status: kind for kind in MoorageError.__subclasses__()}


def error_for(status: str, message: str) -> MoorageError:
    error = _BY_STATUS.get(status, MoorageError)(message)
    error.status = status
    return error
