"""RayClusters, which have a head and groups of workers, and RayJobs and RayServices, which each start a cluster."""

from __future__ import annotations

from moorage_server.manifests.fields import INT32_MAX, Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import LABEL_VALUE
from moorage_server.manifests.workloads.base import DraftPod, Role, Workload
from moorage_server.manifests.workloads.built_in import job_labels
from moorage_server.manifests.workloads.pod_parts import container, read_container_resources
from moorage_server.model.base import Json

_CLUSTER_FIELDS = frozenset({
    "headGroupSpec", "workerGroupSpecs", "enableInTreeAutoscaling", "autoscalerOptions", "historyServerOptions",
    "gcsFaultToleranceOptions", "rayVersion", "suspend", "managedBy", "upgradeStrategy", "authOptions", "tlsOptions",
    "headServiceAnnotations", "networkPolicy",
})  # fmt: skip
_GROUP_FIELDS = frozenset({"template", "labels", "resources", "rayStartParams"})
_HEAD_FIELDS = _GROUP_FIELDS | {"headService", "enableIngress", "ingressOptions", "serviceType"}
_WORKER_FIELDS = _GROUP_FIELDS | {
    "groupName", "replicas", "minReplicas", "maxReplicas", "numOfHosts", "suspend", "idleTimeoutSeconds", "priority",
    "scaleStrategy",
}  # fmt: skip
_JOB_FIELDS = frozenset({
    "rayClusterSpec", "clusterSelector", "submissionMode", "submitterPodTemplate", "submitterConfig", "entrypoint",
    "entrypointResources", "entrypointNumCpus", "entrypointNumGpus", "runtimeEnvYAML", "jobId", "metadata", "suspend",
    "activeDeadlineSeconds", "preRunningDeadlineSeconds", "backoffLimit", "managedBy", "deletionStrategy",
    "ttlSecondsAfterFinished", "shutdownAfterJobFinishes",
})  # fmt: skip
_SUBMISSION_MODES = ("K8sJobMode", "HTTPMode", "InteractiveMode", "SidecarMode")
_SUBMITTER = container("ray-job-submitter", "500m", "200Mi")


def read_ray_cluster(workload: Workload) -> None:
    _add_cluster(workload, workload.spec, [])


def read_ray_service(workload: Workload) -> None:
    workload.spec.require("rayClusterConfig")
    _add_cluster(workload, workload.spec.child("rayClusterConfig"), [])


def read_ray_job(workload: Workload) -> None:
    spec = workload.spec
    spec.allow_only(_JOB_FIELDS)
    mode = spec.enum("submissionMode", _SUBMISSION_MODES, "K8sJobMode")
    # With a selector, the job runs on a cluster that exists already.
    if not spec.child("clusterSelector").values:
        spec.require("rayClusterSpec")
        _add_cluster(workload, spec.child("rayClusterSpec"), [_SUBMITTER] if mode == "SidecarMode" else [])
    if mode == "K8sJobMode":
        _add_submitter(workload)


def _add_submitter(workload: Workload) -> None:
    spec = workload.spec
    if not spec.has("submitterPodTemplate"):
        spec = spec.with_values({"submitterPodTemplate": {"spec": {"containers": [_SUBMITTER]}}})
    role = workload.read_role("submitter", spec, "submitterPodTemplate")
    role.add_labels(job_labels(workload.name_for_labels()))

    def finish(pod: DraftPod, _gang: int, _index: int) -> None:
        pod.name = f"{workload.meta.name}-submitter"

    workload.add(role, 1, finish)


def _add_cluster(workload: Workload, spec: Fields, head_sidecars: list[Json]) -> None:
    spec.allow_only(_CLUSTER_FIELDS)
    _refuse_embedded_storage(spec.child("gcsFaultToleranceOptions"))
    sidecars = []
    if (history := spec.child("historyServerOptions")).has("collectorOptions"):
        sidecars.append(_sidecar(container("ray-history-collector", "50m", "64Mi"), history.child("collectorOptions")))
    if autoscaling := spec.boolean("enableInTreeAutoscaling"):
        autoscaler = _sidecar(container("autoscaler", "500m", "512Mi"), spec.child("autoscalerOptions"))
        head_sidecars = [*head_sidecars, autoscaler]
    _add_head(workload, spec, head_sidecars + sidecars)
    groups = spec.children("workerGroupSpecs")
    spec.require_unique("workerGroupSpecs", [group.name("groupName", LABEL_VALUE) for group in groups])
    for group in groups:
        _add_workers(workload, group, sidecars, autoscaling)


def _refuse_embedded_storage(options: Fields) -> None:
    if options.has("storage") or options.text("backend", "redis") != "redis":
        fix = "remove it, and mount a PersistentVolumeClaim in the head's template instead"
        options.refuse(None, "gives the head a volume in a way that Moorage cannot evaluate", fix)


def _sidecar(default: Json, options: Fields) -> Json:
    if not options.has("resources"):
        return default
    return {**default, "resources": read_container_resources(options.child("resources"))}


def _add_head(workload: Workload, spec: Fields, sidecars: list[Json]) -> None:
    spec.require("headGroupSpec")
    group = spec.child("headGroupSpec")
    group.refuse_typos(_HEAD_FIELDS)
    role = _read_role(workload, group, "head", "headgroup")
    role.add_to_spec("containers", *sidecars)

    def finish(pod: DraftPod, _gang: int, _index: int) -> None:
        pod.name = f"{workload.meta.name}-head"

    workload.add(role, 1, finish)


def _add_workers(workload: Workload, group: Fields, sidecars: list[Json], autoscaling: bool) -> None:
    group.allow_only(_WORKER_FIELDS)
    name, hosts = group.text("groupName"), group.integer("numOfHosts", default=1)
    least = group.integer("minReplicas", default=0)
    most = group.integer("maxReplicas", least, default=INT32_MAX)
    replicas = min(max(group.integer("replicas", default=0), least), most)
    if group.boolean("suspend"):
        replicas = least = 0
    role = _read_role(workload, group, "worker", name)
    role.add_to_spec("containers", *sidecars)
    if all(each.text("name") != "wait-gcs-ready" for each in role.spec.children("initContainers")):
        role.add_to_spec("initContainers", container("wait-gcs-ready", "200m", "256Mi"))

    def finish(pod: DraftPod, _: int, index: int) -> None:
        replica, host = divmod(index, hosts)
        pod.name = f"{workload.meta.name}-{name.lower().replace('_', '-')}-worker-{index}"
        pod.labels["ray.io/worker-group-replica-index"] = str(replica)
        if hosts > 1:
            pod.labels["ray.io/worker-group-replica-name"] = f"{name[:57]}-{replica}"
            pod.labels["ray.io/replica-host-index"] = str(host)

    role.spare = (replicas - least) * hosts if autoscaling else 0
    workload.add(role, replicas * hosts, finish)


def _read_role(workload: Workload, group: Fields, node_type: str, group_name: str) -> Role:
    role = workload.read_role(group_name, group)
    role.add_labels(dict(read_labels(group.child("labels"))))
    labels = {"is-ray-node": "yes", "cluster": workload.name_for_labels(), "node-type": node_type, "group": group_name}
    role.add_labels({f"ray.io/{key}": value for key, value in labels.items()})
    return role
