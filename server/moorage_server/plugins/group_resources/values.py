"""The data types of group resources: what a node offers, what a pod requests, and whether that fits.

Group resources are KubeDevice's way to describe devices as a hierarchy, with names such as
`resource/group/gpugrp0/a/gpu/0/cards`. All these types are immutable and hashable, so they can be cache keys.
"""

from __future__ import annotations

from enum import Enum

from moorage_server.model.base import Value

PREFIX = "resource/group/"

GroupUsage = tuple[tuple[str, int], ...]
"""How much pods use of a node's resources, as (name, amount) pairs. They are sorted by name, and no amount is zero."""

Sources = tuple[tuple[str, str], ...]
"""A container's `allocatefrom`, as pairs of a request's name and the node resource that meets it, sorted by request."""

ContainerAssignment = tuple[tuple[str, Sources], ...]
"""The name and the Sources of each container that has group requests, sorted by name."""


class Scorer(Enum):
    """KubeDevice's term for how a request is compared with a resource. The numbers are those used in the annotation."""

    LEFTOVER = 1
    """The resource is an amount, which requests use up."""
    ENUM = 2
    """The resource is a bitmask. A request must have a bit in common with it, and uses nothing up."""

    @staticmethod
    def default_for(name: str) -> Scorer:
        return Scorer.ENUM if name.rpartition("/")[2].lower().startswith("enum") else Scorer.LEFTOVER


class OfferedResource(Value, frozen=True):
    """One entry of a node's `allocatable`."""

    name: str
    allocatable: int
    scorer: Scorer
    used_externally: int = 0
    """The annotation's `used` field: the amount taken by something other than the node's pods."""


class NodeGroups(Value, frozen=True):
    """A node's resources, sorted by name. The node's name is left out, so that identical nodes share cached answers."""

    resources: tuple[OfferedResource, ...] = ()


class GroupRequest(Value, frozen=True):
    """One entry of a container's `requests`."""

    name: str
    amount: int
    scorer: Scorer | None = None
    """If set, the request must pass this scorer in addition to the resource's own."""


class GroupContainer(Value, frozen=True):
    name: str
    requests: tuple[GroupRequest, ...]
    allocate_from: Sources | None = None
    """The `allocatefrom` that the annotation already has, if any. It is checked and kept, without a search."""


class PodGroups(Value, frozen=True):
    """A pod's containers, sorted by name. Running containers' requests add up, while each init container runs alone."""

    running: tuple[GroupContainer, ...]
    init: tuple[GroupContainer, ...] = ()


class GroupFit(Value, frozen=True):
    """The pod fits on the node, with this assignment."""

    score: float
    """How full the node's resources are with the pod, from 0 to 1."""
    assignment: ContainerAssignment


class GroupRefusal(Value, frozen=True):
    """Why the pod does not fit on the node."""

    resource: str
    """The resource that is short. Indexes that do not matter are written "*", so that nodes can be counted by cause."""
    detail: str
    wanted: int | None = None
    available: int | None = None
