"""Writes the Volcano PodGroup of a workload whose controller creates one, or that has Volcano's annotations."""

from __future__ import annotations

from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.manifests.workloads.pod_parts import count_in
from moorage_server.model.base import Json

GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_MODE = "volcano.sh/network-topology-mode"
_TIER = "volcano.sh/network-topology-highest-tier"
_RAY_TIER = "volcano.sh/network-topology-highest-tier-allowed"


def mark(gang: DraftGang) -> list[Json]:
    spec = gang.workload.volcano_group
    if spec is None and not gang.has_marking(GROUP_ANNOTATION):
        spec = _from_annotations(gang)
    if spec is None:
        return []
    for pod in gang.pods:
        pod.annotations[GROUP_ANNOTATION] = gang.name
    return [gang.pod_group("scheduling.volcano.sh/v1beta1", spec)]


def _from_annotations(gang: DraftGang) -> Json | None:
    min_member = count_in(gang.annotations_with(_MIN_MEMBER), _MIN_MEMBER, low=0)
    topology = _network_topology(gang)
    if min_member is None and not topology:
        return None
    if min_member is None:
        # Volcano's default for Kubernetes' own workloads is 1. The other controllers ask for their whole gang.
        min_member = 1 if gang.workload.is_built_in else gang.minimum
    return {"minMember": min_member, "networkTopology": topology} if topology else {"minMember": min_member}


def _network_topology(gang: DraftGang) -> Json:
    with_mode, tier = gang.annotations_with(_MODE), count_in(gang.annotations_with(_TIER), _TIER, low=0)
    labels = gang.workload.labels
    # KubeRay reads labels instead.
    if gang.workload.kind in ("RayCluster", "RayJob") and labels.has(_MODE):
        with_mode, tier = labels, count_in(labels, _RAY_TIER, low=0)
    if tier is None and not with_mode.has(_MODE):
        return {}
    mode = with_mode.enum(_MODE, ("hard", "soft"), "hard")
    return {"mode": mode} if tier is None else {"mode": mode, "highestTierAllowed": tier}
