"""Why a pod cannot be placed, as values that can be counted across nodes and shown to the caller.

A Cause is a failure that many nodes can share, such as "have too little memory". A Reason adds the details for one
node.
"""

from __future__ import annotations

from enum import Enum, auto

from moorage_server.model.base import Value


class CauseCode(Enum):
    """The kind of rule that failed. Each member has the same name in the API's ReasonCode.

    The names are stored with reservations, so they must not change.
    """

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    NO_NODES = auto()
    NOT_CONSIDERED = auto()
    SCHEDULING_GATE = auto()
    MISSING_OBJECT = auto()
    NODE_NAME = auto()
    NODE_UNSCHEDULABLE = auto()
    TAINT = auto()
    NODE_SELECTOR = auto()
    NODE_AFFINITY = auto()
    HOST_PORT = auto()
    INSUFFICIENT_RESOURCE = auto()
    VOLUME_UNAVAILABLE = auto()
    VOLUME_IN_USE = auto()
    VOLUME_LIMIT = auto()
    VOLUME_TOPOLOGY = auto()
    VOLUME_BINDING = auto()
    TOPOLOGY_SPREAD = auto()
    POD_AFFINITY = auto()
    POD_ANTI_AFFINITY = auto()
    EXISTING_ANTI_AFFINITY = auto()
    CLAIM_UNAVAILABLE = auto()
    DEVICES = auto()
    GROUP_RESOURCES = auto()
    GANG = auto()
    NODE_FEATURES = auto()
    UNREADABLE_OBJECT = auto()
    QUOTA = auto()


class Cause(Value, frozen=True):
    """One way to fail, without any node's details. An explanation counts the nodes that have each cause."""

    code: CauseCode
    subject: str
    """The resource, label, port, claim or other thing that the failure is about."""
    phrase: str
    """Text to follow a number of nodes, such as "have too little memory".

    For a cause in the pod itself, a whole clause.
    """


def missing_object(kind: str, key: str) -> Cause:
    return Cause(CauseCode.MISSING_OBJECT, f"{kind} {key}", f"{kind} {key} does not exist")


class RequestFunnel(Value, frozen=True):
    """Explains a failed device request on one node, by counting the devices that remain after each filter."""

    claim: str
    request: str
    wanted: int
    """How many devices the request asks for."""
    steps: tuple[tuple[str, int], ...]
    """(filter name, devices remaining) pairs.

    The filters are reachable, class, selector, taken, taint, capacity, counters and constraint, in that order.
    """
    holders: tuple[str, ...] = ()
    """The keys of the claims that hold devices which would have fitted."""


class Reason(Value, frozen=True):
    """A cause, with its details on one node."""

    cause: Cause
    detail: str
    """A clause about that node: "memory: wants 8Gi, 2Gi of 32Gi is free"."""
    wanted: int | None = None
    available: int | None = None
    holders: tuple[str, ...] = ()
    """The keys of the pods that are using what this pod lacks."""
    funnels: tuple[RequestFunnel, ...] = ()


class Unschedulable(Exception):
    """The pod cannot be placed anywhere, for a cause that does not depend on the node, such as a missing claim."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.phrase)
        self.cause = cause


class CannotEvaluate(Exception):
    """It cannot be determined whether the pod fits, for example because a CEL selector failed. The text says why."""
