"""Why a pod cannot go somewhere, as values that callers can count and render."""

from __future__ import annotations

from enum import Enum, auto

from moorage_server.model.base import Value


class Code(Enum):
    """Each has a twin in the API's ReasonCode. The names are part of the stored format."""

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


class Cause(Value, frozen=True):
    """What many nodes may have in common. Nodes are counted by it."""

    code: Code
    subject: str
    """The resource, label, port, claim or other thing at fault."""
    phrase: str
    """Follows a plural count: "have too little memory". For a cause that is about the pod, a whole clause."""


def missing_object(kind: str, key: str) -> Cause:
    return Cause(Code.MISSING_OBJECT, f"{kind} {key}", f"{kind} {key} does not exist")


class RequestFunnel(Value, frozen=True):
    """How many of a node's devices each step left for one request. The counts never rise."""

    claim: str
    request: str
    wanted: int
    steps: tuple[tuple[str, int], ...]
    """Of reachable, class, selector, taken, taint, capacity, counters and constraint, in that order."""
    holders: tuple[str, ...] = ()
    """The keys of the claims that hold devices which would have fitted."""


class Reason(Value, frozen=True):
    """A cause as it shows on one node."""

    cause: Cause
    detail: str
    """A clause about that node: "memory: wants 8Gi, 2Gi of 32Gi is free"."""
    wanted: int | None = None
    available: int | None = None
    holders: tuple[str, ...] = ()
    """The keys of the pods that hold what is lacking."""
    funnels: tuple[RequestFunnel, ...] = ()


class Unschedulable(Exception):
    """The pod fits nowhere, for a cause that is not about any node, such as a missing claim."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.phrase)
        self.cause = cause


class CannotEvaluate(Exception):
    """The pod cannot be judged, for example because a selector failed on a device. The text says why."""
