"""Marks a workload that has a Kueue queue or podset annotations as a pod group, with a pod set for each template."""

from __future__ import annotations

from collections import Counter

from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.manifests.workloads.pod_parts import count_in

_PREFIX = "kueue.x-k8s.io/"
_QUEUE_LABEL = _PREFIX + "queue-name"
_MIN_PARALLELISM = _PREFIX + "job-min-parallelism"
GROUP_LABEL = _PREFIX + "pod-group-name"


def copy_queue(gang: DraftGang) -> None:
    """Give the pods their workload's queue, which leads to their flavor and its Topology, and its priority there."""
    for key in (_QUEUE_LABEL, _PREFIX + "priority-class"):
        if value := gang.workload.meta.labels.get(key):
            for pod in gang.pods:
                pod.labels.setdefault(key, value)


def mark(gang: DraftGang) -> None:
    is_queued = bool(gang.workload.meta.labels.get(_QUEUE_LABEL))
    if gang.has_marking(GROUP_LABEL) or not (is_queued or _has_podset_annotations(gang)):
        return
    total = str(gang.workload.size)
    ranks: Counter[str] = Counter()
    for role, pods in gang.members:
        offset = count_in(role.annotations, _PREFIX + "pod-index-offset", low=0) or 0
        for pod in pods:
            pod.labels[GROUP_LABEL] = gang.name
            pod.labels.setdefault(_PREFIX + "pod-group-pod-index", str(offset + ranks[role.name]))
            ranks[role.name] += 1
            pod.annotations.setdefault(_PREFIX + "pod-group-total-count", total)
            pod.annotations.setdefault(_PREFIX + "role-hash", role.name)
            if role.pods_per_job and _PREFIX + "podset-slice-required-topology" in pod.annotations:
                pod.annotations.setdefault(_PREFIX + "podset-slice-size", str(role.pods_per_job))


def partial_admission(gang: DraftGang) -> int | None:
    """The fewest pods with which Kueue may start a Job, if that is fewer than all. A pod group cannot express that."""
    annotations = gang.workload.annotations
    if gang.workload.kind not in ("Job", "CronJob") or _QUEUE_LABEL not in gang.workload.meta.labels:
        return None
    least = count_in(annotations, _MIN_PARALLELISM)
    if least is None or least >= gang.workload.size:
        return None
    if _has_podset_annotations(gang):
        fix = "remove it, and set parallelism to the number of pods to judge"
        annotations.refuse(_MIN_PARALLELISM, "cannot be evaluated together with podset annotations", fix)
    return least


def _has_podset_annotations(gang: DraftGang) -> bool:
    return any(key.startswith(_PREFIX + "podset-") for _, pods in gang.members for key in pods[0].annotations)
