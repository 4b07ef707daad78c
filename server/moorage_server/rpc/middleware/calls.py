"""What a servicer sees of an RPC."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from moorage_server.commit.timer import Timer
from moorage_server.rpc.middleware.access import ANYONE, Caller, Role

__all__ = ["Call", "Role", "needs"]

F = TypeVar("F", bound=Callable[..., Any])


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
    caller: Caller = ANYONE
    cluster: str | None = None
    """Known once the first message has been read."""
    room: int = 0
    """The bytes that its latest message takes of the worker's room for large ones."""
    check_standing: Callable[[Call], None] | None = None

    def timer(self) -> Timer:
        """A new one for each step of a stream."""
        return Timer(self.context.time_remaining(), self.context.is_active, self.search_seconds)

    def wanted(self) -> bool:
        """Whether the caller still waits. Ends Watch and Sync, by raising, at shutdown or when access is withdrawn."""
        if self.check_standing is not None:
            self.check_standing(self)
        return self.context.is_active()
