"""Kubeflow's PyTorchJob, MPIJob and their siblings, which have a template for each type of replica."""

from __future__ import annotations

from typing import NamedTuple

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.workloads.base import DraftPod, Role, Workload
from moorage_server.manifests.workloads.built_in import job_labels
from moorage_server.manifests.workloads.pod_parts import container

_PREFIX = "training.kubeflow.org/"


class _Framework(NamedTuple):
    replicas_field: str
    replica_types: tuple[str, ...]
    """In lower case, and in the order of their pods."""
    other_fields: tuple[str, ...] = ()
    """The spec's fields that do not affect placement."""


FRAMEWORKS = {
    "PyTorchJob": _Framework("pytorchReplicaSpecs", ("master", "worker"), ("elasticPolicy", "nprocPerNode")),
    "TFJob": _Framework(
        "tfReplicaSpecs", ("chief", "master", "ps", "worker", "evaluator"), ("successPolicy", "enableDynamicWorker")
    ),
    "XGBoostJob": _Framework("xgbReplicaSpecs", ("master", "worker")),
    "PaddleJob": _Framework("paddleReplicaSpecs", ("master", "worker"), ("elasticPolicy",)),
    "JAXJob": _Framework("jaxReplicaSpecs", ("worker",)),
}
_MPI = _Framework(
    "mpiReplicaSpecs",
    ("launcher", "worker"),
    ("slotsPerWorker", "runLauncherAsWorker", "sshAuthMountPath", "launcherCreationPolicy", "mpiImplementation"),
)


def read_training_job(workload: Workload) -> None:
    """Read one of the kinds in FRAMEWORKS."""
    replica_specs = _replica_specs(workload, FRAMEWORKS[workload.kind])
    for replica_type, replicas in replica_specs.items():
        role = _read_role(workload, replica_type, replicas, f"{workload.kind.lower()}-controller")
        if replica_type in ("master", "chief"):
            role.add_labels({_PREFIX + "job-role": "master"})
        elif workload.kind == "PyTorchJob" and "master" in replica_specs:
            # Workers wait for the master's address in this container.
            role.add_to_spec("initContainers", container("init-pytorch", "50m", "10Mi"))
        _add_replicas(workload, role, replicas.integer("replicas", default=1), first_index=0)
    _read_run_policy(workload)


def read_mpi_job(workload: Workload) -> None:
    replica_specs = _replica_specs(workload, _MPI)
    launcher_is_worker = workload.spec.boolean("runLauncherAsWorker")
    if "launcher" not in replica_specs:
        workload.spec.child(_MPI.replicas_field).require("Launcher")

    def finish_launcher(pod: DraftPod, _gang: int, _index: int) -> None:
        pod.name = f"{workload.meta.name}-launcher"
        pod.labels |= job_labels(pod.name)
        if launcher_is_worker:
            pod.labels[_PREFIX + "replica-index"] = "0"

    for replica_type, replicas in replica_specs.items():
        role = _read_role(workload, replica_type, replicas, "mpi-operator")
        role.add_labels({_PREFIX + "job-role": replica_type})
        if replica_type == "launcher":
            workload.add(role, replicas.integer("replicas", 1, 1, default=1), finish_launcher)
        else:
            _add_replicas(workload, role, replicas.integer("replicas", default=0), int(launcher_is_worker))
    _read_run_policy(workload)


def _replica_specs(workload: Workload, framework: _Framework) -> dict[str, Fields]:
    """The spec of each type of replica. Kubeflow accepts the types' names in any case."""
    workload.spec.allow_only({framework.replicas_field, "runPolicy", *framework.other_fields})
    workload.spec.require(framework.replicas_field)
    given = workload.spec.child(framework.replicas_field)
    workload.spec.require_unique(framework.replicas_field, [str(key).lower() for key in given.values])
    for key in given.values:
        if str(key).lower() not in framework.replica_types:
            given.refuse(key, "is not a type of replica", f"use {' or '.join(map(str.title, framework.replica_types))}")
    by_type = {key.lower(): given.child(key) for key in given.values if given.has(key)}
    return {each: by_type[each] for each in framework.replica_types if each in by_type}


def _read_role(workload: Workload, replica_type: str, replicas: Fields, operator: str) -> Role:
    replicas.allow_only({"replicas", "template", "restartPolicy"})
    role = workload.read_role(replica_type, replicas)
    labels = {"operator-name": operator, "job-name": workload.name_for_labels(), "replica-type": replica_type}
    role.add_labels({_PREFIX + key: value for key, value in labels.items()})
    return role


def _add_replicas(workload: Workload, role: Role, count: int, first_index: int) -> None:
    def finish(pod: DraftPod, _: int, index: int) -> None:
        pod.name = f"{workload.meta.name}-{role.name}-{index}"
        pod.labels[_PREFIX + "replica-index"] = str(first_index + index)

    workload.add(role, count, finish)


def _read_run_policy(workload: Workload) -> None:
    run_policy = workload.spec.child("runPolicy")
    run_policy.refuse_typos({"schedulingPolicy"})
    policy = run_policy.child("schedulingPolicy")
    policy.allow_only({"minAvailable", "queue", "minResources", "priorityClass", "scheduleTimeoutSeconds"})
    workload.read_minimum(policy, "minAvailable")
