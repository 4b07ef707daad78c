"""Why a call fails as a whole. The edge turns each into a gRPC status."""

from __future__ import annotations


class Refusal(Exception):
    """The call wrote nothing."""


class NotFound(Refusal):
    pass


class PreconditionFailed(Refusal):
    pass


class Contended(Refusal):
    """The call lost too many races."""


class Overloaded(Refusal):
    """The worker has as much of this kind of work as it takes."""


class Abandoned(Refusal):
    """The caller cancelled, or its deadline passed."""
