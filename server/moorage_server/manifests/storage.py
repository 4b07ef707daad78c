"""Reads PersistentVolumes, their claims, StorageClasses, the CSI objects and a pod's volumes.

Each reader of a whole object takes its top-level fields, its metadata and the bytes that will be stored for it.
"""

from __future__ import annotations

from moorage_server.manifests.fields import Fields, memoised
from moorage_server.manifests.metadata import read_annotations
from moorage_server.manifests.names import DNS_LABEL, LABEL_KEY, SUBDOMAIN
from moorage_server.manifests.pod_fields import CLAIM_SPEC
from moorage_server.manifests.selectors import label_selector, node_selector
from moorage_server.model.base import Meta
from moorage_server.model.pods import PodVolume
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm
from moorage_server.model.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
    VolumeClaimRef,
    VolumeClaimSpec,
)

_BETA_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
_ACCESS_MODES = ("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod")
_VOLUME_MODES = ("Filesystem", "Block")
_IN_TREE_DISKS = frozenset({
    "awsElasticBlockStore", "azureDisk", "azureFile", "cinder", "gcePersistentDisk", "iscsi", "portworxVolume", "rbd",
    "vsphereVolume",
})  # fmt: skip
"""Volume sources for which kube-scheduler checks attach limits or conflicts between pods."""
_OTHER_STORAGE = frozenset({
    "cephfs", "csi", "fc", "flexVolume", "flocker", "glusterfs", "hostPath", "nfs", "photonPersistentDisk", "quobyte",
    "scaleIO", "storageos",
})  # fmt: skip
RELEVANT_IN_POD = _IN_TREE_DISKS | {"persistentVolumeClaim", "ephemeral"}
"""The sources of the volumes that go into `Pod.volumes`."""
_SOURCES = _IN_TREE_DISKS | _OTHER_STORAGE | {"local"}
_VOLUME_FIELDS = _SOURCES | {
    "capacity", "accessModes", "claimRef", "persistentVolumeReclaimPolicy", "storageClassName", "mountOptions",
    "volumeMode", "nodeAffinity", "volumeAttributesClassName",
}  # fmt: skip
STORAGE_CLASS_FIELDS = frozenset({
    "provisioner", "parameters", "reclaimPolicy", "mountOptions", "allowVolumeExpansion", "volumeBindingMode",
    "allowedTopologies",
})  # fmt: skip
CAPACITY_FIELDS = frozenset({"storageClassName", "nodeTopology", "capacity", "maximumVolumeSize"})


def pod_volumes(spec: Fields, pod_name: str) -> tuple[PodVolume, ...]:
    """The pod's volumes that affect placement: claims, generic ephemeral volumes and in-tree disks."""
    volumes = []
    for fields in spec.children("volumes"):
        if RELEVANT_IN_POD.isdisjoint(fields.values):
            continue
        sources = sorted(key for key in RELEVANT_IN_POD.intersection(fields.values) if fields.has(key))
        if sources:
            volumes.append(_pod_volume(fields, fields.one_of(*sources), pod_name))
    if len(volumes) > 1:
        spec.require_unique("volumes", [volume.name for volume in volumes])
    return tuple(volumes)


def read_volume_claim(root: Fields, meta: Meta, packed: bytes) -> PersistentVolumeClaim:
    spec = _claim_spec(root.child("spec"), meta.annotations.get(_BETA_CLASS_ANNOTATION))
    return PersistentVolumeClaim(meta, packed, spec, root.child("status").text("phase", "Pending"))


def read_volume(root: Fields, meta: Meta, packed: bytes) -> PersistentVolume:
    spec = root.child("spec")
    spec.refuse_typos(_VOLUME_FIELDS)
    spec.child("capacity").require("storage")
    sources = sorted(key for key in _SOURCES.intersection(spec.values) if spec.has(key))
    source = spec.one_of(*sources) if sources else ""
    affinity, csi = spec.child("nodeAffinity"), spec.child("csi")
    affinity.allow_only({"required"})
    return PersistentVolume(
        meta,
        packed,
        access_modes=_access_modes(spec),
        size=spec.child("capacity").quantity("storage").whole,
        storage_class=meta.annotations.get(_BETA_CLASS_ANNOTATION, spec.text("storageClassName")),
        mode=spec.enum("volumeMode", _VOLUME_MODES, "Filesystem"),
        attributes_class=spec.text("volumeAttributesClassName"),
        claim=spec.optional(
            "claimRef", lambda ref: VolumeClaimRef(ref.text("namespace"), ref.text("name"), ref.text("uid"))
        ),
        affinity=affinity.optional("required", node_selector),
        phase=root.child("status").text("phase"),
        source=source,
        disk=spec.child(source).json() if source else b"",
        driver=csi.required_text("driver") if source == "csi" else "",
        handle=csi.required_text("volumeHandle") if source == "csi" else "",
    )


