"""JobSets, which run several Jobs from each of their templates."""

from __future__ import annotations

from collections import Counter

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import DNS_LABEL, LABEL_KEY, LABEL_VALUE
from moorage_server.manifests.workloads.base import DraftPod, Role, Workload
from moorage_server.manifests.workloads.built_in import job_labels, read_job_size, refuse_scheduling, set_job_index
from moorage_server.manifests.workloads.pod_parts import (
    claim_volume,
    keep_domain_exclusive,
    named,
    read_claim_templates,
    unique_key,
)
from moorage_server.model.base import Json
from moorage_server.model.errors import quote

_PREFIX = "jobset.sigs.k8s.io/"
_ALPHA = "alpha.jobset.sigs.k8s.io/"
_SPEC_FIELDS = frozenset({
    "replicatedJobs", "volumeClaimPolicies", "network", "successPolicy", "failurePolicy", "startupPolicy", "suspend",
    "coordinator", "managedBy", "ttlSecondsAfterFinished",
})  # fmt: skip


def read_job_set(workload: Workload) -> None:
    add_jobs(workload, workload.spec)


def add_jobs(workload: Workload, spec: Fields) -> None:
    """Add a role for each replicated Job of a JobSet's spec."""
    spec.allow_only(_SPEC_FIELDS)
    spec.require("replicatedJobs")
    jobs = spec.children("replicatedJobs")
    spec.require_unique("replicatedJobs", [job.name("name", DNS_LABEL) for job in jobs])
    templates = [each for policy in spec.children("volumeClaimPolicies") for each in policy.children("templates")]
    claims = read_claim_templates(templates, workload.meta, {})
    workload.totals.add(0, volume_claims=len(claims))
    workload.objects += [named(claim, f"{volume}-{workload.meta.name}") for volume, claim in claims.items()]
    earlier_jobs: Counter[str | None] = Counter()
    for job in jobs:
        _add_replicated_job(workload, job, claims, earlier_jobs)


def _add_replicated_job(workload: Workload, job: Fields, claims: Json, earlier_jobs: Counter[str | None]) -> None:
    """`earlier_jobs` counts the Jobs before these, by group and under None in all. Their indexes follow from it."""
    job.allow_only({"name", "groupName", "template", "replicas", "dependsOn"})
    name, replicas = workload.name_for_labels(), job.integer("replicas", default=1)
    spec = job.child("template").child("spec")
    refuse_scheduling(spec, "remove it, and give the JobSet a Kueue queue or the pods a PodGroup")
    role = workload.read_role(job.text("name"), spec)
    role.pods_per_job, indexed = read_job_size(spec, default_mode="Indexed")
    if (length := len(f"{name}-{role.name}-{max(replicas - 1, 0)}")) > 63:
        problem = f"{quote(role.name)} gives its Jobs names of {length} characters"
        job.refuse("name", problem, "shorten it or the workload's name, to make at most 63")
    group = job.optional_name("groupName", LABEL_VALUE) or "default"
    first_global, first_in_group = earlier_jobs[None], earlier_jobs[group]
    earlier_jobs.update({None: replicas, group: replicas})
    shared = {
        "jobset-name": name,
        "replicatedjob-name": role.name,
        "replicatedjob-replicas": str(replicas),
        "group-name": group,
    }
    role.add_labels({_PREFIX + key: value for key, value in shared.items()})
    role.add_to_spec("volumes", *[claim_volume(each, f"{each}-{name}") for each in _mounts(role) if each in claims])
    exclusive, by_selector = _exclusive_topology(workload, job)
    if by_selector:
        role.add_to_spec("tolerations", {"key": _ALPHA + "no-schedule", "operator": "Exists", "effect": "NoSchedule"})

    def finish(pod: DraftPod, _: int, index: int) -> None:
        job_index, pod_index = divmod(index, role.pods_per_job)
        job_name = f"{name}-{role.name}-{job_index}"
        pod.name = f"{job_name}-{pod_index}"
        pod.labels |= job_labels(job_name)
        pod.labels[_PREFIX + "job-index"] = str(job_index)
        pod.labels[_PREFIX + "job-global-index"] = str(first_global + job_index)
        pod.labels[_PREFIX + "job-group-index"] = str(first_in_group + job_index)
        pod.labels[_PREFIX + "job-key"] = unique_key(workload.meta.namespace, job_name)
        if indexed:
            set_job_index(pod, pod_index)
        if by_selector:
            own = {_ALPHA + "namespaced-job": f"{workload.meta.namespace}_{job_name}"}
            pod.spec = {**pod.spec, "nodeSelector": role.spec.child("nodeSelector").values | own}
        elif exclusive:
            pod.annotations[_ALPHA + "exclusive-topology"] = exclusive
            keep_domain_exclusive(pod, _PREFIX + "job-key", exclusive, all_namespaces=True)

    workload.add(role, replicas * role.pods_per_job, finish)


def _mounts(role: Role) -> list[str]:
    """The names of the volumes that the role's containers mount."""
    containers = role.spec.children("containers") + role.spec.children("initContainers")
    return sorted({mount.text("name") for each in containers for mount in each.children("volumeMounts")})


def _exclusive_topology(workload: Workload, job: Fields) -> tuple[str, bool]:
    """The label of the domain that each Job has to itself, and whether an administrator has labelled its nodes."""
    topology_key, by_selector = "", False
    for given in (workload.annotations, job.child("template").child("metadata").child("annotations")):
        if given.has(_ALPHA + "exclusive-topology"):
            topology_key = given.name(_ALPHA + "exclusive-topology", LABEL_KEY)
            by_selector = by_selector or given.has(_ALPHA + "node-selector")
    return topology_key, by_selector
