"""Checks a pod's resource requests against what is free on one node, like kube-scheduler's NodeResourcesFit."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.model.base import Value
from moorage_server.model.pods import Amounts

PODS = "pods"
"""Every pod takes one unit of this resource, so a node's pod limit is checked like any other resource."""


class Insufficient(Value, frozen=True):
    """A resource of which a node has less free than a pod requests."""

    resource: str
    wanted: int
    free: int


def shortfalls(requests: Amounts, allocatable: Mapping[str, int], requested: Mapping[str, int]) -> list[Insufficient]:
    """The resources that a node lacks for a pod's `requests`, given what the pods on it have already `requested`.

    A resource that the pod does not request is not checked, even if the node is overcommitted on it.
    """
    lacking = []
    for resource, wanted in ((PODS, 1), *requests):
        free = allocatable.get(resource, 0) - requested.get(resource, 0)
        if wanted > free:
            lacking.append(Insufficient(resource, wanted, max(free, 0)))
    return lacking


def without(requests: Amounts, resources: frozenset[str]) -> Amounts:
    """The requests, leaving out those for the named resources."""
    if not resources:
        return requests
    return tuple((resource, amount) for resource, amount in requests if resource not in resources)
