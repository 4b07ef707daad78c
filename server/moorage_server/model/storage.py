"""PersistentVolumes, their claims, StorageClasses and the CSI objects, reduced to the fields that scheduling uses."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.selectors import LabelSelector, NodeSelector

DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
"""Either one, set to "true", marks a StorageClass as the default."""


class VolumeClaimSpec(Value, frozen=True):
    access_modes: frozenset[str]
    size: int
    """In bytes."""
    storage_class: str | None = None
    """None if it is not set, so that the default class applies. The beta annotation takes precedence over the field."""
    volume: str = ""
    """volumeName."""
    mode: str = "Filesystem"
    selector: LabelSelector | None = None
    attributes_class: str = ""
    """volumeAttributesClassName."""


class PersistentVolumeClaim(KubeObject, frozen=True):
    kind = "PersistentVolumeClaim"

    spec: VolumeClaimSpec
    phase: str = "Pending"


class VolumeClaimRef(Value, frozen=True):
    """A PersistentVolume's claimRef."""

    namespace: str
    name: str
    uid: str = ""


class PersistentVolume(KubeObject, frozen=True):
    kind = "PersistentVolume"

    access_modes: frozenset[str]
    size: int
    storage_class: str = ""
    mode: str = "Filesystem"
    attributes_class: str = ""
    claim: VolumeClaimRef | None = None
    affinity: NodeSelector | None = None
    phase: str = ""
    """Empty if the manifest has no status."""
    source: str = ""
    """The name of the field that says where the volume lives, such as csi, local or awsElasticBlockStore."""
    disk: bytes = b""
    """The value of the `source` field, as JSON."""
    driver: str = ""
    """csi.driver. Empty for other sources."""
    handle: str = ""
    """csi.volumeHandle."""


class StorageClass(KubeObject, frozen=True):
    kind = "StorageClass"

    provisioner: str
    waits_for_consumer: bool = False
    """Whether volumeBindingMode is WaitForFirstConsumer."""
    allowed_topologies: NodeSelector | None = None
    """allowedTopologies, converted to a node selector of In expressions. None allows every node."""


def default_class(classes: Collection[StorageClass]) -> StorageClass | None:
    """The default StorageClass. If several are marked, the newest wins, and then the first by name."""
    marked = [
        c
        for c in classes
        if any(c.meta.annotations.get(annotation) == "true" for annotation in DEFAULT_CLASS_ANNOTATIONS)
    ]
    return max(sorted(marked, key=lambda c: c.meta.name), key=lambda c: c.meta.created, default=None)


class CSINode(KubeObject, frozen=True):
    kind = "CSINode"

    limits: Mapping[str, int | None]
    """How many volumes each installed driver can attach, or None for a driver without a limit."""


class CSIDriver(KubeObject, frozen=True):
    kind = "CSIDriver"

    tracks_capacity: bool = False
    """spec.storageCapacity."""
    required_on_node: bool = False
    """spec.preventPodSchedulingIfMissing."""


class CSIStorageCapacity(KubeObject, frozen=True):
    kind = "CSIStorageCapacity"

    storage_class: str
    topology: LabelSelector | None = None
    """nodeTopology."""
    capacity: int | None = None
    largest_volume: int | None = None
    """maximumVolumeSize. Like `capacity`, it is in bytes."""


class VolumeAttachment(KubeObject, frozen=True):
    kind = "VolumeAttachment"

    driver: str
    """spec.attacher."""
    node: str
    volume: str = ""