def read_storage_class(root: Fields, meta: Meta, packed: bytes) -> StorageClass:
    binding = root.enum("volumeBindingMode", ("Immediate", "WaitForFirstConsumer"), "Immediate")
    terms = tuple(map(_topology_term, root.children("allowedTopologies")))
    allowed = NodeSelector(terms) if terms else None
    return StorageClass(meta, packed, root.required_text("provisioner"), binding == "WaitForFirstConsumer", allowed)


def read_csi_node(root: Fields, meta: Meta, packed: bytes) -> CSINode:
    spec = root.child("spec")
    spec.refuse_typos({"drivers", "driverRegistrations"})
    limits = []
    for driver in spec.children("drivers"):
        driver.refuse_typos({"name", "nodeID", "topologyKeys", "allocatable"})
        allocatable = driver.child("allocatable")
        allocatable.refuse_typos({"count"})
        limits.append((driver.required_text("name"), allocatable.optional_integer("count")))
    spec.require_unique("drivers", [name for name, _ in limits])
    return CSINode(meta, packed, dict(limits))


def read_csi_driver(root: Fields, meta: Meta, packed: bytes) -> CSIDriver:
    spec = root.child("spec")
    spec.refuse_typos({"storageCapacity", "preventPodSchedulingIfMissing"})
    return CSIDriver(meta, packed, spec.boolean("storageCapacity"), spec.boolean("preventPodSchedulingIfMissing"))


def read_storage_capacity(root: Fields, meta: Meta, packed: bytes) -> CSIStorageCapacity:
    capacity = root.optional_quantity("capacity")
    # The API server does not check that this one is positive.
    largest = root.quantity("maximumVolumeSize", signed=True) if root.has("maximumVolumeSize") else None
    return CSIStorageCapacity(
        meta,
        packed,
        root.name("storageClassName", SUBDOMAIN),
        root.optional("nodeTopology", label_selector),
        capacity.whole if capacity else None,
        max(largest.whole, 0) if largest else None,
    )


def read_attachment(root: Fields, meta: Meta, packed: bytes) -> VolumeAttachment:
    spec = root.child("spec")
    volume = spec.child("source").text("persistentVolumeName")
    return VolumeAttachment(meta, packed, spec.required_text("attacher"), spec.name("nodeName", SUBDOMAIN), volume)


def _pod_volume(fields: Fields, source: str, pod_name: str) -> PodVolume:
    name, details = fields.name("name", DNS_LABEL), fields.child(source)
    if source == "persistentVolumeClaim":
        return PodVolume(name, claim=details.required_text("claimName"))
    if source != "ephemeral":
        return PodVolume(name, source=source, disk=details.json())
    details.require("volumeClaimTemplate")
    template = details.child("volumeClaimTemplate")
    annotations = read_annotations(template.child("metadata").child("annotations"))
    return PodVolume(
        name, f"{pod_name}-{name}", _claim_spec(template.child("spec"), annotations.get(_BETA_CLASS_ANNOTATION))
    )


@memoised
def _claim_spec(spec: Fields, annotated_class: str | None) -> VolumeClaimSpec:
    """Read a claim's spec. `annotated_class` comes from the beta annotation, which overrides storageClassName."""
    spec.refuse_typos(CLAIM_SPEC.keys())
    requests = spec.child("resources").child("requests")
    requests.require("storage")
    return VolumeClaimSpec(
        access_modes=_access_modes(spec),
        size=requests.quantity("storage").whole,
        storage_class=spec.optional_text("storageClassName") if annotated_class is None else annotated_class,
        volume=spec.text("volumeName"),
        mode=spec.enum("volumeMode", _VOLUME_MODES, "Filesystem"),
        selector=spec.optional("selector", label_selector),
        attributes_class=spec.text("volumeAttributesClassName"),
    )


def _access_modes(spec: Fields) -> frozenset[str]:
    spec.require("accessModes")
    modes = frozenset(spec.texts("accessModes"))
    for mode in sorted(modes):
        # `enum` checks a single value, so each mode is given to it as if it were the whole field.
        spec.with_values({"accessModes": mode}).enum("accessModes", _ACCESS_MODES)
    if "ReadWriteOncePod" in modes and len(modes) > 1:
        spec.refuse("accessModes", "has ReadWriteOncePod beside other modes", "use it alone")
    return modes


def _topology_term(fields: Fields) -> NodeSelectorTerm:
    """Convert an entry of a StorageClass's allowedTopologies to a node selector term."""
    fields.allow_only({"matchLabelExpressions"})
    expressions = []
    for each in fields.children("matchLabelExpressions"):
        each.allow_only({"key", "values"})
        each.require("values")
        expressions.append(Expression(each.name("key", LABEL_KEY), "In", each.texts("values")))
    return NodeSelectorTerm(tuple(expressions))
