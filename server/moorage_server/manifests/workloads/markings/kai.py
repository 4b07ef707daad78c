"""Writes the KAI PodGroup of a workload that has KAI's topology or segment annotations."""

from __future__ import annotations

from collections import defaultdict

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.workloads import leader_worker_set
from moorage_server.manifests.workloads.base import DraftPod
from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.manifests.workloads.pod_parts import count_in
from moorage_server.model.base import Json

GROUP_ANNOTATION = "pod-group-name"
_PREFIX = "kai.scheduler/"
_TOPOLOGY = _PREFIX + "topology"
_SEGMENT_SIZE = _PREFIX + "segment-size"
_MIN_MEMBER = _PREFIX + "batch-min-member"
_LEVELS = {
    "requiredTopologyLevel": "topology-required-placement",
    "preferredTopologyLevel": "topology-preferred-placement",
}


def mark(gang: DraftGang) -> list[Json]:
    if gang.has_marking(GROUP_ANNOTATION):
        return []
    annotations = gang.workload.annotations
    constraint = _constraint(gang, annotations, _PREFIX)
    min_member = count_in(annotations, _MIN_MEMBER)
    minimum = min_member or _default_minimum(gang)
    subgroups = _subgroups(gang, minimum)
    if not (constraint or subgroups or min_member):
        return []
    spec: Json = {"minMember": minimum}
    if constraint:
        spec["topologyConstraint"] = constraint
    if subgroups:
        spec["subGroups"] = subgroups
    for pod in gang.pods:
        pod.annotations[GROUP_ANNOTATION] = gang.name
    return [gang.pod_group("scheduling.run.ai/v2alpha2", spec)]


def _default_minimum(gang: DraftGang) -> int:
    """Only KAI starts an elastic PyTorchJob with its minReplicas."""
    workload = gang.workload
    elastic = workload.spec.child("elasticPolicy") if workload.kind == "PyTorchJob" else Fields({})
    return workload.minimum or elastic.optional_integer("minReplicas") or gang.minimum


def _constraint(gang: DraftGang, annotations: Fields, prefix: str) -> Json:
    """The topologyConstraint that the annotations with this prefix ask for. It is empty if they name no level."""
    levels = {field: level for field, key in _LEVELS.items() if (level := annotations.text(prefix + key))}
    topology = annotations.text(_TOPOLOGY) or gang.annotations_with(_TOPOLOGY).text(_TOPOLOGY)
    return {"topology": topology, **levels} if levels and topology else levels


def _subgroups(gang: DraftGang, minimum: int) -> list[Json]:
    """A subgroup for each segment of the workers, and one for the other pods. Without segments there are none."""
    workers = gang.members[-1][0]
    prefix = _PREFIX + "segment-"
    constraint = _constraint(gang, workers.annotations, prefix) or _constraint(gang, gang.workload.annotations, prefix)
    segments = _segments(gang, is_constrained=bool(constraint))
    if not segments:
        return []
    in_segments = {pod.name for pods in segments for pod in pods}
    parts = {f"segment-{index}": pods for index, pods in enumerate(segments)}
    if leaders := [pod for pod in gang.pods if pod.name not in in_segments]:
        parts = {"leader": leaders, **parts}
    subgroups = []
    for name, pods in parts.items():
        # Segments beyond the gang's minimum are optional.
        subgroup: Json = {"name": name, "minMember": len(pods) if minimum > 0 else 0}
        minimum -= len(pods)
        if constraint and name != "leader":
            subgroup["topologyConstraint"] = constraint
        subgroups.append(subgroup)
        for pod in pods:
            pod.labels[_PREFIX + "subgroup-name"] = name
    return subgroups


def _segments(gang: DraftGang, is_constrained: bool) -> list[list[DraftPod]]:
    annotations = gang.annotations_with(_SEGMENT_SIZE)
    size = count_in(annotations, _SEGMENT_SIZE)
    if gang.workload.kind == "LeaderWorkerSet":
        return _replica_segments(gang, size) if size or is_constrained else []
    if size is None:
        return []
    if gang.workload.kind != "PyTorchJob":
        annotations.refuse(_SEGMENT_SIZE, "applies only to a PyTorchJob or a LeaderWorkerSet", "remove it")
    workers = [pod for role, pods in gang.members if role.name == "worker" for pod in pods]
    return [workers[start : start + size] for start in range(0, len(workers), size)]


def _replica_segments(gang: DraftGang, size: int | None) -> list[list[DraftPod]]:
    """The segments of one replica of a LeaderWorkerSet. They are its subgroups if it has any."""
    policy = gang.workload.spec.child("leaderWorkerTemplate").child("subGroupPolicy")
    size = policy.optional_integer("subGroupSize") or size
    if size is None:
        return []
    leader_excluded = policy.text("subGroupPolicyType") == "LeaderExcluded"
    segments = defaultdict(list)
    for worker, pod in enumerate(gang.pods):
        if worker or not leader_excluded:
            segments[leader_worker_set.subgroup_index(worker, gang.workload.size, size)].append(pod)
    return list(segments.values())
