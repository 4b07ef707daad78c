"""Volcano's Job, whose tasks form one gang, and may each be divided into partitions."""

from __future__ import annotations

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import DNS_LABEL, LABEL_VALUE, SUBDOMAIN
from moorage_server.manifests.workloads.base import DraftPod, Workload
from moorage_server.manifests.workloads.pod_parts import claim_volume, volume_claim
from moorage_server.model.base import Json
from moorage_server.model.errors import quote

_PREFIX = "volcano.sh/"
_SPEC_FIELDS = frozenset({
    "tasks", "minAvailable", "networkTopology", "volumes", "schedulerName", "priorityClassName", "queue", "policies",
    "plugins", "runningEstimate", "maxRetry", "ttlSecondsAfterFinished", "minSuccess",
})  # fmt: skip
_TASK_FIELDS = frozenset({
    "name", "replicas", "minAvailable", "template", "partitionPolicy", "topologyPolicy", "policies", "maxRetry",
    "dependsOn",
})  # fmt: skip


def read_volcano_job(workload: Workload) -> None:
    spec = workload.spec
    spec.allow_only(_SPEC_FIELDS)
    spec.require("tasks")
    tasks = spec.children("tasks")
    names = [task.optional_name("name", DNS_LABEL) or f"default{index}" for index, task in enumerate(tasks)]
    spec.require_unique("tasks", names)
    volumes = _read_volumes(workload)
    minimums, policies = {}, []
    for name, task in zip(names, tasks, strict=True):
        task.allow_only(_TASK_FIELDS)
        replicas = task.integer("replicas", default=0)
        policy = _subgroup_policy(name, task.child("partitionPolicy"), replicas) if task.has("partitionPolicy") else {}
        partitioned = policy["minSubGroups"] * policy["subGroupSize"] if policy else 0
        minimums[name] = task.integer("minAvailable", high=replicas, default=partitioned or replicas)
        policies += [policy] if policy else []
        _add_task(workload, name, task, volumes)
    workload.read_minimum(spec, "minAvailable")
    group: Json = {"minMember": workload.minimum or sum(minimums.values()), "queue": spec.text("queue", "default")}
    # Volcano disregards the tasks' minimums if they add up to more than the Job's.
    if sum(minimums.values()) <= group["minMember"]:
        group["minTaskMember"] = minimums
    if policies:
        group["subGroupPolicy"] = policies
    if spec.text("priorityClassName"):
        group["priorityClassName"] = spec.text("priorityClassName")
    workload.volcano_group = group | read_network_topology(spec)


def read_network_topology(parent: Fields) -> Json:
    """A mapping with only the validated networkTopology of `parent`, or an empty one if it has none."""
    if not parent.has("networkTopology"):
        return {}
    topology = parent.child("networkTopology")
    topology.allow_only({"mode", "highestTierAllowed", "highestTierName"})
    topology.enum("mode", ("hard", "soft"), "hard")
    if topology.optional_integer("highestTierAllowed") is not None and topology.text("highestTierName"):
        topology.refuse(None, "sets highestTierAllowed and highestTierName", "keep one of them")
    return {"networkTopology": topology.values}


def _subgroup_policy(task_name: str, partitions: Fields, replicas: int) -> Json:
    partitions.allow_only({"totalPartitions", "partitionSize", "minPartitions", "networkTopology"})
    total, size = partitions.integer("totalPartitions", 1), partitions.integer("partitionSize", 1)
    if total * size != replicas:
        problem = f"has {total} partitions of {size} pods, but the task has {replicas} replicas"
        partitions.refuse(None, problem, f"set replicas to {total * size}")
    return {
        "name": task_name,
        "subGroupSize": size,
        "minSubGroups": partitions.integer("minPartitions", high=total, default=0),
        "labelSelector": {"matchLabels": {_PREFIX + "task-spec": task_name}},
        "matchLabelKeys": [_PREFIX + "partition-id"],
        **read_network_topology(partitions),
    }


def _read_volumes(workload: Workload) -> list[Json]:
    """The volumes that every pod gets. Claims that the controller would create are added to the workload."""
    claim_names = []
    for index, volume in enumerate(workload.spec.children("volumes")):
        name = volume.optional_name("volumeClaimName", SUBDOMAIN)
        if not name:
            volume.require("volumeClaim")
            name = f"{workload.meta.name}-pvc-{index}"
            metadata = {"name": name, "namespace": workload.meta.namespace}
            workload.totals.add(0, volume_claims=1)
            workload.objects.append(volume_claim(metadata, volume.child("volumeClaim").values))
        claim_names.append(name)
    return [claim_volume(f"job-volume-{index}", name) for index, name in enumerate(dict.fromkeys(claim_names))]


def _add_task(workload: Workload, name: str, task: Fields, volumes: list[Json]) -> None:
    if (policy := task.text("topologyPolicy", "none")) not in ("none", "best-effort"):
        problem = f"{quote(policy)} asks for NUMA alignment, which Moorage cannot evaluate"
        task.refuse("topologyPolicy", problem, "remove it")
    role = workload.read_role(name, task)
    labels = {
        "job-name": workload.name_for_labels(),
        "job-namespace": workload.meta.namespace,
        "queue-name": workload.spec.optional_name("queue", LABEL_VALUE) or "default",
        "task-spec": name,
    }
    role.add_labels({_PREFIX + key: value for key, value in labels.items()})
    role.add_to_spec("volumes", *volumes)
    for key, default in (("schedulerName", "volcano"), ("priorityClassName", "")):
        if value := role.spec.text(key) or workload.spec.optional_name(key, SUBDOMAIN) or default:
            role.pod["spec"] = {**role.pod["spec"], key: value}
    partition_size = task.child("partitionPolicy").integer("partitionSize", default=0)

    def finish(pod: DraftPod, _: int, index: int) -> None:
        pod.name = f"{workload.meta.name}-{name}-{index}"
        pod.annotations[_PREFIX + "task-spec"] = name
        pod.labels[_PREFIX + "task-index"] = pod.annotations[_PREFIX + "task-index"] = str(index)
        if partition_size:
            pod.labels[_PREFIX + "partition-id"] = str(index // partition_size)

    workload.add(role, task.integer("replicas", default=0), finish)
