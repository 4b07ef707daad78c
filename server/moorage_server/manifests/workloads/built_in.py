"""Kubernetes' own workloads: Deployments, ReplicaSets, ReplicationControllers, StatefulSets, Jobs and CronJobs.

A request's digest covers the bytes of these pods, so their names, labels and order of keys must never change.
"""

from __future__ import annotations

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.policies import read_pod_group
from moorage_server.manifests.workloads.base import DraftPod, Workload
from moorage_server.manifests.workloads.pod_parts import MAX_NAME_PREFIX, read_claim_templates, short_digest
from moorage_server.model.errors import InvalidInput

_NAME_SUFFIXES = {
    "Deployment": "-deploy",
    "ReplicaSet": "-rs",
    "StatefulSet": "",
    "ReplicationController": "-rc",
    "Job": "-job",
    "CronJob": "-cron",
}
"""Added to the workload's name in its pods' names, so that a Job and a Deployment of one name do not collide."""
_COUNT_FIELDS = frozenset(
    {"replicas", "parallelism", "completions", "completionMode", "suspend", "ordinals", "volumeClaimTemplates"}
)
_JOB_INDEX = "batch.kubernetes.io/job-completion-index"


def read_replicas(workload: Workload) -> None:
    """Read a Deployment, ReplicaSet or ReplicationController."""
    spec = workload.spec
    spec.refuse_typos(_COUNT_FIELDS)
    role = workload.read_role("main", spec)
    if workload.kind == "Deployment":
        role.add_labels({"pod-template-hash": short_digest(role.template.values)})

    def finish(pod: DraftPod, _: int, index: int) -> None:
        pod.name = _pod_name(workload, index)

    workload.add(role, spec.integer("replicas", default=1), finish)
    _read_scheduling(workload, spec)


def read_stateful_set(workload: Workload) -> None:
    spec = workload.spec
    spec.refuse_typos(_COUNT_FIELDS)
    role = workload.read_role("main", spec)
    # 54 characters, a dash and the 8 of the digest make 63, the limit for a label value.
    role.add_labels({"controller-revision-hash": f"{workload.meta.name[:54]}-{short_digest(role.template.values)}"})
    selected = read_labels(spec.child("selector").child("matchLabels"))
    role.volume_claims = read_claim_templates(spec.children("volumeClaimTemplates"), workload.meta, selected)
    start = spec.child("ordinals").integer("start", default=0)

    def finish(pod: DraftPod, _: int, index: int) -> None:
        pod.name = _pod_name(workload, start + index)
        pod.labels |= stateful_set_labels(pod.name, start + index)

    workload.add(role, spec.integer("replicas", default=1), finish)
    _read_scheduling(workload, spec)


def read_job(workload: Workload) -> None:
    """Read a Job or CronJob. A suspended one stands for the pods that it would run, as every queued Job is one."""
    spec = workload.spec
    if workload.kind == "CronJob":
        refuse_scheduling(spec, "move it to spec.jobTemplate.spec")
        job = spec.child("jobTemplate")
        workload.inherit(job.child("metadata"))
        spec = job.child("spec")
    count, indexed = read_job_size(spec, default_mode="NonIndexed")
    role = workload.read_role("main", spec)
    role.add_labels(job_labels(workload.meta.name))

    def finish(pod: DraftPod, _: int, index: int) -> None:
        pod.name = _pod_name(workload, index)
        if indexed:
            set_job_index(pod, index)

    workload.add(role, count, finish)
    _read_scheduling(workload, spec)


def read_job_size(spec: Fields, default_mode: str) -> tuple[int, bool]:
    """How many pods a Job runs at once, and whether they have indexes."""
    spec.refuse_typos(_COUNT_FIELDS)
    parallelism = spec.integer("parallelism", default=1)
    mode = spec.enum("completionMode", ("NonIndexed", "Indexed"), default_mode)
    return min(parallelism, spec.integer("completions", default=parallelism)), mode == "Indexed"


def job_labels(name: str) -> dict[str, str]:
    return {"job-name": name, "batch.kubernetes.io/job-name": name}


def set_job_index(pod: DraftPod, index: int) -> None:
    pod.labels[_JOB_INDEX] = pod.annotations[_JOB_INDEX] = str(index)


def stateful_set_labels(pod_name: str, ordinal: int) -> dict[str, str]:
    return {"statefulset.kubernetes.io/pod-name": pod_name, "apps.kubernetes.io/pod-index": str(ordinal)}


def refuse_scheduling(spec: Fields, fix: str) -> None:
    if _scheduling(spec):
        spec.refuse("scheduling", "is not something that Moorage can evaluate here", fix)


def _pod_name(workload: Workload, ordinal: int) -> str:
    return f"{workload.meta.name[:MAX_NAME_PREFIX].rstrip('.')}{_NAME_SUFFIXES[workload.kind]}-{ordinal}"


def _scheduling(spec: Fields) -> dict[str, object]:
    """A workload's spec.scheduling, or nothing if it says only that the pods are scheduled one by one."""
    given = {name: value for name, value in spec.child("scheduling").values.items() if value}
    return {} if given == {"schedulingPolicy": {"basic": {}}} else given


def _read_scheduling(workload: Workload, spec: Fields) -> None:
    """Turn spec.scheduling into the spec of a PodGroup, whose fields have the same names."""
    if not (group := _scheduling(spec)) or not workload.size:
        return
    scheduling = spec.child("scheduling")
    scheduling.allow_only({"schedulingPolicy", "schedulingConstraints", "disruptionMode", "resourceClaims"})
    policy = scheduling.child("schedulingPolicy")
    group.setdefault("schedulingPolicy", {"basic": {}})
    if policy.has("gang"):
        gang = policy.child("gang")
        filled = {**gang.values, "minCount": gang.integer("minCount", 1, default=workload.size)}
        group["schedulingPolicy"] = {**policy.values, "gang": filled}
    if priority_class := workload.roles[0].spec.text("priorityClassName"):
        group["priorityClassName"] = priority_class
    try:
        read_pod_group(Fields({"spec": group}), workload.meta, b"")
    except InvalidInput as error:
        raise InvalidInput(scheduling.path() + error.field.removeprefix("spec"), error.problem, error.fix) from None
    workload.kubernetes_group = group
