"""The list of gang markings, and which of them a pod has."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.markings.base import GangId, Marking
from moorage_server.plugins.gangs.markings.coscheduling import Coscheduling
from moorage_server.plugins.gangs.markings.job_set import ExclusiveJobSet
from moorage_server.plugins.gangs.markings.kai import Kai
from moorage_server.plugins.gangs.markings.kubernetes import Kubernetes
from moorage_server.plugins.gangs.markings.kueue import Kueue
from moorage_server.plugins.gangs.markings.leader_worker_set import LeaderWorkerSets
from moorage_server.plugins.gangs.markings.own_labels import OwnLabels
from moorage_server.plugins.gangs.markings.unsupported import Unsupported
from moorage_server.plugins.gangs.markings.volcano import Volcano
from moorage_server.plugins.gangs.markings.workload_ref import WorkloadRef
from moorage_server.plugins.gangs.markings.yunikorn import YuniKorn

# For a pod with several markings, the first gives the gang its name and its priority.
MARKINGS: tuple[Marking, ...] = (
    Kubernetes(),
    WorkloadRef(),
    Volcano(),
    Kai(),
    Coscheduling(),
    Kueue(),
    YuniKorn(),
    OwnLabels(),
    LeaderWorkerSets(),
    ExclusiveJobSet(),
    Unsupported(),
)

_LABELS = frozenset(key for marking in MARKINGS for key in marking.labels)
_ANNOTATIONS = frozenset(key for marking in MARKINGS for key in marking.annotations)


def is_marked(pod: Pod) -> bool:
    """Whether the pod may be in a gang. This runs for every pod, so it looks only at the keys."""
    if pod.group or pod.workload_ref:
        return True
    meta = pod.meta
    return not (_LABELS.isdisjoint(meta.labels) and _ANNOTATIONS.isdisjoint(meta.annotations))


def gang_ids(pod: Pod) -> list[GangId]:
    """The gangs that the pod's markings name."""
    meta = pod.meta
    markings = _markings_with(_LABELS.intersection(meta.labels), _ANNOTATIONS.intersection(meta.annotations))
    return [GangId(marking, meta.namespace, name) for marking in markings if (name := marking.gang_name(pod))]


def slot_of(pod: Pod) -> Hashable:
    """What a pod has in common with the placeholders that it may take over. None if there can be none."""
    return next(((gang, slot) for gang in gang_ids(pod) if (slot := gang.marking.slot(pod))), None)


def has_same_constraints(pod: Pod, placeholder: Pod) -> bool:
    """Whether the placeholder was placed under all the pod's markings, so that its node is known to satisfy them."""
    theirs = gang_ids(placeholder)
    return all(
        gang in theirs
        and all(
            pod.meta.annotations.get(key) == placeholder.meta.annotations.get(key) for key in gang.marking.annotations
        )
        for gang in gang_ids(pod)
        if not gang.marking.slot(pod)
    )


@lru_cache(maxsize=256)
def _markings_with(labels: frozenset[str], annotations: frozenset[str]) -> list[Marking]:
    return [
        each
        for each in MARKINGS
        if each.built_in or not (labels.isdisjoint(each.labels) and annotations.isdisjoint(each.annotations))
    ]
