"""A queued pod's priority and age, by which it is both admitted and preempted."""

from __future__ import annotations

from datetime import datetime
from functools import lru_cache
from math import inf

from moorage_server.manifests import admit
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass
from moorage_server.model.queues import PRIORITY_LABEL, WorkloadPriorityClass
from moorage_server.state.cluster_state import ClusterState


def priority_of(pod: Pod, state: ClusterState, of_group: int | None = None) -> int:
    """That of the WorkloadPriorityClass that its label names, or else its gang's, `of_group`, or else its own."""
    if (name := pod.meta.labels.get(PRIORITY_LABEL)) and (named := state.objects(WorkloadPriorityClass).get(name)):
        return named.value
    if (priority := pod.priority if of_group is None else of_group) is not None:
        return priority
    classes = state.objects(PriorityClass)
    if pod.priority_class:
        return found.value if (found := classes.get(pod.priority_class)) else admit(pod, None, None).priority or 0
    return min((each.value for each in classes.values() if each.global_default), default=0)


def created_at(pod: Pod) -> float:
    """In seconds since 1970. A pod that has not been through an API server is newer than all that have."""
    return _seconds(pod.meta.created)


@lru_cache(maxsize=1 << 16)
def _seconds(timestamp: str) -> float:
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (ValueError, OverflowError):
        return inf
