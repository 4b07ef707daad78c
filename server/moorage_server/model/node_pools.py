"""A Karpenter NodePool, as far as it decides which nodes can be added. It comes with a request, and is never stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage_server.model.base import Labels
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import Taint

POOL_LABEL = "karpenter.sh/nodepool"
NODES = "nodes"
"""The resource in `limits` of which every node has one."""


@dataclass(frozen=True, slots=True)
class KubeletSettings:
    """What makes a node's allocatable resources less than its capacity."""

    max_pods: int | None = None
    pods_per_core: int = 0
    reserved: Mapping[str, int] = field(default_factory=dict)
    reserved_percent: Mapping[str, float] = field(default_factory=dict)
    """Eviction thresholds that are given as a part of the capacity."""


@dataclass(frozen=True, slots=True, eq=False)
class NodePool:
    name: str
    labels: Labels
    """Those of the pool's template, and those that Karpenter adds."""
    requirements: Requirements
    taints: tuple[Taint, ...]
    startup_taints: frozenset[str]
    """Their keys."""
    limits: Mapping[str, int]
    """The most capacity that all its nodes may have together."""
    weight: int
    provider: str
    """The API group of its node class, such as karpenter.k8s.aws."""
    kubelet: KubeletSettings
    inactive_because: str
    """Why Karpenter would add no node to it for a pending pod. Empty if it would."""
