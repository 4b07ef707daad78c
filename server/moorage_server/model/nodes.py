"""A Node, reduced to the fields that scheduling uses."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.model.base import KubeObject
from moorage_server.model.selectors import Taint


class Node(KubeObject, frozen=True):
    kind = "Node"

    allocatable: Mapping[str, int]
    """Amounts by resource name: CPU in millicores, the rest in whole units, rounded up as kube-scheduler does."""
    capacity: Mapping[str, int]
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    ready: bool | None = None
    """The Ready condition. None if the node reports none."""
    kubelet_minor: int = 0
    """The minor number of the kubelet's version, such as 36. Zero if the node reports none."""
    declared_features: frozenset[str] = frozenset()
    """status.declaredFeatures: the optional features that the node's kubelet and container runtime support."""
