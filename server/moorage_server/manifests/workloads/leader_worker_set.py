"""LeaderWorkerSets, each of whose replicas is a gang of one leader and its followers."""

from __future__ import annotations

from dataclasses import dataclass

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import LABEL_KEY
from moorage_server.manifests.objects import read_object
from moorage_server.manifests.workloads.base import DraftPod, Workload, new_workload
from moorage_server.manifests.workloads.built_in import stateful_set_labels
from moorage_server.manifests.workloads.drafts import draft_pod, pod_manifests
from moorage_server.manifests.workloads.pod_parts import (
    count_in,
    keep_domain_exclusive,
    read_claim_templates,
    unique_key,
)
from moorage_server.manifests.workloads.totals import DemandTotals
from moorage_server.model.base import KubeObject
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod

PREFIX = "leaderworkerset.sigs.k8s.io/"
_SPEC_FIELDS = frozenset({"replicas", "leaderWorkerTemplate", "rolloutStrategy", "startupPolicy", "networkConfig"})
_TEMPLATE_FIELDS = frozenset({
    "leaderTemplate", "workerTemplate", "size", "subGroupPolicy", "volumeClaimTemplates", "restartPolicy",
    "persistentVolumeClaimRetentionPolicy",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class _Replica:
    """What the pods of every replica have in common."""

    name: str
    namespace: str
    size: int
    subgroup_size: int
    """Zero if there are no subgroups."""
    subgroup_policy: str
    exclusive_topology: str
    subgroup_exclusive_topology: str

    def finish_leader(self, pod: DraftPod, group: int, _: int) -> None:
        self._finish(pod, group, 0)

    def finish_follower(self, pod: DraftPod, group: int, index: int) -> None:
        self._finish(pod, group, index + 1)

    def _finish(self, pod: DraftPod, group: int, worker: int) -> None:
        leader = f"{self.name}-{group}"
        pod.name = f"{leader}-{worker}" if worker else leader
        pod.labels |= stateful_set_labels(pod.name, worker or group)
        pod.labels[PREFIX + "name"] = self.name
        pod.labels[PREFIX + "group-index"] = str(group)
        pod.labels[PREFIX + "worker-index"] = str(worker)
        pod.labels[PREFIX + "group-key"] = unique_key(self.namespace, leader)
        pod.annotations[PREFIX + "size"] = str(self.size)
        if worker:
            pod.annotations[PREFIX + "leader-name"] = leader
        if self.exclusive_topology:
            pod.annotations[PREFIX + "exclusive-topology"] = self.exclusive_topology
            keep_domain_exclusive(pod, PREFIX + "group-key", self.exclusive_topology, all_namespaces=False)
        if self.subgroup_size:
            self._join_subgroup(pod, leader, worker)

    def _join_subgroup(self, pod: DraftPod, leader: str, worker: int) -> None:
        pod.annotations[PREFIX + "subgroup-size"] = str(self.subgroup_size)
        pod.annotations[PREFIX + "subgroup-policy-type"] = self.subgroup_policy
        if worker == 0 and self.subgroup_policy == "LeaderExcluded":
            return
        index = str(subgroup_index(worker, self.size, self.subgroup_size))
        pod.labels[PREFIX + "subgroup-index"] = index
        pod.labels[PREFIX + "subgroup-key"] = unique_key(leader, index)
        if topology_key := self.subgroup_exclusive_topology:
            pod.annotations[PREFIX + "subgroup-exclusive-topology"] = topology_key
            keep_domain_exclusive(pod, PREFIX + "subgroup-key", topology_key, all_namespaces=False)


def subgroup_index(worker: int, size: int, subgroup_size: int) -> int:
    """If only the followers divide evenly into subgroups, the leader is an extra member of the first."""
    if worker and size % subgroup_size and (size - 1) % subgroup_size == 0:
        return (worker - 1) // subgroup_size
    return worker // subgroup_size


def read_leader_worker_set(workload: Workload) -> None:
    workload.gangs = workload.spec.integer("replicas", default=1)
    _add_roles(workload)


def follower_objects(leader_worker_set: KubeObject, leader: Pod) -> list[KubeObject]:
    """The pods that the controller creates for this leader, in order of rank, each after its own volume claims.

    Raises InvalidInput if the LeaderWorkerSet is malformed, or the leader has no group index.
    """
    workload = new_workload(leader_worker_set.document(), DemandTotals())
    _add_roles(workload)
    group = count_in(Fields(dict(leader.meta.labels), step="metadata.labels"), PREFIX + "group-index", low=0)
    if group is None:
        raise InvalidInput("metadata.labels", f"lacks {PREFIX}group-index", "set it", f"Pod {leader.meta.key}")
    followers = workload.roles[-1]
    drafts = [draft_pod(followers, group, index) for index in range(followers.count)]
    objects = (read_object(manifest) for draft in drafts for manifest in pod_manifests(followers, draft))
    return [obj for obj in objects if isinstance(obj, KubeObject)]


def _add_roles(workload: Workload) -> None:
    workload.spec.allow_only(_SPEC_FIELDS)
    templates = workload.spec.child("leaderWorkerTemplate")
    templates.allow_only(_TEMPLATE_FIELDS)
    replica = _read_replica(workload, templates)
    # The roles have the names of Kueue's pod sets. Without a template of its own, the leader is in the workers' set.
    if templates.has("leaderTemplate"):
        leader = workload.read_role("leader", templates, "leaderTemplate")
        follower = workload.read_role("worker", templates, "workerTemplate")
    else:
        leader = workload.read_role("main", templates, "workerTemplate")
        follower = workload.read_role("main", templates, "workerTemplate")
    claims = read_claim_templates(templates.children("volumeClaimTemplates"), workload.meta, {})
    leader.volume_claims = follower.volume_claims = claims
    workload.add(leader, 1, replica.finish_leader)
    workload.add(follower, replica.size - 1, replica.finish_follower)


def _read_replica(workload: Workload, templates: Fields) -> _Replica:
    size, policy = templates.integer("size", 1, default=1), templates.child("subGroupPolicy")
    policy.allow_only({"subGroupSize", "subGroupPolicyType"})
    subgroup_size = policy.integer("subGroupSize", 1, size) if policy.values else 0
    if subgroup_size and size % subgroup_size and (size - 1) % subgroup_size:
        policy.refuse("subGroupSize", f"{subgroup_size} divides neither {size} nor {size - 1}", "change it or size")
    return _Replica(
        workload.name_for_labels(),
        workload.meta.namespace,
        size,
        subgroup_size,
        policy.enum("subGroupPolicyType", ("LeaderWorker", "LeaderExcluded"), "LeaderWorker"),
        workload.annotations.optional_name(PREFIX + "exclusive-topology", LABEL_KEY),
        workload.annotations.optional_name(PREFIX + "subgroup-exclusive-topology", LABEL_KEY),
    )
