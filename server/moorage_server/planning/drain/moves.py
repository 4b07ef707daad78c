"""A step of a plan that moves a pod to another node."""

from __future__ import annotations

from dataclasses import dataclass

from moorage_server.scheduler.decision import Decision
from moorage_server.state.node_table import PodInfo


@dataclass(frozen=True, slots=True)
class Move:
    origin: PodInfo
    """The pod that is evicted, and the node that it leaves."""
    decision: Decision
    """Where its replacement goes."""
    gpus: float
    """What `GpuCounter` counts for the pod before it is evicted."""
