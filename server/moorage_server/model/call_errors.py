"""Errors that fail a whole RPC. The gRPC middleware turns each into a status code."""

from __future__ import annotations


class CallRefused(Exception):
    """The base of these errors. A call that raises one has written nothing."""


class NotFoundError(CallRefused):
    """Something that the call names, such as a reservation, does not exist."""


class PreconditionFailed(CallRefused):
    """The request is valid, but the cluster's current state does not allow it."""


class Contended(CallRefused):
    """The call's commit conflicted with those of other workers too many times. It can be retried."""


class Overloaded(CallRefused):
    """The worker has reached its limit for this kind of work."""


class Abandoned(CallRefused):
    """The caller cancelled, or its deadline passed."""
