"""Writes the Volcano PodGroup of a workload whose controller creates one, or that has Volcano's annotations."""

from __future__ import annotations

from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.manifests.workloads.pod_parts import count_in
from moorage_server.model.base import Json

GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
_TASK = "volcano.sh/task-spec"
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_MODE = "volcano.sh/network-topology-mode"
_TIER = "volcano.sh/network-topology-highest-tier"
_RAY_TIER = "volcano.sh/network-topology-highest-tier-allowed"


def mark(gang: DraftGang) -> list[Json]:
    spec = gang.workload.volcano_group
    if spec is None and not gang.has_marking(GROUP_ANNOTATION):
        spec = _from_annotations(gang)
    return [] if spec is None else _join(gang, spec)


def mark_role_minimums(gang: DraftGang) -> list[Json]:
    """Make a gang that needs some pods of each role, which a gang with only a size cannot express."""
    return _join(gang, _minimums(gang))


def _minimums(gang: DraftGang) -> Json:
    """With only a total, a Ray cluster could be placed with spare workers in place of its head."""
    spec: Json = {"minMember": gang.minimum}
    if gang.has_spare_pods:
        spec["minTaskMember"] = {role.name: role.count - role.spare for role, _ in gang.members}
    return spec


def _join(gang: DraftGang, spec: Json) -> list[Json]:
    for role, pods in gang.members:
        for pod in pods:
            pod.annotations[GROUP_ANNOTATION] = gang.name
            if "minTaskMember" in spec:
                pod.annotations[_TASK] = role.name
    return [gang.pod_group("scheduling.volcano.sh/v1beta1", spec)]


def _from_annotations(gang: DraftGang) -> Json | None:
    min_member = count_in(gang.annotations_with(_MIN_MEMBER), _MIN_MEMBER, low=0)
    topology = _network_topology(gang)
    if min_member is None and not topology:
        return None
    if min_member is not None:
        spec: Json = {"minMember": min_member}
    else:
        # Volcano's default for Kubernetes' own workloads is 1. The other controllers ask for their whole gang.
        spec = {"minMember": 1} if gang.workload.is_built_in else _minimums(gang)
    return {**spec, "networkTopology": topology} if topology else spec


def _network_topology(gang: DraftGang) -> Json:
    with_mode, tier = gang.annotations_with(_MODE), count_in(gang.annotations_with(_TIER), _TIER, low=0)
    labels = gang.workload.labels
    # KubeRay reads labels instead.
    if gang.workload.kind.startswith("Ray") and labels.has(_MODE):
        with_mode, tier = labels, count_in(labels, _RAY_TIER, low=0)
    if tier is None and not with_mode.has(_MODE):
        return {}
    # Volcano accepts the mode in any case.
    mode = with_mode.with_values({_MODE: with_mode.text(_MODE).lower()}).enum(_MODE, ("hard", "soft"), "hard")
    return {"mode": mode} if tier is None else {"mode": mode, "highestTierAllowed": tier}
