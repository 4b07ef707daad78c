"""Why a call fails as a whole. The edge turns each into a gRPC status."""

from __future__ import annotations


class CallRefused(Exception):
    """The call wrote nothing."""


class NotFound(CallRefused):
    pass


class PreconditionFailed(CallRefused):
    pass


class Contended(CallRefused):
    """The call lost too many races."""


class Overloaded(CallRefused):
    """The worker has as much of this kind of work as it takes."""


class Abandoned(CallRefused):
    """The caller cancelled, or its deadline passed."""
