"""Chooses the markings that a workload's pods get. Those that a template already has are kept."""

from __future__ import annotations

from moorage_server.manifests.workloads.kinds import WorkloadKind
from moorage_server.manifests.workloads.markings import digests, kai, kueue, volcano
from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.model.base import Json

_OWN_LABEL, _OWN_SIZE = "moorage/gang", "moorage/gang-size"
_GANG_KEYS = (
    _OWN_LABEL,
    kueue.GROUP_LABEL,
    volcano.GROUP_ANNOTATION,
    kai.GROUP_ANNOTATION,
    "scheduling.x-k8s.io/pod-group",
    "yunikorn.apache.org/task-group-name",
)
"""The labels and annotations by which a pod names its gang."""


def mark_gang(gang: DraftGang, kind: WorkloadKind) -> list[Json]:
    """Mark the pods for each scheduler that the workload addresses. Returns the PodGroups that they then name."""
    counts_before = [digests.key_counts(pod) for pod in gang.pods]
    groups = _add_labels_and_annotations(gang, kind)
    if gang.workload.is_built_in:
        digests.note_markings(gang.pods, counts_before, groups)
    return groups + _mark_for_kubernetes(gang)


def _add_labels_and_annotations(gang: DraftGang, kind: WorkloadKind) -> list[Json]:
    groups = volcano.mark(gang)
    kueue.copy_queue(gang)
    partial = None
    if not kind.independent:
        groups += kai.mark(gang)
        partial = kueue.partial_admission(gang)
        if partial is None:
            kueue.mark(gang)
    if (kind.own_gang or partial) and not _is_marked(gang):
        if gang.has_spare_pods:
            return volcano.mark_role_minimums(gang)
        size = str(partial or gang.minimum)
        for pod in gang.pods:
            pod.labels[_OWN_LABEL] = gang.name
            pod.annotations.setdefault(_OWN_SIZE, size)
    return groups


def _is_marked(gang: DraftGang) -> bool:
    return any(map(gang.has_marking, _GANG_KEYS)) or _names_pod_group(gang) or bool(gang.workload.kubernetes_group)


def _names_pod_group(gang: DraftGang) -> bool:
    return any(role.spec.has("schedulingGroup") for role, _ in gang.members)


def _mark_for_kubernetes(gang: DraftGang) -> list[Json]:
    spec = gang.workload.kubernetes_group
    # The controller creates no PodGroup for a template that names its own.
    if spec is None or _names_pod_group(gang):
        return []
    for pod in gang.pods:
        pod.spec = {**pod.spec, "schedulingGroup": {"podGroupName": gang.name}}
    return [gang.pod_group("scheduling.k8s.io/v1beta1", spec)]
