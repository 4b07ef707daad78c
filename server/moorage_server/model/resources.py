"""Resource fit."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.model.base import Value
from moorage_server.model.pods import Amounts

PODS = "pods"
"""Every pod takes one of this resource, so the pod limit needs no rule of its own."""


class Insufficient(Value, frozen=True):
    resource: str
    wanted: int
    free: int


def shortfalls(requests: Amounts, allocatable: Mapping[str, int], requested: Mapping[str, int]) -> list[Insufficient]:
    """What a node lacks for one more pod. A resource that the pod does not ask for may be overfull."""
    return [
        Insufficient(resource, wanted, max(free, 0))
        for resource, wanted in ((PODS, 1), *requests)
        if wanted > (free := allocatable.get(resource, 0) - requested.get(resource, 0))
    ]


def without(requests: Amounts, resources: frozenset[str]) -> Amounts:
    return tuple(item for item in requests if item[0] not in resources) if resources else requests
