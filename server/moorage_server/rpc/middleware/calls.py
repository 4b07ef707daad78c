"""What a servicer gets from the middleware: the call in progress, and a decorator that sets a method's role."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from moorage_server.commit.timer import Timer
from moorage_server.rpc.middleware.access import ANYONE, AccessRole, Caller
from moorage_server.rpc.transport.call import Call

__all__ = ["AccessRole", "ServerCall", "needs"]

F = TypeVar("F", bound=Callable[..., Any])


def needs(role: AccessRole, *, namespaced: bool = False) -> Callable[[F], F]:
    """Marks a servicer's method with the role that a caller must have in the request's cluster.

    Only a `namespaced` method is open to a caller that is limited to namespaces. It must apply `namespace_limit`.
    """

    def mark(method: F) -> F:
        method.role, method.namespaced = role, namespaced  # type: ignore[attr-defined]
        return method

    return mark


@dataclass(slots=True)
class ServerCall:
    """One RPC in progress. It is the second argument of every servicer method."""

    context: Call
    search_seconds: float
    """How long the search for one pod's placement may run."""
    caller: Caller = ANYONE
    cluster: str | None = None
    """The cluster that the request names. None until the first message has been read."""
    large_message_bytes: int = 0
    """How much of the worker's MemoryLimit the call's latest message takes."""
    check_still_allowed: Callable[[ServerCall], None] | None = None
    """Set for long-lived streams. Raises if the worker is shutting down or the caller has lost access."""

    def timer(self) -> Timer:
        """Returns a Timer that follows the call's deadline and cancellation. Take a new one for each stream step."""
        return Timer(self.context.time_remaining(), self.context.is_active, self.search_seconds)

    def should_continue(self) -> bool:
        """Whether the caller is still waiting. On a long-lived stream, this also raises if the stream must end."""
        if self.check_still_allowed is not None:
            self.check_still_allowed(self)
        return self.context.is_active()
