"""What is free of one node's group resources, and the tests that a request must pass. Both searches build on this.

Group resources are KubeDevice's hierarchical devices. Each has a *scorer*: a LEFTOVER resource is an amount that
requests use up, and an ENUM resource is a bitmask that requests are only compared with.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from moorage_server.plugins.group_resources.names import GroupNode, build_tree
from moorage_server.plugins.group_resources.values import (
    GroupContainer,
    GroupRequest,
    GroupUsage,
    NodeGroups,
    OfferedResource,
    Scorer,
)

_ALL_BITS = 2**64 - 1
"""Bitmasks are signed 64-bit integers. ANDing with this makes one unsigned, so that its bits can be counted."""

Placement = list[tuple[GroupRequest, OfferedResource]]
"""Pairs of a request and the node's resource that meets it."""


@dataclass(frozen=True, slots=True)
class ResourceTree:
    """A node's resources, arranged by the groups in their names."""

    root: GroupNode[OfferedResource]
    resources: dict[str, OfferedResource]
    by_pattern: dict[str, list[GroupNode[OfferedResource]]]
    """The groups, by their path with each index written "*"."""


@lru_cache(maxsize=1024)
def resource_tree(node: NodeGroups) -> ResourceTree:
    resources = {resource.name: resource for resource in node.resources}
    root = build_tree(resources.items())
    by_pattern: dict[str, list[GroupNode[OfferedResource]]] = {}
    for group in root.walk():
        by_pattern.setdefault(group.pattern, []).append(group)
    return ResourceTree(root, resources, by_pattern)


@lru_cache(maxsize=1024)
def request_tree(container: GroupContainer) -> GroupNode[GroupRequest]:
    return build_tree((request.name, request) for request in container.requests)


class GroupAvailability:
    """A node's resources and what is free of them, before the pod that is being placed takes any."""

    def __init__(self, node: NodeGroups, used: GroupUsage) -> None:
        self.tree = resource_tree(node)
        taken = dict(used)
        self.free = {
            resource.name: max(resource.allocatable - resource.used_externally - taken.get(resource.name, 0), 0)
            for resource in node.resources
            if resource.scorer is Scorer.LEFTOVER
        }
        """Has entries for LEFTOVER resources only. One that is overcommitted counts as full."""

    def score(self, resource: OfferedResource, taken_by_pod: int) -> float:
        """KubeDevice's score for one resource: how full it is, from 0 to 1, once the pod has taken this much of it."""
        if not resource.allocatable:
            return 0.0
        if resource.scorer is Scorer.ENUM:
            return (taken_by_pod & _ALL_BITS).bit_count() / (resource.allocatable & _ALL_BITS).bit_count()
        return 1 - (self.free[resource.name] - taken_by_pod) / resource.allocatable

    def fullness(self, group: GroupNode[OfferedResource]) -> float:
        """How much other pods have used of a group, from 0 to 1."""
        scores = [self.score(resource, 0) for resource in group.all_leaves if resource.scorer is Scorer.LEFTOVER]
        return sum(scores) / len(scores) if scores else 0.0


def mask_matches(resource: OfferedResource, mask: int) -> bool:
    """The ENUM scorer's test. A request passes if it is 0, or has a bit in common with the resource."""
    return not mask or bool(resource.allocatable & mask)


def passes_scorers(resource: OfferedResource, request: GroupRequest, reusable: Mapping[str, int]) -> bool:
    """Whether the request passes the resource's scorer and its own, ignoring what other pods use.

    For an init container, `reusable` is what the pod's other containers have taken. Otherwise it is empty.
    """
    if Scorer.ENUM in (resource.scorer, request.scorer) and not mask_matches(resource, request.amount):
        return False
    if Scorer.LEFTOVER in (resource.scorer, request.scorer):
        # If a request tests a bitmask as an amount, KubeDevice adds the bits that the pod has taken as an amount too.
        taken_bits = reusable.get(resource.name, 0) if resource.scorer is Scorer.ENUM else 0
        return 0 <= request.amount <= resource.allocatable + taken_bits
    return True


def amounts_by_resource(placement: Iterable[tuple[GroupRequest, OfferedResource]]) -> dict[OfferedResource, int]:
    """The total that a placement requests of each resource. Amounts are added, and bitmasks are ORed."""
    amounts: dict[OfferedResource, int] = {}
    for request, resource in placement:
        earlier = amounts.get(resource, 0)
        amounts[resource] = earlier | request.amount if resource.scorer is Scorer.ENUM else earlier + request.amount
    return amounts
