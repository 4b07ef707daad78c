"""The kinds that Moorage stores, and where a cluster serves them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from moorage_kube.api.client import Json, Kubernetes

_STORAGE, _DRA = "storage.k8s.io", "resource.k8s.io"
# Each kind's API group.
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
    "Pod": "",
}
# The versions that Moorage reads, best first.
_PREFERRED = ("v1", "v1beta2", "v1beta1", "v1alpha3", "v1alpha2")

_PRIVATE = ("env", "envFrom", "command", "args", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle")
_MANIFEST_COPIES = (
    "kubectl.kubernetes.io/last-applied-configuration",
    "kapp.k14s.io/original",
    "objectset.rio.cattle.io/applied",
)


@dataclass(frozen=True)
class Resource:
    """A kind, in the version that a cluster serves."""

    kind: str
    api_version: str
    plural: str

    def path(self, namespace: str = "", name: str = "") -> str:
        parts = (_root(self.api_version), namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(filter(None, parts))

    def pages(self, kube: Kubernetes, **query: object) -> Iterator[tuple[str, list[Json]]]:
        """The list's resourceVersion, and some of its objects."""
        for page in kube.pages(self.path(), **query):
            yield page["metadata"]["resourceVersion"], [self.manifest(item) for item in page.get("items") or ()]

    def manifest(self, obj: Json) -> Json:
        """Fit to leave this process. A list's items come without their kind."""
        _strip(obj)
        return {"apiVersion": self.api_version, "kind": self.kind, **obj}


PODS = Resource("Pod", "v1", "pods")
VOLUMES = Resource("PersistentVolume", "v1", "persistentvolumes")
VOLUME_CLAIMS = Resource("PersistentVolumeClaim", "v1", "persistentvolumeclaims")


def discover(kube: Kubernetes, kind: str) -> Resource | None:
    """None if the cluster lacks the kind. A version that Moorage cannot read is returned, to be refused aloud."""
    group = KINDS[kind]
    served = (kube.find(f"/apis/{group}") or {}).get("versions", ()) if group else [{"version": "v1"}]
    versions = [each["version"] for each in served]
    for version in sorted(versions, key=lambda each: (*_PREFERRED, each).index(each)):
        api_version = f"{group}/{version}" if group else version
        for each in kube.get(_root(api_version))["resources"]:
            if each["kind"] == kind and "/" not in each["name"]:
                return Resource(kind, api_version, each["name"])
    return None


def key_of(obj: Json) -> str:
    metadata = obj["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _strip(obj: Json) -> None:
    """Drops environments, commands, and the places where they are copied or quoted."""
    metadata, spec, status = obj.get("metadata", {}), obj.get("spec", {}), obj.get("status", {})
    metadata.pop("managedFields", None)
    for name in _MANIFEST_COPIES:
        metadata.get("annotations", {}).pop(name, None)
    if metadata.get("annotations") == {}:
        del metadata["annotations"]
    for name in ("containers", "initContainers", "ephemeralContainers"):
        for container in spec.get(name, ()):
            for field in _PRIVATE:
                container.pop(field, None)
        for container in status.get(f"{name[:-1]}Statuses", ()):
            for state in (*container.get("state", {}).values(), *container.get("lastState", {}).values()):
                state.pop("message", None)
    if "template" in spec:
        _strip(spec["template"])
