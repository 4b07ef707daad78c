"""What a node offers, what a pod asks for, and the answer. All of it is immutable and hashable."""

from __future__ import annotations

from enum import Enum

from moorage_server.model.base import Value

PREFIX = "resource/group/"

Used = tuple[tuple[str, int], ...]
"""What pods take of a node's resources, sorted by name and without zeros. Nothing is `()`."""

Sources = tuple[tuple[str, str], ...]
"""Each request of a container with the node's resource that meets it, sorted by request."""

ContainerAssignment = tuple[tuple[str, Sources], ...]
"""Each container that has group requests with its sources, sorted by container."""


class Scorer(Enum):
    LEFTOVER = 1
    """An amount that is used up."""
    ENUM = 2
    """A bit mask that is matched, and never used up."""

    @staticmethod
    def default_for(name: str) -> Scorer:
        return Scorer.ENUM if name.rpartition("/")[2].lower().startswith("enum") else Scorer.LEFTOVER


class Resource(Value, frozen=True):
    name: str
    allocatable: int
    scorer: Scorer
    set_aside: int = 0
    """The annotation's own `used`: what is taken by something other than the node's pods."""


class NodeGroups(Value, frozen=True):
    """A node's inventory, sorted by name. It does not say which node it is, so like nodes share cached answers."""

    resources: tuple[Resource, ...] = ()


class Request(Value, frozen=True):
    name: str
    amount: int
    scorer: Scorer | None = None
    """A test that the request must pass besides that of the node's scorer."""


class Container(Value, frozen=True):
    name: str
    requests: tuple[Request, ...]
    preset: Sources | None = None
    """The sources that the annotation already names for these requests."""


class PodGroups(Value, frozen=True):
    """Containers are sorted by name. Running ones add up; each init container has the node to itself."""

    running: tuple[Container, ...]
    init: tuple[Container, ...] = ()


class Fit(Value, frozen=True):
    score: float
    """From 0 to 1. Fuller is higher."""
    assignment: ContainerAssignment


class Miss(Value, frozen=True):
    resource: str
    """What is lacking. Group indexes are written "*" where they do not matter, so nodes can be counted by it."""
    detail: str
    wanted: int | None = None
    available: int | None = None
