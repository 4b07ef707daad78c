"""Kubeflow's TrainJob, which runs the JobSet of a TrainingRuntime with its own overrides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import SUBDOMAIN
from moorage_server.manifests.objects import describe
from moorage_server.manifests.workloads.base import Workload
from moorage_server.manifests.workloads.job_set import add_jobs
from moorage_server.manifests.workloads.pod_parts import read_container_resources
from moorage_server.manifests.workloads.volcano_job import read_network_topology
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote

API_VERSION = "trainer.kubeflow.org/v1alpha1"
RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")

RuntimeKey = tuple[str, str, str]
"""A runtime's kind, namespace and name."""

_SPEC_FIELDS = frozenset({
    "runtimeRef", "trainer", "runtimePatches", "podTemplateOverrides", "labels", "annotations", "initializer",
    "suspend", "activeDeadlineSeconds", "managedBy",
})  # fmt: skip
_TRAINER_FIELDS = frozenset({"numNodes", "resourcesPerNode", "numProcPerNode", "image", "command", "args", "env"})
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_NODE = "node"
"""The name of the container that trains, and of the workers' Job in an MPI runtime."""
_MERGE_KEYS: Mapping[object, str] = {
    **dict.fromkeys(("replicatedJobs", "containers", "initContainers", "volumes", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
}
"""The lists that a patch merges entry by entry, with the field that identifies an entry."""
_MAX_PATCHES = 100


def runtime_key(kind: str, namespace: str, name: str) -> RuntimeKey:
    return kind, (namespace or "default") if kind == "TrainingRuntime" else "", name


def find_runtime(workload: Workload, runtimes: Mapping[RuntimeKey, Json]) -> RuntimeKey:
    """The runtime that a TrainJob names. It is refused if that is not among `runtimes`."""
    reference = workload.spec.child("runtimeRef")
    reference.enum("apiGroup", ("trainer.kubeflow.org",), "trainer.kubeflow.org")
    kind, name = reference.enum("kind", RUNTIME_KINDS, RUNTIME_KINDS[0]), reference.name("name", SUBDOMAIN)
    key = runtime_key(kind, workload.meta.namespace, name)
    if key not in runtimes:
        where = f" -n {key[1]}" if key[1] else ""
        fix = f"give it beside the TrainJob: kubectl get {kind.lower()} {name}{where} -o yaml"
        reference.refuse(None, f"its pods are defined by {kind} {quote(name)}, which was not given", fix)
    return key


def read_train_job(workload: Workload, runtime: Json) -> None:
    workload.spec.allow_only(_SPEC_FIELDS)
    trainer = workload.spec.child("trainer")
    trainer.allow_only(_TRAINER_FIELDS)
    nodes = trainer.optional_integer("numNodes", 1)
    resources = read_container_resources(trainer.child("resourcesPerNode"))
    patches = list(_patches(workload.spec))
    try:
        spec = Fields(runtime).child("spec")
        spec.allow_only({"mlPolicy", "podGroupPolicy", "template"})
        template = spec.child("template")
        for patch in patches:
            template = template.with_values(_merged(template.values, patch))
        workload.inherit(template.child("metadata"))
        job_set = template.child("spec")
        policy = spec.child("mlPolicy")
        jobs = [_sized_job(job, policy, nodes, resources) for job in job_set.children("replicatedJobs")]
        add_jobs(workload, job_set.with_values({**job_set.values, "replicatedJobs": jobs}))
        groups = spec.child("podGroupPolicy")
        groups.allow_only({"coscheduling", "volcano"})
        if groups.has("volcano"):
            workload.volcano_group = {"minMember": workload.size, **read_network_topology(groups.child("volcano"))}
    except InvalidInput as error:
        raise error.about(f"{describe(workload.root.values)} with {describe(runtime)}") from None


def _patches(spec: Fields) -> Iterator[Json]:
    """The TrainJob's changes to the runtime's JobSet, in order. Releases before 2.2 have other fields for them."""
    yield {"metadata": {"labels": spec.child("labels").values, "annotations": spec.child("annotations").values}}
    for key in ("podTemplateOverrides", "runtimePatches"):
        if (count := len(spec.raw_list(key))) > _MAX_PATCHES:
            spec.refuse(key, f"has {count:,} entries", f"give at most {_MAX_PATCHES}")
    for override in spec.children("podTemplateOverrides"):
        override.allow_only({"targetJobs", "metadata", "spec"})
        job = {"spec": {"template": override.subset(("metadata", "spec")).values}}
        targets = [target.required_text("name") for target in override.children("targetJobs")]
        yield {"spec": {"replicatedJobs": [{"name": name, "template": job} for name in targets]}}
    for patch in spec.children("runtimePatches"):
        patch.allow_only({"manager", "time", "trainingRuntimeSpec"})
        patch.child("trainingRuntimeSpec").allow_only({"template"})
        yield patch.child("trainingRuntimeSpec").child("template").values


def _sized_job(job: Fields, policy: Fields, nodes: int | None, resources: Json) -> Json:
    """A replicated Job of the runtime, with the number of pods and the resources that the TrainJob gives it."""
    policy.allow_only({"numNodes", "torch", "mpi", "flux", "jax", "xgboost"})
    policy.child("torch").allow_only({"numProcPerNode", "envInjection"})
    is_trainer = job.child("template").child("metadata").child("labels").text(_STEP_LABEL) == "trainer"
    is_mpi_worker = policy.has("mpi") and job.text("name") == _NODE
    launcher_is_node = policy.child("mpi").boolean("runLauncherAsNode")
    count = job.child("template").child("spec").integer("parallelism", default=1)
    if is_trainer and policy.values:
        count = policy.integer("numNodes", default=1)
    if nodes and is_mpi_worker:
        count = max(nodes - 1, 1) if launcher_is_node else nodes
    elif nodes and is_trainer and not policy.has("mpi"):
        count = nodes
    changes: Json = {"parallelism": count, "completions": count}
    if resources and (is_trainer or (is_mpi_worker and launcher_is_node)):
        containers = job.child("template").child("spec").child("template").child("spec").children("containers")
        if any(each.text("name") == _NODE for each in containers):
            changes["template"] = {"spec": {"containers": [{"name": _NODE, "resources": resources}]}}
    sized: Json = _merged(job.values, {"template": {"spec": changes}, "replicas": 1 if is_trainer else None})
    return sized


def _merged(base: Any, patch: Any, key: object = None) -> Any:
    """Kubernetes' strategic merge: mappings are merged, some lists are merged by a key, and the rest is replaced."""
    if type(base) is dict and type(patch) is dict:
        return base | {each: _merged(base.get(each), value, each) for each, value in patch.items()}
    if (field := _MERGE_KEYS.get(key)) and _all_have(base, field) and _all_have(patch, field):
        patches = {entry[field]: entry for entry in patch}
        merged = [_merged(entry, patches.pop(entry[field], None)) for entry in base]
        return merged + list(patches.values())
    return base if patch is None else patch


def _all_have(value: object, field: str) -> bool:
    return type(value) is list and all(type(entry) is dict and type(entry.get(field)) is str for entry in value)
