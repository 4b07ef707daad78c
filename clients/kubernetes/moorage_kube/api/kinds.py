"""The Kubernetes kinds that Moorage stores, and API discovery for them.

Objects that are read through an APIResource lose the fields that may hold secrets. The command line imports `KINDS`, so
this module must import quickly and without the `kubernetes` extra.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moorage_kube.api.client import Json, Kubernetes

_STORAGE, _DRA = "storage.k8s.io", "resource.k8s.io"
# The kinds that only some pods need, so that a cluster can be served without them. A custom resource is named as
# kubectl does it, with its API group, because several projects have a PodGroup or a Topology.
OPTIONAL_KINDS = {
    "CompositePodGroup": "scheduling.k8s.io",
    **{
        kind: kind.partition(".")[2]
        for kind in (
            "Workload.scheduling.k8s.io",
            "PodGroup.scheduling.x-k8s.io",
            "PodGroup.scheduling.volcano.sh",
            "HyperNode.topology.volcano.sh",
            "PodGroup.scheduling.run.ai",
            "Topology.kai.scheduler",
            "Topology.kueue.x-k8s.io",
            "ResourceFlavor.kueue.x-k8s.io",
            "Cohort.kueue.x-k8s.io",
            "ClusterQueue.kueue.x-k8s.io",
            "LocalQueue.kueue.x-k8s.io",
            "WorkloadPriorityClass.kueue.x-k8s.io",
            "Workload.kueue.x-k8s.io",
            "LeaderWorkerSet.leaderworkerset.x-k8s.io",
        )
    },
}
# Each kind's API group, in the order in which a cluster is copied.
KINDS = {
    "Namespace": "",
    "Node": "",
    "PriorityClass": "scheduling.k8s.io",
    "RuntimeClass": "node.k8s.io",
    "PodGroup": "scheduling.k8s.io",
    "PodDisruptionBudget": "policy",
    "DaemonSet": "apps",
    "StorageClass": _STORAGE,
    "CSINode": _STORAGE,
    "CSIDriver": _STORAGE,
    "CSIStorageCapacity": _STORAGE,
    "VolumeAttachment": _STORAGE,
    "PersistentVolume": "",
    "PersistentVolumeClaim": "",
    "DeviceClass": _DRA,
    "DeviceTaintRule": _DRA,
    "ResourceSlice": _DRA,
    "ResourceClaimTemplate": _DRA,
    "ResourceClaim": _DRA,
    **OPTIONAL_KINDS,
    "Pod": "",
}
# The versions that Moorage reads, best first.
_PREFERRED_VERSIONS = ("v1", "v1beta2", "v1beta1", "v2alpha2", "v1alpha3", "v1alpha2", "v1alpha1")
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"

# Fields of a container that may hold secrets. Placement does not need them.
_SENSITIVE_FIELDS = (
    "env",
    "envFrom",
    "command",
    "args",
    "livenessProbe",
    "readinessProbe",
    "startupProbe",
    "lifecycle",
)
# Deployment tools keep a copy of the whole manifest in these.
_MANIFEST_COPY_ANNOTATIONS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    "kapp.k14s.io/original",
    "objectset.rio.cattle.io/applied",
)


@dataclass(frozen=True)
class APIResource:
    """A kind, with the API version and the plural name under which a cluster serves it."""

    kind: str
    api_version: str
    plural: str

    def path(self, namespace: str = "", name: str = "") -> str:
        parts = (_api_path(self.api_version), namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(filter(None, parts))

    async def pages(self, kube: Kubernetes, **query: object) -> AsyncIterator[tuple[str, list[Json]]]:
        """Lists the kind in all namespaces. Yields the list's resourceVersion with each page of objects."""
        async for page in kube.pages(self.path(), **query):
            yield page["metadata"]["resourceVersion"], [self.manifest(item) for item in page.get("items") or ()]

    async def may_watch(self, kube: Kubernetes) -> bool:
        """Asks Kubernetes whether this caller may watch the kind in all namespaces. The review is not stored."""
        attributes = {"verb": "watch", "group": self.api_version.rpartition("/")[0], "resource": self.plural}
        review = await kube.send("POST", _ACCESS_REVIEWS, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    def manifest(self, obj: Json) -> Json:
        """Removes the object's sensitive fields, and adds the apiVersion and kind that a list's items lack."""
        _remove_sensitive_fields(obj)
        return {"apiVersion": self.api_version, "kind": self.kind, **obj}


NAMESPACES = APIResource("Namespace", "v1", "namespaces")
NODES = APIResource("Node", "v1", "nodes")
PODS = APIResource("Pod", "v1", "pods")
STABLE_CLAIM_API = APIResource("ResourceClaim", f"{_DRA}/v1", "resourceclaims")
VOLUMES = APIResource("PersistentVolume", "v1", "persistentvolumes")
VOLUME_CLAIMS = APIResource("PersistentVolumeClaim", "v1", "persistentvolumeclaims")


async def discover(kube: Kubernetes, kind: str) -> APIResource | None:
    """Returns the best version in which the cluster serves the kind, or None if it does not serve it.

    If the cluster has only a version that Moorage cannot read, that one is returned. Its objects are then refused with
    an error, instead of being silently left out.
    """
    group, manifest_kind = KINDS[kind], kind.partition(".")[0]
    versions = ["v1"]
    if group:
        api_group = await kube.find(f"/apis/{group}") or {}
        versions = [each["version"] for each in api_group.get("versions", ())]
    for version in sorted(versions, key=_version_rank):
        api_version = f"{group}/{version}" if group else version
        for each in (await kube.get(_api_path(api_version)))["resources"]:
            # A name with a slash is a subresource, such as "pods/status".
            if each["kind"] == manifest_kind and "/" not in each["name"]:
                return APIResource(manifest_kind, api_version, each["name"])
    return None


async def claim_api(kube: Kubernetes) -> APIResource:
    """Where ResourceClaims are. A cluster that gains them later is new enough to serve the stable version."""
    return await discover(kube, "ResourceClaim") or STABLE_CLAIM_API


def stored_kind(api_version: str, kind: str) -> str | None:
    """The name in `KINDS` for a manifest's kind, if any. A Node of longhorn.io, for example, is not Kubernetes'."""
    group = api_version.rpartition("/")[0]
    return next((name for name in (kind, f"{kind}.{group}") if KINDS.get(name) == group), None)


def key_of(obj: Json) -> str:
    """The object's "namespace/name", or just the name for a cluster-scoped object."""
    metadata = obj["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


def _version_rank(version: str) -> int:
    return _PREFERRED_VERSIONS.index(version) if version in _PREFERRED_VERSIONS else len(_PREFERRED_VERSIONS)


def _api_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _remove_sensitive_fields(obj: Json) -> None:
    """Drops containers' environments and commands, and the annotations and status messages that may quote them."""
    metadata, spec, status = obj.get("metadata", {}), obj.get("spec", {}), obj.get("status", {})
    metadata.pop("managedFields", None)
    for name in _MANIFEST_COPY_ANNOTATIONS:
        metadata.get("annotations", {}).pop(name, None)
    if metadata.get("annotations") == {}:
        del metadata["annotations"]
    for prefix in ("container", "initContainer", "ephemeralContainer"):
        for container in spec.get(f"{prefix}s", ()):
            for field in _SENSITIVE_FIELDS:
                container.pop(field, None)
        for container in status.get(f"{prefix}Statuses", ()):
            for state in (*container.get("state", {}).values(), *container.get("lastState", {}).values()):
                state.pop("message", None)
    for pod_set in spec.get("podSets", ()):
        pod_set.pop("template", None)
    group = spec.get("leaderWorkerTemplate", {})
    for template in filter(None, (spec.get("template"), group.get("leaderTemplate"), group.get("workerTemplate"))):
        _remove_sensitive_fields(template)
