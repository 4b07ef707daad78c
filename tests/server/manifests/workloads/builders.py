"""Workloads with valid defaults, and short views of what they expand into."""

from moorage_server.manifests import read_demand
from moorage_server.model.pods import Pod
from tests.server.manifests.samples import changed
from tests.support.objects import manifest

KUEUE = "kueue.x-k8s.io/"
QUEUED = {KUEUE + "queue-name": "team"}
TRAINER = "trainer.kubeflow.org/v1alpha1"
CLAIM_SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
CLAIM_TEMPLATE = {"metadata": {"name": "data"}, "spec": CLAIM_SPEC}


def a_pod_template(cpu="1", annotations=None, labels=None, mounts=(), **spec):
    container = {"name": "node", "resources": {"requests": {"cpu": cpu}}}
    if mounts:
        container["volumeMounts"] = [{"name": name, "mountPath": f"/{name}"} for name in mounts]
    metadata = {"labels": labels or {}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [container], **spec}}


def _workload(api_version, kind, spec, name="w"):
    metadata = {key: spec.pop(key) for key in ("labels", "annotations") if key in spec}
    return manifest(api_version, kind, name, **metadata, spec=spec)


def a_job(pods=2, template=None, **spec):
    return _workload("batch/v1", "Job", {"parallelism": pods, "template": template or a_pod_template(), **spec})


def a_replicated_job(name="workers", replicas=2, pods=2, template=None, metadata=None):
    spec = {"parallelism": pods, "completions": pods, "template": template or a_pod_template()}
    return {"name": name, "replicas": replicas, "template": {"metadata": metadata or {}, "spec": spec}}


def a_job_set(*jobs, **spec):
    jobs = list(jobs) or [a_replicated_job()]
    return _workload("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs, **spec})


def a_leader_worker_set(replicas=2, size=2, templates=None, **spec):
    templates = {"size": size, "workerTemplate": a_pod_template(), **(templates or {})}
    spec = {"replicas": replicas, "leaderWorkerTemplate": templates, **spec}
    return _workload("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)


def _replica_specs(first, workers, template):
    return {
        first: {"template": a_pod_template()},
        "Worker": {"replicas": workers, "template": template or a_pod_template()},
    }


def a_pytorch_job(workers=2, template=None, **spec):
    spec = {"pytorchReplicaSpecs": _replica_specs("Master", workers, template), **spec}
    return _workload("kubeflow.org/v1", "PyTorchJob", spec)


def an_mpi_job(workers=2, template=None, **spec):
    spec = {"mpiReplicaSpecs": _replica_specs("Launcher", workers, template), **spec}
    return _workload("kubeflow.org/v2beta1", "MPIJob", spec)


def a_worker_group(name="gpu", replicas=2, template=None, **fields):
    return {"groupName": name, "replicas": replicas, "template": template or a_pod_template(), **fields}


def a_ray_cluster(*groups, head=None, **spec):
    head = {"template": head or a_pod_template()}
    spec = {"headGroupSpec": head, "workerGroupSpecs": list(groups) or [a_worker_group()], **spec}
    return _workload("ray.io/v1", "RayCluster", spec)


def a_ray_job(**spec):
    return _workload("ray.io/v1", "RayJob", {"rayClusterSpec": a_ray_cluster()["spec"], **spec})


def a_ray_service():
    return _workload("ray.io/v1", "RayService", {"rayClusterConfig": a_ray_cluster()["spec"]})


def a_task(name="train", replicas=2, template=None, **fields):
    return {"name": name, "replicas": replicas, "template": template or a_pod_template(), **fields}


def a_volcano_job(*tasks, **spec):
    return _workload("batch.volcano.sh/v1alpha1", "Job", {"tasks": list(tasks) or [a_task()], **spec})


def a_trainer_job(name="node", template=None):
    """The replicated Job of a runtime that a TrainJob's `trainer` changes."""
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    return a_replicated_job(name, 1, 1, template, step)


def a_runtime(*jobs, job_set=None, **spec):
    template = {"spec": {"replicatedJobs": list(jobs) or [a_trainer_job()], **(job_set or {})}}
    spec = {"mlPolicy": {"numNodes": 2, "torch": {}}, "template": template, **spec}
    return _workload(TRAINER, "ClusterTrainingRuntime", spec, "torch")


def a_train_job(**spec):
    return _workload(TRAINER, "TrainJob", {"runtimeRef": {"name": "torch"}, **spec})


def renamed(document, name):
    return changed(document, "metadata.name", name)


def pods_of(*documents):
    return [each for each in read_demand(documents) if isinstance(each, Pod)]


def marks(pods, key):
    """Each pod's label or annotation of this key, or None."""
    return [pod.meta.labels.get(key, pod.meta.annotations.get(key)) for pod in pods]


def pod_groups_of(*documents):
    """The apiVersion and spec of each PodGroup, by name."""
    found = [each.document() for each in read_demand(documents)]
    groups = [each for each in found if each["kind"] == "PodGroup"]
    return {each["metadata"]["name"]: (each["apiVersion"], each["spec"]) for each in groups}
