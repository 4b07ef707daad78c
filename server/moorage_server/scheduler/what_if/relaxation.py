"""The base class for one thing about a request that can be changed so that it asks for less, or is allowed more."""

from __future__ import annotations

from contextlib import suppress

from moorage_server.model.changes import ChangeKind
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.quantity import NANO, format_amount, parse_quantity
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand


class Relaxation:
    """It goes in steps, from 1 to `steps`. Whatever fits after one step should also fit after the next."""

    steps = 1

    def __init__(self, kind: ChangeKind, subject: str) -> None:
        self.kind, self.subject = kind, subject

    def value(self, step: int) -> str:
        """The value of the change that goes this many steps."""
        return ""

    def check(self, value: str) -> None:
        """Raise InvalidInput if a caller's value cannot be applied."""
        if value:
            raise InvalidInput("value", f"{quote(value)} is given, but this kind of change has no value", "remove it")

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        """A changed copy of the demand. Call it in a fork, since it may change the state too."""
        raise NotImplementedError

    def describe(self, value: str) -> str:
        """What the user is to do, as a clause that starts with a verb."""
        raise NotImplementedError


def step_of(resource: str) -> int:
    """The least amount worth changing, in billionths: a millicore, a mebibyte, a huge page or one whole device."""
    if resource == "cpu":
        return NANO // 1000
    if resource.startswith("hugepages-"):
        with suppress(ValueError):
            return max(parse_quantity(resource.removeprefix("hugepages-")).nanos, NANO)
    return NANO * 2**20 if resource.endswith(("memory", "storage")) else NANO


def quantity_text(resource: str, nanos: int) -> str:
    """An amount as a manifest would have it, rounded up to a millicore or a whole unit."""
    return format_amount(resource, -(-nanos // (NANO // 1000 if resource == "cpu" else NANO)))


def nanos_of(value: str) -> int:
    """Parses a caller's quantity."""
    try:
        nanos = parse_quantity(value).nanos
    except ValueError as error:
        raise InvalidInput("value", str(error), "write it as in a manifest, such as 4, 500m or 96Gi") from None
    if nanos < 0:
        raise InvalidInput("value", f"{quote(value)} is negative", "use zero or more")
    return nanos
