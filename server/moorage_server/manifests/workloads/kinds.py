"""The table of the workloads that Moorage expands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.objects import check_version
from moorage_server.manifests.workloads import built_in, job_set, kubeflow, leader_worker_set, ray, train_job
from moorage_server.manifests.workloads.base import Workload
from moorage_server.manifests.workloads.volcano_job import read_volcano_job


class WorkloadKind(NamedTuple):
    read: Callable[[Workload], None] | None
    """Fills in the workload. It is None for a TrainJob, which can be read only together with its runtime."""
    own_gang: bool = False
    """Whether the pods get Moorage's own gang label if no scheduler's marking applies."""
    independent: bool = False
    """Whether Kueue and KAI take each pod as a workload of its own."""


WORKLOAD_KINDS: Mapping[tuple[str, str], WorkloadKind] = {
    ("apps/v1", "Deployment"): WorkloadKind(built_in.read_replicas, independent=True),
    ("apps/v1", "ReplicaSet"): WorkloadKind(built_in.read_replicas, independent=True),
    ("v1", "ReplicationController"): WorkloadKind(built_in.read_replicas, independent=True),
    ("apps/v1", "StatefulSet"): WorkloadKind(built_in.read_stateful_set),
    ("batch/v1", "Job"): WorkloadKind(built_in.read_job),
    ("batch/v1", "CronJob"): WorkloadKind(built_in.read_job),
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): WorkloadKind(job_set.read_job_set, own_gang=True),
    ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"): WorkloadKind(leader_worker_set.read_leader_worker_set),
    **{
        ("kubeflow.org/v1", kind): WorkloadKind(kubeflow.read_training_job, own_gang=True)
        for kind in kubeflow.FRAMEWORKS
    },
    ("kubeflow.org/v2beta1", "MPIJob"): WorkloadKind(kubeflow.read_mpi_job, own_gang=True),
    (train_job.API_VERSION, "TrainJob"): WorkloadKind(None, own_gang=True),
    ("ray.io/v1", "RayCluster"): WorkloadKind(ray.read_ray_cluster, own_gang=True),
    ("ray.io/v1", "RayJob"): WorkloadKind(ray.read_ray_job, own_gang=True),
    ("ray.io/v1", "RayService"): WorkloadKind(ray.read_ray_service, own_gang=True),
    ("batch.volcano.sh/v1alpha1", "Job"): WorkloadKind(read_volcano_job),
}
"""By apiVersion and kind."""


def refuse_misspelt_workload(root: Fields) -> None:
    """Refuse an object that would be in the table but for its version or the capitalisation of its kind."""
    group = root.text("apiVersion").rpartition("/")[0]
    for api_version, kind in WORKLOAD_KINDS:
        known_group = api_version.rpartition("/")[0]
        if kind.lower() == root.text("kind").lower() and (group == known_group or "." not in group + known_group):
            check_version(root, kind, (api_version,))
