"""A node's resources as a tree, what is free of each, and the two scorers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from moorage_server.plugins.group_resources.names import Group, tree_of
from moorage_server.plugins.group_resources.values import Container, NodeGroups, Request, Resource, Scorer, Used

_ALL_BITS = 2**64 - 1

Placement = list[tuple[Request, Resource]]
"""Requests, each with the resource that meets it."""


@dataclass(frozen=True, slots=True)
class Inventory:
    root: Group[Resource]
    resources: dict[str, Resource]
    by_kind: dict[str, list[Group[Resource]]]


@lru_cache(maxsize=1024)
def inventory_of(node: NodeGroups) -> Inventory:
    resources = {resource.name: resource for resource in node.resources}
    root = tree_of(resources.items())
    by_kind: dict[str, list[Group[Resource]]] = {}
    for group in root.walk():
        by_kind.setdefault(group.kind, []).append(group)
    return Inventory(root, resources, by_kind)


@lru_cache(maxsize=1024)
def request_tree(container: Container) -> Group[Request]:
    return tree_of((request.name, request) for request in container.requests)


class Stock:
    """A node as one pod finds it."""

    def __init__(self, node: NodeGroups, used: Used) -> None:
        self.inventory = inventory_of(node)
        taken = dict(used)
        self.free = {
            resource.name: max(resource.allocatable - resource.set_aside - taken.get(resource.name, 0), 0)
            for resource in node.resources
            if resource.scorer is Scorer.LEFTOVER
        }
        """Only of the resources that are used up. An over-committed one is merely full, and spoils no other."""

    def share(self, resource: Resource, held: int) -> float:
        """A scorer's score: how full the resource is once this pod holds so much of it."""
        if not resource.allocatable:
            return 0.0
        if resource.scorer is Scorer.ENUM:
            return (held & _ALL_BITS).bit_count() / (resource.allocatable & _ALL_BITS).bit_count()
        return 1 - (self.free[resource.name] - held) / resource.allocatable

    def fullness(self, group: Group[Resource]) -> float:
        """How much other pods have used of a group, from 0 to 1."""
        shares = [self.share(resource, 0) for resource in group.contents if resource.scorer is Scorer.LEFTOVER]
        return sum(shares) / len(shares) if shares else 0.0


def matches(resource: Resource, mask: int) -> bool:
    """The enum scorer's test: one common bit is enough."""
    return not mask or bool(resource.allocatable & mask)


def suits(resource: Resource, request: Request, reusable: Mapping[str, int]) -> bool:
    """Whether the resource passes the node's test and the request's own, leaving aside what others have taken.

    `reusable` is what the pod already holds, for an init container, and otherwise empty.
    """
    if Scorer.ENUM in (resource.scorer, request.scorer) and not matches(resource, request.amount):
        return False
    if Scorer.LEFTOVER in (resource.scorer, request.scorer):
        # Where a mask is tested as an amount, KubeDevice credits the bits that are held as if they were one too.
        credit = reusable.get(resource.name, 0) if resource.scorer is Scorer.ENUM else 0
        return 0 <= request.amount <= resource.allocatable + credit
    return True


def combined(placement: Iterable[tuple[Request, Resource]]) -> dict[Resource, int]:
    """What is asked of each resource: amounts add up, and masks are joined."""
    asked: dict[Resource, int] = {}
    for request, resource in placement:
        earlier = asked.get(resource, 0)
        asked[resource] = earlier | request.amount if resource.scorer is Scorer.ENUM else earlier + request.amount
    return asked
